"""The expert block without a gradient, against NumPy."""

import numpy as np
import pytest

from support import block_calls, glu_reference, matmul_calls, quantized_calls
from support.expert_reference import ROUNDING, exact
from support.quantized_cases import random_weight
from support.reference import FLOATS, cast

EXPERTS, HIDDEN, INNER, K = 4, 72, 40, 2


def projection(driver, rng, kind, dtype, inner, columns):
    """The kernel's arguments, and the exact weights."""
    if kind in ("int4", "fp8"):
        weight = random_weight(rng, EXPERTS, inner, columns, kind, 8)
        return matmul_calls.weights(
            quantized_calls.upload_weight(driver, weight)
        ), weight.dequantize()
    weight = cast(rng.normal(size=(EXPERTS, inner, columns)) / inner**0.5, dtype)
    stored = weight.transpose(0, 2, 1) if kind == "transposed" else weight
    buffers = list(map(driver.upload, stored)) if kind == "list" else driver.upload(stored)
    return matmul_calls.weights(buffers, kind == "transposed"), exact(weight)


@pytest.mark.parametrize("dtype", FLOATS)
def test_against_numpy(driver, dtype):
    for tokens, first, second, extras, driver.skew in [
        (1, "stack", "stack", False, 0),
        (3, "transposed", "list", True, 1),
        (11, "int4", "transposed", True, 0),
        (2, "list", "fp8", False, 0),
        (0, "stack", "stack", True, 0),
    ]:
        rng = np.random.default_rng(tokens)
        gate_up, first_exact = projection(driver, rng, first, dtype, HIDDEN, 2 * INNER)
        down, second_exact = projection(driver, rng, second, dtype, INNER, HIDDEN)
        ids = rng.integers(-1, EXPERTS - 1, (tokens, K))
        weights = np.float32(rng.normal(size=(tokens, K)) * 2)
        shapes = [(tokens, HIDDEN), (EXPERTS, 2 * INNER), (EXPERTS, HIDDEN), (tokens, HIDDEN)]
        x, *optional = (cast(rng.normal(size=shape), dtype) for shape in shapes)
        glu = block_calls.SWIGLU | (glu_reference.GPT_OSS if extras else {})
        names = ["gate_up_bias", "down_bias", "addend"] * extras
        buffers = dict(zip(names, map(driver.upload, optional), strict=False))
        routed = map(driver.upload, (x, ids, weights))
        y = block_calls.expert_block(driver, *routed, gate_up, down, EXPERTS, glu, **buffers)

        first_bias, second_bias, expected = (exact(array) * extras for array in optional)
        for (token, slot), e in np.ndenumerate(ids):
            hidden = glu_reference.glu(exact(x[token]) @ first_exact[e] + first_bias[e], **glu)[0]
            output = hidden @ second_exact[e] + second_bias[e]
            expected[token] += weights[token, slot] * output * (e != -1)
        roundings = {"float32": 16, "float64": 32}.get(dtype, 4)
        bound = roundings * ROUNDING[dtype] * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(exact(driver.download(y)), expected, 0, bound, equal_nan=False)


def test_a_graph_captures_it_and_a_bad_id_spoils_only_its_token(cuda):
    rng = np.random.default_rng(0)
    gate_up, _ = projection(cuda, rng, "stack", "float32", HIDDEN, 2 * INNER)
    down, _ = projection(cuda, rng, "stack", "float32", INNER, HIDDEN)
    arrays = (
        np.ones((2, HIDDEN), np.float32),
        np.array([[0, 1], [2, 9]]),
        np.ones((2, K), np.float32),
    )
    routed, results = list(map(cuda.upload, arrays)), []
    launches = cuda.count_launches(
        lambda: results.append(block_calls.expert_block(cuda, *routed, gate_up, down, EXPERTS))
    )
    y = cuda.download(results[0])
    assert launches <= 7 and np.isfinite(y[0]).all() and np.isnan(y[1]).all()
