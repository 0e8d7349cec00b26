"""How both dispatch operators are called."""

from typing import Any

import paddle

from .._extension import trainable_together
from ._distributed import run_replicated

# Each op ends with three outputs that only its backward needs.
_PRIVATE_OUTPUTS = 3


def run_dispatch(
    op: str, x: paddle.Tensor, scores: paddle.Tensor, *others: Any
) -> tuple[paddle.Tensor, ...]:
    arguments = (*trainable_together(x, scores), *others)
    # Capacity couples all tokens, so routing cannot be sharded.
    outputs = tuple(run_replicated(op, *arguments)[:-_PRIVATE_OUTPUTS])
    for integers in outputs[2:]:
        integers.stop_gradient = True  # left attached, they crash Paddle's topk_grad
    return outputs
