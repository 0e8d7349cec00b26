"""Low-rank updates of frozen experts."""

from typing import Any

import paddle
from paddle import Tensor

from .. import _arguments
from .._call import call, graph_op
from . import interface, plain
from .holding import BufferList, frozen
from .interface import ExpertWeight, PerExpert, Weight, shape_of


class LowRankUpdate(ExpertWeight):
    """``base[e] + scale * a[e] @ b[e]``, multiplied factor by factor. It owns no tensor."""

    def __init__(self, base: Weight, a: PerExpert, b: PerExpert, scale: float) -> None:
        self.base, self.a, self.b, self.scale = base, a, b, scale
        self.shape = shape_of(base, "base")

    def multiply(self, rows: Tensor, counts: Tensor, bias: PerExpert | None, role: str) -> Tensor:
        y = interface.multiply(self.base, rows, counts, bias, role)
        return _updated(
            y, rows, counts, plain.unwrapped(self.a), plain.unwrapped(self.b), self.scale
        )

    def expand(self, dtype: Any) -> Tensor:
        wide = "float64" if "float64" in str(dtype) else "float32"
        update = paddle.bmm(
            interface.expand(self.a, wide), interface.expand(self.b, wide) * self.scale
        )
        return (interface.expand(self.base, wide) + update).astype(dtype)


@graph_op
def _updated(y: Tensor, rows: Tensor, counts: Tensor, a: Any, b: Any, scale: float) -> Tensor:
    # CPU Paddle can neither scale nor add 16-bit floats: b is scaled wide, and a combine adds.
    wide = "float64" if _arguments.dtype_name(y) == "float64" else "float32"
    a, b = interface.expand(a, y.dtype), (interface.expand(b, wide) * scale).astype(y.dtype)
    update = interface.multiply(b, interface.multiply(a, rows, counts), counts)
    slots = {"scatter_index": plain.own_rows(y), "epsilon": 0.0}
    return call("moe_combine_no_weight", x=update, addend=y, **slots)[0]


class LoRAExperts(LowRankUpdate, paddle.nn.Layer):
    """A trainable update of frozen experts: ``base[e] + (alpha / rank) * a[e] @ b[e]``.

    It stands wherever a weight does. The parameters ``a [E, K, rank]`` and ``b [E, rank, M]`` are
    float32, and ``b`` starts at zero. No ``[E, K, M]`` tensor is formed, forward or backward.

    Args:
        base: Any weight, quantised too. It is shared and not copied, and gets no gradient from
            here. The state dict holds it as ``base``.
        rank: The update's inner size.
        alpha: Scales the update; ``rank`` by default.

    Examples:
        >>> import paddle
        >>> from paddle_moe_ext import quantize_experts
        >>> down = LoRAExperts(quantize_experts(paddle.randn([4, 128, 32])), rank=8)
        >>> [list(parameter.shape) for parameter in down.parameters()]
        [[4, 128, 8], [4, 8, 32]]
    """

    def __init__(self, base: Weight, rank: int, alpha: float | None = None) -> None:
        paddle.nn.Layer.__init__(self)
        self.rank = _arguments.integer("rank", rank)
        if self.rank < 1:
            raise ValueError(f"rank must be at least 1, but is {rank}")
        self.alpha = self.rank if alpha is None else _arguments.finite("alpha", alpha)
        self.scale = self.alpha / self.rank
        self.shape = shape_of(base, "base")
        if len(self.shape) != 3:
            raise ValueError(f"base must have shape [E, K, M], but has {self.shape}")
        self._hold_frozen(plain.unwrapped(base))

        experts, inner, columns = self.shape
        bound = max(inner, 1) ** -0.5
        self.a = self._parameter(
            [experts, inner, rank], paddle.nn.initializer.Uniform(-bound, bound)
        )
        self.b = self._parameter([experts, rank, columns], paddle.nn.initializer.Constant(0))

    def _parameter(self, shape: list[int], start: Any) -> Tensor:
        return self.create_parameter(shape, dtype="float32", default_initializer=start)

    def _hold_frozen(self, base: Any) -> None:
        if isinstance(base, paddle.nn.Layer):
            for parameter in base.parameters():
                parameter.stop_gradient = True
            self.base = base
        elif isinstance(base, (list, tuple)):
            self.base = BufferList([frozen(m) for m in _arguments.tensor_list("base", base)])
        else:
            self.register_buffer("base", frozen(_arguments.tensor("base", base)))

    def merge(self) -> Tensor:
        """The updated weights ``[E, K, M]``: in the dtype of a float base, and else in float32."""
        with paddle.no_grad():
            return self.expand(getattr(self.base, "dtype", "float32"))

    def extra_repr(self) -> str:
        return f"shape={self.shape}, rank={self.rank}, alpha={self.alpha}"
