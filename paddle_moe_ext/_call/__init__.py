"""Calls an operator the way Paddle calls its own. Every wrapper goes through `call`."""

from typing import Any

import paddle
from paddle import Tensor

from .. import _arguments
from .._paddle_private import graph_op
from . import distributed, dygraph, static
from .operators import OPERATORS, Variant

__all__ = ["call", "graph_op"]


def call(operator_name: str, **arguments: Any) -> tuple[Tensor, ...]:
    """Takes the operator's inputs and attributes by name, and returns its public outputs."""
    operator = OPERATORS[operator_name]
    assert arguments.keys() <= operator.arguments, f"{operator_name} takes {operator.arguments}"
    given: tuple[str, ...] = ()
    trainable: tuple[str, ...] = ()
    mesh = None
    for name, port in operator.inputs.items():
        value = arguments.get(name)
        if value is None and name not in operator.required:
            continue
        given += (name,)
        if port.kind == "list":
            tensors = arguments[name] = _arguments.tensor_list(name, value)
        else:
            tensors = [_arguments.tensor(name, value)]
        for tensor in tensors:
            if not tensor.stop_gradient and name not in trainable:
                trainable += (name,)
            if isinstance(tensor, Tensor) and tensor.is_dist():
                mesh = tensor.process_mesh
    attributes = [check(name, arguments[name]) for name, check in operator.attributes]

    eager = paddle.in_dynamic_mode()
    if trainable and (eager or static.in_pir_mode()) and not paddle.is_grad_enabled():
        trainable = ()
    variant = operator.choose(given, trainable)
    inputs = [arguments.get(port.argument) for port in variant.inputs]
    wanted = variant.trainable.intersection(trainable)
    if eager and not wanted and mesh is None:
        return tuple(variant.run_without_graph(inputs, attributes))

    if not variant.name:
        raise RuntimeError(f"{operator_name} runs only in dygraph, without a graph or a mesh")

    # Left attached, an input that gets no gradient stalls backward for whatever produced it.
    attached, detach = (wanted, Tensor.detach) if eager else (variant.trainable, static.detach)
    for i, port in enumerate(variant.inputs):
        if port.argument not in attached:
            inputs[i] = _arguments.each(inputs[i], lambda t: t if t.stop_gradient else detach(t))
    if mesh is not None:
        outputs = distributed.run(variant, inputs, attributes, mesh, recorded=bool(wanted))
    else:
        outputs = (dygraph.run if eager else static.append)(variant, inputs, attributes)
    return _public_outputs(variant, outputs, wanted)


def _public_outputs(
    variant: Variant, outputs: list[Tensor], wanted: frozenset[str]
) -> tuple[Tensor, ...]:
    """Paddle makes all outputs trainable if any input is, and indices then crash topk_grad."""
    public = []
    for port, output in zip(variant.outputs, outputs, strict=True):
        if port.kind == "private":
            break
        if port.kind == "constant" or not wanted.intersection(port.sources or wanted):
            output.stop_gradient = True
        public.append(output)
    return tuple(public)
