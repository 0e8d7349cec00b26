"""QuantizedExperts: rounding, state dicts and casts."""

import copy
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe_ext import QuantizedExperts, quantize_experts
from paddle_moe_ext.quantization._sources import each_expert
from support.quantized import Quantized
from support.quantized_layers import layer_of
from support.reference import FLOATS, assert_same_bits, cast, widen
from support.runners import needs_paddle_3, static_program, to_tensor

FIXTURE = Path(__file__).parents[1] / "fixtures" / "quantized-state-1"
each_width = pytest.mark.parametrize("bits", [4, 8])


def random(bits=4, shape=(3, 64, 16), group_size=32):
    return Quantized.random(np.random.default_rng(0), *shape, bits, group_size)


def assert_holds(layer, weight):
    assert_same_bits(layer.dequantize("float64").numpy(), weight.dequantize())


def holder(layer):
    return paddle.nn.LayerDict({"linear": paddle.nn.Linear(2, 2), "down": layer})


@each_width
@pytest.mark.parametrize("group_size", [8, 24, -1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_errs_by_at_most_half_a_step(device, bits, group_size, dtype):
    values = np.random.default_rng(0).normal(size=(2, 48, 7))
    values[0, :, 0], values[0, :, 1], values[0, :, 2] = 0, 3, -np.abs(values[0, :, 2])
    values[1, ::5] = 0
    weight = cast(values, dtype)
    layer = quantize_experts(to_tensor(weight, trainable=True), bits, group_size)
    assert (layer.shape, layer.bits, layer.parameters()) == ([2, 48, 7], bits, [])

    groups = widen(weight).astype(np.float64).reshape(2, -1, layer.group_size, 7)
    span = groups.max(2, keepdims=True, initial=0) - groups.min(2, keepdims=True, initial=0)
    restored = layer.dequantize().numpy().reshape(groups.shape)
    assert (abs(restored - groups) <= span / (2**bits - 1) * 0.5001).all()
    assert not restored[groups == 0].any()


@each_width
@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("held_in", ["its own dtype", "float64"])
def test_the_largest_values_stay_finite(bits, dtype, held_in):
    largest = float(ml_dtypes.finfo(dtype).max)
    ends = np.linspace(-1, 1, 41)
    values = np.zeros((1, 8, 2 * len(ends)))
    values[0, 0], values[0, 1] = np.repeat([largest, -largest], len(ends)), [*ends * largest] * 2
    values = widen(cast(values, dtype)).astype(np.float64)
    source = values if held_in == "float64" else to_tensor(cast(values, dtype))
    layer = quantize_experts(source, bits, 8)
    restored = widen(layer.dequantize(dtype).numpy()).astype(np.float64)
    step = layer.scale_bits.numpy().view(np.float32).astype(np.float64)
    assert np.isfinite(restored).all()
    assert (abs(layer.dequantize("float64").numpy() - values) <= step).all()


@pytest.mark.parametrize(("inner", "held"), [(704, 64), (2880, 64), (96, 32), (16, 16)])
def test_a_short_last_group_makes_smaller_groups(inner, held):
    weight = np.random.default_rng(0).normal(size=(2, inner, 3)).astype(np.float32)
    rebuilt = QuantizedExperts([2, inner, 3], 4, 128)
    rebuilt.set_state_dict(quantize_experts(weight, 4, 128).state_dict())
    assert rebuilt.group_size == held
    expected = quantize_experts(weight, 4, held).dequantize().numpy()
    assert_same_bits(rebuilt.dequantize().numpy(), expected)


def test_rounding_by_hand():
    weight = np.float32([-1, 0, 0.2, 0.3, 1.1, 2, 3.3, 6.5]).reshape(1, 8, 1)
    state = quantize_experts(weight, group_size=-1).state_dict()
    assert {name: tensor.numpy().ravel().tolist() for name, tensor in state.items()} == {
        "layout": [1, 1, 8, 1, 4, 8],
        "words": [0xF9643220 - 2**32],
        "scale_bits": [0x3F000000],
        "zero_points": [2],
    }


@each_width
def test_storage_with_groups_of_128(bits):
    tensors = QuantizedExperts([2, 256, 64], bits).state_dict().values()
    assert 8 * sum(tensor.numpy().nbytes for tensor in tensors) / (2 * 256 * 64) < bits + 0.32


def test_every_kind_of_source_gives_the_same_weights():
    weight = np.random.default_rng(0).normal(size=(3, 16, 5)).astype(np.float32)
    expected = quantize_experts(weight, 4, 8).dequantize().numpy()
    strided = to_tensor(weight.transpose(0, 2, 1).copy()).transpose([0, 2, 1])
    columns_first = weight.transpose(0, 2, 1).copy().transpose(0, 2, 1)
    spaced = weight.repeat(2, axis=2)
    views = strided, columns_first, spaced[..., ::2], to_tensor(spaced)[..., ::2]
    for source in (list(weight), tuple(map(to_tensor, weight)), iter(weight), *views):
        assert_same_bits(quantize_experts(source, 4, 8).dequantize().numpy(), expected)


def test_float_weights_are_never_all_in_memory():
    experts, shape = 64, (128, 256)
    tracemalloc.start()
    try:
        quantize_experts(np.ones(shape, np.float32) for _ in range(experts))
        from_generator = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        quantize_experts(paddle.ones([experts, *shape], "float32"))
        from_tensor = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(from_generator, from_tensor) < experts * np.prod(shape) * 4 / 4


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stacked_tensor_is_read_where_it_lies(transposed):
    """A slice's numpy() would copy all the experts, for each of them."""
    weight = paddle.ones([4, 8, 16], "float32")
    experts = each_expert("weight", weight.transpose([0, 2, 1]) if transposed else weight)
    addresses = [expert.array.ctypes.data - weight.data_ptr() for expert in experts]
    assert addresses == [0, 512, 1024, 1536]


ONES = np.ones((2, 16, 4), np.float32)


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (ONES, {"bits": 3}, ValueError, "bits must be 4 or 8, but is 3"),
        (ONES, {"bits": 4.0}, TypeError, "bits must be an int"),
        (ONES[:, :12], {}, ValueError, r"weight\[0\] has K = 12 rows.* multiple of 8 with 4 bits"),
        (ONES, {"group_size": 4}, ValueError, "positive multiple of 8 with 4 bits, but is 4"),
        (ONES, {"group_size": 0}, ValueError, "group_size must be -1 or"),
        (ONES[:, :12], {"group_size": -1}, ValueError, "K = 12 rows.* multiple of 8 with 4 bits"),
        (ONES[0], {}, ValueError, r"weight must have 3 dimensions.* \[16, 4\]"),
        ([ONES], {}, ValueError, r"weight\[0\] must have 2 dimensions"),
        ([ONES[0], ONES[0, :8]], {"group_size": 8}, ValueError, r"weight\[1\] has shape \[8, 4\]"),
        ([], {}, ValueError, "at least one expert"),
        (ONES[:, :, :0], {}, ValueError, "weight must not be empty"),
        (ONES.astype(np.int8), {"group_size": 8}, ValueError, "must be float16 or.* but is int8"),
        ([ONES[0], ONES[0] * np.nan], {"group_size": 8}, ValueError, r"weight\[1\] must be finite"),
        (ONES.astype(float) * 1e300, {"group_size": 8}, ValueError, "must be finite in float32"),
        (None, {}, TypeError, "weight must be a tensor, a NumPy array or a list"),
        ([None], {}, TypeError, r"weight\[0\] must be a paddle.Tensor"),
    ],
)
def test_rounding_refuses(weight, options, error, message):
    with pytest.raises(error, match=message):
        quantize_experts(weight, **options)


def test_the_constructor_refuses():
    with pytest.raises(ValueError, match=r"three positive sizes \[E, K, M\], but is \[2, 0, 4\]"):
        QuantizedExperts([2, 0, 4])
    with pytest.raises(ValueError, match=r"format must be one of .*, but is 'nf4'"):
        QuantizedExperts([2, 8, 4], format="nf4")
    with pytest.raises(ValueError, match="format 'fp8' has 8 bits, but bits is 4"):
        QuantizedExperts([2, 8, 4], 4, format="fp8")
    with static_program(), pytest.raises(RuntimeError, match="dynamic mode"):
        QuantizedExperts([1, 128, 4])


@pytest.mark.parametrize("shape", [[2**20, 2**23, 2**22], [2**31 - 8] * 3, [2**16, 2**19, 2**20]])
def test_an_impossible_size_is_a_memory_error(shape):
    with pytest.raises(MemoryError, match="no memory for int32 weights"):
        QuantizedExperts(shape)


@pytest.mark.parametrize("return_numpy", [False, True])
def test_state_dict_through_a_file(device, tmp_path, return_numpy):
    weight, path = random(), str(tmp_path / "model.pdparams")
    paddle.save(holder(layer_of(weight)).state_dict(), path)
    model = holder(QuantizedExperts([3, 64, 16], 4, 32))
    assert not model["down"].dequantize().numpy().any()
    assert model.set_state_dict(paddle.load(path, return_numpy=return_numpy)) == ([], [])
    assert_holds(model["down"], weight)


def test_the_stored_state_dict_still_loads():
    model = paddle.nn.LayerDict(
        {"int4": QuantizedExperts([2, 32, 8], 4, 16), "int8": QuantizedExperts([2, 32, 8], 8, -1)}
    )
    assert model.set_state_dict(paddle.load(str(FIXTURE / "state.pdparams"))) == ([], [])
    expected = np.load(FIXTURE / "weights.npz")
    for name, layer in model.items():
        assert_same_bits(layer.dequantize("float64").numpy(), expected[name])


def with_tensor(name, change):
    state = {key: value.numpy() for key, value in layer_of(random()).state_dict().items()}
    return state | {name: change(state[name])}


@pytest.mark.filterwarnings("ignore:Skip loading")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("make_state", "message"),
    [
        # The first has the very shapes that the layer's tensors have.
        (lambda: layer_of(random(8, (3, 32, 16), 16)).state_dict(), "layout .*bits=8.*bits=4"),
        (lambda: layer_of(random(group_size=16)).state_dict(), "layout .*group_size=16"),
        (lambda: layer_of(random(shape=(2, 64, 16))).state_dict(), "layout .*experts=2"),
        (lambda: with_tensor("layout", lambda a: a + (a == 1)), "layout .*tag=2.*tag=1"),
        (lambda: with_tensor("words", np.float32), "words is float32.* needs int32"),
        (lambda: with_tensor("scale_bits", lambda a: a | 0x7FC00000), "scale_bits must be finite"),
        (lambda: with_tensor("zero_points", lambda a: a | 16), "zero_points holds 31.* below 16"),
    ],
)
def test_loading_refuses(make_state, message, nested):
    layer = copy.deepcopy(QuantizedExperts([3, 64, 16], 4, 32))
    model, prefix = (paddle.nn.LayerDict({"down": layer}), "down.") if nested else (layer, "")
    with pytest.raises(ValueError, match=f"^{prefix}{message}"):
        model.set_state_dict({prefix + key: value for key, value in make_state().items()})
    assert not any(t.numpy().any() for t in (layer.words, layer.scale_bits, layer.zero_points))


def test_a_state_dict_without_hooks_saves_and_loads(tmp_path):
    weight, path = random(), str(tmp_path / "state.pdparams")
    state = paddle.nn.LayerDict({"down": layer_of(weight)}).state_dict(use_hook=False)
    paddle.save(state, path)
    for source in state, paddle.load(path):
        model = paddle.nn.LayerDict({"down": QuantizedExperts([3, 64, 16], 4, 32)})
        model.set_state_dict(source)
        assert_holds(model["down"], weight)


def test_loading_refuses_missing_and_short_tensors():
    layer = QuantizedExperts([3, 64, 16], 4, 32)
    with pytest.raises(ValueError, match=r"layout is missing.*\['qweight'\]"):
        layer.set_state_dict({"qweight": random().words})
    with pytest.raises(ValueError, match=r"words is int32 of shape \[2, 8, 16\].*\[3, 8, 16\]"):
        layer.set_state_dict(with_tensor("words", lambda a: a[:2]))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to(dtype="float16"),
        lambda model: model.to("cpu", "float64"),
        pytest.param(lambda model: model.astype("float16"), marks=needs_paddle_3),
        lambda model: model.bfloat16(),
        lambda model: model["down"].to(dtype="bfloat16"),
        lambda model: paddle.amp.decorate(model, level="O2", dtype="bfloat16"),
        lambda model: paddle.amp.decorate(model, level="O2", save_dtype="float16"),
    ],
)
def test_casts_do_no_damage(device, change):
    weight = random()
    model = copy.deepcopy(holder(layer_of(weight)))
    before = {key: value.numpy() for key, value in model["down"].state_dict().items()}
    change(model)
    assert_holds(model["down"], weight)
    state = model.state_dict()
    for key, value in before.items():
        np.testing.assert_array_equal(state[f"down.{key}"].numpy(), value, strict=True)
