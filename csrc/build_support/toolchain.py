"""Compiler flags and the CUDA toolkit. Needs no Paddle."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# A fused multiply-add would round differently from NumPy and from other processors.
CXX_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off"]
NVCC_FLAGS = ["-std=c++17", "-O3", "--threads=0"]

# Code for x.0 also runs on x.y.
USUAL_ARCHITECTURES = ["60", "70", "75", "80", "90", "100", "120"]


@dataclass(frozen=True)
class CudaToolkit:
    home: Path
    version: str

    @property
    def nvcc(self) -> str:
        return str(self.home / "bin" / "nvcc")

    @property
    def include_dirs(self) -> list[str]:
        return [str(self.home / "include"), str(self.home / "include" / "cccl")]

    @property
    def library_dirs(self) -> list[str]:
        return [str(self.home / "lib64"), str(self.home / "lib")]

    def architectures(self, requested: str = "") -> list[str]:
        """Names such as sm_90 (machine code) and compute_90 (PTX) for a list like "8.0;9.0+PTX"."""
        listing = subprocess.check_output([self.nvcc, "--list-gpu-arch"], text=True)
        known = re.findall(r"compute_(\d+)", listing)
        entries = re.findall(r"[^;,\s]+", requested)
        if not entries:
            entries = [number for number in USUAL_ARCHITECTURES if number in known]
            entries[-1] += "+PTX"
        names = []
        for entry in entries:
            number = entry.removesuffix("+PTX").replace(".", "")
            if number.rstrip("af") not in known:
                raise SystemExit(
                    f"PADDLE_CUDA_ARCH_LIST names '{entry}', but CUDA {self.version} builds only "
                    f"for {', '.join(known)}. Write entries like '8.0;9.0+PTX'."
                )
            names.append(f"sm_{number}")
            if entry.endswith("+PTX"):
                names.append(f"compute_{number}")
        return list(dict.fromkeys(names))


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def find_cuda() -> CudaToolkit:
    nvcc = find_nvcc()
    if nvcc is None:
        raise SystemExit(
            "Building the CUDA kernels needs nvcc, which is not in $CUDA_HOME/bin (or, with "
            "CUDA_HOME unset, on PATH or in /usr/local/cuda/bin). Install the CUDA toolkit, set "
            "CUDA_HOME to it and try again. To run on the CPU only, replace paddlepaddle-gpu with "
            "paddlepaddle."
        )
    # nvcc may be a wrapper script, so ask the real one where it lives.
    steps = subprocess.check_output(
        [nvcc, "--dryrun", "-c", "probe.cu"], stderr=subprocess.STDOUT, text=True
    )
    banner = subprocess.check_output([nvcc, "--version"], text=True)
    return CudaToolkit(
        home=Path(re.findall(r"#\$ _HERE_=(.*)", steps)[0]).resolve().parent,
        version=re.findall(r"release ([\d.]+)", banner)[0],
    )


def gencode_flags(architectures: list[str]) -> list[str]:
    return [f"-gencode=arch={name.replace('sm', 'compute')},code={name}" for name in architectures]
