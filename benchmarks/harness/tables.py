"""Picks figures out of recorded cases, and writes them as Markdown."""

import statistics

from harness.case import OURS
from harness.shapes import MODELS


def select(cases, **fields):
    return [case for case in cases if fields.items() <= case.items()]


def at_model_shapes(cases):
    return [case for case in select(cases, indices="grouped") if case["model"] in MODELS]


def on_most_threads(cases):
    return select(cases, threads=max((case["threads"] for case in cases), default=0))


def grouped(cases, *fields):
    groups = {}
    for case in cases:
        groups.setdefault(tuple(case[field] for field in fields), []).append(case)
    return groups


def _entries(case, name):
    """A contestant, or else all whose names start with that word."""
    results = case["results"]
    return (
        [results[name]]
        if name in results
        else [results[n] for n in results if n.split()[0] == name]
    )


def ratio(case, name, phase):
    """The fastest such contestant's time over ours, in the same rounds; None if there is none."""
    summaries = [entry.get(phase, {}) for entry in _entries(case, name)]
    return min((s["times_ours"] for s in summaries if "times_ours" in s), default=None)


def number(value):
    return f"{value:.0f}" if value >= 99.5 else f"{value:#.3g}".rstrip(".")


def times(value):
    return f"{value:.{2 if value < 2 else 1 if value < 20 else 0}f}x"


def percent(value):
    return f"{value:.0%}"


def ratios(cases, name, phase):
    return [value for case in cases if (value := ratio(case, name, phase)) is not None]


def typical(cases, name, phase, style=times, choose=statistics.median):
    """One figure for the ratios of all these cases."""
    values = ratios(cases, name, phase)
    return style(choose(values)) if values else "-"


def ratio_range(cases, name, phase, style=times):
    ends = (typical(cases, name, phase, style, choose) for choose in (min, max))
    return " to ".join(dict.fromkeys(ends))


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _phase_cell(entry, phase):
    if phase not in entry:
        return "-"
    summary = entry[phase]
    spread = "unsteady" if entry.get("unsteady") else percent(summary["spread"])
    words = [f"{number(summary['ms'])} ({spread})"]
    words += [times(summary["times_ours"])] if "times_ours" in summary else []
    for key, unit in (("gbps", "GB/s"), ("gflops", "GFLOP/s")):
        words += [f"{number(summary[key])} {unit}"] if key in summary else []
    return ", ".join(words)


def _notes(entry):
    notes = {
        "missing": "did not run",
        "no_backward": "no backward",
        "wrong": f"wrong {', '.join(entry.get('wrong', []))}",
        "host_behind": f"host behind in {entry.get('host_behind')} rounds",
    }
    return "; ".join(text for key, text in notes.items() if entry.get(key))


def in_full(cases):
    """A row for each contestant of each case."""
    header = ["Case", "Contestant", "Forward", "Backward", "Forward + backward", "Peak MB", "Notes"]
    rows = []
    for case in cases:
        title = f"{case['model']}, S={case['tokens']}, {case['dtype']}, {case['indices']}"
        title += f", threads={case['threads']}" if "threads" in case else ""
        for name, entry in case["results"].items():
            cells = [_phase_cell(entry, phase) for phase in ("forward", "backward", "both")]
            peak = f"{entry['peak_mb']:.0f}" if "peak_mb" in entry else "-"
            rows.append([title * (name == OURS), name, *cells, peak, _notes(entry)])
    return table(header, rows)
