"""The measuring stages of gpu.py, which runs each in a process of its own."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import statistics
from pathlib import Path

import torch

import torch_contestants
import triton_contestants
from contest import OURS, run_contest, save
from gpu_machine import GpuMachine, Rehearsal, TorchLibrary
from kernel_contestant import kernels
from workloads import DISPATCH, NO_WEIGHT, Inputs, all_workloads

PEERS = {
    "embedding_bag": torch_contestants.embedding_bag,
    "torch.compile": torch_contestants.compiled,
    "SonicMoE": triton_contestants.sonic_moe,
    "Liger": triton_contestants.liger,
    "TransformerEngine": triton_contestants.transformer_engine,
}
SWEEP = {"warps_per_block": [2, 4, 8], "packs_per_lane": [1, 2, 4], "max_blocks": [2048, 2**30]}


def peers_for(workload, device):
    names = {NO_WEIGHT: PEERS, DISPATCH: []}.get(workload.op, ["embedding_bag"])
    return {name: functools.partial(PEERS[name], device) for name in names}


def warm(machine, workloads):
    """Fills the peers' compile caches. The benchmark reports any peer that fails."""
    for workload in workloads:
        inputs = Inputs(workload)
        for make in peers_for(workload, machine.device).values():
            with contextlib.suppress(Exception):
                peer = make(inputs)
                (peer.backward or id)(peer.forward())
        yield str(workload)


def sweep(machine, workloads):
    library = TorchLibrary(machine)
    for workload in workloads:
        if (workload.op, workload.dtype, workload.indices) != (NO_WEIGHT, "bfloat16", "grouped"):
            continue
        ours, trials = kernels(library, Inputs(workload)), []
        for values in itertools.product(*SWEEP.values()):
            trial = dict(zip(SWEEP, values, strict=True))
            library.call("SetTuning", **trial)
            calls = {"forward": ours.forward, "backward": functools.partial(ours.backward, None)}
            for phase, call in calls.items():
                trial[phase] = statistics.median(machine.time(call)[1] for _ in range(9)) * 1e3
            trials.append(trial)
        print(
            workload, *(min(trials, key=lambda t, p=p: t[p]) for p in calls), sep="\n  ", flush=True
        )
        yield {**dataclasses.asdict(workload), "milliseconds": trials}


def benchmark(machine, workloads):
    library = TorchLibrary(machine)
    # Decoding comes last, as a peer that fails under capture can spoil the CUDA context.
    for number, workload in enumerate(sorted(workloads, key=lambda w: w.model == "decoding"), 1):
        print(f"[{number}/{len(workloads)}] ", end="")
        makers = {OURS: functools.partial(kernels, library), **peers_for(workload, machine.device)}
        if workload.model == "decoding":
            makers = {
                name: lambda inputs, make=make: machine.under_graph_replay(make(inputs))
                for name, make in makers.items()
            }
        yield run_contest(machine, Inputs(workload), makers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["warm", "sweep", "benchmark"])
    parser.add_argument("output", type=Path)
    parser.add_argument("--share", type=int, nargs=2, default=[0, 1], metavar=("PART", "PARTS"))
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    machine, workloads = (Rehearsal if options.rehearse else GpuMachine)(), list(all_workloads())
    if options.rehearse:
        kinds = {(w.op, w.indices, w.model == "decoding"): w for w in reversed(workloads)}
        workloads = [dataclasses.replace(w, tokens=24, hidden=256) for w in kinds.values()]
    report = {
        "hardware": machine.describe(),
        "versions": {"torch": torch.__version__, "cuda": torch.version.cuda},
        options.stage: [],
    }
    stage = {"warm": warm, "sweep": sweep, "benchmark": benchmark}[options.stage]
    for result in stage(machine, workloads[slice(options.share[0], None, options.share[1])]):
        report[options.stage].append(result)
        save(options.output, report)  # as it goes, so that a time limit loses one case


if __name__ == "__main__":
    main()
