"""What an operator's file in benchmarks/ops is written against."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from support import reference

OURS = "paddle_moe_ext"  # every contestant of ours starts with this, and must not fail
LIMIT, FILL, MATMUL = "memory limit", "fill", "one paddle.matmul"
DECODING, HOT_LOOP = "decoding", "hot-loop"  # models that are timed in a way of their own
# Grouped, and with our output cache off. The setting is process-wide and empties the cache, so a
# contestant with it cannot take turns with one without.
UNCACHED = "uncached"
PEER_TOLERANCE = 0.05  # some of them add in bfloat16


@dataclass(frozen=True)
class Workload:
    model: str
    tokens: int
    k: int
    hidden: int
    experts: int
    dtype: str
    indices: str = "grouped"  # by expert; or shuffled, dropped (25% of slots), row0, UNCACHED

    def __str__(self):
        return f"{self.model} S={self.tokens} {self.dtype} {self.indices}"

    def cut_to(self, elements):
        """Halves S until the rows of all slots have at most this many elements."""
        too_large = self.tokens > 1 and self.tokens * self.k * self.hidden > elements
        return replace(self, tokens=self.tokens // 2).cut_to(elements) if too_large else self

    def tiny(self):
        """For a rehearsal."""
        return replace(self, tokens=8, k=2, hidden=256, experts=4)


@dataclass(frozen=True)
class Work:
    """The least that one phase must do: bytes, and floating-point operations."""

    read: int = 0
    written: int = 0
    flops: int = 0

    def __add__(self, other):
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Work(*map(sum, pairs))


@dataclass
class Contestant:
    forward: Callable  # () -> y
    backward: Callable | None = None  # y -> a list of gradients
    case: "Case | None" = None  # whose answers and work apply; without one, it is only timed
    fetch: Callable | None = None  # (tensor, columns or None) -> NumPy array
    exact: bool = False  # must match bit for bit
    calls: int = 1  # that forward() and backward() each make

    def step(self):
        y = self.forward()
        return [y, *(self.backward(y) if self.backward else [])]

    def in_hot_loop(self, calls=500):
        """Forward alone, with everything in the cache: the cost of the call itself."""

        def forward():
            for _ in range(calls - 1):
                self.forward()
            return self.forward()

        return replace(self, forward=forward, backward=None, calls=calls)


class Case:
    """One workload of one operator.

    Each on_* method returns {name: function that makes a Contestant} for one command, with ours
    under OURS, or nothing to stay out of that command. A contestant may be another operator, with
    a Case of its own: any ratio that the docs quote is between contestants of one case.
    """

    threads = (1, 2)
    seconds_each = 0.6  # after which a slow contestant sits out the remaining rounds
    beside_limit = True  # whether reading and writing as many warm bytes is a contestant
    beside_fill = False  # and whether writing forward's bytes, without reading any, is one
    swept = False  # whether the GPU command tries other launch parameters on it

    def __init__(self, workload):
        self.workload = workload
        # Columns are independent, so a spread-out sample is checked, for every row.
        self.columns = np.unique(np.linspace(0, workload.hidden - 1, 48).astype(np.int64))

    def work(self):
        """{"forward": Work, "backward": Work}."""
        raise NotImplementedError

    def expected(self):
        """{name: array} at `columns`, for y and then for as many gradients as are checked."""
        raise NotImplementedError

    def wrong_results(self, contestant, results):
        """The names of those among y and the gradients that are wrong."""
        wrong = []
        for result, (name, expected) in zip(results, self.expected().items(), strict=False):
            actual = contestant.fetch(result, self.columns)
            if contestant.exact:
                reference.assert_same_bits(actual, expected)
            actual, expected = reference.widen(actual), reference.widen(expected)
            if not np.abs(actual - expected).max() <= PEER_TOLERANCE * np.abs(expected).max():
                wrong.append(name)
        return wrong

    def on_cpu(self):
        return {}

    def on_paddle_gpu(self):
        return {}

    def on_gpu(self, library):
        """`library` is a gpu_machine.TorchLibrary, a backend for support.kernel_calls."""
        return {}
