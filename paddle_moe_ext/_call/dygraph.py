"""Runs an op in dygraph through Paddle, which records it for backward."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._library import PADDLE_3, library
from .._paddle_private import backward_option, run_custom_op
from .variants import Variant


def run(variant: Variant, inputs: list[Any], attributes: list[Any]) -> list[Tensor]:
    if not PADDLE_3:  # Paddle 2.6 crashes when saved_tensors_hooks meets an absent input
        inputs = fill_absent(inputs)
    return run_custom_op(variant.name, *variant.join(inputs), *attributes)


def fill_absent(inputs: list[Any]) -> list[Any]:
    """Replaces each None with the marker tensor that our ops read as an absent input."""
    return [paddle.empty(library.absent_shape, "bool") if x is None else x for x in inputs]


class _LastOrder(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, get_result: Callable[[], Tensor], *sources: Tensor) -> Tensor:
        return get_result()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise RuntimeError("paddle_moe_ext's operators have gradients up to the second order only")


def _guard_against_third_order(result: Tensor, sources: list[Tensor]) -> Tensor | None:
    """Called for each result of a second-order op, which Paddle would treat as a constant."""
    if not backward_option("create_graph") or not result.is_floating_point():
        return None
    return _LastOrder.apply(lambda: result, *sources)


library.set_third_order_guard(_guard_against_third_order)
