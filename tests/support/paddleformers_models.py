"""Tiny, random paddleformers models."""

import importlib
import importlib.util
import sys
import types
from unittest import mock

import paddle

from support.tools import require

EXPERTS, LAYERS = 16, 2
BLOCKS = [f"model.layers.{layer}.mlp" for layer in range(LAYERS)]
# Six tokens with two choices each leave at least four experts idle.
TOKENS = [[3, 9, 27, 14], [21, 5, 8, 30]]
assert EXPERTS > 6 * 2

_COMMON = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "fuse_rms_norm": False,
    "use_cache": False,
    "pad_token_id": 0,
}
_QWEN = {"num_experts": EXPERTS, "shared_expert_intermediate_size": 8, "norm_topk_prob": True}
_GROUPED = {
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
# Module: the prefix of its classes, the model's class, and its options.
MODELS = {
    "qwen2_moe": ("Qwen2Moe", "ForCausalLMDeprecated", _QWEN),
    "qwen3_moe": ("Qwen3Moe", "ForCausalLMDeprecated", {**_QWEN, "head_dim": 8}),
    "qwen3_next": (
        "Qwen3Next",
        "ForCausalLM",
        {**_QWEN, "head_dim": 8, "layer_types": ["full_attention"] * LAYERS},
    ),
    "deepseek_v3": (
        "DeepseekV3",
        "ForCausalLM",
        {
            **_GROUPED,
            "q_lora_rank": 8,
            "kv_lora_rank": 8,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 4,
            "v_head_dim": 8,
            "rope_scaling": {"type": "yarn", "factor": 1.0},
        },
    ),
    "glm4_moe": ("Glm4Moe", "ForCausalLMDeprecated", {**_GROUPED, "head_dim": 8}),
    "gpt_oss": ("GptOss", "ForCausalLM", {"num_local_experts": EXPERTS, "head_dim": 8}),
}


def load(module):
    """Imports part of paddleformers, with stand-ins for two modules that need PaddleFleet."""
    require(importlib.util.find_spec("paddleformers"), "paddleformers (see docs/models.md)")
    for name in ("gpt_provider", "fused_a2a"):
        stub = types.ModuleType(f"paddleformers.transformers.{name}")
        stub.GPTModelProvider = type("GPTModelProvider", (), {"transform_rules": {}})
        stub.fused_combine = stub.fused_dispatch = mock.Mock(side_effect=NotImplementedError)
        sys.modules.setdefault(stub.__name__, stub)
    return importlib.import_module(f"paddleformers.{module}")


def make_config(name, **options):
    prefix, _, own = MODELS[name]
    module = load(f"transformers.{name}.configuration")
    return getattr(module, f"{prefix}Config")(**{**_COMMON, **own, **options})


def make_model(name, **options):
    prefix, suffix, _ = MODELS[name]
    paddle.seed(0)
    model = getattr(load(f"transformers.{name}.modeling"), prefix + suffix)(
        make_config(name, **options)
    )
    for parameter in model.parameters():  # the models' own initial values hide the experts
        parameter.set_value(paddle.randn(parameter.shape, parameter.dtype) * 0.5)
    return model


def run(model):
    tokens = paddle.to_tensor(TOKENS)
    return model(input_ids=tokens[:, :-1], labels=tokens[:, 1:], return_dict=True)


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
