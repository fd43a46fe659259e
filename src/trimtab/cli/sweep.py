"""Try several settings, on this computer or on a cluster."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trimtab.cli.app import AsJson, ConfigFile, Sets, app
from trimtab.cli.output import Result, answering, interval, say, show_table, watch_stage
from trimtab.errors import BY_EXIT_STATUS, TrimtabError

_GRID = typer.Option(metavar="KEY=[A,B]", help="Make a run for each value. Several keys give every combination.")
Grid = Annotated[list[str] | None, _GRID]


@app.command()
def sweep(
    file: ConfigFile,
    grid: Annotated[list[str], _GRID],
    processes: Annotated[int, typer.Option(min=1, help="Train in this many processes, one for each GPU.")] = 1,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Make a run for each combination of settings on this computer, and send the best to the gate."""
    from trimtab.backends.local import run_here
    from trimtab.operations import sweep as sweeps

    def execute(run: Any, until: str, outcome: Result) -> None:
        run_here(run.config, until, processes, watch_stage, outcome)

    with answering(as_json, show_sweep) as result:
        sweeps.sweep(sweeps.runs_of(file, sets or (), grid), execute, result)


def sweep_on_cluster(
    submission: Any, file: Path, sets: list[str], grid: list[str], overrides: dict[str, Any], result: Result
) -> None:
    """Submit the runs one after another, each as overrides of the config, and wait for each."""
    from trimtab.backends.cluster import overrides_argument
    from trimtab.config.grid import as_overrides
    from trimtab.operations import sweep as sweeps
    from trimtab.runtime.outcome import in_words

    def execute(run: Any, until: str, outcome: Result) -> None:
        outcome.update(submission.run(overrides | run.combination, wait=True, until=until))
        if "status" not in outcome:
            raise TrimtabError("A sweep ranks its runs by their results, so this computer must reach the store.")
        if status := outcome.get("exit_status"):
            raise BY_EXIT_STATUS[status](in_words(outcome))

    runs = sweeps.runs_of(file, [*sets, *as_overrides(overrides)], grid)
    for run in runs:
        overrides_argument(submission.config, overrides | run.combination)
    sweeps.sweep(runs, execute, result)


def show_sweep(result: Result) -> None:
    from trimtab.config.grid import describe

    differences, measure = result["differences"], result["measure"]
    labels = [describe(combination) for combination in result["grid"]]
    evaluated = [run.get("stages", {}).get("evaluate", {}).get("metrics", {}) for run in result["runs"]]
    names = [name for name in ("reward_raw", "judge", "kl") if any(name in metrics for metrics in evaluated)]
    behind = differences.get(measure, [None] * len(labels))
    rows = [
        (label, *(metrics.get(name) for name in names), interval(difference) if metrics else "failed")
        for label, metrics, difference in zip(labels, evaluated, behind, strict=True)
    ]
    show_table(("Run", *names, f"{measure}, minus the best's" if any(behind) else ""), rows)
    if tied := [label for label, each in zip(labels, behind, strict=True) if each and not each["distinguishable"]]:
        say(f"\nThe best run cannot be told apart from: {'; '.join(tied)}. More evaluate.samples may tell.")
    best = result["runs"][result["grid"].index(result["best_settings"])]
    say("\n" + " ".join([f"{result['verdict']}.", *best["reasons"]]))
    say(f"Chart:  {result['chart']}\nReport: {best['report']}\nMLflow: run {result['run_id']}")
