"""The GPU's quantised decoding kernel, beside its bfloat16 one."""

import copy
import functools
from dataclasses import replace

import numpy as np

from harness.case import OURS, Contestant, Work
from ops import moe_grouped_matmul
from ops.quantized_experts import EIGHT_BITS, GROUP_SIZE, UNQUANTIZED, packed_bytes
from support import matmul_calls, quantized_calls, reference
from support.quantized import Quantized

WORKLOADS = [workload for workload in moe_grouped_matmul.WORKLOADS if workload.dtype == "bfloat16"]


class _PackedOnce(Quantized):
    words = functools.cached_property(Quantized.words.fget)


@functools.lru_cache(maxsize=2)
def _weight(shape, bits):
    """Takes seconds, and a graph's rotating inputs are many copies of it."""
    return _PackedOnce.random(np.random.default_rng(0), *shape, bits, GROUP_SIZE)


class Case(moe_grouped_matmul.Case):
    bits = 4

    def work(self):
        return {"forward": Work(read=packed_bytes(super().work()["forward"].read, self.bits))}

    def kernel(self, library, bits=4):
        case = copy.copy(self)
        case.bits = bits
        weight = _weight(self.gate_up.shape, bits)
        first = np.flatnonzero(self.counts)[:1]  # the expert of row 0
        parts = {name: getattr(weight, name)[first] for name in ("values", "scales", "zeros")}
        expected = reference.widen(self.rows[:1]) @ replace(weight, **parts).dequantize()[0]
        case._sample = [0], {"y": expected}

        x, counts = map(library.upload, (self.rows, self.counts))
        y = library.empty((len(self.rows), self.gate_up.shape[2]), x.dtype)
        packed = quantized_calls.upload_weight(library, weight)
        forward = functools.partial(matmul_calls.grouped_matmul, library, x, packed, counts, y=y)
        return Contestant(forward, None, case, library.fetch)

    def on_gpu(self, library):
        return {
            OURS: functools.partial(self.kernel, library),
            EIGHT_BITS: functools.partial(self.kernel, library, 8),
            UNQUANTIZED: lambda: moe_grouped_matmul.Case(self.workload).kernel(library),
        }
