"""The charts of a report and of a sweep, as SVG data URIs that can be embedded in a page."""

import base64
import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trimtab.tracking.history import History

BLUE, ORANGE, GREY = "#2563eb", "#d97706", "#9ca3af"
CURVES = {
    "reward_raw": "Reward, raw",
    "reward": "Reward, normalised",
    "check/loss": "Loss on the rows that are set aside",
    "check/judge": "Judge's score at each check",
    "tied_groups": "Share of groups whose rewards all tie",
    "tool_calls": "Tool calls in a conversation",
    "tool_errors": "Calls that failed in a conversation",
    "kl": "KL from the base model (nats)",
    "entropy": "Entropy of a response (nats)",
}
CHECKS = {
    "reward_raw": ("Raw reward against KL", BLUE),
    "reward": ("Reward against KL", BLUE),
    "judge": ("Judge against KL", ORANGE),
}

MARKERS = "osD^v<>P"
COLOURS = 10  # in matplotlib's cycle


class Chart(NamedTuple):
    title: str
    source: str  # a data URI


def against_kl(policy: History) -> Iterator[Chart]:
    steps, kl = policy.curve("check/kl")
    for name, (title, colour) in CHECKS.items():
        values, low, high = (policy.curve(f"check/{name}{end}")[1] for end in ("", "_low", "_high"))
        if values and kl:
            axes = _axes("KL from the base model (nats)")
            axes.plot(kl, values, "o-", color=colour)
            axes.vlines(kl, low, high, color=colour, alpha=0.4)
            for index, (step, *point) in enumerate(zip(steps, kl, values, strict=True)):
                offset = (-34, 6) if index % 2 else (5, -13)  # alternate sides, since late checks lie close together
                axes.annotate(f"step {step}", (point[0], point[1]), offset, textcoords="offset points", fontsize=8)
            axes.margins(0.16)
            yield _chart(title, axes)
    if not steps and (reward := dict(zip(*policy.curve("reward"), strict=True))):
        axes = _axes("KL from the base model (nats)")
        steps, kl = policy.curve("kl")
        axes.plot(kl, [reward[step] for step in steps], ".", color=BLUE)
        yield _chart("Reward against KL, one point a step", axes)


def curves(history: History, titles: dict[str, str]) -> Iterator[Chart]:
    for name, title in titles.items():
        steps, values = history.curve(name)
        if values:
            axes = _axes("step")
            axes.plot(steps, values, ".-" if len(steps) < 50 else "-", color=BLUE)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            yield _chart(title, axes)


def calibration(bins: list[dict[str, Any]]) -> Iterator[Chart]:
    if bins:
        axes = _axes("confidence in the top response")
        axes.plot([0, 1], [0, 1], "--", color=GREY)
        confidence, accuracy, rows = ([band[key] for band in bins] for key in ("confidence", "accuracy", "rows"))
        axes.scatter(confidence, accuracy, [10 + 200 * count / sum(rows) for count in rows], color=BLUE)
        axes.set_ylabel("accuracy")
        yield _chart("Calibration (area: rows)", axes)


def histograms(samples: list[dict[str, Any]]) -> Iterator[Chart]:
    for name, title in (("raw", "Base samples' scores, raw"), ("reward", "The same, normalised")):
        if samples:
            axes = _axes("score")
            axes.hist([row[name] for row in samples], bins=20, color=BLUE)
            yield _chart(title, axes)


def _axes(label: str) -> Axes:
    axes = Figure(figsize=(3.9, 2.5)).add_axes((0.16, 0.19, 0.8, 0.73))  # an automatic layout would render twice
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(label)
    return axes


def _chart(title: str, axes: Axes) -> Chart:
    image = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(image, format="svg")
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def frontier(runs: Mapping[str, Mapping[str, float]], scores: Mapping[str, str], best: str) -> bytes:
    """Return a PNG with a panel for each score. `runs` holds `evaluate`'s metrics by label, and `scores` the titles."""
    figure = Figure(figsize=(max(6.5, 4.8 * len(scores)), 4.2 + 0.22 * len(runs)), layout="constrained")
    panels = figure.subplots(1, len(scores), squeeze=False)[0]
    for axes, (name, title) in zip(panels, scores.items(), strict=True):
        for number, (label, metrics) in enumerate(runs.items()):
            kl, score = metrics["kl"], metrics[name]
            colour, marker = f"C{number % COLOURS}", MARKERS[number // COLOURS % len(MARKERS)]
            axes.hlines(score, metrics["kl_low"], metrics["kl_high"], color=colour, alpha=0.5)
            axes.vlines(kl, metrics[f"{name}_low"], metrics[f"{name}_high"], color=colour, alpha=0.5)
            axes.plot(kl, score, marker, color=colour, label=label[:100] + (" (best)" if label == best else ""))
        if (base := runs[best].get(f"{name}_base")) is not None:
            axes.plot(0, base, "x", color="grey", label="base model")
        axes.set(title=title, xlabel="KL from the base model (nats)")
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a $ in a value is just a $
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
