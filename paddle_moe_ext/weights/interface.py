"""What a kind of weight must offer. Plain tensors, stacked or in a list, are the simplest kind."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from .. import _arguments
from . import plain

PerExpert: TypeAlias = Tensor | Sequence[Tensor] | paddle.nn.ParameterList


class ExpertWeight:
    """A matrix for each expert, held in some other way than as plain tensors.

    Inside a method, to_static takes the method's name for the method itself. So call this module's
    functions of the same names as ``interface.multiply`` and so on.
    """

    shape: list[int]  # [E, K, M]

    def multiply(self, rows: Tensor, counts: Tensor, bias: PerExpert | None, role: str) -> Tensor:
        """As ``moe_grouped_matmul``. `role` is the weight's name in error messages, or empty."""
        raise NotImplementedError

    def expand(self, dtype: Any) -> Tensor:
        """All of ``[E, K, M]`` as one plain tensor."""
        raise NotImplementedError

    def stored(self) -> tuple[list[Tensor], str] | None:
        """The tensors and the name of their format, if one kernel multiplies by them."""
        return None


Weight: TypeAlias = PerExpert | ExpertWeight


def multiply(
    weight: Weight, rows: Tensor, counts: Tensor, bias: PerExpert | None = None, role: str = ""
) -> Tensor:
    if isinstance(weight, ExpertWeight):
        return weight.multiply(rows, counts, plain.unwrapped(bias), role)
    return plain.multiply(rows, plain.unwrapped(weight), counts, plain.unwrapped(bias), role)


def expand(weight: Weight, dtype: Any) -> Tensor:
    if isinstance(weight, ExpertWeight):
        return weight.expand(dtype)
    return plain.stacked(plain.unwrapped(weight), "weight").astype(dtype)


def stored(weight: Weight) -> tuple[list[Tensor], str] | None:
    """As ExpertWeight.stored, for any weight in dygraph. None too for what is no weight at all."""
    if isinstance(weight, Tensor):
        return plain.as_stored([weight]) if weight.ndim == 3 else None
    if isinstance(weight, ExpertWeight):
        return weight.stored()
    weight = plain.unwrapped(weight)
    listed = isinstance(weight, (list, tuple)) and weight and getattr(weight[0], "ndim", 0) == 2
    return plain.as_stored(list(weight)) if listed else None


def shape_of(weight: Weight, role: str) -> list[int]:
    """[E, K, M]. SOT cannot trace the type checks, so they run only on the way to an error."""
    weight = plain.unwrapped(weight)
    if isinstance(weight, (list, tuple)):
        if not (weight and hasattr(weight[0], "shape")):
            _arguments.tensor_list(role, weight)
        return [len(weight), *weight[0].shape]
    shape = list(weight.shape) if hasattr(weight, "shape") else []
    if len(shape) != 3 or shape[0] < 0:
        _arguments.tensor(role, weight)
        raise ValueError(f"{role} must have shape [E, K, M] with a known E, but has {shape}")
    return shape
