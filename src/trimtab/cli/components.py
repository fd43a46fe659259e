"""The command lines of the pipeline's components."""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.app import app
from trimtab.cli.output import progress, say, watch_stage
from trimtab.errors import InputError
from trimtab.tracking.events import broadcast

steps = typer.Typer(help="One step of the pipeline, as its component runs it.", no_args_is_help=True)
app.add_typer(steps, name="step", rich_help_panel="For orchestrators")

ConfigText = Annotated[str, typer.Option("--config", help="The config itself, as JSON or YAML.")]
Name = Annotated[str, typer.Option("--execution", help="The same for all steps of one run.")]
Output = Annotated[Path, typer.Option(help="The file to write this output to.")]
OptionalOutput = Annotated[Path | None, typer.Option(help="The file to write this output to.")]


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
def rank(folder: str) -> None:
    """One of a training stage's processes, as torchrun starts it."""
    from trimtab.distributed import launch, ranks
    from trimtab.runtime.execution import Execution
    from trimtab.runtime.parameter import from_parameter
    from trimtab.runtime.stage import work_on_stage

    task = launch.read_task(folder)
    execution = Execution(from_parameter(task["config"]), task["name"])
    with (
        redirect_stdout(sys.stderr),
        launch.reporting_failure(folder),
        ranks.process_group(),
        progress(task["stage"]) if ranks.is_rank_zero() else nullcontext(broadcast()) as subscriber,
    ):
        work_on_stage(execution, task["stage"], task["upstream"], subscriber)


@steps.command(hidden=True)
def node(folder: str, ready: Output, index: Annotated[int, typer.Option(envvar="JOB_COMPLETION_INDEX")]) -> None:
    """One of a training stage's other nodes, as their Job starts it."""
    from trimtab.runtime.nodes import join_nodes

    join_nodes(folder, index + 1, ready)


@steps.command()
def finish(
    config: ConfigText,
    name: Name,
    report: Output,
    metrics: Output,
    verdict: OptionalOutput = None,
    outcome: OptionalOutput = None,
    executor_output: OptionalOutput = None,
    executor_input: Annotated[str, typer.Option(help="KFP's JSON, which names the executor's output file.")] = "{}",
) -> None:
    """Write the report and close the MLflow run, however the other steps ended."""
    from trimtab.runtime.outcome import headline_metrics, in_words
    from trimtab.runtime.steps import finish_step
    from trimtab.store.storage import storage_for

    result = finish_step(config, name)
    say(in_words(result))
    _write(report, (storage_for(result["report"]).read(result["report"]) or b"").decode())
    _write(metrics, json.dumps(figures := headline_metrics(result)))
    _write(verdict, in_words(result))
    _write(outcome, json.dumps(result))
    # KFP shows an artifact's metadata, which a container sets through this file.
    named = json.loads(executor_input).get("outputs", {}).get("outputFile")
    metadata = {"artifacts": {"metrics": {"artifacts": [{"metadata": figures}]}}}
    _write(Path(named) if named else executor_output, json.dumps(metadata))


def _write(path: Path | None, text: str) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", errors="replace")
