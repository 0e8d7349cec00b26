"""Separate gate and up weights as one gate_up, without the copy that joining them would be."""

from typing import Any

import paddle
from paddle import Tensor

from .._call import graph_op
from . import interface, plain
from .interface import ExpertWeight, PerExpert, Weight, shape_of


class SideBySide(ExpertWeight):
    """The columns of `gate`, followed by those of `up`. Each may be any kind of weight."""

    def __init__(self, gate: Weight, up: Weight) -> None:
        super().__init__()
        self.gate, self.up = gate, up
        *leading, self.gate_columns = shape_of(gate, "gate")
        self.shape = [*leading, self.gate_columns + shape_of(up, "up")[-1]]

    def multiply(self, rows: Tensor, counts: Tensor, bias: PerExpert | None, role: str) -> Tensor:
        gate_bias = up_bias = None
        if plain.given(bias):
            gate_bias, up_bias = _split(bias, self.gate_columns)
        gate = interface.multiply(self.gate, rows, counts, gate_bias, role)
        return paddle.concat(
            [gate, interface.multiply(self.up, rows, counts, up_bias, role)], axis=1
        )

    def expand(self, dtype: Any) -> Tensor:
        return paddle.concat(
            [interface.expand(self.gate, dtype), interface.expand(self.up, dtype)], axis=2
        )


@graph_op
def _split(bias: Any, columns: int) -> tuple[Tensor, ...]:
    return tuple(plain.stacked(bias, "bias").split([columns, -1], axis=1))


class SideBySideLayer(SideBySide, paddle.nn.Layer):
    """For a model to hold: `gate` and `up` are part of its state dict."""
