"""The command lines of the pipeline's components."""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.app import app
from trimtab.cli.output import console, progress
from trimtab.errors import InputError
from trimtab.training.events import broadcast

steps = typer.Typer(help="One step of the pipeline, as its component runs it.", no_args_is_help=True)
app.add_typer(steps, name="step", rich_help_panel="For orchestrators")

ConfigText = Annotated[str, typer.Option("--config", help="The config itself, as JSON or YAML.")]
Name = Annotated[str, typer.Option("--execution", help="The same for all steps of one run.")]
Output = Annotated[Path, typer.Option(help="The file to write this output to.")]


@steps.command()
def start(config: ConfigText, name: Name, pending: Output, overrides: str = "", until: str = "") -> None:
    """Pin the inputs, open the MLflow run, and say whether a stage has work to do."""
    from trimtab.orchestration import start
    from trimtab.orchestration.execution import Execution
    from trimtab.orchestration.faults import patiently, recording_failure
    from trimtab.orchestration.parameter import from_parameter, overridden

    execution = Execution(from_parameter(config), name)
    with recording_failure(execution, "start"):
        patiently(lambda: execution.begin(overridden(execution.given, overrides)))
        _write(pending, json.dumps(patiently(lambda: start.start(execution, until))))


@steps.command()
def stage(
    stage: str,
    config: ConfigText,
    name: Name,
    uri: Output,
    inputs: Annotated[list[str] | None, typer.Argument(metavar="[UPSTREAM URI]...")] = None,
) -> None:
    """Find or make one stage's artifact."""
    from trimtab.orchestration.execution import Execution
    from trimtab.orchestration.faults import patiently, recording_failure
    from trimtab.orchestration.parameter import from_parameter
    from trimtab.orchestration.stage import run_stage

    if len(words := inputs or []) % 2:
        raise InputError("Give each upstream stage's name, then its URI.")
    execution, upstream = (Execution(from_parameter(config), name), dict(zip(words[::2], words[1::2], strict=True)))
    with recording_failure(execution, stage), progress(stage) as subscriber:
        _write(uri, patiently(lambda: run_stage(execution, stage, upstream, subscriber)).uri)
    result = execution.read(stage)
    console.print(f"{stage}: " + ("cached" if result["cached"] else f"done in {result['seconds']:.0f} s"))


@steps.command(hidden=True)
def worker(folder: Path) -> None:
    """One of a training stage's processes, as torchrun starts it."""
    from trimtab.models import ranks
    from trimtab.orchestration import workers
    from trimtab.orchestration.execution import Execution
    from trimtab.orchestration.parameter import from_parameter
    from trimtab.orchestration.stage import work_on_stage

    task = json.loads((folder / workers.TASK).read_bytes())
    execution = Execution(from_parameter(task["config"]), task["name"])
    with (
        redirect_stdout(sys.stderr),
        ranks.joined(),
        workers.reporting_failure(folder),
        progress(task["stage"]) if ranks.is_leader() else nullcontext(broadcast()) as subscriber,
    ):
        work_on_stage(execution, task["stage"], task["upstream"], subscriber)


@steps.command()
def finish(config: ConfigText, name: Name, report: Output, metrics: Output, executor_output: Output) -> None:
    """Write the report and close the MLflow run, however the other steps ended."""
    from trimtab.orchestration import finish
    from trimtab.orchestration.execution import Execution
    from trimtab.orchestration.parameter import from_parameter

    execution = Execution(from_parameter(config), name)
    outcome = finish.finish(execution)
    _write(report, (execution.store.storage.read(outcome["report"]) or b"").decode())
    _write(metrics, json.dumps(figures := finish.headline_metrics(outcome)))
    # KFP shows an artifact's metadata, which a container sets through this file.
    _write(executor_output, json.dumps({"artifacts": {"metrics": {"artifacts": [{"metadata": figures}]}}}))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
