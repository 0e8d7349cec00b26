"""A call that Paddle must know of: one with gradients, a static graph or distributed tensors."""

from typing import Any

import paddle
from paddle import Tensor

from .._arguments import each
from . import distributed, dygraph, static
from .variants import VARIANTS


def add_to_graph(
    name: str, inputs: list[Any], attributes: list[Any], wanted: list[str], is_distributed: bool
) -> tuple[Tensor, ...]:
    """The arguments have been checked. `wanted` names the inputs that need a gradient."""
    variant, eager = VARIANTS[name], paddle.in_dynamic_mode()
    # Left attached, an input that gets no gradient stalls backward for whatever produced it.
    attached, detach = (wanted, Tensor.detach) if eager else (variant.trainable, static.detach)
    for i, port in enumerate(variant.inputs):
        if port.kind == "list":
            inputs[i] = list(inputs[i])
        if port.argument not in attached:
            inputs[i] = each(inputs[i], lambda t: t if t.stop_gradient else detach(t))
    if variant.joined and wanted:
        attributes[-1] = [i for i, item in enumerate(variant.join(inputs)[0]) if item.stop_gradient]

    run = distributed.run if is_distributed else dygraph.run if eager else static.append
    public = []
    for port, output in zip(variant.outputs, run(variant, inputs, attributes), strict=True):
        if port.kind == "private":
            break
        # Paddle makes all outputs trainable if any input is, and indices then crash topk_grad.
        if port.kind == "constant" or set(wanted).isdisjoint(port.sources or wanted):
            output.stop_gradient = True
        public.append(output)
    return tuple(public)
