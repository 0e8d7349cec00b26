"""Makes a contestant of a function on Paddle tensors."""

import zlib  # noqa: F401 - before Paddle, as docs/install.md explains

import paddle

from harness.case import DECODING, HOT_LOOP, Contestant
from paddle_moe_ext.install_check import gradients


def fetch(result, columns):
    return result.numpy() if columns is None else result.numpy()[:, columns]


def tensor(array):
    return array if array is None or paddle.is_tensor(array) else paddle.to_tensor(array)


def contestant(case, function, *arrays, trainable=1, exact=False):
    """`function` takes the arrays as tensors and returns y, whose gradient is `case.dy`.

    Backward computes the gradients of the first `trainable` arrays. Decoding records no graph.
    """
    tensors = list(map(tensor, arrays))
    made = Contestant(lambda: function(*tensors), None, case, fetch, exact)
    if case.workload.model == HOT_LOOP:
        return made.in_hot_loop()
    if trainable and case.workload.model != DECODING:
        for leaf in tensors[:trainable]:
            leaf.stop_gradient = False
        dy = paddle.to_tensor(case.dy)
        made.backward = lambda y: gradients(y, tensors[:trainable], dy)
    return made
