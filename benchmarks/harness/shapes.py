"""The models' shapes, and random inputs of those shapes."""

import functools

import numpy as np

from harness.case import DECODING, HOT_LOOP, Workload
from support import reference
from support.dispatch_reference import choose_experts

# tokens, k, hidden, experts
MODELS = {
    "ERNIE-4.5-21B-A3B": (8192, 6, 2560, 64),
    "ERNIE-4.5-300B-A47B": (4096, 8, 8192, 64),
    "DeepSeek-V3": (4096, 8, 7168, 256),
    "Qwen3-30B-A3B": (8192, 8, 2048, 128),
    "Mixtral-8x7B": (8192, 2, 4096, 8),
}
HEADLINE = "ERNIE-4.5-21B-A3B"
DTYPES = ["bfloat16", "float32"]


def model_workloads(dtypes=DTYPES, models=MODELS, indices="grouped"):
    return [Workload(model, *MODELS[model], dtype, indices) for dtype in dtypes for model in models]


def decoding_workloads(dtypes=DTYPES):
    shape = MODELS["DeepSeek-V3"][1:]
    return [Workload(DECODING, tokens, *shape, d) for d in dtypes for tokens in (1, 16, 256)]


def hot_loop_workload():
    return Workload(HOT_LOOP, 1, *MODELS["DeepSeek-V3"][1:], "bfloat16")


def tiny_workload():
    """So small that the call is all of the cost."""
    return Workload(HOT_LOOP, 1, 2, 64, 4, "float32")


@functools.lru_cache(maxsize=2)
def _random_pool(dtype):
    return reference.cast(np.random.default_rng(0).random(2**22 + 15, np.float32) - 0.5, dtype)


@functools.lru_cache(maxsize=3)
def random_matrix(rows, hidden, dtype, seed=0):
    """Shared, so leave it unchanged. Repeats a long pool, as drawing numbers is slow."""
    return np.resize(_random_pool(dtype)[seed * 12346 :], rows * hidden).reshape(rows, hidden)


def random_probability(workload):
    return np.random.default_rng(0).random((workload.tokens, workload.experts), np.float32)


@functools.lru_cache(maxsize=1)
def random_routing(workload):
    """Each slot's expert and weight, and its row once the slots are sorted by expert."""
    expert_id, weight = choose_experts(random_probability(workload), None, workload.k)
    row = np.argsort(np.argsort(expert_id, axis=None, kind="stable"))
    return expert_id, weight, row.reshape(expert_id.shape).astype(np.int32)
