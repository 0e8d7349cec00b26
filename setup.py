"""Builds the one extension, paddle_moe_ext._C, against the user's Paddle.

That Paddle may live in another environment than this script, so paddle.utils.cpp_extension runs in
a process of its own: see csrc/build_support/paddle_extension.py.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import setuptools
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent / "csrc"))
from build_support import extension
from build_support.paddle_choice import choose

RECORD = "_build.json"


class BuildExtension(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", os.sep) + ".so"

    def build_extension(self, ext: setuptools.Extension) -> None:
        choice = choose()
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        record = extension.build(extension.Paddle.of(choice.python, choice.environment), library)
        library.with_name(RECORD).write_text(json.dumps(record, indent=2))

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        shutil.copy(Path(self.build_lib, "paddle_moe_ext", RECORD), "paddle_moe_ext")


setuptools.setup(
    ext_modules=[setuptools.Extension("paddle_moe_ext._C", sources=[])],
    cmdclass={"build_ext": BuildExtension},
    install_requires=[
        *([] if "sdist" in sys.argv else choose().dependencies),
        "numpy",
        "safetensors>=0.8",
        "ml_dtypes",  # bfloat16 for NumPy, in checkpoints
        "setuptools",  # Paddle's op loader imports it
    ],
)
