"""What the harness does when a driver goes wrong."""

import os
import subprocess
import sys

import numpy as np
import pytest

from build_support.toolchain import ROOT
from support.backends import KernelError

CRASHING_BUILD = """
from support import native_build
native_build.build = lambda target: "false"
"""


@pytest.mark.slow
def test_driver_that_crashes_at_start_fails_the_run(tmp_path):
    (tmp_path / "crashing_build.py").write_text(CRASHING_BUILD)
    test = "tests/kernels/test_row_kernels.py::test_unaligned_buffers[portable-float32]"
    command = [sys.executable, "-m", "pytest", "-pcrashing_build", "-pno:cacheprovider"]
    command += ["--slow", test]
    search = os.pathsep.join(map(str, [tmp_path, ROOT / "tests", ROOT / "csrc"]))
    environment = os.environ | {"PYTHONPATH": search}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED and "DriverCrash" in run.stdout


def test_driver_is_not_used_again_after_a_cuda_error(cuda):
    with pytest.raises(KernelError, match="CUDA error"):
        cuda.count_launches(lambda: cuda.download(cuda.upload(np.zeros(1))))
    assert not cuda.alive
