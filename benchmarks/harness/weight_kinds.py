"""Random weights of every kind. The experts are copies of one matrix, each in its own memory."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from harness import shapes
from support.expert_reference import exact
from support.quantized import random_fp8, random_mxfp4


def _floats(dtype, experts, inner, columns, transposed=False):
    import paddle

    matrix = shapes.random_matrix(inner, columns, dtype, 1)
    stack = paddle.to_tensor(np.tile(matrix.T if transposed else matrix, (experts, 1, 1)))
    return stack.transpose([0, 2, 1]) if transposed else stack, exact(matrix)


def _integers(bits, experts, inner, columns):
    import paddle_moe_ext as ext

    matrix = shapes.random_matrix(inner, columns, "float32", 1)
    rounded = ext.quantize_experts([matrix], bits).dequantize().numpy()[0]
    return ext.quantize_experts([matrix] * experts, bits), rounded


def _published(draw, constructor, experts, inner, columns):
    import paddle_moe_ext as ext

    *parts, (matrix,) = draw(np.random.default_rng(0), 1, inner, columns)
    return getattr(ext.QuantizedExperts, constructor)(*([p[0]] * experts for p in parts)), matrix


class Kind(NamedTuple):
    make: Callable  # (E, K, M) -> the weight, and an expert's matrix in NumPy
    rows: str = "float32"  # the dtype of the rows that it is multiplied with


KINDS = {
    "float32": Kind(functools.partial(_floats, "float32")),
    "float32, transposed": Kind(functools.partial(_floats, "float32", transposed=True)),
    "bfloat16": Kind(functools.partial(_floats, "bfloat16")),
    "bfloat16, transposed": Kind(functools.partial(_floats, "bfloat16", transposed=True)),
    "bfloat16, rows too": Kind(functools.partial(_floats, "bfloat16"), "bfloat16"),
    "float16, rows too": Kind(functools.partial(_floats, "float16"), "float16"),
    "int8": Kind(functools.partial(_integers, 8)),
    "fp8": Kind(functools.partial(_published, random_fp8, "from_fp8")),
    "int4": Kind(functools.partial(_integers, 4)),
    "mxfp4": Kind(functools.partial(_published, random_mxfp4, "from_mxfp4")),
}
