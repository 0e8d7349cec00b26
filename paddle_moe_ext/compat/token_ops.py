"""Paddle's combine, dispatch and permute entry points, on this package's kernels.

The raw gradients of dispatch see only the weights, so they take a slot as kept if its weight is not
0. Nothing here synchronises a GPU.
"""

import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .. import functional
from .._arguments import tensor
from .._call import call, graph_op

_PERMUTE_SIGNATURE = inspect.signature(functional.moe_permute)


def _combine_grad(x: Tensor, weights: Tensor, index: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    dx, dw = functional.moe_combine_grad(x, weights, index, dy)
    return dx, dw.unsqueeze(-1)  # callers sum the built-in's [S, k, H] result over its last axis


@graph_op
def _combine_no_weight_grad(
    x: Tensor, weight: Tensor, index: Tensor, dy: Tensor, epsilon: float
) -> Tensor:
    if isinstance(x, Tensor) and x.ndim == 2:  # its data may have been freed
        x = paddle.empty([x.shape[0], 0])
    arguments = {"combine_weight": weight, "scatter_index": index, "y_grad": dy}
    return call("moe_combine_no_weight_grad", x=x, epsilon=epsilon, **arguments)[0]


def _token_gradient(weights: Tensor, index: Tensor, dy: Tensor) -> Tensor:
    return functional.moe_combine_no_weight(dy, weights, index, epsilon=0.0)


def _check_slots(weights: Tensor, **tables: Tensor) -> None:
    """Paddle would broadcast a table of another shape, or write outside the result."""
    slots = list(tensor("combine_weights", weights).shape)
    if len(slots) != 2:
        raise ValueError(f"combine_weights must have shape [S, k], but has {slots}")
    for name, table in tables.items():
        shape = list(tensor(name, table).shape)
        sizes = zip(shape, slots, strict=False)
        if len(shape) != 2 or any(a != b and -1 not in (a, b) for a, b in sizes):
            raise ValueError(f"{name} must have shape [S, k] = {slots}, but has {shape}")


def _kept(weights: Tensor, dw: Tensor) -> Tensor:
    """In float64, as CPU Paddle has few kernels for 16-bit floats."""
    return paddle.where(weights.astype("float64") != 0, dw.astype("float64"), 0.0)


def _score_gradient(weights: Tensor, expert_id: Tensor, dw: Tensor, experts: int) -> Tensor:
    table = paddle.zeros([dw.shape[0], experts], "float64")
    # With broadcast=False, Paddle would check the indices on the host.
    return table.put_along_axis(expert_id, _kept(weights, dw), axis=1).astype(dw.dtype)


def _gate_dispatch_grad(
    weights: Tensor,
    scatter_index: Tensor,
    expert_id: Tensor,
    dy: Tensor,
    dw: Tensor,
    k: int,
    capacity: int,
    use_pad: bool,
) -> tuple[Tensor, Tensor]:
    if not use_pad or capacity <= 0:
        raise ValueError(
            "moe_gate_dispatch_grad takes the number of experts from the rows of y_grad, so it "
            "needs use_pad=True and a positive capacity; use autograd otherwise"
        )
    _check_slots(weights, expert_id=expert_id, combine_weights_grad=dw)
    dx = _token_gradient(weights, scatter_index.T, dy)
    if dy.shape[0] % capacity:
        raise ValueError(
            f"y_grad must have a multiple of capacity = {capacity} rows, but has {dy.shape[0]}"
        )
    return dx, _score_gradient(weights, expert_id, dw, dy.shape[0] // capacity)


def _gate_dispatch_permute_grad(
    weights: Tensor,
    scatter_index: Tensor,
    expert_id: Tensor,
    dy: Tensor,
    dw: Tensor,
    k: int,
    capacity: int,
    world_size: int,
) -> tuple[Tensor, Tensor]:
    if dy.ndim != 4 or list(dy.shape[1:3]) != [world_size, capacity]:
        raise ValueError(
            f"y_grad must have shape [L, world_size = {world_size}, capacity = {capacity}, H], "
            f"but has {list(dy.shape)}"
        )
    _check_slots(weights, expert_id=expert_id, combine_weights_grad=dw)
    plain_index = scatter_index.T
    _check_slots(weights, **{"scatter_index, transposed,": plain_index})
    per_rank = dy.shape[0]
    position = expert_id % per_rank * world_size + expert_id // per_rank
    index = plain_index + (position - expert_id) * capacity
    dx = _token_gradient(weights, index, dy.flatten(0, 2))
    return dx, _score_gradient(weights, expert_id, dw, per_rank * world_size)


def _partial_dispatch_grad(
    weights: Tensor,
    scatter_index: Tensor,
    scatter_index_rev: Tensor,
    expert_offset: Tensor,
    expert_nums_local: Tensor,
    dy: Tensor,
    dw: Tensor,
    *attributes: Any,
) -> tuple[Tensor, Tensor]:
    _check_slots(weights, combine_weights_grad=dw)
    return _token_gradient(weights, scatter_index.T, dy), _kept(weights, dw).astype(dw.dtype)


def _permute(*arguments: Any) -> tuple[Tensor, ...]:
    """Paddle 3.3.1 passes return_expert_indices, and takes five outputs whatever it says.

    Earlier versions pass fewer arguments, and take four.
    """
    given = _PERMUTE_SIGNATURE.bind(*arguments).arguments
    given["return_expert_indices"] = "return_expert_indices" in given
    return functional.moe_permute(**given)


TOKEN_OPS: dict[str, Callable[..., Any]] = {
    "moe_combine": functional.moe_combine,
    "moe_combine_grad": _combine_grad,
    "moe_combine_no_weight": functional.moe_combine_no_weight,
    "moe_combine_no_weight_grad": _combine_no_weight_grad,
    "moe_gate_dispatch": functional.moe_gate_dispatch,
    "moe_gate_dispatch_grad": _gate_dispatch_grad,
    "moe_gate_dispatch_and_quant": functional.moe_gate_dispatch_and_quant,
    "moe_gate_dispatch_partial_nosoftmaxtopk": functional.moe_gate_dispatch_partial_nosoftmaxtopk,
    "moe_gate_dispatch_partial_nosoftmaxtopk_grad": _partial_dispatch_grad,
    "moe_gate_dispatch_permute": functional.moe_gate_dispatch_permute,
    "moe_gate_dispatch_permute_grad": _gate_dispatch_permute_grad,
    "moe_permute": _permute,
    "moe_unpermute": functional.moe_unpermute,
}
