"""paddleformers' own models, patched against unpatched."""

import copy
import pickle
import warnings

import numpy as np
import paddle
import pytest

from build_support.toolchain import ROOT
from paddle_moe_ext import compat
from paddle_moe_ext.compat import model_experts
from support.paddleformers_models import EXPERTS, LAYERS, MODELS, load, make_model
from support.runners import needs_paddle_3, run_python

pytestmark = needs_paddle_3

BLOCKS = [f"model.layers.{layer}.mlp" for layer in range(LAYERS)]
# Six tokens with two choices each leave at least four experts idle.
TOKENS = [[3, 9, 27, 14], [21, 5, 8, 30]]
assert EXPERTS > 6 * 2

each_model = pytest.mark.parametrize(
    ("name", "stacked"),
    [
        (name, stacked)
        for name in MODELS
        for stacked in (False, True)
        if stacked or name != "gpt_oss"
    ],
)


@pytest.fixture
def calls(monkeypatch):
    """Records each time that a block reaches the operators."""
    seen, real = [], model_experts.moe_experts
    monkeypatch.setattr(
        model_experts, "moe_experts", lambda *a, **k: seen.append(a) or real(*a, **k)
    )
    return seen


def run(model):
    tokens = paddle.to_tensor(TOKENS)
    return model(input_ids=tokens[:, :-1], labels=tokens[:, 1:], return_dict=True)


def training_step(model):
    """The loss and every gradient. Some models give idle experts None, and the package zeros."""
    model.train()
    model.clear_gradients(set_to_zero=False)
    loss = run(model).loss
    loss.backward()
    results = {"loss": loss.numpy()}
    for name, parameter in model.named_parameters():
        gradient = parameter.grad
        results[name] = np.zeros(parameter.shape) if gradient is None else gradient.numpy()
    return results


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        scale = np.abs(value).max()
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=5e-5 * scale, err_msg=name)


@each_model
def test_loss_and_every_gradient(name, stacked, calls):
    model = make_model(name, fd_fallback=stacked)
    expected = training_step(model)
    assert compat.patch_model(model) == BLOCKS
    assert_close(training_step(model), expected)
    assert len(calls) == LAYERS

    prefix = f"{BLOCKS[0]}.experts."
    down = [g for key, g in expected.items() if key.startswith(prefix) and "down_proj" in key]
    busy = [gradient.any() for gradient in (down[0] if stacked else down)]
    assert len(busy) == EXPERTS and any(busy) and not all(busy)


@each_model
@paddle.no_grad()
def test_evaluation(name, stacked, calls):
    model = make_model(name, fd_fallback=stacked)
    # In evaluation, GPT-OSS's own code gives each token the routing weights of others.
    model.train() if name == "gpt_oss" else model.eval()
    expected = {"logits": run(model).logits.numpy()}
    compat.patch_model(model)
    model.eval()
    assert_close({"logits": run(model).logits.numpy()}, expected)
    assert len(calls) == LAYERS


def test_gpt_oss_decodes_one_token_as_before():
    block = make_model("gpt_oss").model.layers[0].mlp
    block.eval()
    x = paddle.randn([1, 1, 16])
    expected = {"y": block(x)[0].numpy()}
    compat.patch_model(block)
    assert_close({"y": block(x)[0].numpy()}, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"hidden_act": "gelu"}),
        ("qwen3_moe", {"hidden_act": "gelu", "fd_fallback": True}),
        ("qwen3_moe", {"hidden_act": "gelu_tanh"}),
        ("qwen3_moe", {"hidden_act": "relu"}),
        ("qwen3_moe", {"hidden_act": "sigmoid"}),
        ("deepseek_v3", {"hidden_act": "gelu"}),
        ("deepseek_v3", {"hidden_act": "gelu", "fuse_swiglu": True}),
        ("glm4_moe", {"hidden_act": "gelu", "fuse_swiglu": True}),
    ],
)
def test_other_activations(name, options):
    model = make_model(name, **options)
    expected = training_step(model)
    assert compat.patch_model(model) == BLOCKS
    assert_close(training_step(model), expected)


def test_gpt_oss_clips_its_activations():
    model = make_model("gpt_oss")
    unclipped = training_step(model)["loss"]
    for layer in model.model.layers:
        layer.mlp.experts.limit = 0.5
    expected = training_step(model)
    assert abs(expected["loss"] - unclipped) > 1e-3
    compat.patch_model(model)
    assert_close(training_step(model), expected)


@each_model
def test_only_the_forward_changes_and_unpatching_restores_it(name, stacked, calls):
    model = make_model(name, fd_fallback=stacked)

    def snapshot():
        block = model.model.layers[0].mlp
        return dict(vars(block)), dict(vars(block.experts))

    def tensors():
        return [(key, id(t), t.data_ptr()) for key, t in model.state_dict().items()]

    attributes, state = snapshot(), tensors()
    assert compat.patch_model(model) == compat.patch_model(model) == BLOCKS
    assert tensors() == state
    assert compat.unpatch_model(model) == BLOCKS
    assert snapshot() == attributes
    assert compat.unpatch_model(model) == []
    run(model)
    assert not calls


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
def test_a_copy_of_a_patched_block_uses_its_own_weights(stacked, clone, calls):
    block = make_model("qwen3_moe", fd_fallback=stacked).model.layers[0].mlp
    assert compat.patch_model(block) == [""]
    duplicate, x = clone(block), paddle.randn([1, 3, 16])
    assert duplicate(x)[0].tolist() == block(x)[0].tolist() and len(calls) == 2
    for parameter in duplicate.experts.parameters():
        parameter.set_value(paddle.zeros_like(parameter))
    assert block(x)[0].numpy().all() and not duplicate(x)[0].numpy().any()


@pytest.mark.parametrize(
    ("name", "full_graph"), [("glm4_moe", True), ("gpt_oss", True), ("gpt_oss", False)]
)
def test_a_patched_block_becomes_a_graph(name, full_graph):
    block = make_model(name, hidden_act="gelu").model.layers[0].mlp
    x = paddle.randn([2, 3, 16])
    expected = {"y": block(x)[0].numpy()}
    compat.patch_model(block)
    assert_close({"y": paddle.jit.to_static(block, full_graph=full_graph)(x)[0].numpy()}, expected)


@pytest.mark.parametrize(
    ("name", "activation"), [("gpt_oss", "silu"), ("glm4_moe", "gelu"), ("glm4_moe", "tanh")]
)
def test_experts_in_bfloat16(name, activation):
    block = make_model(name, hidden_act=activation).model.layers[0].mlp
    compat.patch_model(block)
    ids = paddle.to_tensor([[0, 5], [5, 9], [2, 1]])
    x, weights = paddle.randn([3, 16]), paddle.rand([3, EXPERTS if name == "gpt_oss" else 2])
    expected = block.experts(x, ids, weights).numpy()
    block.experts.to(dtype="bfloat16")
    y = block.experts(x.astype("bfloat16"), ids, weights.astype("bfloat16"))
    assert y.dtype == paddle.bfloat16
    assert np.abs(y.astype("float32").numpy() - expected).max() < 2**-5 * np.abs(expected).max()


def test_the_stacked_weight_under_its_name_in_paddleformers_1_1():
    block = make_model("qwen3_moe", fd_fallback=True).model.layers[0].mlp
    x = paddle.randn([2, 3, 16])
    expected = {"y": block(x)[0].numpy()}
    block.experts.up_gate_proj = block.experts.gate_up_proj
    del block.experts.gate_up_proj
    compat.patch_model(block)
    assert_close({"y": block(x)[0].numpy()}, expected)


def adapt(block, **options):
    """Gives the experts paddleformers' LoRA, with random factors. Returns the adapted layers."""
    lora, options = load("peft.lora.lora_layers"), {"r": 2, "lora_alpha": 3, **options}
    if isinstance(block.experts, paddle.nn.LayerList):
        for expert in block.experts:
            for name, old in list(expert.named_children()):
                if isinstance(old, paddle.nn.Linear):
                    new = lora.LoRALinear(*old.weight.shape, bias_attr=False, **options)
                    new.weight.set_value(old.weight)
                    setattr(expert, name, new)
    else:
        block.experts = lora.LoRAMoeExperts(block.experts, **options)
    for name, parameter in block.named_parameters():
        if "lora" in name:
            parameter.set_value(paddle.randn(parameter.shape) * 0.5)
    return [layer for layer in block.sublayers() if hasattr(layer, "merged")]


@pytest.mark.parametrize(
    ("name", "stacked"), [("qwen3_moe", False), ("qwen3_moe", True), ("deepseek_v3", False)]
)
def test_lora_is_served_and_can_be_merged_or_disabled(name, stacked, calls):
    model = make_model(name, fd_fallback=stacked)
    plain = {"loss": run(model).loss.numpy()}
    adapted = adapt(model.model.layers[0].mlp)
    expected = training_step(model)
    assert any(value.any() for key, value in expected.items() if "lora_A" in key)
    assert compat.patch_model(model) == BLOCKS
    assert_close(training_step(model), expected)
    assert len(calls) == LAYERS

    for layer in adapted:
        layer.disable_lora = True
    assert_close({"loss": run(model).loss.numpy()}, plain)
    for layer in adapted:
        layer.disable_lora = False
        layer.merge()
    assert_close({"loss": run(model).loss.numpy()}, {"loss": expected["loss"]})


def test_stacked_experts_that_were_swapped_are_patched_again(calls):
    block = make_model("qwen3_moe", fd_fallback=True).model.layers[0].mlp
    compat.patch_model(block)
    adapt(block)
    assert compat.patch_model(block) == [""]
    block(paddle.randn([1, 3, 16]))
    assert len(calls) == 1


def add_lora(block):
    block.experts[3].down_proj = load("peft.lora.lora_layers").LoRALinear(
        8, 16, r=2, bias_attr=False
    )


def add_lora_with_dropout(block):
    adapt(block, lora_dropout=0.5)


def lack_fd_fallback(block):
    """As in paddleformers 1.0."""
    del block.fd_fallback


def wrap_linear(block):
    block.experts[3].down_proj = paddle.nn.Sequential(block.experts[3].down_proj)


def add_hook(block):
    block.experts[1].up_gate_proj.register_forward_post_hook(lambda _, __, output: 2 * output)


def replace_expert_forward(block):
    block.experts[1].forward = lambda x: x


def replace_linear_forward(block):
    block.experts[1].up_gate_proj.forward = lambda x: x


def mix_activations(block):
    block.experts[2].act_fn = paddle.nn.ReLU()


def add_bias(block):
    block.experts[2].down_proj = paddle.nn.Linear(8, 16)


def split_tensors(block):
    block.config = copy.deepcopy(block.config)
    block.config.tensor_model_parallel_size = 2


def spread_experts(block):
    block.experts.down_proj.is_distributed = True


def subclass(block):
    block.__class__ = type("Custom", (type(block),), {})


def flex_token(block):
    block.__class__ = load("transformers.deepseek_v3.modeling").DeepseekV3MoEFlexToken


@pytest.mark.parametrize(
    ("change", "stacked", "reason"),
    [
        (add_lora, False, "down_proj of expert 3 differs in its LoRA adapter"),
        (add_lora_with_dropout, False, "up_gate_proj of expert 0 has a LoRA adapter with dropout"),
        (lack_fd_fallback, False, "its loop over experts can be replaced only from"),
        (wrap_linear, False, "down_proj of expert 3 is a Sequential"),
        (add_hook, False, "up_gate_proj of expert 1 has forward hooks"),
        (replace_expert_forward, False, "the forward of expert 1 has been replaced"),
        (replace_linear_forward, False, "up_gate_proj of expert 1 has a replaced forward"),
        (mix_activations, False, "expert 2 has another activation"),
        (add_bias, False, "down_proj of expert 2 has a bias"),
        (split_tensors, False, "it uses tensor parallelism"),
        (spread_experts, True, "its experts are spread over ranks"),
        (subclass, False, "it is a Custom, a subclass"),
        (flex_token, False, "it uses expert parallelism"),
    ],
)
def test_a_block_that_cannot_be_served_is_left_alone(change, stacked, reason):
    model = make_model("qwen3_moe", fd_fallback=stacked)
    block = model.model.layers[0].mlp
    change(block)
    with pytest.warns(UserWarning, match=f"left {BLOCKS[0]} alone: {reason}"):
        assert compat.patch_model(model) == BLOCKS[1:]
    assert vars(block).get("fd_fallback", stacked) == stacked and "forward" not in vars(
        block.experts
    )


def test_an_adapter_that_comes_after_the_patch_is_not_skipped():
    model = make_model("qwen3_moe")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compat.patch_model(model)
    add_lora(model.model.layers[1].mlp)
    with pytest.raises(RuntimeError, match=r"LoRA adapter.*unpatch_model"):
        run(model)


def test_a_model_without_a_known_block_is_an_error():
    namesake = type("Qwen3MoeSparseMoeBlock", (paddle.nn.Layer,), {})()
    with pytest.raises(ValueError, match="Sequential has no MoE block"):
        compat.patch_model(paddle.nn.Sequential(paddle.nn.Linear(2, 2), namesake))
    with pytest.raises(TypeError, match=r"must be a paddle\.nn\.Layer, but is of type dict"):
        compat.patch_model({})


@pytest.mark.slow
def test_the_example_of_the_manual_runs_without_stand_ins():
    load("transformers")  # skips if there is no paddleformers
    example = (ROOT / "docs/models.md").read_text().split("```python")[1].split("```")[0]
    title, code = example.split("\n", 1)
    assert "paddleformers" in title
    assert code.rpartition("# ")[2] in run_python("-c", code, HF_HUB_OFFLINE="1")


@pytest.mark.slow
def test_the_package_does_not_import_paddleformers():
    code = "import sys, paddle_moe_ext.compat; assert 'paddleformers' not in sys.modules"
    run_python("-c", code)
