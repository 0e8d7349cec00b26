"""Weights of a few bits each, packed into words."""

from typing import Any

from paddle import Tensor

from .. import _arguments
from .._call import autocast, call, graph_op
from .._paddle_private import name_of_dtype
from .interface import ExpertWeight, PerExpert
from .plain import call_as, given, int64_counts, stacked

_NAMES = "words", "scale_bits", "zero_points"


class PackedWeight(ExpertWeight):
    """For a class that holds these tensors, in a format of docs/quantization.md."""

    format: str
    words: Tensor
    scale_bits: Tensor
    zero_points: Tensor  # None in the formats that have none

    def multiply(self, rows: Tensor, counts: Tensor, bias: PerExpert | None, role: str) -> Tensor:
        return packed_matmul(rows, *self.stored(), counts, bias, role)

    def expand(self, dtype: Any) -> Tensor:
        return _unpack(*self.stored(), dtype)

    def stored(self) -> tuple[list[Tensor], str]:
        tensors, zero_points = [self.words, self.scale_bits], self.zero_points
        return [*tensors, zero_points] if given(zero_points) else tensors, self.format


@graph_op
def packed_matmul(
    rows: Tensor, packed: list[Tensor], format: str, counts: Tensor, bias: Any, role: str
) -> Tensor:
    dtype = autocast.matmul_dtype(_arguments.tensor("rows", rows))
    if bias is not None:
        bias = autocast.cast(stacked(bias, f"{role}_bias" if role else "bias"), dtype)
    return call_as(
        role,
        "packed_matmul",
        rows=autocast.cast(rows, dtype),
        bias=bias,
        counts=int64_counts(counts),
        format=format,
        **dict(zip(_NAMES, packed, strict=False)),
    )


@graph_op
def _unpack(packed: list[Tensor], format: str, dtype: Any) -> Tensor:
    name = name_of_dtype(dtype)
    return call("unpack", format=format, dtype=name, **dict(zip(_NAMES, packed, strict=False)))[0]
