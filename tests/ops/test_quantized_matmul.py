"""Quantised weights in moe_grouped_matmul and moe_experts."""

import itertools

import numpy as np
import paddle
import pytest

import paddle_moe_ext as ext
from support.quantized import Quantized
from support.quantized_cases import FEW_ROWS, MANY_ROWS, QuantizedCase
from support.quantized_layers import layer_of
from support.reference import FLOATS, assert_same_bits, cast
from support.runners import to_tensor


def check(case):
    x, _, bias, dy = case.arrays
    x = to_tensor(x, trainable=True)
    biases = [to_tensor(b, True) for b in (bias if case.listed else [bias])] if case.biased else []
    given = None if not biases else biases if case.listed else biases[0]
    y = ext.moe_grouped_matmul(x, layer_of(case.quantized), to_tensor(np.array(case.counts)), given)
    case.check(y.numpy())
    paddle.autograd.backward([y], [to_tensor(dy)])
    dbias = np.stack([b.grad.numpy() for b in biases]).reshape(bias.shape) if biases else None
    case.check_gradients(x.grad.numpy(), None, dbias)


@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_reference(path, dtype):
    for case in FEW_ROWS + MANY_ROWS:
        if case.dtype == dtype:
            print(case)
            check(case)


@pytest.mark.parametrize("dtype", FLOATS)
def test_dequantize(path, dtype):
    weight = Quantized.random(np.random.default_rng(0), 3, 48, 70, 4, 24)
    for spelling in (dtype, getattr(paddle, dtype)):
        restored = layer_of(weight).dequantize(spelling)
        assert restored.stop_gradient
        assert_same_bits(restored.numpy(), weight.dequantize(dtype))


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("widths", [w for w in itertools.product([None, 4, 8], repeat=2) if any(w)])
def test_a_hybrid_block_trains_like_its_dequantised_twin(device, widths, tokens):
    """Expert 3 is idle, and the shared expert is float."""
    rng = np.random.default_rng(0)
    expert_id = to_tensor(rng.integers(-1, 3, (tokens, 2)).clip([0, -1]))
    matrices = [np.float32(rng.normal(0, 0.2, shape)) for shape in [(4, 64, 64), (4, 32, 64)]]
    shapes = [(tokens, 64), (64, 2), (64, 64), (4, 64), (4, 64)]
    arrays = [np.float32(rng.normal(0, 0.5, shape)) for shape in shapes]

    def step(convert):
        leaves = x, router, shared, first, second = [to_tensor(a, True) for a in arrays]
        projections = []
        for matrix, bits in zip(matrices, widths, strict=True):
            if bits:
                projections.append(convert(ext.quantize_experts(matrix, bits, 16)))
            else:
                projections.append(to_tensor(matrix, True))
                leaves.append(projections[-1])
        weights = paddle.nn.functional.softmax(x @ router)
        y = ext.moe_experts(x, expert_id, weights, *projections, addend=x @ shared)
        biases = {"gate_up_bias": first, "down_bias": second}
        y = y + ext.moe_experts(x, expert_id, weights, *projections, **biases)
        y.square().sum().backward()
        return [y.numpy(), *(leaf.grad.numpy() for leaf in leaves)]

    ours, twins = step(lambda layer: layer), step(lambda layer: layer.dequantize())
    for actual, expected in zip(ours, twins, strict=True):
        assert expected.any()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * abs(expected).max())


CASE = QuantizedCase("float32", [2, 1], 16, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rows": np.ones((3, 8), np.float32)}, ValueError, r"\[2, 8, \?\], but has \[2, 16, 8\]"),
        ({"rows": np.ones((3, 16), np.int32)}, ValueError, "rows must have dtype float16"),
        ({"rows": None}, TypeError, "rows must be a paddle.Tensor"),
        ({"counts": np.array([1, 1, 1])}, ValueError, r"weight must have shape \[E, K, M\] = \[3,"),
        ({"counts": np.array([2, 2])}, ValueError, "more than the 3 rows"),
        ({"counts": np.array([2, -1])}, ValueError, r"counts\[1\] is -1"),
        ({"bias": np.ones((2, 4), np.float32)}, ValueError, r"bias must have shape \[E, M\]"),
        ({"bias": cast(np.ones((2, 8)), "float16")}, ValueError, "bias must have dtype float32"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"rows": CASE.arrays[0], "counts": np.array(CASE.counts)} | changes
    tensors = {name: to_tensor(value) for name, value in arguments.items()}
    with pytest.raises(error, match=message):
        ext.moe_grouped_matmul(weight=layer_of(CASE.quantized), **tensors)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("format", "int2", "format must be"),
        ("format", "fp8", "has no zero_points"),
        ("words", np.zeros((2, 3, 8), np.int32), "2 groups of scale_bits must evenly divide the 3"),
        ("words", np.zeros((2, 2, 8), np.float32), "words must have dtype int32"),
        ("scale_bits", np.zeros((2, 2, 4), np.int32), "scale_bits must have shape"),
        ("zero_points", np.zeros((1, 2, 8), np.uint8), "zero_points must have shape"),
    ],
)
def test_a_layer_whose_parts_were_replaced_is_never_misread(name, value, message):
    layer = layer_of(CASE.quantized)
    setattr(layer, name, to_tensor(value))
    with pytest.raises(ValueError, match=message):
        layer.dequantize()
    with pytest.raises(ValueError, match=message):
        ext.moe_grouped_matmul(to_tensor(CASE.arrays[0]), layer, paddle.to_tensor(CASE.counts))


def test_dequantize_takes_only_float_dtypes():
    with pytest.raises(ValueError, match=r"must have dtype float16.* but has int32"):
        layer_of(CASE.quantized).dequantize("int32")
