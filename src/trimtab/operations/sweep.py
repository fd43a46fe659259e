"""Run a config once for each combination of a grid, and send only the best run to the gate.

The runs share their common stages through the store, as any runs do.
"""

import logging
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trimtab.config.grid import as_overrides, combinations
from trimtab.config.reading import read_config
from trimtab.errors import InputError, Stopped, TrimtabError
from trimtab.evaluation.charts import frontier
from trimtab.evaluation.scores import read_scores
from trimtab.operations.comparison import differences, shared_scores
from trimtab.operations.ranking import SweepRun, best_of, measure_for
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import retry_transient
from trimtab.stages.catalog import stages_of
from trimtab.tracking.run import Run
from trimtab.tracking.server import explained

log = logging.getLogger(__name__)

CHART = "sweep.png"
TITLES = {"reward_raw": "Reward, raw", "judge": "Judge's score"}

# Takes a run to a stage, or to the end for "". It fills in the outcome, even if it then raises.
Runner = Callable[[SweepRun, str, Record], None]


def runs_of(file: Path, sets: Sequence[str], grid: Sequence[str]) -> list[SweepRun]:
    """Return a run for each combination. Every config is checked here, before any of them runs."""
    runs = [SweepRun(each, read_config(file, [*sets, *as_overrides(each)])) for each in combinations(grid)]
    for run in runs:
        stages_of(run.config)
        if run.config.rewards_in_texts and not run.config.evaluate.judge:
            raise InputError("A sweep needs a scorer to rank its runs by. Set evaluate.judge.")
    return runs


def sweep(runs: Sequence[SweepRun], execute: Runner, result: Record) -> None:
    """Fill in `result` as the sweep goes, so that a stopped one still names its runs."""
    with _parent_run(runs[0]) as parent:
        result.update(run_id=parent.id, grid=[run.combination for run in runs], runs=[run.outcome for run in runs])
        finished = _run_all(runs, execute, parent)
        measure = measure_for(finished)
        best = best_of(finished, measure)
        evaluations = [read_scores(run.stages["evaluate"]["uri"]) if run.metrics else [] for run in runs]
        scores = [*shared_scores([run.scorers for run in finished]), "kl"]
        result.update(best=best.outcome["run_id"], best_settings=best.combination, measure=measure.name)
        result.update(differences=differences(evaluations, runs.index(best), scores))
        result.update(chart=_draw(finished, best, parent))
        if best.config.promote:
            _gate(best, execute, parent)
            result.update({name: best.outcome[name] for name in ("champion", "champion_changed")})
        result.update(verdict=f"The best run by {measure.name} has {best.label}. {best.outcome['verdict']}")
        with _telling(parent):
            parent.set_tags({"trimtab.best": result["best"], "trimtab.verdict": result["verdict"]})


def _run_all(runs: Sequence[SweepRun], execute: Runner, parent: Run) -> list[SweepRun]:
    """Return the runs that finished. One that fails, as by a runaway KL, does not end the sweep."""
    failures = []
    for number, run in enumerate(runs, start=1):
        log.info("Run %d of %d: %s", number, len(runs), run.label)
        try:
            execute(run, "evaluate", run.outcome)
        except TrimtabError as failure:
            log.warning("The run with %s failed. %s", run.label, failure)
            failures.append(failure)
        finally:
            _nest(run.outcome, run.label, parent.id, parent)
    if len(failures) == len(runs):
        raise failures[0]
    if not (trained := [run for run in runs if run.outcome.get("status") == "FINISHED" and run.stages]):
        raise InputError("Nothing is new to the champion, so there are no runs to compare. Add --set start=model.")
    return trained


def _gate(best: SweepRun, execute: Runner, parent: Run) -> None:
    """Take the best run to the end. All but `promote` is cached, so its outcome just gains the verdict."""
    gated: Record = {}
    try:
        execute(best, "", gated)
    finally:
        _nest(gated, "gate", best.outcome["run_id"], parent)
    own = {name: best.outcome[name] for name in ("run_id", "execution")}
    best.outcome.update(gated, **own, stages=gated["stages"] | best.stages, gate_run_id=gated["run_id"])


def _draw(runs: Sequence[SweepRun], best: SweepRun, parent: Run) -> str:
    """Store the chart beside the best run's report and in MLflow, and return its URI."""
    titles = TITLES | {name: name for name in best.config.policy.named_constraints()}
    scores = {name: title for name, title in titles.items() if all(name in run.metrics for run in runs)}
    image = frontier({run.label: run.metrics for run in runs}, scores or {"length": "Length (tokens)"}, best.label)
    execution = Execution(best.config, best.outcome["execution"])
    execution.store.storage.write(uri := f"{execution.folder}/{CHART}", image)
    with _telling(parent), tempfile.TemporaryDirectory() as folder:
        (Path(folder) / CHART).write_bytes(image)
        parent.client.log_artifacts(parent.id, folder)
    return uri


def _nest(outcome: Record, name: str, under: str | None, parent: Run) -> None:
    if under and (run_id := outcome.get("run_id")):
        with _telling(parent):
            parent.client.set_tag(run_id, "mlflow.parentRunId", under)
            parent.client.update_run(run_id, name=name[:250])


@contextmanager
def _parent_run(first: SweepRun) -> Iterator[Run]:
    def create() -> Run:
        with explained(first.config.tracking_uri):
            run = Run(first.config.tracking_uri, first.config.name, f"sweep-{uuid.uuid4().hex}", time.time())
            keys = ", ".join(first.combination)
            run.set_tags({"mlflow.runName": f"sweep of {keys}"[:250], "trimtab.sweep": keys})
            return run

    run, status = retry_transient(create), "FAILED"
    try:
        yield run
        status = "FINISHED"
    except Stopped:
        status = "KILLED"
        raise
    finally:
        with suppress(TrimtabError), explained(run.uri):
            run.close(status, time.time())


@contextmanager
def _telling(parent: Run) -> Iterator[None]:
    """An outage of MLflow costs the sweep a tag or its copy of the chart, and nothing more."""
    try:
        with explained(parent.uri):
            yield
    except TrimtabError as error:
        log.warning("The sweep goes on, but its run in MLflow is incomplete. %s", error)
