"""Separate gate and up weights as one gate_up, without the copy that joining them would be."""

from typing import Any

import paddle
from paddle import Tensor

from .._call import graph_op
from . import interface, plain
from .holding import hold
from .interface import ExpertWeight, PerExpert, Weight, shape_of


class SideBySide(ExpertWeight):
    """The columns of `gate`, followed by those of `up`. Each may be any kind of weight."""

    def __init__(self, gate: Weight, up: Weight) -> None:
        super().__init__()
        self.gate, self.up = gate, up
        shape, other = shape_of(gate, "gate"), shape_of(up, "up")
        if shape != other:
            raise ValueError(f"gate and up must have one shape, but have {shape} and {other}")
        self.shape = [*shape[:-1], 2 * shape[-1]]

    def multiply(self, rows: Tensor, counts: Tensor, bias: PerExpert | None, role: str) -> Tensor:
        gate_bias = up_bias = None
        if plain.given(bias):
            gate_bias, up_bias = _halves(bias)
        gate = interface.multiply(self.gate, rows, counts, gate_bias, role)
        return paddle.concat(
            [gate, interface.multiply(self.up, rows, counts, up_bias, role)], axis=1
        )

    def expand(self, dtype: Any) -> Tensor:
        return paddle.concat(
            [interface.expand(self.gate, dtype), interface.expand(self.up, dtype)], axis=2
        )


@graph_op
def _halves(bias: Any) -> tuple[Tensor, ...]:
    return tuple(plain.stacked(bias, "bias").split(2, axis=1))


class SideBySideLayer(SideBySide, paddle.nn.Layer):
    """For a model to hold: `gate` and `up` are part of its state dict."""

    def __init__(self, gate: Weight, up: Weight) -> None:
        super().__init__(gate, up)
        hold(self, "gate", gate)
        hold(self, "up", up)
