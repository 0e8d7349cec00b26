"""Mixed precision for the operators that multiply matrices. Paddle casts for no custom operator."""

import contextlib
from typing import Any

import paddle
from paddle import Tensor

from .._library import PADDLE_3
from .._paddle_private import amp_is_on


def matmul_dtype(like: Tensor) -> Any:
    """The dtype in which ``paddle.amp.auto_cast`` would run a matmul now; None outside it."""
    if not amp_is_on():
        return None
    one = paddle.ones([1, 1], like.dtype)  # asking an op honours the level and both custom lists
    return paddle.matmul(one, one).dtype


def off() -> Any:
    """A context without it. Paddle 2 has ``auto_cast`` in dygraph only."""
    exists = PADDLE_3 or paddle.in_dynamic_mode()
    return paddle.amp.auto_cast(enable=False) if exists else contextlib.nullcontext()


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if dtype is None or tensor.dtype == dtype else tensor.astype(dtype)
