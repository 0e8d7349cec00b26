"""Mixed precision for the operators that multiply matrices. Paddle casts for no custom operator."""

from typing import Any

import paddle
from paddle import Tensor

from .._paddle_private import amp_is_on


def matmul_dtype(like: Tensor) -> Any:
    """The dtype in which ``paddle.amp.auto_cast`` would run a matmul now; None outside it."""
    if not amp_is_on():
        return None
    one = paddle.ones([1, 1], like.dtype)  # asking an op honours the level and both custom lists
    return paddle.matmul(one, one).dtype


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if dtype is None or tensor.dtype == dtype else tensor.astype(dtype)
