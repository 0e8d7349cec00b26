import functools
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from .._arguments import dtype_name, flag, integer, tensor
from .._call import call, graph_op


@graph_op
def moe_permute(
    hidden_states: Tensor,
    scale: Tensor | None,
    expert_routemap_topk: Tensor,
    expert_prob_topk: Tensor,
    num_experts: int,
    tokens_per_expert: Sequence[int | Tensor] | np.ndarray,
    padding_alignment: int,
    do_gather: bool = True,
    using_ue8m0_scale: bool = False,
    return_expert_indices: bool = False,
    override_buffer_size: int = -1,
    name: str | None = None,
) -> tuple[Tensor, ...]:
    """Groups tokens by expert, and pads each expert's rows to a multiple of an alignment.

    An expert's rows are in token order. One that repeats within a token gets one row, with its
    first slot's probability. Rows and scales are copied bit for bit. Gradients reach the
    probabilities, and ``hidden_states`` unless it is FP8; backward keeps neither.

    Args:
        hidden_states: ``[S, H]``; float16, bfloat16, float32, float64 or float8_e4m3fn.
        scale: ``[S, W]`` float32 that travels with the rows, or None.
        expert_routemap_topk: ``[S, k]``; int32 or int64, in ``[0, num_experts)``, or -1 for none.
        expert_prob_topk: ``[S, k]``; float16, bfloat16, float32 or float64.
        num_experts: ``E``.
        tokens_per_expert: Each expert's tokens before padding, as ints or 0-D tensors.
        padding_alignment: Any positive number of rows.
        do_gather: If False, only the tables are made.
        using_ue8m0_scale: Whether ``scale`` is int32 instead.
        return_expert_indices: Whether to return the fifth output.
        override_buffer_size: If 0 or more, the number of rows ``N``. ``tokens_per_expert`` is then
            ignored, so one graph serves any routing.
        name: Accepted for compatibility with Paddle, and unused.

    Returns:
        - the rows, ``[N, H]``, with zeros for padding; ``[0, H]`` without ``do_gather``.
        - the row map, ``[S, E]`` int32: each token's row for each expert, or -1.
        - each row's probability, ``[N]``; 0 for padding.
        - each row's scales, ``[N, W]``; 0 for padding. ``[0]`` without ``scale`` or ``do_gather``.
        - optionally each row's expert, ``[N]`` int32; -1 for padding.

    Raises:
        IndexError: An expert id is out of range.
        ValueError: The counts disagree with the ids, or the buffer is too small. The GPU reports
            these only after ``set_check_indices(True)``; otherwise it lays the rows out by the ids,
            and ``moe_unpermute`` gives NaN for a token that lost a row.

    Examples:
        >>> import paddle
        >>> from paddle_moe_ext import moe_permute
        >>> x, ids = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[1, 0], [-1, 1]])
        >>> rows, row_map, probs, _ = moe_permute(x, None, ids, paddle.ones([2, 2]), 2, [1, 2], 2)
        >>> rows.tolist(), row_map.tolist(), probs.tolist()
        ([[1.0], [0.0], [1.0], [2.0]], [[0, 2], [-1, 3]], [1.0, 0.0, 1.0, 1.0])
    """
    is_fp8 = "float8" in dtype_name(tensor("hidden_states", hidden_states))
    counted = integer("override_buffer_size", override_buffer_size) < 0
    output_count = 5 if flag("return_expert_indices", return_expert_indices) else 4
    run = functools.partial(
        call,
        expert_routemap_topk=expert_routemap_topk,
        expert_prob_topk=expert_prob_topk,
        num_experts=num_experts,
        tokens_per_expert=tokens_per_expert if counted else [],
        padding_alignment=padding_alignment,
        using_ue8m0_scale=using_ue8m0_scale,
        override_buffer_size=override_buffer_size,
    )
    operator = "moe_permute_fp8" if is_fp8 else "moe_permute"
    outputs = list(run(operator, hidden_states=hidden_states, scale=scale, do_gather=do_gather))
    if is_fp8 and paddle.is_grad_enabled() and not expert_prob_topk.stop_gradient:
        # That op has no gradient, so the probabilities are moved again, without rows.
        outputs[2] = run("moe_permute", hidden_states=expert_prob_topk, do_gather=False)[2]
    return tuple(outputs[:output_count])
