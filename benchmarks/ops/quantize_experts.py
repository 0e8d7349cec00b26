"""quantize_experts to 4 bits in groups of 128, on a stacked tensor."""

import numpy as np

from harness import case, tables
from harness.case import OURS, UNCACHED, Contestant, Work, Workload
from support import reference

LAYOUTS = PLAIN, TRANSPOSED = "[E, K, M]", "a view of [E, M, K]"

WORKLOADS = [
    Workload(layout, 1, 1, 1024, 64, dtype, UNCACHED)
    for dtype in ("float32", "bfloat16")
    for layout in LAYOUTS
]


class Case(case.Case):
    """The matrices are square. Each group spans the 16 levels exactly, so rounding keeps it."""

    beside_limit = False

    def __init__(self, workload):
        super().__init__(workload)
        self._matrix = np.random.default_rng(0).integers(-8, 8, (workload.hidden,) * 2) / 4
        self._matrix[0::128], self._matrix[1::128] = -8 / 4, 7 / 4

    def work(self):
        size = reference.storage_of(self.workload.dtype).itemsize
        return {"forward": Work(read=self.workload.experts * self._matrix.size * size)}

    def expected(self):
        return {"weight": self._matrix[:, self.columns]}

    def on_cpu(self):
        import paddle

        import paddle_moe_ext as ext

        transposed = self.workload.model == TRANSPOSED
        stored = reference.cast(self._matrix.T if transposed else self._matrix, self.workload.dtype)
        weight = paddle.to_tensor(np.tile(stored, (self.workload.experts, 1, 1)))
        weight = weight.transpose([0, 2, 1]) if transposed else weight

        def fetch(layer, columns):
            return layer.dequantize().numpy()[-1][:, columns]

        return {OURS: lambda: Contestant(lambda: ext.quantize_experts(weight), None, self, fetch)}


def figures(cases):
    def seconds(one):
        weights = one["experts"] * one["hidden"] ** 2
        return tables.number(one["results"][OURS]["forward"]["ms"] * 1e6 / weights)

    kinds = tables.grouped(cases, "dtype", "model")
    rows = [[dtype, layout, *map(seconds, own)] for (dtype, layout), own in kinds.items()]
    threads = [f"Threads: {count}" for count in dict.fromkeys(one["threads"] for one in cases)]
    return ["Seconds for a billion weights:", tables.table(["Source", "Layout", *threads], rows)]
