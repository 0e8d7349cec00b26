"""Weights of a few bits each, packed into words."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype

from .. import _arguments
from .._call import autocast, call, graph_op
from .interface import ExpertWeight, PerExpert
from .plain import call_as, int64_counts, tensors_of


class PackedWeight(ExpertWeight):
    """For a class that holds these tensors, in a format of docs/quantization.md."""

    format: str
    words: Tensor
    scale_bits: Tensor
    zero_points: Tensor  # None in the formats that have none

    def multiply(self, rows: Tensor, counts: Tensor, bias: PerExpert | None, role: str) -> Tensor:
        packed = [self.words, self.scale_bits, self.zero_points]
        return quantized_matmul(rows, packed, int(self.format[-1]), counts, bias, role)

    def expand(self, dtype: Any) -> Tensor:
        return _expand([self.words, self.scale_bits, self.zero_points], self.format, dtype)


@graph_op
def _expand(packed: list[Tensor], format: str, dtype: Any) -> Tensor:
    name = convert_dtype(dtype).replace("uint16", "bfloat16")  # which Paddle names by its storage
    tensors = dict(zip(("words", "scale_bits", "zero_points"), packed, strict=True))
    return call("dequantize", **tensors, bits=int(format[-1]), dtype=name)[0]


@graph_op
def quantized_matmul(
    rows: Tensor, packed: list[Tensor], bits: int, counts: Tensor, bias: PerExpert | None, role: str
) -> Tensor:
    dtype = autocast.matmul_dtype(_arguments.tensor("rows", rows))
    if bias is not None:
        biases, listed = tensors_of(f"{role}_bias" if role else "bias", bias)
        bias = autocast.cast(paddle.stack(biases) if listed else biases[0], dtype)
    words, scale_bits, zero_points = packed
    return call_as(
        role,
        "quantized_matmul",
        rows=autocast.cast(rows, dtype),
        bias=bias,
        words=words,
        scale_bits=scale_bits,
        zero_points=zero_points,
        counts=int64_counts(counts),
        bits=bits,
    )
