"""The chart of a sweep: what each run scored, against how far it moved from the base model."""

import io
from collections.abc import Mapping

from matplotlib.figure import Figure

MARKERS = "osD^v<>P"
COLOURS = 10  # in matplotlib's cycle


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
