"""`python benchmarks gpu`: everything for a GPU, in the order of what matters most.

Each job is a process with a time limit. One that fails is recorded, and the others still run.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from harness import BENCHMARKS, RESULTS, ROOT, gpu_tools, results

PASSED, OUT_OF_TIME = "passed", "out of time"
# These outcomes are no failure of the command, and no pass either.
INCOMPLETE, REHEARSED = "incomplete", "rehearsed without the tool"

# The sanitizers may run out of time, so the main operator's kernels come first.
FIRST_TESTS = ["tests/kernels/test_row_kernels.py", "tests/kernels/test_routing_kernels.py"]


@dataclass
class Step:
    stage: str
    share: float  # of the whole time, at most
    needs: list  # tools whose smoke test must not have failed
    jobs: dict  # name -> Python's arguments; they run side by side
    variables: dict = field(default_factory=dict)  # name -> its environment


def plan(options, output):
    target = "cuda-host" if options.rehearse else "cuda-gpu"
    passed_on = [f"--output={output}", f"--only={options.only}", f"--rounds={options.rounds}"]
    passed_on += ["--rehearse"] * options.rehearse + (
        ["--ops", *options.ops] if options.ops else []
    )

    def own(*names):
        return {name: [BENCHMARKS, "gpu", f"--job={name}", *passed_on] for name in names}

    def pytest(selection, markers="not large"):
        # A rehearsal shows that the command works. The tests themselves run under pytest.
        selection = f"{target} and ({'replay' if options.rehearse else selection})"
        flags = [*gpu_tools.PYTEST_FLAGS, "--slow", "--maxfail=20", "--tb=short"]
        files = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/kernels/test_*.py"))
        files = dict.fromkeys([*FIRST_TESTS, *files])
        return ["-m", "pytest", *flags, "-m", markers, "-k", selection, *files]

    # Reports go to files, because the kernel driver talks over stdout.
    wrappers = {
        tool: [*gpu_tools.sanitizer_command(tool), "--log-file", f"{output.parent}/{tool}-%p.part"]
        for tool in gpu_tools.SANITIZERS
    }
    tools = ["nvcc", "PyTorch", "pytest", *["compute-sanitizer"] * (not options.rehearse)]
    return [
        Step("smoke", 0.1, [], own(*tools)),
        Step("build", 0.3, ["nvcc"], own("build")),
        Step("benchmark", 0.4, ["nvcc", "PyTorch"], own("ours")),
        Step("test", 0.15, ["nvcc", "pytest"], {"bit for bit": pytest("not planted", "")}),
        Step(
            "sanitize",
            0.15,
            ["nvcc", "pytest", "compute-sanitizer"],
            # The last makes an error on purpose, and the others are slow.
            dict.fromkeys(wrappers, pytest("not (planted or grid or 32_bits or cuda_error)")),
            {tool: {"MOE_GPU_WRAPPER": shlex.join(words)} for tool, words in wrappers.items()},
        ),
        Step("sweep", 0.08, ["nvcc", "PyTorch"], own("sweep")),
        Step("benchmark", 0.12, ["nvcc", "PyTorch"], own("decoding peers")),
        Step("benchmark", 1, ["nvcc", "PyTorch"], own("peers")),
    ]


def run_process(name, arguments, variables, seconds, log):
    """Copies each line to the log and the terminal as it comes."""
    # pytest says why tests failed only at its end, which an interrupt still lets it reach.
    signal = "INT" if "pytest" in arguments else "TERM"
    limit = ["timeout", f"--signal={signal}", "--kill-after=5", f"{seconds:.0f}"]
    command = [*limit, sys.executable, "-u", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **pipes) as process:
        for line in process.stdout:
            for stream in (log, sys.stdout):
                print(f"[{name}] {line.rstrip()}\n", end="", file=stream, flush=True)
    status = process.returncode
    return {0: PASSED, 124: OUT_OF_TIME}.get(status, f"failed with status {status}")


def run_step(step, seconds, folder):
    with (folder / f"{step.stage}.log").open("a") as log, ThreadPoolExecutor(16) as pool:
        running = {
            name: pool.submit(run_process, name, job, step.variables.get(name, {}), seconds, log)
            for name, job in step.jobs.items()
        }
        outcomes = {name: job.result() for name, job in running.items()}
        for part in sorted(folder.glob("*.part")):
            text = part.read_text(errors="replace")
            log.write(f"== {part.stem}\n{text}")
            if gpu_tools.reports_a_fault(text):  # a tool that is cut short gives no status
                outcomes[part.stem.partition("-")[0]] = "found a fault"
            part.unlink()
    return outcomes


def peers_outcome(outcome, report):
    """Passed only if every peer ran in every case."""
    entries = [item for case in report.get("benchmark", []) for item in case["results"].items()]
    missing = sorted({name for name, entry in entries if "missing" in entry})
    gaps = [f"no {name}" for name in missing] + [OUT_OF_TIME] * (outcome == OUT_OF_TIME)
    if gaps and outcome in (PASSED, OUT_OF_TIME):
        return f"{INCOMPLETE}: {', '.join(gaps)}"
    return outcome


def _query_gpu(name):
    command = ["nvidia-smi", "--id=0", f"--query-gpu={name}", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True).strip()


def _prepare(options):
    """Sets the jobs' environment, and returns the path of the results file."""
    os.environ["MOE_REQUIRE_ALL_TOOLS"] = "1"
    os.environ["TRITON_CACHE_AUTOTUNING"] = "1"  # once per shape, not once per process
    if options.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ.setdefault("PADDLE_CUDA_ARCH_LIST", "8.0")
        default = ROOT / "build/rehearsal"
    elif shutil.which("nvidia-smi"):
        os.environ.setdefault("PADDLE_CUDA_ARCH_LIST", _query_gpu("compute_cap"))
        default = RESULTS / re.sub(r"\W+", "-", _query_gpu("name")).lower()
    else:
        raise SystemExit("no GPU: nvidia-smi is not on PATH. --rehearse runs on the host instead.")
    output = (options.output or default).resolve()
    return output if output.suffix == ".json" else output / "results.json"


def run_stages(options):
    output, outcomes = _prepare(options), {stage: {} for stage in options.stages}
    output.parent.mkdir(parents=True, exist_ok=True)
    for stage in options.stages:
        (output.parent / f"{stage}.log").write_text("")
    deadline = time.monotonic() + options.seconds
    for step in plan(options, output):
        if step.stage not in options.stages:
            continue
        share = 1 if options.rehearse or len(options.stages) == 1 else step.share
        seconds = max(1, min(share * options.seconds, deadline - time.monotonic()))
        print(f"== {step.stage}, for at most {seconds:.0f} s", flush=True)
        smoke = outcomes.get("smoke", {})
        if broken := [tool for tool in step.needs if smoke.get(tool, "").startswith("failed")]:
            new = dict.fromkeys(step.jobs, f"not run: {broken[0]} failed its smoke test")
        else:
            new = run_step(step, seconds, output.parent)
        report = results.load(output)
        new |= {name: peers_outcome(text, report) for name, text in new.items() if "peers" in name}
        if options.rehearse and step.variables:
            new = {name: REHEARSED if text == PASSED else text for name, text in new.items()}
        outcomes[step.stage] |= new
        report.setdefault("stages", {})[step.stage] = outcomes[step.stage]
        results.save(output, report | {"command": "python benchmarks gpu"})

    lines = [(stage, *item) for stage, jobs in outcomes.items() for item in jobs.items()]
    print(*(f"{stage:10}{name:20}{text}" for stage, name, text in lines), sep="\n")
    print(f"results and logs are in {output.parent}")
    sys.exit(not all(text.startswith((PASSED, INCOMPLETE, REHEARSED)) for *_, text in lines))


def run(options):
    if options.job is None:
        run_stages(options)
    elif options.job in gpu_tools.JOBS:
        gpu_tools.JOBS[options.job](options)
    else:
        from harness import gpu_measure  # imports PyTorch

        gpu_measure.run_job(options)
