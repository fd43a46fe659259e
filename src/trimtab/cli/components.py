"""The command lines of the pipeline's components."""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.app import app
from trimtab.cli.output import progress, watch_stage
from trimtab.errors import InputError
from trimtab.tracking.events import broadcast

steps = typer.Typer(help="One step of the pipeline, as its component runs it.", no_args_is_help=True)
app.add_typer(steps, name="step", rich_help_panel="For orchestrators")

ConfigText = Annotated[str, typer.Option("--config", help="The config itself, as JSON or YAML.")]
Name = Annotated[str, typer.Option("--execution", help="The same for all steps of one run.")]
Output = Annotated[Path, typer.Option(help="The file to write this output to.")]


@steps.command()
def start(config: ConfigText, name: Name, pending: Output, overrides: str = "", until: str = "") -> None:
    """Pin the inputs, open the MLflow run, and say whether a stage has work to do."""
    from trimtab.runtime.steps import start_step

    _write(pending, json.dumps(start_step(config, name, overrides, until)))


@steps.command()
def stage(
    stage: str,
    config: ConfigText,
    name: Name,
    uri: Output,
    inputs: Annotated[list[str] | None, typer.Argument(metavar="[UPSTREAM URI]...")] = None,
) -> None:
    """Find or make one stage's artifact."""
    from trimtab.runtime.steps import stage_step

    if len(words := inputs or []) % 2:
        raise InputError("Give each upstream stage's name, then its URI.")
    _write(uri, stage_step(stage, config, name, dict(zip(words[::2], words[1::2], strict=True)), watch_stage))


@steps.command(hidden=True)
def worker(folder: Path) -> None:
    """One of a training stage's processes, as torchrun starts it."""
    from trimtab.distributed import launch, ranks
    from trimtab.runtime.execution import Execution
    from trimtab.runtime.parameter import from_parameter
    from trimtab.runtime.stage import work_on_stage

    task = json.loads((folder / launch.TASK).read_bytes())
    execution = Execution(from_parameter(task["config"]), task["name"])
    with (
        redirect_stdout(sys.stderr),
        ranks.process_group(),
        launch.reporting_failure(folder),
        progress(task["stage"]) if ranks.is_rank_zero() else nullcontext(broadcast()) as subscriber,
    ):
        work_on_stage(execution, task["stage"], task["upstream"], subscriber)


@steps.command()
def finish(config: ConfigText, name: Name, report: Output, metrics: Output, executor_output: Output) -> None:
    """Write the report and close the MLflow run, however the other steps ended."""
    from trimtab.runtime.finish import headline_metrics
    from trimtab.runtime.steps import finish_step
    from trimtab.store.storage import storage_for

    outcome = finish_step(config, name)
    _write(report, (storage_for(outcome["report"]).read(outcome["report"]) or b"").decode())
    _write(metrics, json.dumps(figures := headline_metrics(outcome)))
    # KFP shows an artifact's metadata, which a container sets through this file.
    _write(executor_output, json.dumps({"artifacts": {"metrics": {"artifacts": [{"metadata": figures}]}}}))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
