"""Builds the library with paddle.utils.cpp_extension. Run as a script by the user's interpreter.

The first argument is JSON: the keywords of CppExtension. The library appears as out/_C.so, where
there must be no earlier build: Paddle 3 swallows compile errors, and only a missing object then
fails the link.
"""

import json
import os
import shutil
import sys
import zlib  # noqa: F401 - before Paddle 2.6, which exports part of another zlib

# Paddle imports setuptools without depending on it, so the build lends its own.
sys.path += sys.argv[2:]
os.environ.pop("PADDLE_CUDA_ARCH_LIST", None)  # Paddle 3 would parse it, and fail on "+PTX"

import setuptools
from paddle.utils import cpp_extension
from setuptools.command.build_ext import build_ext


class BuildExtension(cpp_extension.BuildExtension):
    run = build_ext.run  # Paddle's adds a stub module and renames the library

    def build_extension(self, extension: setuptools.Extension) -> None:
        # Paddle puts ccache before the C compiler only, and setuptools has another for C++.
        if shutil.which("ccache") and hasattr(self.compiler, "compiler_so_cxx"):
            self.compiler.compiler_so_cxx.insert(0, "ccache")
        super().build_extension(extension)


extension = cpp_extension.CppExtension(**json.loads(sys.argv[1]))
extension.name = "_C"
extension.runtime_library_dirs = ["$ORIGIN/../paddle/base", "$ORIGIN/../paddle/libs"]
# Warnings for our sources, and none for Paddle's headers.
extension.extra_compile_args = [flag for flag in extension.extra_compile_args if flag != "-w"]
extension.extra_compile_args += [f"-isystem{path}" for path in extension.include_dirs]
out = os.path.abspath("out")
os.mkdir(out)
setuptools.setup(
    name="_C",
    packages=[],
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
    script_args=["-q", "build_ext", f"--build-lib={out}", f"--build-temp={out}"],
)
