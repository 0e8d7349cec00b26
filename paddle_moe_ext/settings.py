"""Process-wide settings, and the facts of this build.

Of the settings, only the instruction set can change a result: the rounding of a matmul.
"""

import os
from importlib import metadata
from typing import Any

from . import _arguments
from ._default_threads import DEFAULT_THREADS
from ._library import BUILD_RECORD, library

MAX_THREADS = 1024


def set_num_threads(count: int) -> None:
    """Sets how many threads the CPU kernels may use. Paddle's own setting does not reach them."""
    count = _arguments.integer("count", count)
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"count must be between 1 and {MAX_THREADS}, but is {count}")
    library.set_num_threads(count)


def get_num_threads() -> int:
    """By default the cores this process may run on, capped by the user's OMP_NUM_THREADS."""
    return int(library.get_num_threads())


def set_instruction_set(name: str) -> None:
    """Chooses the CPU path: one of ``build_info()["instruction_sets"]``."""
    library.set_isa(name)


def get_instruction_set() -> str:
    """By default the best one that this processor has, or PADDLE_MOE_EXT_ISA."""
    return str(library.get_isa())


def set_check_indices(enabled: bool) -> None:
    """Makes an index out of range raise IndexError on the GPU, as it always does on the CPU.

    The check synchronises the stream, so it cannot be used under CUDA graph capture.
    """
    library.set_check_indices(_arguments.flag("enabled", enabled))


def get_check_indices() -> bool:
    """By default False, or True with PADDLE_MOE_EXT_CHECK_INDICES=1."""
    return bool(library.get_check_indices())


def set_cache_limit(size: int) -> None:
    """Sets how many bytes of freed large CPU outputs are kept for reuse; 0 keeps none."""
    size = _arguments.integer("size", size)
    if size < 0:
        raise ValueError(f"size must be 0 or more, but is {size}")
    library.set_cache_limit(size)


def get_cache_limit() -> int:
    """In bytes. By default 2 GiB, or PADDLE_MOE_EXT_CACHE_LIMIT."""
    return int(library.get_cache_limit())


def cached_bytes() -> int:
    """How much is kept for reuse now. The system may have taken some of those pages back."""
    return int(library.cached_bytes())


def empty_cache() -> None:
    """Returns the memory that is kept for reuse to the system. Live tensors are not affected.

    Examples:
        >>> from paddle_moe_ext import cached_bytes, empty_cache
        >>> empty_cache()
        >>> cached_bytes()
        0
    """
    library.empty_cache()


def build_info() -> dict[str, Any]:
    """What was built, and how it runs here.

    Examples:
        >>> from paddle_moe_ext import build_info
        >>> "portable" in build_info()["instruction_sets"]
        True
    """
    return {
        "version": metadata.version("paddle-moe-ext"),
        **BUILD_RECORD,
        "instruction_set": get_instruction_set(),
        "instruction_sets": library.supported_isas(),
        "matmul_backends": library.matmul_backends(),
        "threads": get_num_threads(),
    }


def _apply_environment() -> None:
    set_num_threads(min(DEFAULT_THREADS, MAX_THREADS))
    if name := os.environ.get("PADDLE_MOE_EXT_ISA"):
        set_instruction_set(name)
    if size := os.environ.get("PADDLE_MOE_EXT_CACHE_LIMIT"):
        if not size.isdecimal():
            raise ValueError(f"PADDLE_MOE_EXT_CACHE_LIMIT must be in bytes, but is {size!r}")
        set_cache_limit(int(size))
    set_check_indices(os.environ.get("PADDLE_MOE_EXT_CHECK_INDICES", "0") not in ("", "0"))


_apply_environment()
