"""Which Paddle to build against. docs/install.md gives the user the same three rules.

1. Look in one environment. If it has a Paddle, build against that.
2. If it has none, build against CPU Paddle, and bring it along.
3. If the installer hides the environment, and a GPU Paddle may be in it, stop.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from . import toolchain

TARGET_VARIABLE = "PADDLE_MOE_EXT_PYTHON"
DEFAULT_PADDLE = "paddlepaddle==3.3.*"

_DEVICE_FILES = ["/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/xpuctrl"]
_PIP_BUILD_FOLDER = "pip-build-env-"
_FIND_PADDLE = "import importlib.util as u; s = u.find_spec('paddle'); print(s and s.origin)"
_ACTIVATE = f"""\
paddle-moe-ext was not built, and nothing was installed. It compiles against your Paddle, which may
be for a GPU on this machine, but the installer hides your environment from the build. Activate the
environment and try again, or name its interpreter in {TARGET_VARIABLE}."""


@dataclass(frozen=True)
class Choice:
    python: str = sys.executable  # imports the Paddle to build against
    environment: Mapping[str, str] | None = None  # its variables, if they are not ours
    build_requires: list[str] = field(default_factory=list)
    dependencies: list[str] = field(default_factory=list)


def _paddle_of(python: str, environment: Mapping[str, str] | None = None) -> Choice | None:
    printed = subprocess.check_output([python, "-c", _FIND_PADDLE], env=environment, cwd="/")
    origin = os.fsdecode(printed.splitlines()[-1])
    if origin == "None":
        return None
    # CPU Paddle is pinned, so that the wheel also serves an empty environment. The others come
    # from indexes that the installer may not know, and are the user's to install.
    records = " ".join(p.name for p in Path(origin).parents[1].glob("paddlepaddle*.dist-info"))
    version = re.fullmatch(r"paddlepaddle-(\S+)\.dist-info", records)
    return Choice(python, environment, [], [f"paddlepaddle=={version[1]}"] if version else [])


def _named_python() -> str | None:
    named = os.environ.get(TARGET_VARIABLE)
    # The build runs in the sources' directory, but PWD is still the user's.
    python = named and shutil.which(Path(os.environ.get("PWD", ""), named))
    if named and not python:
        raise SystemExit(f"{TARGET_VARIABLE} must be the path of an interpreter, not '{named}'.")
    return python and str(python)


def is_environment(prefix: Path) -> bool:
    return any(os.path.exists(prefix / name) for name in ("pyvenv.cfg", "conda-meta"))


def _active_python() -> str | None:
    """Found on PATH, since uv points VIRTUAL_ENV at the environment that it makes for the build."""
    for folder in map(Path, os.get_exec_path()):
        python, prefix = folder / "python{}.{}".format(*sys.version_info), folder.parent
        if is_environment(prefix) and python.exists() and not prefix.samefile(sys.prefix):
            return str(python)
    return None


def has_accelerator() -> bool:
    return any(Path(name).exists() for name in _DEVICE_FILES)


def _users_paddle() -> Choice | None:
    if _PIP_BUILD_FOLDER in os.environ.get("PYTHONPATH", ""):
        # pip runs the user's own interpreter, and hides its packages by means of these two.
        hiding = "PYTHONPATH", "PYTHONNOUSERSITE"
        environment = {name: value for name, value in os.environ.items() if name not in hiding}
        return _paddle_of(_named_python() or sys.executable, environment)
    if named := _named_python():
        return _paddle_of(named)
    if own := _paddle_of(sys.executable):  # the build is not isolated, or has fetched its Paddle
        return own
    if active := _active_python():
        return _paddle_of(active)
    hidden = "UV" in os.environ or _PIP_BUILD_FOLDER in sys.prefix
    if hidden and (has_accelerator() or toolchain.find_nvcc()):
        raise SystemExit(_ACTIVATE)
    return None


@functools.cache
def choose() -> Choice:
    """The installer asks twice: for `build_requires`, and again once it has fetched them."""
    return _users_paddle() or _paddle_of(sys.executable) or Choice(build_requires=[DEFAULT_PADDLE])
