"""paddleformers' own ERNIE-4.5 layers, unedited, against a dense layer while tokens are dropped."""

import importlib
import importlib.util
import sys
import types

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from build_support.toolchain import ROOT
from paddle_moe_ext import compat
from support.cases import random_floats
from support.dense_moe import assert_all_close, dense_moe, kept_experts, outputs_and_gradients
from support.dispatch_cases import DispatchCase
from support.dispatch_runner import check_outputs
from support.runners import needs_paddle_3, run_python, to_tensor
from support.tools import require

pytestmark = [needs_paddle_3, pytest.mark.filterwarnings("ignore:Current global rank")]

TOKENS, HIDDEN, EXPERTS, K, AUX_WEIGHT = 24, 16, 4, 2, 0.5
CAPACITY = TOKENS * K // EXPERTS  # what use_combine_before_a2a assumes; uneven routing overflows it


@pytest.fixture(autouse=True)
def paddleformers(monkeypatch):
    require(importlib.util.find_spec("paddleformers"), "paddleformers (see docs/ernie.md)")
    monkeypatch.setattr(load("nn.moe.utils"), "async_loader", None, raising=False)
    paddle.seed(0)


def load(module):
    return importlib.import_module(f"paddleformers.{module}")


def make_config(**options):
    config = load("transformers").Ernie4_5_MoeConfig(
        vocab_size=32,
        hidden_size=HIDDEN,
        intermediate_size=16,
        num_hidden_layers=3,
        num_key_value_heads=2,
        num_nextn_predict_layers=0,
        initializer_range=0.3,
        fuse_rms_norm=False,
        moe_num_experts=EXPERTS,
        moe_k=K,
        moe_intermediate_size=8,
        moe_capacity=[K] * 3,
        router_aux_loss_coef=AUX_WEIGHT,
        router_z_loss_coef=0,
        moe_orthogonal_loss_lambda=0,
        **options,
    )
    config.moe_group, config.moe_rank = (
        paddle.distributed.communication.group.Group(0, None, [0]),
        0,
    )
    return config


def dense_forward(layer, x, *_, **__):
    """What the layer should compute, from its parameters alone."""
    tokens = x.reshape([TOKENS, HIDDEN])
    logits = tokens @ layer.gate.weight
    probability = F.softmax(logits)
    bias = layer.moe_statics.e_score_correction_bias[0].numpy() if layer.moe_statics else 0
    y, dropped = dense_moe(tokens, probability, layer.experts, K, CAPACITY, bias, normalise=True)
    assert dropped > 0
    if layer.shared_experts is not None:
        y = y + layer.shared_experts(tokens)
    share = paddle.to_tensor(kept_experts(probability.numpy(), K, TOKENS).mean(0))
    router_loss = AUX_WEIGHT * EXPERTS * (probability.mean(0) * share).sum()
    return y.reshape(x.shape), None, router_loss.reshape([1]), logits


def trainable(layer):
    return [parameter for parameter in layer.parameters() if not parameter.stop_gradient]


def assert_matches_dense(layer):
    if layer.moe_statics:
        layer.moe_statics.e_score_correction_bias.set_value(np.float32([[0.1, 0, -0.1, 0]]))
    x = paddle.randn([2, TOKENS // 2, HIDDEN])
    x.stop_gradient = False
    inputs = [x, *trainable(layer)]
    expected = outputs_and_gradients(dense_forward(layer, x)[::2], inputs)
    with compat.enable():
        assert_all_close(outputs_and_gradients(layer(x)[::2], inputs), expected)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("mode", ["", "unpad"], ids=["padded", "unpadded"])
def test_sparse_block(mode, bias):
    config = make_config(moe_multimodal_dispatch_use_allgather=mode, moe_use_aux_free=bias)
    block = load("transformers.ernie4_5_moe.modeling").Ernie4_5_MoeSparseMoeBlock(config, 0)
    assert block.use_padding == (mode == "")
    assert_matches_dense(block)


def test_causal_lm(monkeypatch):
    modeling = load("transformers.ernie4_5_moe.modeling")
    model = modeling.Ernie4_5_MoeForCausalLM(make_config())
    tokens, labels = paddle.randint(3, 32, [2, 2, TOKENS // 2])

    def step():  # the model adds the router loss in backward
        out = model(tokens, labels=labels, return_dict=True)
        return outputs_and_gradients([out.loss, out.logits], trainable(model))

    with compat.enable():
        actual = step()
    monkeypatch.setattr(modeling.Ernie4_5_MoeSparseMoeBlock, "forward", dense_forward)
    assert_all_close(actual, step())


def make_experts():
    return paddle.nn.LayerList(
        paddle.nn.Sequential(paddle.nn.Linear(HIDDEN, HIDDEN), paddle.nn.Tanh())
        for _ in range(EXPERTS)
    )


def test_all_to_all_layer():
    config = make_config(moe_use_aux_free=False)
    gate = load("nn.moe.topk_gate").TopKGate(config, 0, config.moe_group)
    layer_class = load("nn.moe.moe_alltoall_layer").MOEAlltoAllLayer
    assert_matches_dense(layer_class(gate, make_experts(), 0, group=config.moe_group, k=K))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("combine_before", [False, True])
def test_pretraining_layer(monkeypatch, combine_before, bias):
    # It imports a module that CPU wheels lack, and reads self.config before setting it.
    monkeypatch.setitem(sys.modules, "paddle.incubate.fp8", types.SimpleNamespace(deep_gemm=None))
    moe_layer = load("cli.train.ernie_pretrain.models.moe.moe_layer")
    config = make_config(moe_use_aux_free=bias, use_combine_before_a2a=combine_before)
    for option in ("ep_comm_overlap", "fp8_fuse_node", "quant_before_a2a"):
        setattr(config, f"use_{option}", False)
    config.offline_quant_expert_weight = False
    monkeypatch.setattr(moe_layer.MOELayer, "config", config, raising=False)

    gate_class = load("cli.train.ernie_pretrain.models.moe.top2_gate").TopKGateFused
    statics = load("transformers.ernie4_5_moe.modeling").MoEStatics(config, 0) if bias else None
    gate = gate_class(config, 0, config.moe_group)
    assert_matches_dense(
        moe_layer.MOELayer(
            gate, make_experts(), 0, None, config.moe_group, k=K, moe_statics=statics
        )
    )


@pytest.mark.parametrize("with_bias", [False, True])
def test_fp8_dispatch_pylayer(monkeypatch, with_bias):
    """Tokens leave as FP8, and their gradient comes back in bfloat16."""
    monkeypatch.setitem(sys.modules, "paddle.incubate.fp8", types.SimpleNamespace(deep_gemm=None))
    layer = load("cli.train.ernie_pretrain.models.moe.moe_layer").Fp8MoeGateDispatchAndQuant
    rng = np.random.default_rng(0)
    x = random_floats(rng, (TOKENS, 256), "bfloat16")
    scores, bias = rng.random((TOKENS, EXPERTS), np.float32), np.float32([0.1, 0, -0.1, 0])
    arguments = x, scores, bias if with_bias else None, K, CAPACITY, True
    case = DispatchCase("", "gate_dispatch_and_quant", (*arguments, True))
    unquantised = DispatchCase("", "gate_dispatch", arguments)
    assert (case.expected.row < 0).any()
    dy, dw = map(to_tensor, unquantised.output_gradients())

    class Experts(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, rows):
            ctx.set_grad_in_dtype_consistent(False)
            return paddle.zeros([1])

        @staticmethod
        def backward(ctx, _):
            return dy

    inputs = [to_tensor(value, trainable=i < 2) for i, value in enumerate(arguments)]
    with compat.enable():
        rows, weights, *tables, extra = layer.apply(*inputs)
        check_outputs(case, [t.numpy() for t in (rows, extra["scale"], weights, *tables)])
        (Experts.apply(rows) + (weights * dw).sum()).backward()
    unquantised.check_gradients(inputs[0].grad.numpy(), inputs[1].grad.numpy())


@pytest.mark.slow
def test_training_example():
    assert "loss" in run_python(ROOT / "docs/examples/train_ernie.py", HF_HUB_OFFLINE="1")
