"""Python types of arguments, on which Paddle would crash. Shapes and dtypes belong to InferMeta."""

import numbers
import operator
from typing import Any

import paddle

from ._extension import TENSOR_TYPES


def _wrong_type(name: str, expected: str, value: Any) -> TypeError:
    actual = "None" if value is None else f"of type {type(value).__name__}"
    return TypeError(f"{name} must be {expected}, but is {actual}")


def tensor(name: str, value: Any) -> paddle.Tensor:
    if isinstance(value, paddle.Tensor):
        if not (value._is_initialized() or 0 in value.shape or value.is_dist()):
            raise ValueError(f"{name} holds no data; it may have been cleared")
    elif not isinstance(value, TENSOR_TYPES):
        raise _wrong_type(name, "a paddle.Tensor", value)
    return value


def constant(name: str, value: Any) -> paddle.Tensor:
    """A tensor that gets no gradient from the op.

    Left attached, it stalls backward for whatever produced it: a mask would lose its gradients
    from other paths, and the indices from topk would take those of its values with them.
    """
    return value if tensor(name, value).stop_gradient else value.detach()


def optional_constant(name: str, value: Any) -> paddle.Tensor | None:
    return None if value is None else constant(name, value)


def integer(name: str, value: Any) -> int:
    if isinstance(value, paddle.Tensor) and value.size == 1:
        value = value.item()
    if not isinstance(value, numbers.Integral):
        raise _wrong_type(name, "an int", value)
    number = operator.index(value)
    if abs(number) >= 2**62:
        raise ValueError(f"{name} must be below 2**62 in magnitude, but is {number}")
    return number


def real(name: str, value: Any) -> float:
    if not isinstance(value, (float, numbers.Real)):  # float first: the abstract check is slow
        raise _wrong_type(name, "a float", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, TENSOR_TYPES) or value not in (True, False):
        raise _wrong_type(name, "a bool", value)
    return bool(value)
