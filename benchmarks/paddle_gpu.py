"""The public functions on GPU Paddle, beside Paddle's built-in operators and plain Paddle."""

import argparse
import time
import zlib  # noqa: F401 - before Paddle, as docs/install.md explains
from pathlib import Path

import paddle

import checkout
import paddle_contestants
import paddle_moe_ext as ext
from contest import run_contest, save
from workloads import Inputs, all_workloads


class PaddleMachine:
    """Times by the wall clock, so the cost of the Python call counts."""

    def __init__(self, on_gpu):
        self._wait = paddle.device.synchronize if on_gpu else lambda: None
        self._on_gpu = on_gpu
        self._probe = paddle.rand([2**27 if on_gpu else 2**10])

    def time(self, call):
        self._probe.sum()  # displaces the data from L2
        self._wait()
        start = time.perf_counter()
        result = call()
        self._wait()
        return result, time.perf_counter() - start

    def bandwidth(self):
        gigabytes = self._probe.size * 4 / 1e9
        fill = self.time(lambda: paddle.full_like(self._probe, 1.5))[1]
        return {"copy": 2 * gigabytes / self.time(self._probe.clone)[1], "fill": gigabytes / fill}

    def peak_bytes(self, call):
        reset = getattr(paddle.device.cuda, "reset_max_memory_allocated", None)  # since Paddle 3
        if not (self._on_gpu and reset):
            return 0
        reset()
        before = paddle.device.cuda.memory_allocated()
        call()
        return paddle.device.cuda.max_memory_allocated() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=checkout.ROOT / "build/paddle-gpu.json")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the CPU, no GPU")
    options = parser.parse_args()
    on_gpu, workloads = not options.rehearse, list(all_workloads())
    if on_gpu and not paddle.device.cuda.device_count():
        parser.error("Paddle sees no GPU. --rehearse runs on the CPU instead.")
    paddle.set_device("gpu" if on_gpu else "cpu")
    if options.rehearse:
        workloads = [workload.cut_to(2**16) for workload in workloads[::5]]
    machine, makers = PaddleMachine(on_gpu), paddle_contestants.makers(with_builtin=True)
    report = {
        "command": "python benchmarks/paddle_gpu.py",
        "hardware": {"gpu": paddle.device.cuda.get_device_name() if on_gpu else "rehearsal"},
        "versions": ext.build_info(),
        "benchmark": [],
    }
    for number, workload in enumerate(workloads, start=1):
        print(f"[{number}/{len(workloads)}] ", end="")
        report["benchmark"].append(run_contest(machine, Inputs(workload), makers))
        save(options.output, report)


if __name__ == "__main__":
    main()
