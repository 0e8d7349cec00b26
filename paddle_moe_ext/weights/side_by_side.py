"""Separate gate and up weights as one gate_up, without the copy that joining them would be."""

from typing import Any

import paddle
from paddle import Tensor

from . import interface, plain
from .interface import ExpertWeight, PerExpert, Weight, shape_of


class SideBySide(ExpertWeight):
    """The columns of `gate`, followed by those of `up`. Each may be any kind of weight."""

    def __init__(self, gate: Weight, up: Weight) -> None:
        super().__init__()
        self.gate, self.up = gate, up
        *leading, columns = shape_of(gate, "gate")
        self.shape = [*leading, columns + shape_of(up, "up")[-1]]

    def multiply(self, rows: Tensor, counts: Tensor, bias: PerExpert | None, role: str) -> Tensor:
        gate_bias = up_bias = None
        if plain.given(bias):
            columns = shape_of(self.gate, "gate")[-1]
            gate_bias, up_bias = plain.stacked(bias, "bias").split([columns, -1], axis=1)
        gate = interface.multiply(self.gate, rows, counts, gate_bias, role)
        return paddle.concat(
            [gate, interface.multiply(self.up, rows, counts, up_bias, role)], axis=1
        )

    def expand(self, dtype: Any) -> Tensor:
        return paddle.concat(
            [interface.expand(self.gate, dtype), interface.expand(self.up, dtype)], axis=2
        )


class SideBySideLayer(SideBySide, paddle.nn.Layer):
    """For a model to hold: `gate` and `up` are part of its state dict."""
