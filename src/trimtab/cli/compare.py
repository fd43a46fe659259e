"""Compare runs."""

from typing import Annotated

import typer

from trimtab.cli.app import AsJson, app
from trimtab.cli.models import TrackingConfig, TrackingUri, tracking_uri_of
from trimtab.cli.output import Result, answering, interval, say, show_table, with_bounds

COMPARED = ("reward/accuracy", "normalize/gain", "evaluate/", "promote/")


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="MLflow run ids, or their beginnings.")],
    tracking_uri: TrackingUri = None,
    config: TrackingConfig = None,
    as_json: AsJson = False,
) -> None:
    """Show the config keys that differ between runs, their results, and which differences are beyond noise."""
    from trimtab.operations import comparison

    with answering(as_json, _show_comparison) as result:
        result.update(comparison.compare(tracking_uri_of(tracking_uri, config), runs))


def _show_comparison(result: Result) -> None:
    ids, metrics = [run["run_id"][:8] for run in result["runs"]], result["metrics"]
    rows = [("status", *(run["status"] for run in result["runs"]))]
    rows += [(key, *values) for key, values in result["config"].items()]
    rows += [(f"data: {role}", *(d and d[:8] for d in digests)) for role, digests in result["data"].items()]
    for name, values in metrics.items():
        is_same_base = name.endswith("_base") and len(set(values)) == 1
        if name.startswith(COMPARED) and not name.endswith(("_low", "_high")) and not is_same_base:
            lows, highs = (metrics.get(f"{name}_{end}", [None] * len(ids)) for end in ("low", "high"))
            rows.append((name.removeprefix("evaluate/"), *map(with_bounds, values, lows, highs)))
    show_table(("", *ids), rows)
    if differences := result["differences"]:
        say("")
        paired = [(name, *map(interval, values[1:])) for name, values in differences.items()]
        show_table((f"Minus {ids[0]}, prompt by prompt", *ids[1:]), paired)
    for number, run in enumerate(ids):
        scores = [values[number] for name, values in differences.items() if name in ("judge", "reward_raw")]
        if any(scores) and not any(score and score["distinguishable"] for score in scores):
            say(f"{run} and {ids[0]} cannot be told apart by their scores. More evaluate.samples may tell.")
