"""Loads the compiled library, once it is known to fit this Paddle."""

import importlib
import json
import warnings
from pathlib import Path
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from ._paddle_device import overlay_notice, paddle_device

PADDLE_3 = int(paddle.version.major) >= 3

_PACKAGE = Path(__file__).parent
_REBUILD = (
    "pip install --force-reinstall --no-deps --no-cache-dir <checkout, git URL or sdist>, "
    "or uv pip install --reinstall --no-deps --no-cache <the same>"
)


def _describe(version: str, commit: str, device: str) -> str:
    return f"Paddle {version} ({device} build, commit {commit[:8]})"


def _read_build_record() -> dict[str, Any]:
    path = _PACKAGE / "_build.json"
    if not path.exists():
        raise ImportError(
            f"{_PACKAGE} is a source checkout without the compiled library. Run `pip install .` "
            "and import the package from another directory, or build in place with "
            "`pip install -e .`"
        )
    record: dict[str, Any] = json.loads(path.read_text())
    built = _describe(record["paddle_version"], record["paddle_commit"], record["paddle_device"])
    running = _describe(paddle.version.full_version, paddle.version.commit, paddle_device())
    # Checked first, as loading a library built for another Paddle can abort the process.
    if built != running:
        raise ImportError(
            f"paddle_moe_ext was built for {built}, but {running} is installed. "
            f"Rebuild it: {_REBUILD}"
        )
    return record


if _notice := overlay_notice():  # first, as it explains why the build may no longer fit
    warnings.warn(_notice, stacklevel=1)
BUILD_RECORD = _read_build_record()
library: Any = importlib.import_module("._C", __package__)
load_op_meta_info_and_register_op(library.__file__)
