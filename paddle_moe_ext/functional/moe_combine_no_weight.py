import paddle
from paddle import Tensor

from .._arguments import constant, optional_constant, real, tensor
from .._extension import graph_op
from ._distributed import is_distributed, run_combine

_NOT_GIVEN: Tensor = object()


@graph_op
def moe_combine_no_weight(
    x: Tensor,
    combine_weight: Tensor | None = None,
    scatter_index: Tensor = _NOT_GIVEN,
    epsilon: float = 1e-15,
    name: str | None = None,
) -> Tensor:
    """Adds up each token's rows: ``y[s] = sum(x[scatter_index[s, j]] for live slots j)``.

    Call it as ``(x, combine_weight, scatter_index)`` or as ``(x, scatter_index)``. A slot is dead
    if its index is -1 or ``|combine_weight| <= epsilon``. Backward does not keep ``x``.

    Args:
        x: ``[N, H]``; float16, bfloat16, float32 or float64.
        combine_weight: ``[S, k]`` of any of those dtypes, or None. Only a mask: it does not scale
            the rows and gets no gradient from here.
        scatter_index: ``[S, k]``; int32 or int64.
        epsilon: The largest weight that counts as zero.
        name: Accepted for compatibility with Paddle, and unused.

    Returns:
        ``y``, ``[S, H]``, in the dtype of ``x``.

    Raises:
        IndexError: A live index is outside ``[0, N)``. On the GPU, that token's row is NaN instead,
            unless ``set_check_indices(True)`` was called.

    Examples:
        >>> import paddle
        >>> from paddle_moe_ext import moe_combine_no_weight
        >>> x = paddle.to_tensor([[1.0, 2.0], [10.0, 20.0], [100.0, 200.0]])
        >>> index = paddle.to_tensor([[0, 2], [1, -1]])
        >>> moe_combine_no_weight(x, index).tolist()
        [[101.0, 202.0], [10.0, 20.0]]
        >>> weight = paddle.to_tensor([[0.0, 0.7], [0.5, 0.5]])
        >>> moe_combine_no_weight(x, weight, index).tolist()
        [[100.0, 200.0], [10.0, 20.0]]
    """
    if scatter_index is _NOT_GIVEN:
        combine_weight, scatter_index = None, combine_weight
    x, scatter_index = tensor("x", x), constant("scatter_index", scatter_index)
    mask, epsilon = optional_constant("combine_weight", combine_weight), real("epsilon", epsilon)
    if mask is None and (is_distributed(x) or is_distributed(scatter_index)):
        # Paddle's auto-parallel mode crashes on an absent input.
        mask, epsilon = paddle.ones_like(scatter_index, "float32"), 0.0
    return run_combine("moe_ext_combine_no_weight", x, scatter_index, mask, epsilon)
