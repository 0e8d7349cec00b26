"""How both dispatch operators are called."""

from typing import Any

import paddle

from .._extension import run_op

# Each op ends with three outputs that only its backward needs.
_PRIVATE_OUTPUTS = 3


def run_dispatch(op: str, *arguments: Any) -> tuple[paddle.Tensor, ...]:
    meshes = [value.process_mesh for value in arguments if _is_distributed(value)]
    outputs = _run_replicated(op, arguments, meshes[0]) if meshes else run_op(op, *arguments)
    outputs = tuple(outputs[:-_PRIVATE_OUTPUTS])
    for integers in outputs[2:]:
        integers.stop_gradient = True  # left attached, they crash Paddle's topk_grad
    return outputs


def _is_distributed(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.is_dist()


def _run_replicated(op: str, arguments: tuple[Any, ...], mesh: Any) -> list[paddle.Tensor]:
    """Capacity couples all tokens, so every rank routes the whole batch.

    Paddle's own fallback for custom ops cannot handle a row count that depends on the data, or the
    missing gradient of an unused output.
    """
    api = paddle.distributed.auto_parallel.api
    replicated = [paddle.distributed.Replicate()] * mesh.ndim

    def to_local(value: paddle.Tensor) -> paddle.Tensor:
        return api.dtensor_to_local(api.reshard(value, mesh, replicated), mesh, replicated)

    local = [to_local(value) if _is_distributed(value) else value for value in arguments]
    return [api.dtensor_from_local(output, mesh, replicated) for output in run_op(op, *local)]
