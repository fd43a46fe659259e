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

# Runs a trial until a stage, or to the end for "". It fills in the outcome, even if it then raises.
Runner = Callable[[SweepRun, str, Record], None]


def trials_of(file: Path, sets: Sequence[str], grid: Sequence[str]) -> list[SweepRun]:
    """Return a trial for each combination. Every config is checked here, before any of them runs."""
    trials = [SweepRun(each, read_config(file, [*sets, *as_overrides(each)])) for each in combinations(grid)]
    for trial in trials:
        stages_of(trial.config)
        if trial.config.rewards_in_texts and not trial.config.evaluate.judge:
            raise InputError("A sweep needs a scorer to rank its runs by. Set evaluate.judge.")
    return trials


def sweep(trials: Sequence[SweepRun], run: Runner, result: Record) -> None:
    """Fill in `result` as the sweep goes, so that a stopped one still names its runs."""
    with _parent_run(trials[0]) as parent:
        result.update(run_id=parent.id, grid=[t.combination for t in trials], runs=[t.outcome for t in trials])
        finished = _run_all(trials, run, parent)
        measure = measure_for(finished)
        best = best_of(finished, measure)
        evaluations = [read_scores(trial.stages["evaluate"]["uri"]) if trial.metrics else [] for trial in trials]
        scores = [*shared_scores([trial.scorers for trial in finished]), "kl"]
        result.update(best=best.outcome["run_id"], best_settings=best.combination, measure=measure.name)
        result.update(differences=differences(evaluations, trials.index(best), scores))
        result.update(chart=_draw(finished, best, parent))
        if best.config.promote:
            _gate(best, run, parent)
            result.update({name: best.outcome[name] for name in ("champion", "champion_changed")})
        result.update(verdict=f"The best run by {measure.name} has {best.label}. {best.outcome['verdict']}")
        with _telling(parent):
            parent.set_tags({"trimtab.best": result["best"], "trimtab.verdict": result["verdict"]})


def _run_all(trials: Sequence[SweepRun], run: Runner, parent: Run) -> list[SweepRun]:
    """Return the trials that finished. One that fails, as by a runaway KL, does not end the sweep."""
    failures = []
    for number, trial in enumerate(trials, start=1):
        log.info("Run %d of %d: %s", number, len(trials), trial.label)
        try:
            run(trial, "evaluate", trial.outcome)
        except TrimtabError as failure:
            log.warning("The run with %s failed. %s", trial.label, failure)
            failures.append(failure)
        finally:
            _nest(trial.outcome, trial.label, parent.id, parent)
    if len(failures) == len(trials):
        raise failures[0]
    return [trial for trial in trials if trial.outcome.get("status") == "FINISHED"]


def _gate(best: SweepRun, run: Runner, parent: Run) -> None:
    """Run the best trial to the end. All but `promote` is cached, so its outcome just gains the verdict."""
    if best.metrics.get("shares_prompts"):
        log.warning("There are too few held-out prompts to give the gate its own. It reuses those that chose the run.")
    gated: Record = {}
    try:
        run(best, "", gated)
    finally:
        _nest(gated, "gate", best.outcome["run_id"], parent)
    own = {name: best.outcome[name] for name in ("run_id", "execution")}
    best.outcome.update(gated, **own, stages=gated["stages"] | best.stages, gate_run_id=gated["run_id"])


def _draw(trials: Sequence[SweepRun], best: SweepRun, parent: Run) -> str:
    """Store the chart beside the best run's report and in MLflow, and return its URI."""
    titles = TITLES | {name: name for name in best.config.policy.named_constraints()}
    scores = {name: title for name, title in titles.items() if all(name in trial.metrics for trial in trials)}
    image = frontier({t.label: t.metrics for t in trials}, scores or {"length": "Length (tokens)"}, best.label)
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
def _parent_run(trial: SweepRun) -> Iterator[Run]:
    def create() -> Run:
        with explained(trial.config.tracking_uri):
            run = Run(trial.config.tracking_uri, trial.config.name, f"sweep-{uuid.uuid4().hex}", time.time())
            keys = ", ".join(trial.combination)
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
