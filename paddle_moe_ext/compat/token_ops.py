"""Paddle's combine and dispatch entry points, on this package's kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import functional


def _combine_grad(x: Tensor, weights: Tensor, index: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    dx, dw = functional.moe_combine_grad(x, weights, index, dy)
    return dx, dw.unsqueeze(-1)  # callers sum the built-in's [S, k, H] result over its last axis


def _combine_no_weight_grad(
    x: Tensor, weight: Tensor, index: Tensor, dy: Tensor, epsilon: float
) -> Tensor:
    dead = weight.astype("float64").abs() <= float(np.float32(epsilon))
    return functional.moe_combine_grad(x, (~dead).astype("float32"), index, dy)[0]


def _slot_gradients(
    weights: Tensor, scatter_index: Tensor, dy: Tensor, dw: Tensor
) -> tuple[Tensor, Tensor]:
    kept = weights.astype("float64") > 0
    dx = functional.moe_combine_no_weight(dy, kept.astype("float32"), scatter_index.T)
    return dx, paddle.where(kept, dw.astype("float64"), 0.0).astype(dw.dtype)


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
    dx, dw = _slot_gradients(weights, scatter_index, dy, dw)
    table = paddle.zeros([dw.shape[0], dy.shape[0] // capacity], dw.dtype)
    return dx, table.put_along_axis(expert_id, dw, axis=1, broadcast=False)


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
    return _slot_gradients(weights, scatter_index, dy, dw)


TOKEN_OPS: dict[str, Callable[..., Any]] = {
    "moe_combine": functional.moe_combine,
    "moe_combine_grad": _combine_grad,
    "moe_combine_no_weight": functional.moe_combine_no_weight,
    "moe_combine_no_weight_grad": _combine_no_weight_grad,
    "moe_gate_dispatch": functional.moe_gate_dispatch,
    "moe_gate_dispatch_grad": _gate_dispatch_grad,
    "moe_gate_dispatch_partial_nosoftmaxtopk": functional.moe_gate_dispatch_partial_nosoftmaxtopk,
    "moe_gate_dispatch_partial_nosoftmaxtopk_grad": _partial_dispatch_grad,
}
