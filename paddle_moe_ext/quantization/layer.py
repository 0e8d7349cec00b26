"""The layer that holds quantised expert weights."""

import itertools
from collections.abc import Iterable, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype

from .. import _arguments
from .._call import call, graph_op
from ..weights import PackedWeight
from ._format import VERSION, PackedExpert, resolve_group_size, values_per_word
from ._gptq import read_gptq
from ._sources import Array
from ._state import CheckedBuffer

Stack: TypeAlias = Array | Sequence[Array]


class QuantizedExperts(PackedWeight, paddle.nn.Layer):
    """Expert weights ``[E, K, M]`` in 4 or 8 bits, for ``moe_grouped_matmul`` and ``moe_experts``.

    A weight is ``(q - z) * s``, with a scale ``s`` and a zero point ``z`` for each ``group_size``
    values of ``K`` in each column. The weights are frozen, and casting a model leaves them alone.

    Get one from ``quantize_experts`` or ``from_gptq``. The constructor makes weights of 0, for
    ``set_state_dict`` to fill.

    Args:
        shape: ``[E, K, M]``.
        bits: 4 or 8.
        group_size: a divisor of ``K`` and a multiple of ``32 / bits``, or -1 for all of ``K``.
    """

    def __init__(self, shape: Sequence[int], bits: int = 4, group_size: int = 128) -> None:
        super().__init__()
        if not paddle.in_dynamic_mode():
            raise RuntimeError(
                "QuantizedExperts must be created in dynamic mode; use paddle.jit.to_static on "
                "the model that holds it"
            )
        self.shape = [_arguments.integer("an entry of shape", size) for size in shape]
        if len(self.shape) != 3 or not all(0 < size < 2**31 for size in self.shape):
            raise ValueError(f"shape must be three positive sizes [E, K, M], but is {self.shape}")
        experts, inner, columns = self.shape
        self.bits = _arguments.integer("bits", bits)
        self.format = f"int{self.bits}"
        group_size = _arguments.integer("group_size", group_size)
        self.group_size = resolve_group_size("the weight", inner, self.bits, group_size)

        groups = [experts, inner // self.group_size, columns]
        words = [experts, inner // values_per_word(self.bits), columns]
        # Loaded first, so that weights of another layout are refused before anything changes.
        self.register_buffer("layout", paddle.to_tensor(self._layout(), "int32"))
        self.register_buffer("words", paddle.zeros(words, "int32"))
        # As integers, the float32 scales escape every tool that casts a model's float tensors.
        self.register_buffer("scale_bits", paddle.zeros(groups, "int32"))
        self.register_buffer("zero_points", paddle.to_tensor(np.zeros(groups, np.uint8)))

    @classmethod
    def from_gptq(
        cls,
        qweight: Stack,
        qzeros: Stack,
        scales: Stack,
        bits: int = 4,
        g_idx: Stack | None = None,
        checkpoint_format: str = "gptq",
    ) -> "QuantizedExperts":
        """Takes over the weights of a GPTQ checkpoint, exactly.

        Each tensor or NumPy array has a leading expert dimension, or is a list of the experts'.

        Args:
            qweight: ``[K * bits / 32, M]`` int32, packed along ``K`` from the low bits.
            qzeros: ``[K / group_size, M * bits / 32]`` int32, packed along ``M``.
            scales: ``[K / group_size, M]``, of a float dtype.
            bits: 4 or 8.
            g_idx: ``[K]``, each row's group. Give it if the checkpoint has it: one that reorders
                rows is refused, and could not be noticed otherwise.
            checkpoint_format: ``"gptq"`` stores each zero point minus one, ``"gptq_v2"`` as it is.
        """
        bits = _arguments.integer("bits", bits)
        experts = read_gptq(qweight, qzeros, scales, bits, g_idx, checkpoint_format)
        return cls._from_packed(experts, qweight, bits)

    @classmethod
    def _from_packed(
        cls, experts: Iterable[PackedExpert], source: Sized, bits: int
    ) -> "QuantizedExperts":
        """`source` has an entry for each expert, once `experts` has checked it."""
        experts = iter(experts)
        first = next(experts)
        inner, columns = len(first.words) * values_per_word(bits), first.words.shape[1]
        layer = cls([len(source), inner, columns], bits, inner // len(first.scales))
        buffers = layer.words, layer.scale_bits, layer.zero_points
        for expert, (words, scales, zero_points) in enumerate(itertools.chain([first], experts)):
            arrays = words, scales.view(np.int32), zero_points
            for buffer, array in zip(buffers, arrays, strict=True):
                piece = paddle.to_tensor(np.ascontiguousarray(array[None]), place=buffer.place)
                buffer._slice(expert, expert + 1).copy_(piece, True)
        return layer

    def dequantize(self, dtype: Any = "float32") -> paddle.Tensor:
        """The weights ``[E, K, M]``, all at once, in any float dtype."""
        return _dequantize(self.words, self.scale_bits, self.zero_points, self.bits, dtype)

    def set_state_dict(
        self, state_dict: dict[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """As for any layer, but a tensor that is missing or does not fit is an error."""
        for name, own in self._buffers.items():
            key = name if use_structured_name else own.name
            if key not in state_dict:
                raise ValueError(
                    f"{key} is missing: the state dict holds {list(state_dict)}, but must hold "
                    f"{list(self._buffers)}. Other weights need quantize_experts or from_gptq."
                )
            CheckedBuffer(key, name, own, self._layout()).check(state_dict[key])
        return super().set_state_dict(state_dict, use_structured_name)

    set_dict = load_dict = set_state_dict

    def extra_repr(self) -> str:
        return f"shape={self.shape}, bits={self.bits}, group_size={self.group_size}"

    def _layout(self) -> list[int]:
        return [VERSION, *self.shape, self.bits, self.group_size]

    def _apply(self, func: Any, device: Any, dtype: Any, *rest: Any, **options: Any) -> None:
        """Behind ``Layer.to``, which would cast integer buffers too."""
        super()._apply(func, device, None, *rest, **options)

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        *rest: Any,
        **options: Any,
    ) -> Any:
        """A parent's ``set_state_dict`` calls no method of a child but this, without hooks."""
        flags = include_sublayers, structured_name_prefix, include_non_persistable_buffer, use_hook
        state = super()._state_dict_impl(destination, *flags, *rest, **options)
        if not use_hook:
            for role, buffer in self._buffers.items():
                key = structured_name_prefix + role
                state[key] = CheckedBuffer(key, role, buffer, self._layout())
        return state


@graph_op
def _dequantize(
    words: paddle.Tensor,
    scale_bits: paddle.Tensor,
    zero_points: paddle.Tensor,
    bits: int,
    dtype: Any,
) -> paddle.Tensor:
    name = convert_dtype(dtype).replace("uint16", "bfloat16")  # which Paddle names by its storage
    packed = {"words": words, "scale_bits": scale_bits, "zero_points": zero_points}
    return call("dequantize", **packed, bits=bits, dtype=name)[0]
