"""Reads the caller's weights one expert at a time, so that no copy of them all is ever made."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle

from .. import _arguments
from ._host import as_numpy

Array: TypeAlias = paddle.Tensor | np.ndarray
FLOATS = ("float16", "bfloat16", "float32", "float64")


class Named(NamedTuple):
    """An array, and what error messages call it."""

    name: str
    array: np.ndarray

    def __str__(self) -> str:
        return f"{self.name} of shape {list(self.array.shape)}"

    def of_dtype(self, *dtypes: str) -> np.ndarray:
        if str(self.array.dtype) not in dtypes:
            raise ValueError(
                f"{self.name} must be {' or '.join(dtypes)}, but is {self.array.dtype}"
            )
        return self.array

    def require_shape(self, shape: Sequence[int], reason: object) -> None:
        if list(self.array.shape) != list(shape):
            raise ValueError(
                f"{self.name} has shape {list(self.array.shape)}, but {reason} needs {list(shape)}"
            )

    def in_float32(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = self.of_dtype(*FLOATS).astype(np.float32, copy=False)
        require_finite(self.name, values)
        return values


def named(name: str, array: Array) -> Named:
    return Named(name, array if isinstance(array, np.ndarray) else as_numpy(array))


def require_finite(name: str, values: np.ndarray) -> None:
    finite = np.isfinite(values)
    if not finite.all():
        where = np.argwhere(~finite)[0].tolist()
        raise ValueError(
            f"{name} must be finite in {values.dtype}, but holds {values[tuple(where)]} at {where}"
        )


def each_expert(name: str, stack: Any, dimensions: int = 2) -> Iterator[Named]:
    """From an array with a leading expert dimension, or from an iterable of the experts' own."""
    if isinstance(stack, Array):
        if stack.ndim != dimensions + 1:
            raise ValueError(
                f"{name} must have {dimensions + 1} dimensions, with the experts first, or be a "
                f"list with an entry for each expert, but has shape {list(stack.shape)}"
            )
        whole = _checked(name, stack)
        stack = (whole[expert] for expert in range(whole.shape[0]))
    elif isinstance(stack, (str, dict)) or not isinstance(stack, Iterable):
        raise _not_a_stack(name, stack)
    first_shape = None
    for expert, entry in enumerate(stack):
        label = f"{name}[{expert}]"
        array = _checked(label, entry)
        shape = list(array.shape)
        first_shape = first_shape or shape
        if len(shape) != dimensions:
            raise ValueError(f"{label} must have {dimensions} dimensions, but has shape {shape}")
        if shape != first_shape:
            raise ValueError(f"{label} has shape {shape}, but {name}[0] has {first_shape}")
        yield named(label, array)
    if first_shape is None:
        raise ValueError(f"{name} must hold at least one expert, but is empty")


def in_step(stacks: dict[str, Any], **dimensions: int) -> Iterator[tuple[Named, ...]]:
    """Each expert's entry of every stack. They are matrices, unless `dimensions` says otherwise."""
    first = next(iter(stacks))
    for name, stack in stacks.items():
        if not isinstance(stack, Sized):
            raise _not_a_stack(name, stack)
        next(each_expert(name, stack, dimensions.get(name, 2)))
        if len(stack) != len(stacks[first]):
            raise ValueError(
                f"{name} holds {len(stack)} experts, but {first} holds {len(stacks[first])}"
            )
    entries = (each_expert(name, stack, dimensions.get(name, 2)) for name, stack in stacks.items())
    return zip(*entries, strict=True)


def _not_a_stack(name: str, value: Any) -> TypeError:
    return TypeError(
        f"{name} must be a tensor, a NumPy array or a list of them, "
        f"but is of type {type(value).__name__}"
    )


def _checked(name: str, value: Any) -> Array:
    array = value if isinstance(value, np.ndarray) else _arguments.tensor(name, value).detach()
    if 0 in array.shape:
        raise ValueError(f"{name} must not be empty, but has shape {list(array.shape)}")
    return array
