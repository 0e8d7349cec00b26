"""The default number of CPU threads. Imported before Paddle, which sets OMP_NUM_THREADS=1."""

import os
import sys
from pathlib import Path


def _user_limit() -> str:
    value = os.environ.get("OMP_NUM_THREADS", "")
    if value != "1" or "paddle" not in sys.modules:
        return value
    at_startup = Path("/proc/self/environ").read_bytes().split(b"\0")
    return value if any(entry.startswith(b"OMP_NUM_THREADS=") for entry in at_startup) else ""


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0))
    limit = _user_limit().partition(",")[0].strip()  # OpenMP allows one number per level
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) > 0 else cores


DEFAULT_THREADS = _default_threads()
