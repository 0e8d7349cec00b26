"""The token operators in plain Paddle, and Paddle's built-in ones, which need a GPU."""

import paddle
import paddle.incubate.nn.functional as builtin
import paddle.nn.functional as F

from harness import in_paddle
from harness.case import Contestant

LOOKUPS = {
    "indexing": lambda x, index: x[index],
    "gather": lambda x, index: paddle.gather(x, index.flatten()).reshape([*index.shape, -1]),
    "embedding": lambda x, index: F.embedding(index, x),
}


def combine(case, lookup):
    def function(x, weight, index):
        rows = LOOKUPS[lookup](x, index)
        if weight is not None:
            factor = weight if case.weighted else weight != 0
            rows = rows * factor.astype(x.dtype).unsqueeze(-1)
        return rows.sum(1)

    arrays = case.x, case.weight, case.index
    return in_paddle.contestant(case, function, *arrays, trainable=1 + case.weighted)


def gate_dispatch(case, lookup):
    w = case.workload

    def function(x, probability):
        expert = paddle.topk(probability, w.k)[1].T.flatten()
        slot = paddle.argsort(expert * len(expert) + paddle.arange(len(expert)))
        counts = paddle.bincount(expert, minlength=w.experts).unsqueeze(1)
        place = paddle.arange(case.capacity)
        position = (counts.cumsum(0) - counts + place).clip(max=len(slot) - 1)
        token = paddle.where(place < counts, slot[position] % len(x), len(x))
        return LOOKUPS[lookup](paddle.concat([x, paddle.zeros_like(x[:1])]), token).flatten(0, 1)

    return in_paddle.contestant(case, function, case.x, case.probability)


def builtin_combine(case, name):
    """It wants weights even where there are none, and of x's dtype."""
    op, ones = getattr(builtin, name), paddle.ones(case.index.shape, case.workload.dtype)

    def function(x, weight, index):
        return op(x, ones if weight is None else weight.astype(x.dtype), index)

    arrays = case.x, case.weight, case.index
    return in_paddle.contestant(case, function, *arrays, trainable=1 + case.weighted)


def builtin_gate_dispatch(case):
    op, settings = builtin.moe_gate_dispatch, case.settings
    return in_paddle.contestant(
        case, lambda x, probability: op(x, probability, *settings)[0], case.x, case.probability
    )


def tiny_matmul(case):
    """The yardstick for the cost of a call: one row by a square matrix, both in the cache."""
    hidden = case.workload.hidden
    row, matrix = paddle.ones([1, hidden]), paddle.ones([hidden, hidden])
    return Contestant(lambda: paddle.matmul(row, matrix)).in_hot_loop()
