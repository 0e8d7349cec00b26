"""The MoE layer."""

import copy
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_initialize
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import paddle_moe_ext as ext
from paddle_moe_ext.weights import SideBySideLayer
from support import runners
from support.conformance import assert_match, gradients_of
from support.moe_twin import EVERYTHING, make_layer, twin

LOSSES = {"balance_loss": 0.1, "z_loss": 0.01}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def batch(*shape):
    rng = np.random.default_rng(shape)
    x = paddle.to_tensor(rng.normal(size=(*shape, 8)), "float32", stop_gradient=False)
    return x, paddle.to_tensor(np.arange(np.prod(shape)).reshape(shape) % 4 != 1)


def step(layer, forward, x, mask):
    """The outputs and the gradients."""
    layer.clear_gradients()
    x.clear_gradient()
    y, loss, counts = forward(x, mask)
    ((y * y).mean() + loss).backward()
    return [y.numpy(), loss.numpy(), np.array(counts), *gradients_of([x, *layer.parameters()])]


def serve(prefix, x, mask):
    return runners.predict(prefix, {"x": x.numpy(), "mask": mask.numpy()}, has_scalars=True)


def test_matches_its_twin(device):
    layer, inputs = make_layer(**LOSSES), batch(13)
    expected = step(layer, lambda *inputs: twin(layer, *inputs), *inputs)
    assert all(array.any() for array in expected)
    assert_match(step(layer, layer, *inputs), expected)
    with paddle.no_grad():
        assert_match([tensor.numpy() for tensor in layer(*inputs)], expected[:3])


def test_masked_tokens_may_hold_anything(device):
    layer, (x, mask) = make_layer(**LOSSES), batch(2, 5)
    expected = step(layer, layer, x, mask)
    assert not expected[0][~mask.numpy()].any()
    spoiled = runners.to_tensor(np.where(mask.numpy()[..., None], x.numpy(), np.nan), True)
    assert_match(step(layer, layer, spoiled, mask), expected, precision=0)


def train(layer, forward):
    optimizer, results = paddle.optimizer.SGD(0.05, parameters=layer.parameters()), []
    for _ in range(3):
        results += step(layer, forward, *batch(2, 6))
        optimizer.step()
        layer.rebalance(paddle.to_tensor(results[-len(layer.parameters()) - 2]), rate=0.1)
    return results


@pytest.mark.parametrize("mode", ["recompute", "reentrant", "sot", "full_graph"])
def test_trains_alike_in_every_mode(device, mode):
    options = LOSSES | {"activation": ext.GLU("gelu_tanh", limit=2)}
    plain, layer = make_layer(**options), make_layer(**options)
    if mode in ("sot", "full_graph"):
        runners.OpcodeExecutorCache().clear()
        forward = paddle.jit.to_static(layer, full_graph=mode == "full_graph")
    else:

        def forward(*inputs):
            reentrant = mode == "reentrant"
            return recompute(layer, *inputs, use_reentrant=reentrant, preserve_rng_state=False)

    with runners.strict_mode_guard(runners.PADDLE_3):
        assert_match(train(layer, forward), train(plain, plain))
    if mode == "sot" and runners.PADDLE_3:
        assert runners.OpcodeExecutorCache().translate_count == 1


@pytest.mark.parametrize("masked", [False, True])
def test_exports_and_serves_any_size(tmp_path, masked):
    layer, prefix = make_layer(**LOSSES), str(tmp_path / "model")
    layer.eval()
    specs = [InputSpec([None, None, 8], "float32", "x"), InputSpec([None, None], "bool", "mask")]
    paddle.jit.save(copy.deepcopy(layer), prefix, specs[: 1 + masked])
    for x, mask in (batch(1, 1), batch(3, 7)):
        expected = [tensor.numpy() for tensor in layer(x, mask if masked else None)]
        assert_match(serve(prefix, x, mask), expected)


@runners.needs_paddle_3
@pytest.mark.parametrize("mode", ["dygraph", "recompute", "full_graph"])
@pytest.mark.parametrize("trainable", [False, True])
def test_no_tokens_give_gradients_of_zeros(mode, trainable):
    layer, x = make_layer(**LOSSES), runners.to_tensor(np.zeros((2, 0, 8), np.float32), trainable)
    if mode == "full_graph":
        paddle.jit.to_static(layer, full_graph=True)
    options = {"use_reentrant": False, "preserve_rng_state": False}
    y, loss, _ = recompute(layer, x, **options) if mode == "recompute" else layer(x)
    (y.sum() + loss).backward()
    assert y.shape == x.shape and not any(p.grad.numpy().any() for p in layer.parameters())


@pytest.mark.parametrize("logits", [[20, 25, 30, 40], [-200, -150, -120, -110]])
def test_scores_that_saturate_do_not_tie(device, logits):
    layer = ext.MoE(1, 1, 4, 2, score="sigmoid")
    layer.router.weight.set_value(np.float32([logits]))
    assert layer(paddle.ones([1, 1]))[2].tolist() == [0, 0, 1, 1]


def test_rebalancing_evens_out_the_load(device):
    layer, (x, _) = make_layer(num_groups=1, kept_groups=1), batch(256)
    layer.router.choice_bias.set_value(np.linspace(0, 0.5, 8, dtype=np.float32))
    before = layer(x)[2]
    for _ in range(60):
        layer.rebalance(layer(x)[2], rate=0.01)
    assert layer(x)[2].numpy().std() < before.numpy().std() / 5


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.to(dtype="bfloat16"),
        lambda model: amp_initialize([model], "bfloat16", None),  # amp.decorate, on a GPU
    ],
    ids=["to", "amp"],
)
def test_no_cast_lowers_the_bias(cast):
    model = paddle.nn.Sequential(layer := make_layer())
    layer.router.choice_bias.set_value(np.full(8, 0.5, np.float32))
    cast(model)
    layer.rebalance(paddle.to_tensor([0, 2, 1, 1, 1, 1, 1, 1]))
    expected = np.float32(0.5) + np.float32([0.001, -0.001, 0, 0, 0, 0, 0, 0])
    np.testing.assert_array_equal(layer.router.choice_bias.numpy(), expected, strict=True)
    rebuilt = make_layer(dtype="bfloat16")
    assert rebuilt.set_state_dict(layer.state_dict()) == ([], [])


@pytest.mark.parametrize(
    "dtype, precision", [("bfloat16", 2**-5), ("float16", 2**-8), ("float64", 2**-18)]
)
def test_other_dtypes(device, dtype, precision):
    layer, (x, mask) = make_layer(dtype=dtype, **LOSSES), batch(9)
    wide = make_layer(**LOSSES)
    wide.set_state_dict({key: t.astype("float32") for key, t in layer.state_dict().items()})

    def forward(x, mask):
        y, loss, counts = layer(x.astype(dtype), mask)
        assert y.dtype == layer.down.dtype
        return y.astype("float32"), loss.astype("float32"), counts

    x = runners.to_tensor(x.astype(dtype).astype("float32").numpy(), True)
    assert_match(step(layer, forward, x, mask)[:4], step(wide, wide, x, mask)[:4], precision)


def test_any_kind_of_weight_can_take_the_place_of_another(device):
    layer, inputs = make_layer(inner=8), batch(7)
    quantized = ext.quantize_experts(layer.down, bits=8, group_size=8)
    layer.down = quantized.dequantize()
    assert "down" in dict(layer.named_parameters())
    expected = step(layer, layer, *inputs)[:4]
    layer.down = ext.LoRAExperts(quantized, 2)
    layer.gate_up = layer.gate_up.detach().unbind()
    assert_match(step(layer, layer, *inputs)[:4], expected)
    assert {"down.a", "down.base.words", "gate_up.7"} < layer.state_dict().keys()
    assert layer.down.b.grad.numpy().any() and layer.gate_up[0].grad is not None
    assert_match(step(copied := copy.deepcopy(layer), copied, *inputs)[:4], expected)


@pytest.mark.parametrize("listed", [False, True])
def test_a_transposed_view_stays_one_on_paddle_3(tmp_path, listed):
    layer, (x, mask) = make_layer(), batch(7)
    expected = step(layer, layer, x, mask)[0], layer.down.grad.numpy().transpose(0, 2, 1)
    stored = runners.to_tensor(layer.down.numpy().transpose(0, 2, 1).copy(), True)
    layer.down = [m.T for m in stored.unbind()] if listed else stored.transpose([0, 2, 1])
    assert_match(step(layer, layer, x, mask)[:1], expected[:1])
    if runners.PADDLE_3:
        assert_match([stored.grad.numpy()], expected[1:])
        assert layer.state_dict()["down.0" if listed else "down"].data_ptr() == stored.data_ptr()
    specs = [InputSpec([None, 8], "float32", "x"), InputSpec([None], "bool", "mask")]
    paddle.jit.save(layer, prefix := str(tmp_path / "model"), specs)
    assert_match(serve(prefix, x, mask)[:1], expected[:1])


def test_weights_side_by_side_are_trained_and_saved():
    layer, inputs = make_layer(), batch(7)
    expected, (gate, up) = step(layer, layer, *inputs)[:4], np.split(layer.gate_up.numpy(), 2, 2)
    layer.gate_up = SideBySideLayer(paddle.to_tensor(gate), [paddle.to_tensor(m) for m in up])
    assert_match(step(layer, layer, *inputs)[:4], expected)
    assert {"gate_up.gate", "gate_up.up.7"} < dict(layer.named_parameters()).keys()
    with pytest.raises(ValueError, match="gate and up must have one shape"):
        SideBySideLayer(paddle.ones([2, 3, 2]), paddle.ones([2, 3, 6]))


def test_given_weights_are_neither_copied_nor_drawn():
    gate_up = paddle.ones([2, 8, 12]).astype("bfloat16")
    down = ext.quantize_experts(paddle.ones([2, 8, 8]), group_size=8)
    with pytest.raises(ValueError, match=r"down must have shape \[2, 6, 8\], but has \[2, 8, 8\]"):
        ext.MoE(8, 6, 2, 1, gate_up=gate_up, down=down)
    paddle.seed(0)
    layer, after = (
        ext.MoE(8, 6, 2, 1, gate_up=gate_up, down=paddle.ones([2, 6, 8])),
        paddle.rand([4]),
    )
    assert layer.gate_up.data_ptr() == gate_up.data_ptr() and gate_up.stop_gradient
    layer(batch(3)[0])[0].sum().backward()
    assert layer.gate_up.grad.dtype == paddle.bfloat16
    paddle.seed(0)
    paddle.randn([8, 2])  # the router
    assert after.tolist() == paddle.rand([4]).tolist()


def with_every_kind_of_weight():
    layer = ext.MoE(**EVERYTHING | {"inner": 8})
    layer.gate_up = SideBySideLayer(paddle.randn([8, 8, 8]), paddle.randn([8, 8, 8]).unbind())
    layer.down = ext.LoRAExperts(ext.quantize_experts(layer.down, group_size=8), 2)
    layer.shared_gate_up = ext.LoRAExperts(layer.shared_gate_up, 2)
    layer.shared_down = ext.LoRAExperts(layer.shared_down.unbind(), 2)
    return layer


@pytest.mark.parametrize(
    "fixture, build",
    [
        ("layer-state-1", lambda: ext.MoE(**EVERYTHING)),
        ("kinds-state-1", with_every_kind_of_weight),
    ],
)
def test_the_stored_state_dict_still_loads(fixture, build):
    layer, stored = build(), np.load(FIXTURES / fixture / "outputs.npz")
    assert layer.set_state_dict(paddle.load(str(FIXTURES / fixture / "state.pdparams"))) == ([], [])
    y, _, counts = layer(paddle.to_tensor(stored["x"]))
    assert_match([y.numpy(), counts.numpy()], [stored["y"], stored["counts"]])


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"hidden": 0}, ValueError, "hidden must be at least 1"),
        ({"inner": 1.5}, TypeError, "inner must be an int"),
        ({"k": 5}, ValueError, "k must be at most the experts in kept_groups"),
        ({"score": "relu"}, ValueError, "score must be"),
        ({"shared_inner": 0}, ValueError, "need shared_inner"),
        ({"activation": "gelu"}, TypeError, "activation must be a GLU"),
        ({"group": [0, 1]}, TypeError, "group must be a paddle.distributed group"),
        ({"z_loss": float("nan")}, ValueError, "z_loss must be finite"),
        ({"dtype": "int32"}, ValueError, "dtype must be a float"),
    ],
)
def test_the_constructor_refuses(options, error, message):
    with pytest.raises(error, match=message):
        make_layer(**options)


def test_calls_refuse():
    layer, (x, mask) = make_layer(), batch(4)
    for message, function, *arguments in [
        (r"x must have shape \[..., 8\]", layer, x[:, :7]),
        ("x must be floats", layer, x.astype("int32")),
        ("mask must have shape", layer, x, mask[:3]),
        ("mask must have dtype bool", layer, x, mask.astype("int64")),
        (r"counts must have shape \[8\]", layer.rebalance, paddle.zeros([1])),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
