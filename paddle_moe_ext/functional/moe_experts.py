from collections.abc import Callable

import paddle
from paddle import Tensor

from .. import _arguments
from .._call import autocast, call, graph_op
from ..weights.interface import PerExpert, Weight, multiply, shape_of
from .moe_combine import moe_combine
from .moe_combine_no_weight import moe_combine_no_weight
from .moe_dispatch import moe_dispatch


def moe_experts(
    x: Tensor,
    expert_id: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    *,
    addend: Tensor | None = None,
    activation: Callable[[Tensor], Tensor] | None = None,
    gate_up_bias: PerExpert | None = None,
    down_bias: PerExpert | None = None,
    name: str | None = None,
) -> Tensor:
    """The whole routed block: ``y[s] = sum(weights[s, j] * expert[expert_id[s, j]](x[s]))``.

    Expert ``e`` is ``activation(x @ gate_up[e] + gate_up_bias[e]) @ down[e] + down_bias[e]``. No
    token is dropped. Without ``down_bias``, backward does not keep the experts' outputs.

    Args:
        x: ``[..., H]``; float16, bfloat16, float32 or float64.
        expert_id: ``[..., k]``; int32 or int64. -1 is no expert.
        weights: ``[..., k]`` of any float dtype.
        gate_up: ``[E, H, 2I]``, in any form that ``moe_grouped_matmul`` takes.
        down: ``[E, I, H]``, likewise.
        addend: Of the shape and dtype of ``x``, such as a shared expert's output. It is added last.
        activation: Maps a matrix of rows to ``[rows, I]``, each row on its own. The default is
            ``silu(g) * u``, where ``g`` is the first half of the columns and ``u`` the second.
        gate_up_bias: ``[E, 2I]``, or a list.
        down_bias: ``[E, H]``, or a list.
        name: Accepted for compatibility with Paddle, and unused.

    Returns:
        ``y``, of the shape and dtype of ``x``.

    Raises:
        IndexError: As for ``moe_dispatch``.

    Examples:
        >>> import paddle
        >>> from paddle_moe_ext import moe_experts
        >>> x = paddle.randn([5, 16])
        >>> weights, expert_id = paddle.nn.functional.softmax(paddle.randn([5, 4])).topk(2)
        >>> gate_up, down = paddle.randn([4, 16, 64]), paddle.randn([4, 32, 16])
        >>> list(moe_experts(x, expert_id, weights, gate_up, down).shape)
        [5, 16]
    """
    experts = shape_of(gate_up, "gate_up")[0]
    weighs_inside = down_bias is None
    rows, index, counts, row_weights = _dispatch(x, expert_id, weights, experts, weighs_inside)
    hidden = multiply(gate_up, rows, counts, gate_up_bias, "gate_up")
    del rows  # as large as the experts' output, which can take its memory
    if activation is None:
        hidden = _swiglu(hidden, row_weights)
    else:
        hidden = _weigh(activation(hidden), row_weights, hidden)
    outputs = multiply(down, hidden, counts, down_bias, "down")
    return _combine(outputs, index, None if weighs_inside else weights, addend, x)


@graph_op
def _dispatch(
    x: Tensor, expert_id: Tensor, weights: Tensor, experts: int, weighs_inside: bool
) -> tuple[Tensor, ...]:
    _arguments.tensor("weights", weights)
    x = autocast.cast(x, autocast.matmul_dtype(_arguments.tensor("x", x)))
    return tuple(moe_dispatch(x, expert_id, experts, weights if weighs_inside else None))


@graph_op
def _swiglu(hidden: Tensor, row_weights: Tensor | None) -> Tensor:
    return call("moe_swiglu", x=hidden, row_weights=row_weights)[0]


@graph_op
def _weigh(hidden: Tensor, row_weights: Tensor | None, projected: Tensor) -> Tensor:
    """As a combine of one slot a row, which takes any two dtypes and rounds once."""
    _arguments.tensor("the result of activation", hidden)
    rows = projected.shape[0]
    if len(hidden.shape) != 2 or (min(rows, hidden.shape[0]) >= 0 and hidden.shape[0] != rows):
        raise ValueError(f"activation must return [{rows}, I], but returned {list(hidden.shape)}")
    if row_weights is None:
        return hidden
    own_row = paddle.arange(rows if rows >= 0 else paddle.shape(row_weights)[0], dtype="int32")
    return moe_combine(hidden, row_weights.unsqueeze(1), own_row.unsqueeze(1))


@graph_op
def _combine(
    outputs: Tensor, index: Tensor, weights: Tensor | None, addend: Tensor | None, x: Tensor
) -> Tensor:
    columns, hidden = outputs.shape[-1], x.shape[-1]
    if min(columns, hidden) >= 0 and columns != hidden:
        raise ValueError(f"down must have H = {hidden} columns, like x, but has {columns}")
    if addend is not None and autocast.matmul_dtype(x) is not None:
        addend = autocast.cast(_arguments.tensor("addend", addend), outputs.dtype)
    if weights is None:
        return moe_combine_no_weight(outputs, index, addend=addend)
    return moe_combine(outputs, weights, index, addend=addend)
