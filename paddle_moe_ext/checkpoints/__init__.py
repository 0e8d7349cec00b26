"""Reads the MoE blocks of checkpoints in Hugging Face's layout."""

from .loading import load_moe

__all__ = ["load_moe"]
