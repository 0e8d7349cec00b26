"""Follows "Adding an operator" of docs/design.md in a copy of the project."""

import re
import shutil

import pytest

from build_support.toolchain import ROOT
from support.runners import run_python

FILES = [
    "infermeta/example/moe_repeat_infermeta.h",
    "csrc/ops/example/moe_repeat_op.cc",
    "paddle_moe_ext/functional/moe_repeat.py",
    "tests/support/operator_table/repeat.py",
]
BUILD = """
import sys
from pathlib import Path
from build_support import extension
extension.build(extension.Paddle.of(sys.executable), Path(sys.argv[1]))
"""


@pytest.mark.slow
def test_the_example_builds_and_passes_the_conformance_tests(tmp_path):
    """With ccache, only the new file is compiled."""
    ignored = shutil.ignore_patterns(".*", "build", "fixtures", "*.so", "*.egg-info")
    copy = shutil.copytree(ROOT, tmp_path / "project", ignore=ignored)
    guide = (ROOT / "docs/design.md").read_text().partition("## Adding an operator")[2]
    blocks = re.findall(r"```.*?\n(.*?)```", guide.partition("\n## ")[0], re.S)
    for name, code in zip(FILES, blocks, strict=True):
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text(code.replace("<family>", "example"))
    for package, module in ("functional", ".moe_repeat"), (".", ".functional"):
        with (copy / "paddle_moe_ext" / package / "__init__.py").open("a") as exports:
            exports.write(f"from {module} import moe_repeat\n__all__.append('moe_repeat')\n")

    library = copy / "paddle_moe_ext/_C.so"
    run_python("-c", BUILD, library, timeout=1200, PYTHONPATH=str(copy / "csrc"))
    tests = sorted(copy.glob("tests/ops/test_conformance*.py"))
    flags = "-k", "thrice", f"--basetemp={tmp_path / 'temp'}"
    printed = run_python("-m", "pytest", *flags, *tests, PYTHONPATH=str(copy))
    assert int(re.search(r"(\d+) passed", printed)[1]) > 10
