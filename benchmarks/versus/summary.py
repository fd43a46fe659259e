"""The races' results as files, a table and a chart."""

import json
import math
from dataclasses import asdict
from statistics import median

from matplotlib.figure import Figure

from benchmarks.versus.race import Check, Result
from benchmarks.versus.workloads import WORKLOADS
from trimtab.evaluation.charts import BLUE, ORANGE

COLOURS = {"trimtab": BLUE, "TRL": ORANGE}
COLUMNS = ("Method", "A step", "Seconds a step", "To quality", "Seconds, by seed", "Steps", "Peak GB", "Ceiling")


def save(result, file):
    """It takes the place of an earlier result of its side and seed."""
    kept = [each for each in _read(file) if (each.side, each.seed) != (result.side, result.seed)]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps([asdict(each) for each in sorted([*kept, result], key=lambda each: each.seed)]))


def _read(file):
    rows = json.loads(file.read_bytes()) if file.exists() else []
    return [Result(**row | {"checks": [Check(*check) for check in row["checks"]]}) for row in rows]


def load(folder):
    """Return each side's results, for each workload that has been run."""
    return {
        workload: {side: [each for each in results if each.side == side] for side in COLOURS}
        for name, workload in WORKLOADS.items()
        if (results := _read(folder / f"{name}.json"))
    }


def seconds_a_step(results):
    return sum(each.checks[-1].seconds for each in results) / sum(each.checks[-1].steps for each in results)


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

    shares = [each.share_of_ceiling for each in ours if each.share_of_ceiling]
    return [
        workload.title,
        f"**{seconds_a_step(theirs) / seconds_a_step(ours):.2f}**",
        f"{seconds_a_step(ours):.1f} / {seconds_a_step(theirs):.1f}",
        f"{times_sooner(ours, theirs):.2f} ({_range_over_seeds(ours, theirs)})",
        f"{seconds(ours)} / {seconds(theirs)}",
        both(lambda result: result.steps, ".1f"),
        both(lambda result: result.peak_bytes / 1e9, ".1f", max),
        f"{100 * median(shares):.0f} %" if shares else "",
    ]


def _range_over_seeds(ours, theirs):
    pairs = [(own.seconds, other.seconds) for own, other in zip(ours, theirs, strict=True)]
    ratios = sorted(other / own for own, other in pairs if math.isfinite(own + other))
    return " to ".join(f"{ratio:.2f}" for ratio in ratios[:1] + ratios[1:][-1:]) or "no seed in common"


def chart(races):
    rows = math.ceil(len(races) / 4)
    figure = Figure(figsize=(12, 2.8 * rows), layout="constrained")
    for place, (workload, sides) in enumerate(races.items(), start=1):
        axes = figure.add_subplot(rows, 4, place, xlabel="Seconds", ylabel=workload.measure)
        axes.set_title(workload.title)
        for side, results in sides.items():
            for result in results:
                seconds = [check.seconds for check in result.checks]
                quality = [check.quality for check in result.checks]
                style, label = ".:" if math.isinf(result.seconds) else ".-", side if result is results[0] else None
                axes.plot(seconds, quality, style, color=COLOURS[side], alpha=0.8, label=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    return figure
