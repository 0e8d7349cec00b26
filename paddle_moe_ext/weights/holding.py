"""How a layer makes a weight of any kind part of its state, without a copy."""

from typing import Any

import paddle
from paddle import Tensor

from .. import _arguments
from .._library import PADDLE_3
from .._paddle_private import as_parameter
from . import interface, plain
from .interface import ExpertWeight, PerExpert, shape_of


def hold(layer: paddle.nn.Layer, name: str, weight: Any) -> None:
    """Tensors become parameters. A parameter cannot be a view, so transposed ones are buffers."""
    if hasattr(layer, name):  # Paddle lets nothing else take the place of a parameter or a layer
        delattr(layer, name)
    if isinstance(weight, (list, tuple)):
        matrices = _arguments.tensor_list(name, weight)
        if _can_stay_views(matrices):
            weight = BufferList(matrices)
        else:
            weight = paddle.nn.ParameterList([as_parameter(matrix) for matrix in matrices])
    elif isinstance(weight, Tensor):
        if _can_stay_views([weight]):
            return layer.register_buffer(name, weight)
        weight = as_parameter(weight)
    paddle.nn.Layer.__setattr__(layer, name, weight)


def frozen(tensor: Tensor) -> Tensor:
    """For a buffer. It shares the tensor's memory, unless that is a view that cannot stay one."""
    return tensor.detach() if _can_stay_views([tensor]) else tensor.detach().contiguous()


def _can_stay_views(matrices: list[Tensor]) -> bool:
    """Transposed ones can, but not in Paddle 2, which exports a view without its strides."""
    return PADDLE_3 and plain.as_stored(matrices)[1] == "transposed"


class BufferList(ExpertWeight, paddle.nn.Layer):
    """A list of matrices as buffers, which the state dict holds by their positions."""

    def __init__(self, matrices: list[Tensor]) -> None:
        super().__init__()
        self.shape = shape_of(matrices, "weight")
        for expert, matrix in enumerate(matrices):
            self.register_buffer(str(expert), matrix)

    @property
    def dtype(self) -> Any:
        return self._matrices()[0].dtype

    def _matrices(self) -> list[Tensor]:
        return [getattr(self, str(expert)) for expert in range(self.shape[0])]

    def multiply(self, rows: Tensor, counts: Tensor, bias: PerExpert | None, role: str) -> Tensor:
        return interface.multiply(self._matrices(), rows, counts, bias, role)

    def expand(self, dtype: Any) -> Tensor:
        return interface.expand(self._matrices(), dtype)

    def stored(self) -> tuple[list[Tensor], str] | None:
        return interface.stored(self._matrices())
