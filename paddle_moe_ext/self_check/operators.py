"""A case for each public operator, and for each of its paths."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_moe_ext as ext

from .._library import PADDLE_3
from .comparison import Case, Draw

S, K, H, E = 333, 3, 264, 8  # tokens, slots of each, hidden size, experts
CAPACITY = 100  # drops some slots
DECODING, TRAINING = 2, 90  # numbers of tokens for the experts
WIDTH, INNER = 128, 96  # their H and I

Rounded = functools.partial(Case, exact=False)
Product = functools.partial(Case, exact=False, multiplies=True)


def combine_inputs(d: Draw, tokens: int = S, k: int = K, hidden: int = H) -> list[Any]:
    rows = max(tokens * k, 1)
    weights = d.weights(tokens, k) * (d.weights(tokens, k) > 0.2)
    return [d.floats(rows, hidden), weights, d.index(tokens, k, rows)]


def _permutation(d: Draw) -> list[Any]:
    return [d.floats(2048 * 6, 256), d.rng.permutation(2048 * 6).reshape(2048, 6)]


def _routed(d: Draw) -> list[Any]:
    return [d.floats(S, H), d.index(S, K, E), d.weights(S, K)]


def _scored(d: Draw, *settings: Any, hidden: int = H) -> list[Any]:
    return [d.floats(S, hidden), d.weights(S, E), d.weights(E), K, CAPACITY, *settings]


def _partial(d: Draw, use_pad: bool) -> list[Any]:
    x, expert_id, weights = _routed(d)
    return [x, weights, expert_id, K, CAPACITY, E, use_pad, 2, 5, False]


def _permute(x: Tensor, expert_id: Tensor, weights: Tensor) -> Any:
    return ext.moe_permute(x, None, expert_id, weights, E, [], 16, override_buffer_size=S * K + 128)


def _there_and_back(x: Tensor, expert_id: Tensor, weights: Tensor) -> Any:
    rows, row_map, probs, _ = _permute(x, expert_id, weights)
    return ext.moe_unpermute(rows, row_map, expert_id, probs, S, E)


TOKEN_CASES = {
    "moe_combine_no_weight": Case(ext.moe_combine_no_weight, combine_inputs),
    "moe_combine_no_weight, many tokens": Case(
        ext.moe_combine_no_weight, _permutation, ["float32", "bfloat16"]
    ),
    "moe_combine_no_weight, one token": Case(
        ext.moe_combine_no_weight, lambda d: combine_inputs(d, tokens=1, k=8, hidden=7168)
    ),
    "moe_combine_no_weight, no token": Case(
        ext.moe_combine_no_weight, lambda d: combine_inputs(d, tokens=0)
    ),
    "moe_combine_no_weight, 40 slots, unaligned rows": Case(
        ext.moe_combine_no_weight, lambda d: combine_inputs(d, tokens=50, k=40, hidden=77)
    ),
    "moe_combine, with an addend": Case(
        lambda x, weights, index, addend: ext.moe_combine(x, weights, index, addend=addend),
        lambda d: [*combine_inputs(d), d.floats(S, H)],
        inexact_on_gpu=["gradient of input 1"],
    ),
    "moe_combine_grad": Case(
        ext.moe_combine_grad,
        lambda d: [*combine_inputs(d), d.floats(S, H)],
        inexact_on_gpu=["output 1"],
        backward=False,
    ),
    "moe_combine_grad, differentiated": Rounded(
        ext.moe_combine_grad, lambda d: [*combine_inputs(d), d.floats(S, H)]
    ),
    "moe_dispatch": Case(lambda x, ids, weights: ext.moe_dispatch(x, ids, E, weights), _routed),
    "moe_gate_dispatch, padded": Case(ext.moe_gate_dispatch, lambda d: _scored(d, True)),
    "moe_gate_dispatch, unpadded": Case(ext.moe_gate_dispatch, lambda d: _scored(d, False)),
    "moe_gate_dispatch_permute": Case(ext.moe_gate_dispatch_permute, lambda d: _scored(d, 2)),
    "moe_gate_dispatch_partial_nosoftmaxtopk, padded": Case(
        ext.moe_gate_dispatch_partial_nosoftmaxtopk, lambda d: _partial(d, True)
    ),
    "moe_gate_dispatch_partial_nosoftmaxtopk, unpadded": Case(
        ext.moe_gate_dispatch_partial_nosoftmaxtopk, lambda d: _partial(d, False)
    ),
    "moe_permute": Case(_permute, _routed),
    "moe_unpermute": Case(_there_and_back, _routed),
}
if PADDLE_3:  # Paddle 2 has no FP8
    TOKEN_CASES["moe_gate_dispatch_and_quant"] = Case(
        ext.moe_gate_dispatch_and_quant,
        lambda d: _scored(d, True, False, hidden=256),
        backward=False,
    )


def _grouped(d: Draw) -> list[Any]:
    """One expert is idle, and the last rows belong to none."""
    return [d.floats(100, 72), d.matrices(4, 72, 88), np.array([50, 0, 3, 40], np.int64)]


def block_inputs(d: Draw, tokens: int, kind: Callable[[Any], Any] = np.asarray) -> list[Any]:
    """The arguments of moe_experts. `kind` makes a weight of a stack of matrices."""
    routed = d.floats(tokens, WIDTH), d.index(tokens, K, E), d.weights(tokens, K)
    return [*routed, kind(d.matrices(E, WIDTH, 2 * INNER)), kind(d.matrices(E, INNER, WIDTH))]


def _blocks(
    title: str,
    inputs: Callable[[Draw, int], Any],
    block: Any = ext.moe_experts,
    composed: Collection[str] = (),
    **options: Any,
) -> dict[str, Case]:
    """Decoding and training take different kernels."""
    phases = {
        "decoding": Rounded(block, lambda d: inputs(d, DECODING), backward=False),
        "training": Product(block, lambda d: inputs(d, TRAINING)),
    }
    return {
        f"moe_experts, {title}, {phase}": replace(case, composed=phase in composed, **options)
        for phase, case in phases.items()
    }


def _of_kind(kind: Callable[[Any], Any]) -> Callable[[Draw, int], Any]:
    return functools.partial(block_inputs, kind=kind)


def _quantized(bits: int) -> Callable[[Any], Any]:
    return lambda matrices: ext.quantize_experts(paddle.to_tensor(matrices), bits, group_size=32)


def _with_biases(*inputs: Tensor) -> Tensor:
    return ext.moe_experts(*inputs[:5], gate_up_bias=inputs[5], down_bias=inputs[6])


EXPERT_CASES = {
    "moe_grouped_matmul": Product(ext.moe_grouped_matmul, _grouped),
    **_blocks("stacked weights", block_inputs),
    **_blocks("weights in lists", _of_kind(list)),
    **_blocks(
        "biases",
        lambda d, tokens: [*block_inputs(d, tokens), d.floats(E, 2 * INNER), d.floats(E, WIDTH)],
        _with_biases,
        composed=["training"],
    ),
    **_blocks("4 bits", _of_kind(_quantized(4))),
    **_blocks("8 bits", _of_kind(_quantized(8))),
    "QuantizedExperts.dequantize": Case(
        ext.QuantizedExperts.dequantize,
        lambda d: [_quantized(4)(d.matrices(2, 64, 72)), d.dtype],
        backward=False,
    ),
}
