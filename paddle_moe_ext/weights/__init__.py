"""The kinds of weight that the grouped matmul and the expert block take."""

from .interface import ExpertWeight, PerExpert, Weight
from .lora import LoRAExperts, LowRankUpdate
from .packed import PackedWeight
from .side_by_side import SideBySide, SideBySideLayer

__all__ = [
    "ExpertWeight",
    "LoRAExperts",
    "LowRankUpdate",
    "PackedWeight",
    "PerExpert",
    "SideBySide",
    "SideBySideLayer",
    "Weight",
]
