"""What distributed tensors need in dygraph, beyond the sharding rules in infermeta/."""

from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from .._arguments import as_list, each
from .._paddle_private import backward_option
from . import dygraph
from .variants import Variant


def run(variant: Variant, inputs: list[Any], attributes: list[Any]) -> list[Tensor]:
    tensors = [tensor for value in inputs for tensor in as_list(value)]
    mesh = next(tensor.process_mesh for tensor in tensors if tensor.is_dist())
    recorded = not all(tensor.stop_gradient for tensor in tensors)
    # Paddle's auto-parallel mode crashes on the missing gradient of an unused output.
    may_be_unused = sum(port.kind == "output" for port in variant.outputs) > 1
    sharded = variant.sharded and not (may_be_unused and recorded)
    if sharded:  # that mode also crashes on an absent input
        outputs = dygraph.run(variant, dygraph.fill_absent(inputs), attributes)
    else:
        outputs = _run_replicated(variant, inputs, attributes, mesh)
    for port, output in zip(variant.outputs, outputs, strict=True):
        if port.kind == "output" and not output.stop_gradient:
            _guard_backward(output, sharded)
    return outputs


def replicated(tensor: Tensor) -> Tensor:
    """Whole on every rank. A tensor that is not distributed, or is in a graph, stays as it is."""
    if not (isinstance(tensor, Tensor) and tensor.is_dist()):
        return tensor
    return dist.reshard(tensor, tensor.process_mesh, [dist.Replicate()] * tensor.process_mesh.ndim)


def _guard_backward(output: Tensor, sharded: bool) -> None:
    """Keeps from Paddle's auto-parallel mode each backward pass on which it would crash."""
    placements, freed = output.placements, False

    def hook(dy: Tensor | None) -> Tensor | None:
        nonlocal freed
        if backward_option("create_graph"):
            raise NotImplementedError("there are no second-order gradients of distributed tensors")
        if not sharded:
            return dy
        if freed:
            raise RuntimeError(
                "backward has already run here; pass retain_graph=True the first time"
            )
        freed = not backward_option("retain_graph")
        if dy is None:
            raise ValueError("the gradient of a distributed result must be a tensor, but is None")
        # A gradient that is placed unlike the output makes Paddle gather an empty tensor, which
        # crashes gloo. Of a replicated gradient, each rank just takes its share.
        return dy if dy.placements == placements else replicated(dy)

    output.register_hook(hook)


def _run_replicated(
    variant: Variant, inputs: list[Any], attributes: list[Any], mesh: Any
) -> list[Tensor]:
    """On whole tensors, on every rank. Paddle's own way fails if a size depends on the data."""
    api, placements = dist.auto_parallel.api, [dist.Replicate()] * mesh.ndim

    def whole(tensor: Tensor) -> Tensor:
        if not tensor.is_dist():
            return tensor
        return api.dtensor_to_local(replicated(tensor), mesh, placements)

    outputs = dygraph.run(variant, [each(value, whole) for value in inputs], attributes)
    return [api.dtensor_from_local(output, mesh, placements) for output in outputs]
