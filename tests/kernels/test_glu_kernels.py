"""The gated activations' kernels against NumPy."""

import numpy as np
import pytest

from support import glu_reference as reference
from support.backends import dtype_code
from support.expert_reference import assert_rounded_once, exact
from support.reference import FLOATS, assert_same_bits, cast

LARGEST = {"float16": 65504, "bfloat16": 3.38e38, "float32": 3.4e38, "float64": 1.7e308}
SWIGLU = {"kind": "silu", "alpha": 1.0, "limit": np.inf, "up_shift": 0.0, "interleaved": False}
GLUS = {kind: SWIGLU | {"kind": kind} for kind in reference.KINDS} | {
    "gpt-oss": SWIGLU | reference.GPT_OSS,
    "capped": SWIGLU | {"kind": "gelu", "limit": 2.0},
}


def run(driver, x, weight, dy, glu=SWIGLU, wanted=("dx", "dweight")):
    """Returns y, dx and dweight."""
    x, weight, dy = map(driver.upload, (x, weight, dy))
    sizes = {"rows": dy.shape[0], "width": dy.shape[1], "dtype": dtype_code(x)}
    inputs = {**sizes, "x": x, "weight": weight, "weight_dtype": dtype_code(weight)}
    inputs |= glu | {"kind": reference.KINDS.index(glu["kind"])}
    y = driver.empty(dy.shape, dy.dtype)
    dx = driver.empty(x.shape, x.dtype) if "dx" in wanted else None
    dweight = driver.empty(weight.shape, weight.dtype) if weight and "dweight" in wanted else None
    driver.call("GatedActivation", **inputs, y=y)
    driver.call("GatedActivationGrad", **inputs, dy=dy, dx=dx, dweight=dweight)
    return [driver.download(result) for result in (y, dx, dweight)]


def check(results, x, weight, dy, dtype, glu=SWIGLU):
    y, dx, dweight = results
    x, dy = exact(x), exact(dy)
    weight = 1 if weight is None else exact(weight)[:, None]
    value, by_gate, by_up = reference.glu(x, **glu)
    gate, up = reference.split(x, glu["interleaved"])
    # A rounded exponent costs as many roundings as it is large. Only SwiGLU's is exact, and in
    # float64 the reference's is not.
    exponent = reference.activation(np.minimum(gate, 0), glu["kind"], glu["alpha"])[2]
    steps = 8 + np.minimum(exponent, 750) * (dtype == "float64" if glu == SWIGLU else 2)
    assert_rounded_once(y, value * weight, abs(value * weight), steps)
    dgate, dup = reference.split(dx, glu["interleaved"])
    # The slope crosses 0 near a gate of -1, where only its absolute error is small.
    crossing = (abs(gate) < 3) * abs(up + glu["up_shift"])
    incoming = dy * weight
    assert_rounded_once(dgate, by_gate * incoming, (abs(by_gate) + crossing) * abs(incoming), steps)
    assert_rounded_once(dup, by_up * incoming, abs(by_up * incoming), steps)
    if dweight is not None:
        terms = value * dy
        assert_rounded_once(dweight, terms.sum(1), abs(terms * steps).sum(1), 2, summed_as=dtype)


def random_inputs(rows, width, dtype, weight_dtype):
    rng = np.random.default_rng([rows, width])
    x, dy = (cast(3 * rng.normal(size=(rows, n)), dtype) for n in (2 * width, width))
    return x, weight_dtype and cast(rng.normal(size=rows), weight_dtype), dy


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("glu", GLUS.values(), ids=GLUS)
def test_random_rows(driver, dtype, glu):
    for rows, width, weight_dtype, driver.skew in [
        (1, 1, dtype, 0),
        (5, 64, "float32", 0),
        (3, 77, None, 0),
        (2, 296, dtype, 0),
        (2, 40, "float32", 1),
        (0, 8, "float32", 0),
        (3, 0, "float32", 0),
    ]:
        inputs = random_inputs(rows, width, dtype, weight_dtype)
        check(run(driver, *inputs, glu), *inputs, dtype, glu)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("glu", GLUS.values(), ids=GLUS)
def test_gates_of_every_size(driver, dtype, glu):
    """Paddle's own silu has a NaN gradient from -89 down."""
    sizes = [*np.linspace(0, 110, 221), 709, 710, 746, *np.geomspace(1e-6, LARGEST[dtype], 32)]
    gate = np.array([sizes, np.negative(sizes)])
    x = np.stack([gate, 0.5 + 0 * gate], axis=2 if glu["interleaved"] else 1).reshape(2, -1)
    x, dy = cast(x, dtype), cast(1 + 0 * gate, dtype)
    results = run(driver, x, None, dy, glu)
    assert np.isfinite(exact(results[1])).all()
    with np.errstate(over="ignore"):
        check(results, x, None, dy, dtype, glu)


@pytest.mark.parametrize("kind", reference.KINDS)
def test_nan_stays_in_its_element(driver, kind):
    x, weight, dy = random_inputs(2, 40, "float32", "float32")
    x[0, 3] = np.nan
    y, dx, dweight = run(driver, x, weight, dy, GLUS[kind] | {"limit": 7.0})
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 3]]
    assert np.argwhere(np.isnan(dx)).tolist() == [[0, 3], [0, 43]]
    assert np.isnan(dweight).tolist() == [True, False]


def test_either_gradient_alone(driver):
    inputs = random_inputs(3, 72, "bfloat16", "float32")
    _, dx, dweight = run(driver, *inputs)
    assert_same_bits(run(driver, *inputs, wanted=["dx"])[1], dx)
    assert_same_bits(run(driver, *inputs, wanted=["dweight"])[2], dweight)


def test_rows_are_shared_among_threads(cpu):
    inputs = random_inputs(90, 768, "float32", "float32")
    check(run(cpu, *inputs), *inputs, "float32")
