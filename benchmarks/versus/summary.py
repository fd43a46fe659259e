"""The races' results as files, a table and a chart."""

import json
import math
from dataclasses import asdict
from statistics import median

from matplotlib.figure import Figure

from benchmarks.versus.race import Check, Result
from benchmarks.versus.workloads import WORKLOADS
from trimtab.evaluation.charts import BLUE, GREY, ORANGE

COLOURS = {"trimtab": BLUE, "TRL": ORANGE}
COLUMNS = ("Method", "Target", "Times sooner", "Seconds, by seed", "Steps", "Seconds a step", "Rate", "Peak GB")


def save(results, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps([asdict(result) for result in results]))


def load(folder):
    """Return, for each workload that has been run, each side's results at its best rate."""
    races = {}
    for name, workload in WORKLOADS.items():
        if (file := folder / f"{name}.json").exists():
            rows = json.loads(file.read_bytes())
            results = [Result(**row | {"checks": [Check(*check) for check in row["checks"]]}) for row in rows]
            races[workload] = {side: at_best_rate([each for each in results if each.side == side]) for side in COLOURS}
    return races


def at_best_rate(results):
    return [result for result in results if result.rate == results[-1].rate]  # the later seeds use no other


def times_sooner(ours, theirs):
    """Return the ratio of the median times. A run that missed the target counts as the slowest."""
    return median(each.seconds for each in theirs) / median(each.seconds for each in ours)


def table(races):
    rows = [COLUMNS, ["---"] * len(COLUMNS), *(_row(workload, *sides.values()) for workload, sides in races.items())]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(workload, ours, theirs):
    def both(read, form, of=median):
        return " / ".join(format(of(map(read, results)), form) for results in (ours, theirs))

    def seconds(results):
        return ", ".join("missed" if math.isinf(each.seconds) else f"{each.seconds:.0f}" for each in results)

    return [
        workload.title,
        f"{workload.measure} {workload.target}",
        f"**{times_sooner(ours, theirs):.2f}** ({_range_over_seeds(ours, theirs)})",
        f"{seconds(ours)} / {seconds(theirs)}",
        both(lambda result: result.steps, ".1f"),
        both(lambda result: result.checks[-1].seconds / result.checks[-1].steps, ".1f"),
        both(lambda result: result.rate, ".0e"),
        both(lambda result: result.peak_bytes / 1e9, ".1f", max),
    ]


def _range_over_seeds(ours, theirs):
    pairs = [(own.seconds, other.seconds) for own, other in zip(ours, theirs, strict=True)]
    ratios = sorted(other / own for own, other in pairs if math.isfinite(own + other))
    return " to ".join(f"{ratio:.2f}" for ratio in ratios[:1] + ratios[1:][-1:]) or "no seed in common"


def chart(races):
    rows = math.ceil(len(races) / 3)
    figure = Figure(figsize=(10, 2.8 * rows), layout="constrained")
    for place, (workload, sides) in enumerate(races.items(), start=1):
        axes = figure.add_subplot(rows, 3, place, xlabel="Seconds", ylabel=f"Held-out {workload.measure}")
        axes.set_title(f"{workload.title}: {times_sooner(*sides.values()):.1f} times sooner")
        axes.axhline(workload.target, color=GREY, linestyle="--", label="Target")
        for side, results in sides.items():
            for result in results:
                seconds = [check.seconds for check in result.checks]
                quality = [check.quality for check in result.checks]
                style, label = ".:" if math.isinf(result.seconds) else ".-", None if result.seed else side
                axes.plot(seconds, quality, style, color=COLOURS[side], alpha=0.8, label=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    return figure
