"""The charts of the docs. Only drawing one needs matplotlib."""

COLORS = ["#1f66c1", "#e08a2c", "#a6a6a6", "#4f9d69"]


def _figure(panels, height):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stable", "font.size": 9})
    options = {"sharey": True, "squeeze": False, "layout": "constrained"}
    figure, (row,) = plt.subplots(1, panels, figsize=(9, 1.3 + height), **options)
    return figure, row


def bars(title, groups, panels, label_format="%.3g"):
    """Horizontal bars. `panels` is {axis title: {bar's label: a value or None for each group}}."""
    per_group = len(next(iter(panels.values())))
    figure, row = _figure(len(panels), 0.2 * len(groups) * per_group)
    step = 0.84 / per_group
    for axes, (heading, series) in zip(row, panels.items(), strict=True):
        for number, (label, values) in enumerate(series.items()):
            shift = (number - (per_group - 1) / 2) * step
            known = {i + shift: value for i, value in enumerate(values) if value is not None}
            drawn = axes.barh(
                [*known], [*known.values()], step * 0.92, color=COLORS[number], label=label
            )
            axes.bar_label(drawn, fmt=label_format, padding=3, fontsize=8)
        axes.margins(x=0.12)
        axes.set_xlabel(heading)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_yticks(range(len(groups)), groups)
    row[0].invert_yaxis()
    figure.suptitle(title)
    legend = row[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    return figure


def time_bars(title, cases, contestants, phases):
    """A group of bars per case. The two dicts map labels to contestants and to phases."""
    panels = {
        f"{heading}, ms (lower is better)": {
            label: [case["results"].get(name, {}).get(phase, {}).get("ms") for case in cases]
            for label, name in contestants.items()
        }
        for heading, phase in phases.items()
    }
    return bars(title, [f"{case['model']}\nS={case['tokens']}" for case in cases], panels)
