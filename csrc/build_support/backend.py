"""setuptools' build backend, made to build against the Paddle of the target environment.

Paddle has no stable C++ ABI, and pip's build isolation hides the installed one.
"""

import json
import subprocess
import sys
from typing import Any

from setuptools.build_meta import *  # noqa: F403

DEFAULT_PADDLE = "paddlepaddle==3.3.*"

_PROBE = (
    "import importlib.util, json, sys;"
    "print(json.dumps(sys.path[1:] if importlib.util.find_spec('paddle') else []))"
)
# pip isolates through PYTHONPATH, which -E ignores.
_target_path = json.loads(subprocess.check_output([sys.executable, "-E", "-c", _PROBE]))
sys.path += [entry for entry in _target_path if entry not in sys.path]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if _target_path else [DEFAULT_PADDLE]


get_requires_for_build_sdist = get_requires_for_build_editable = get_requires_for_build_wheel
