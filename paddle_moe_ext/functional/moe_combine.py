from paddle import Tensor

from .._arguments import constant, tensor
from .._extension import graph_op, run_op
from ._distributed import run_combine


@graph_op
def moe_combine(
    x: Tensor, combine_weights: Tensor, scatter_index: Tensor, name: str | None = None
) -> Tensor:
    """Weighted combine: ``y[s] = sum(combine_weights[s, j] * x[scatter_index[s, j]])``.

    A slot is dead, and its row unread, if its weight is 0 or its index is -1. Only the gradients
    that are needed are computed, and ``x`` is kept only if the weights need one.

    Args:
        x: ``[N, H]``; float16, bfloat16, float32 or float64.
        combine_weights: ``[S, k]`` of any of those dtypes.
        scatter_index: ``[S, k]``; int32 or int64. Dispatch returns it transposed.
        name: Accepted for compatibility with Paddle, and unused.

    Returns:
        ``y``, ``[S, H]``, in the dtype of ``x``.

    Raises:
        IndexError: As for ``moe_combine_no_weight``.

    Examples:
        >>> import paddle
        >>> from paddle_moe_ext import moe_combine
        >>> x = paddle.to_tensor([[1.0, 2.0], [10.0, 20.0]])
        >>> moe_combine(x, paddle.to_tensor([[0.5, 2.0]]), paddle.to_tensor([[0, 1]])).tolist()
        [[20.5, 41.0]]
    """
    fixed_x = tensor("x", x).stop_gradient
    fixed_weights = tensor("combine_weights", combine_weights).stop_gradient
    # A gradient op is not told which outputs are wanted, so the choice is made here.
    if fixed_x == fixed_weights:
        op = "moe_ext_combine"
    else:
        op = "moe_ext_combine_fixed_x" if fixed_x else "moe_ext_combine_fixed_weights"
    return run_combine(op, x, combine_weights, constant("scatter_index", scatter_index))


@graph_op
def moe_combine_grad(
    x: Tensor, combine_weights: Tensor, scatter_index: Tensor, y_grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of ``moe_combine``, for a hand-written backward pass such as a PyLayer's.

    A live index outside ``[0, N)`` is skipped: reporting it is left to forward.

    Returns:
        The gradients of ``x`` and of ``combine_weights``, in their shapes and dtypes.

    Examples:
        >>> import paddle
        >>> from paddle_moe_ext import moe_combine_grad
        >>> x = paddle.to_tensor([[1.0, 2.0], [10.0, 20.0]])
        >>> weights, index = paddle.to_tensor([[0.5, 2.0]]), paddle.to_tensor([[0, 1]])
        >>> [grad.tolist() for grad in moe_combine_grad(x, weights, index, paddle.ones([1, 2]))]
        [[[0.5, 0.5], [2.0, 2.0]], [[3.0, 30.0]]]
    """
    x_grad, weights_grad = run_op(
        "moe_ext_combine_backward",
        tensor("x", x),
        tensor("combine_weights", combine_weights),
        constant("scatter_index", scatter_index),
        tensor("y_grad", y_grad),
    )
    return x_grad, weights_grad
