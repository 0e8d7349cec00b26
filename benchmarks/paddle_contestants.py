"""Our public functions, plain Paddle, and Paddle's built-in operators."""

import functools

import paddle
import paddle.incubate.nn.functional as builtin
import paddle.nn.functional as F

import paddle_moe_ext
from contest import OURS, Contestant
from paddle_moe_ext.install_check import gradients
from workloads import DISPATCH, WEIGHTED

LOOKUPS = {
    "indexing": lambda x, index: x[index],
    "gather": lambda x, index: paddle.gather(x, index.flatten()).reshape([*index.shape, -1]),
    "embedding": lambda x, index: F.embedding(index, x),
}


def _fetch(tensor, columns):
    return tensor.numpy() if columns is None else tensor.numpy()[:, columns]


def _contestant(inputs, function, exact=False):
    """`function` takes x, weight, index and probability."""
    arrays = inputs.x, inputs.weight, inputs.index, inputs.probability
    x, weight, *_ = tensors = [None if a is None else paddle.to_tensor(a) for a in arrays]
    trainable = [x, weight] if inputs.workload.op == WEIGHTED else [x]
    for tensor in trainable:
        tensor.stop_gradient = False
    dy = paddle.to_tensor(inputs.dy)
    return Contestant(
        lambda: function(*tensors), lambda y: gradients(y, trainable, dy), _fetch, exact
    )


def _from_module(module, inputs):
    w = inputs.workload
    op = getattr(module, w.op)
    ones = None if module is paddle_moe_ext else paddle.ones(inputs.index.shape, w.dtype)

    def call(x, weight, index, probability):
        if w.op == DISPATCH:
            return op(x, probability, None, w.k, inputs.capacity, True)[0]
        if module is builtin and weight is not None:
            weight = weight.astype(x.dtype)
        return op(x, ones if weight is None else weight, index)

    return _contestant(inputs, call, exact=module is paddle_moe_ext)


def _plain(lookup, inputs):
    w, capacity = inputs.workload, inputs.capacity

    def combine(x, weight, index, _):
        rows = lookup(x, index)
        if weight is not None:
            factor = weight if w.op == WEIGHTED else weight != 0
            rows = rows * factor.astype(x.dtype).unsqueeze(-1)
        return rows.sum(1)

    def dispatch(x, _weight, _index, probability):
        expert = paddle.topk(probability, w.k)[1].T.flatten()
        slot = paddle.argsort(expert * len(expert) + paddle.arange(len(expert)))
        counts = paddle.bincount(expert, minlength=w.experts).unsqueeze(1)
        place = paddle.arange(capacity)
        position = (counts.cumsum(0) - counts + place).clip(max=len(slot) - 1)
        token = paddle.where(place < counts, slot[position] % len(x), len(x))
        return lookup(paddle.concat([x, paddle.zeros_like(x[:1])]), token).flatten(0, 1)

    contestant = _contestant(inputs, dispatch if w.op == DISPATCH else combine)
    if w.op == DISPATCH and w.dtype == "bfloat16" and paddle.get_device() == "cpu":
        contestant.backward = None  # Paddle has no kernel for it
    return contestant


def makers(with_builtin=False):
    return {
        OURS: functools.partial(_from_module, paddle_moe_ext),
        **{f"Paddle {name}": functools.partial(_plain, f) for name, f in LOOKUPS.items()},
        **({"built-in": functools.partial(_from_module, builtin)} if with_builtin else {}),
    }
