"""The tools of the GPU command: how each is called, and a smoke test of a few seconds for each."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_support import toolchain
from support import native_build

# memcheck misses an overrun into the next buffer unless they are padded. racecheck sees only shared
# memory, which routing uses; synccheck sees a barrier or shuffle that some threads skip.
SANITIZERS = {"memcheck": ["--padding", "256"], "synccheck": [], "initcheck": [], "racecheck": []}
FOUND_A_FAULT = 9
# Without the options of pyproject.toml, which need pytest-xdist.
PYTEST_FLAGS = ["-q", "-p", "no:cacheprovider", "-o", "addopts="]


def reports_a_fault(log):
    """Every tool says where: "at" a place in a kernel."""
    return re.search(r"^=+ .*\bat\b", log, re.M) is not None


def sanitizer_command(tool):
    options = ["--tool", tool, *SANITIZERS[tool], "--error-exitcode", str(FOUND_A_FAULT)]
    beside_nvcc = Path(toolchain.find_nvcc() or "/nvcc").with_name("compute-sanitizer")
    return [str(beside_nvcc) if beside_nvcc.exists() else beside_nvcc.name, *options]


def _target(options):
    return "cuda-host" if options.rehearse else "cuda-gpu"


def build(options):
    for shared in (True, False):
        print(native_build.build(_target(options), shared))


def _run(*command, status=0):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print("$", *command, f"\n{result.stdout}", flush=True)
    if result.returncode != status:
        raise SystemExit(f"{command[0]} ended with status {result.returncode}, not {status}")


def _compile_smoke(folder):
    cuda, program = toolchain.find_cuda(), Path(folder, "smoke")
    architectures = cuda.architectures(os.environ.get("PADDLE_CUDA_ARCH_LIST", ""))
    flags = [*toolchain.gencode_flags(architectures), *(f"-L{path}" for path in cuda.library_dirs)]
    _run(cuda.nvcc, *flags, Path(__file__).with_name("smoke.cu"), "-o", program)
    return program


def smoke_nvcc(options):
    with tempfile.TemporaryDirectory() as folder:
        program = _compile_smoke(folder)
        if not options.rehearse:
            _run(program)


def smoke_sanitizer(_):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        program = _compile_smoke(folder)
        clean = pool.map(lambda tool: _run(*sanitizer_command(tool), program), SANITIZERS)
        _run(*sanitizer_command("memcheck"), program, "overrun", status=FOUND_A_FAULT)
        list(clean)


def smoke_pytorch(options):
    """Every way in which the benchmark uses PyTorch's CUDA interface."""
    from harness.case import Work
    from harness.gpu_machine import GpuMachine, Rehearsal

    machine = (Rehearsal if options.rehearse else GpuMachine)()
    copy, graph = machine.mover(Work(read=1 << 20)), machine.in_one_graph(machine.empty_kernel, 1)
    print(machine.describe(), machine.peak_bytes(copy), "bytes")
    print(machine.time(copy).seconds, machine.time(graph.forward).seconds, "seconds")


def smoke_pytest(_):
    _run(sys.executable, "-m", "pytest", *PYTEST_FLAGS, "--co", "-qq", "tests/kernels")


JOBS = {
    "build": build,
    "nvcc": smoke_nvcc,
    "compute-sanitizer": smoke_sanitizer,
    "PyTorch": smoke_pytorch,
    "pytest": smoke_pytest,
}
