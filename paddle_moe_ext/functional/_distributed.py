"""What distributed tensors need beyond the sharding rules in infermeta/."""

from collections.abc import Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from .._extension import run_op


def is_distributed(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.is_dist()


def _replicate(tensor: paddle.Tensor) -> paddle.Tensor:
    return dist.reshard(tensor, tensor.process_mesh, [dist.Replicate()] * tensor.process_mesh.ndim)


def run_combine(op: str, *arguments: Any) -> paddle.Tensor:
    y = run_op(op, *arguments)[0]
    if is_distributed(y) and not y.stop_gradient:
        # A gradient placed otherwise would make Paddle gather the empty tensor that stands for x,
        # which crashes gloo. From a replicated one, each rank just takes its share.
        placements = y.placements
        y.register_hook(lambda dy: dy if dy.placements == placements else _replicate(dy))
    return y


def run_replicated(op: str, *arguments: Any) -> Sequence[paddle.Tensor]:
    """Runs the op on whole tensors, on every rank.

    Paddle's own fallback for custom ops cannot handle an absent input, the missing gradient of an
    unused output, or a size that depends on the data.
    """
    mesh = next((value.process_mesh for value in arguments if is_distributed(value)), None)
    if mesh is None:
        return run_op(op, *arguments)
    api, replicated = dist.auto_parallel.api, [dist.Replicate()] * mesh.ndim
    local = [
        api.dtensor_to_local(_replicate(value), mesh, replicated)
        if is_distributed(value)
        else value
        for value in arguments
    ]
    return [api.dtensor_from_local(output, mesh, replicated) for output in run_op(op, *local)]
