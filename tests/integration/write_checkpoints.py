"""Has transformers and auto-round write tiny checkpoints, for test_pretrained_peers.py.

    python tests/integration/write_checkpoints.py FOLDER

Each gets a subfolder, with an expected.npz: what transformers' block computes from it.
"""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

LAYER = 1
SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
ROUTED = {"moe_intermediate_size": 32, "n_routed_experts": 12, "first_k_dense_replace": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "olmoe": {"num_experts": 6, "hidden_act": "gelu"},
    "deepseek_v3": ROUTED | {"n_group": 4, "topk_group": 2, "q_lora_rank": 8, "kv_lora_rank": 8},
    "glm4_moe": ROUTED | {"n_shared_experts": 2, "norm_topk_prob": False},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 16},
    "granitemoe": {"num_local_experts": 6, "hidden_act": "gelu_pytorch_tanh"},
    "ernie4_5_moe": {"moe_num_experts": 6, "moe_intermediate_size": 32},
}
# The format, and the arguments of AutoRound. With groups of 128, K = 192 has a short last one.
AUTO_ROUND = {
    "gptq-4": ("auto_gptq", {"bits": 4, "group_size": 32, "sym": True}),
    "gptq-4-short-group": ("auto_gptq", {"bits": 4, "group_size": 128, "sym": False}),
    "gptq-8": ("auto_gptq", {"bits": 8, "group_size": -1, "sym": True}),
    "awq": ("auto_awq", {"bits": 4, "group_size": 32, "sym": False}),
    "compressed-4": ("llm_compressor", {"bits": 4, "group_size": 32, "sym": False}),
    "compressed-8": ("llm_compressor", {"bits": 8, "group_size": 32, "sym": True}),
}


def random_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **(SMALL | FAMILIES[family] | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in block_of(model).state_dict().items():
        if name.endswith("correction_bias"):  # positive, or transformers lets masked experts in
            tensor.uniform_(0, 0.3)
        else:  # large enough for GPT-OSS to clip
            tensor.normal_(0, 0.5 if "experts." in name else 0.1)
    return model


def numerals():
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(SMALL["vocab_size"])}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def block_of(model):
    layer = model.model.layers[LAYER]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def in_our_layout(tensors, family):
    """From the block's parameters, or their gradients, to the keys and shapes of MoE."""
    ours = {}
    for name, tensor in tensors.items():
        module, leaf = name.removesuffix(".weight").partition(".")[::2]
        if module in ("gate", "router"):
            ours["router.bias" if leaf == "bias" else "router.weight"] = tensor.t()
        elif module == "shared_expert_gate":
            ours["shared_gate"] = tensor.t()
        elif module.startswith("shared"):
            ours[f"shared_{leaf}"] = tensor.t()[None]
        else:
            key = {"input_linear": "gate_up", "output_linear": "down"}.get(module, leaf)
            ours[key.replace("_proj", "")] = tensor if family == "gpt_oss" else tensor.mT
    if "shared_up_proj" in ours:
        halves = [ours.pop("shared_gate_proj"), ours.pop("shared_up_proj")]
        ours["shared_gate_up"] = torch.cat(halves, 2)
        ours["shared_down"] = ours.pop("shared_down_proj")
    return ours


def record(folder, source=None, **options):
    """transformers reads `source`, by default the folder itself."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source or folder, experts_implementation="eager", output_loading_info=True, **options
    )
    assert not report["missing_keys"], report
    block, family = block_of(model).float(), model.config.model_type
    x, dy = torch.randn(2, 2, 20, model.config.hidden_size)
    y = block(x.requires_grad_())
    y = y[0] if isinstance(y, tuple) else y
    y.backward(dy)
    trained = {n: p for n, p in block.named_parameters() if p.grad is not None}
    results = {"x": x, "dy": dy, "y": y, "dx": x.grad} | in_our_layout(trained, family)
    gradients = in_our_layout({name: p.grad for name, p in trained.items()}, family)
    results |= {f"{key}.grad": gradient for key, gradient in gradients.items()}
    np.savez(folder / "expected.npz", **{key: t.detach().numpy() for key, t in results.items()})


def rewrite(source, target, tensors, quantization_config):
    config = json.loads((source / "config.json").read_text())
    config.pop("quantization_config", None)
    if quantization_config:
        config["quantization_config"] = quantization_config
    target.mkdir(exist_ok=True)
    (target / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, target / "model.safetensors", {"format": "pt"})


def write_families(root):
    (root / "defaults").mkdir()
    for family in FAMILIES:
        transformers.AutoConfig.for_model(family).to_json_file(root / f"defaults/{family}.json")
        model = random_model(family)
        model.save_pretrained(root / f"{family}-stacked", save_original_format=False)
        model.bfloat16().save_pretrained(root / family, max_shard_size="50KB")
        for folder in root / f"{family}-stacked", root / family:
            record(folder)


def write_whole_granite(folder):
    """For the example, with the logits after each of some tokens."""
    multipliers = {f"{name}_multiplier": 0.4 for name in ("embedding", "residual", "attention")}
    changes = {"num_attention_heads": 4, "logits_scaling": 6.0, "initializer_range": 0.3}
    model = random_model("granitemoe", tie_word_embeddings=True, **multipliers, **changes)
    model.bfloat16().save_pretrained(folder)
    numerals().save(str(folder / "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(SMALL["vocab_size"], (1, 9))
    np.savez(folder / "expected.npz", tokens=tokens[0], logits=model(tokens).logits[0].detach())


def write_fp8(folder):
    """The module imports triton, for GPU kernels that its quantiser and dequantiser do not use."""
    stubs = dict.fromkeys(["triton", "triton.language"], MagicMock())
    with patch.dict(sys.modules, stubs), patch("torch.compile"):
        module = importlib.import_module("transformers.integrations.finegrained_fp8")
    sys.modules[module.__name__] = module

    random_model("qwen3_moe", hidden_size=256, moe_intermediate_size=128).save_pretrained(folder)
    config = transformers.FineGrainedFP8Config()
    owner = SimpleNamespace(quantization_config=config)
    tensors = load_file(folder / "model.safetensors")
    expanded = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= module.Fp8Quantize(owner).convert({name: [tensors[name]]})
        parts = {"weight$": [tensors[name]], "weight_scale_inv": [tensors[f"{name}_scale_inv"]]}
        expanded |= module.Fp8Dequantize(owner).convert(parts, name)
    # Given the FP8 folder itself, transformers 5.3 leaves the experts' scales out on a CPU.
    rewrite(folder, in_float := folder.with_name("fp8-expanded"), expanded, None)
    rewrite(folder, folder, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    record(folder, in_float)


def write_mxfp4(folder):
    """transformers quantises to MXFP4 only on a GPU, so the codes are random."""
    random_model("gpt_oss").bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inner, columns = tensors.pop(name).shape
        groups = (experts, columns, inner // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(122, 126, groups, dtype=torch.uint8)
    rewrite(folder, folder, tensors, {"quant_method": "mxfp4"})
    record(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))


def expanded_by_its_writer(format, parts, bits, group_size, sym):
    """The float32 [M, K] of one matrix's tensors."""
    parts = {key: t.float() if t.is_floating_point() else t for key, t in parts.items()}
    if format == "auto_awq":
        from auto_round.export.export_to_awq.utils import dequantize_gemm

        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, group_size).T
    if format == "auto_gptq":
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        # It reads g_idx wrongly where M > K, and without g_idx needs whole groups.
        inner, columns = len(parts.pop("g_idx")), parts["qweight"].shape[1]
        padding = 0 if group_size == -1 else -inner % group_size
        parts["qweight"] = torch.nn.functional.pad(
            parts["qweight"], (0, 0, 0, padding * bits // 32)
        )
        linear = QuantLinear(bits, group_size, inner + padding, columns, False).float()
        linear.load_state_dict(parts)
        return linear(torch.eye(inner, inner + padding)).T
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(num_bits=bits, group_size=group_size, symmetric=sym)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return PackedQuantizationCompressor.decompress(parts, scheme)["weight"]


def write_with_auto_round(folder, format, options):
    """transformers needs GPU packages for these, so it gets the weights in float32."""
    from auto_round import AutoRound

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=numerals())
    model = random_model("qwen2_moe", hidden_size=128, moe_intermediate_size=192, num_experts=4)
    work = folder.with_name(f"{folder.name}-work")
    quantizer = AutoRound(
        model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **options
    )
    Path(quantizer.quantize_and_save(str(work), format=format)[1]).rename(folder)

    tensors = {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}
    for name in [name for name in tensors if name.endswith((".qweight", ".weight_packed"))]:
        stem = name.rpartition(".")[0] + "."
        keys = [key for key in tensors if key.startswith(stem) and not key.endswith(".bias")]
        parts = {key.removeprefix(stem): tensors.pop(key) for key in keys}
        tensors[stem + "weight"] = expanded_by_its_writer(format, parts, **options)
    rewrite(folder, work, tensors, None)
    return work


def main(root):
    torch.set_num_threads(1)
    write_families(root)
    write_whole_granite(root / "whole-granite")
    write_fp8(root / "fp8")
    write_mxfp4(root / "mxfp4")
    for name, (format, options) in AUTO_ROUND.items():
        in_float = write_with_auto_round(root / name, format, options)
        record(root / name, in_float, dtype=torch.float32)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
