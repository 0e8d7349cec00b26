"""`python benchmarks cpu`."""

import platform
import time
import zlib  # noqa: F401 - before Paddle, as docs/install.md explains
from importlib import metadata

import paddle

import paddle_moe_ext as ext
from harness import RESULTS, operators, results
from harness.case import OURS, UNCACHED
from harness.contest import Contest
from harness.cpu_machine import CpuMachine

CACHE_LIMIT = ext.get_cache_limit()


def _versions():
    installed = {dist.name: dist.version for dist in metadata.distributions()}
    return {
        OURS: ext.build_info()["version"],
        "paddle": paddle.__version__,
        "torch": installed.get("torch"),
        "python": platform.python_version(),
    }


def _measure(machine, name, module, options):
    for workload in operators.chosen_workloads(name, module, options):
        ext.set_cache_limit(0 if workload.indices == UNCACHED else CACHE_LIMIT)
        case = module.Case(workload.cut_to(options.elements))
        if makers := case.on_cpu():
            counts = options.threads or case.threads
            machine.set_threads(max(counts))
            contest = Contest(machine, name, case, makers)
            for threads in counts:
                machine.set_threads(threads)
                yield contest.run(options.rounds, threads=threads)
            del contest


def run(options):
    paddle.set_device("cpu")
    machine = CpuMachine(0) if options.rehearse else CpuMachine()
    facts = {"hardware": machine.describe(), "versions": _versions()}
    everything = []
    for name, module in operators.load(options.ops).items():
        start = time.monotonic()
        cases = list(_measure(machine, name, module, options))
        print(f"{name}: {len(cases)} cases in {time.monotonic() - start:.0f} s\n")
        everything += cases
        if options.output:
            report = {"command": "python benchmarks cpu", **facts, "benchmark": everything}
            results.save(options.output, report)
        elif cases and not (options.only or options.rehearse):
            report = {"command": f"python benchmarks cpu --ops {name}", **facts, "benchmark": cases}
            results.save(RESULTS / "cpu" / f"{name}.json", report)
