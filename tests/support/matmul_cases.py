"""Seeded inputs for the grouped matmul, shared by the op tests and the kernel tests."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from support import expert_reference as reference
from support.expert_reference import exact
from support.reference import FLOATS, cast, widen


@dataclass
class MatmulCase:
    dtype: str
    counts: list
    inner: int
    columns: int
    spare_rows: int = 0  # past the last group; they hold NaN
    biased: bool = False
    listed: bool = False  # whether to pass weights and biases as lists
    transposed: bool = False  # whether the weights lie in memory as [E, M, K]
    weight_dtype: str | None = None  # if it is not that of the rows

    def __str__(self):
        flags = "-bias" * self.biased + "-list" * self.listed + "-T" * self.transposed
        flags += f"-{self.weight_dtype}" if self.weight_dtype else ""
        rows = f"{sum(self.counts)}+{self.spare_rows}"
        return f"{self.dtype}-E{len(self.counts)}-N{rows}-K{self.inner}-M{self.columns}{flags}"

    @functools.cached_property
    def arrays(self):
        """x, weight, bias and dy."""
        rng = np.random.default_rng([self.inner, self.columns, *self.counts])
        used, experts = sum(self.counts), len(self.counts)
        x, dy = (rng.normal(size=(used + self.spare_rows, n)) for n in (self.inner, self.columns))
        x[used:] = dy[used:] = np.nan
        weight = rng.normal(size=(experts, self.inner, self.columns))
        bias = rng.normal(size=(experts, self.columns))
        weight[np.equal(self.counts, 0)] = bias[np.equal(self.counts, 0)] = np.nan  # never read
        x, bias, dy = (cast(array, self.dtype) for array in (x, bias, dy))
        return x, cast(weight, self.weight_dtype or self.dtype), bias if self.biased else None, dy

    def turned(self, weight):
        """From [E, K, M] to how the weights lie in memory, or back."""
        return np.ascontiguousarray(weight.transpose(0, 2, 1)) if self.transposed else weight

    def check(self, y):
        x, weight, bias, _ = map(exact, self.arrays)
        expected = reference.grouped_matmul(x, weight, self.counts, bias)
        magnitude = reference.grouped_matmul(
            abs(x), abs(weight), self.counts, abs(bias) if self.biased else None
        )
        reference.assert_rounded_once(y, expected, magnitude, _steps(self.inner))
        assert not widen(y)[sum(self.counts) :].any()

    def check_gradients(self, dx, dweight, dbias=None):
        x, weight, _, dy = map(exact, self.arrays)
        expected = reference.grouped_matmul_gradients(x, weight, self.counts, dy)
        magnitudes = reference.grouped_matmul_gradients(abs(x), abs(weight), self.counts, abs(dy))
        terms = [self.columns, *[max(self.counts, default=0)] * 2]
        for actual, *others, count in zip(
            (dx, dweight, dbias), expected, magnitudes, terms, strict=True
        ):
            if actual is not None:
                reference.assert_rounded_once(actual, *others, _steps(count))


def _steps(terms):
    """Roundings of random terms add up like a random walk."""
    return 2 + terms**0.5


def _cases(shapes):
    for number, (counts, inner, columns, spare_rows) in enumerate(shapes):
        for turn, dtype in enumerate(FLOATS, number):
            listed = turn % 4 > 1 and len(counts) > 0
            case = MatmulCase(dtype, counts, inner, columns, spare_rows, turn % 2 == 0, listed)
            yield case
            yield replace(case, transposed=True, biased=turn % 3 == 0)
            if dtype == "float32":
                for transposed in (False, True):
                    narrow = FLOATS[(number + transposed) % 2]
                    yield replace(case, transposed=transposed, weight_dtype=narrow)


# As in decoding. Sizes fall on and beside the vector widths and the depth of the streaming loop.
FEW_ROWS = list(
    _cases(
        [
            ([1], 1, 1, 0),
            ([0, 1, 0, 1], 64, 128, 0),
            ([2, 0, 3, 1], 19, 45, 2),
            ([16, 5], 9, 200, 1),
            ([4, 3], 100, 70, 0),
            ([1, 0, 0] * 23, 8, 32, 0),
            ([0, 0], 4, 8, 3),
            ([0, 0], 4, 8, 0),
            ([], 4, 8, 2),
            ([2, 1], 0, 8, 1),
            ([2, 1], 8, 0, 1),
        ]
    )
)

# For the panels and the library, beside streamed groups. Each size in turn spans several tiles.
MANY_ROWS = list(
    _cases(
        [
            ([17, 0, 3, 40], 33, 70, 5),
            ([530, 1, 130], 20, 24, 0),
            ([18, 2], 600, 40, 1),
            ([20], 12, 577, 0),
            ([258], 270, 9, 0),
            ([300, 20, 1], 0, 8, 1),
            ([300, 20, 1], 8, 0, 1),
        ]
    )
)
