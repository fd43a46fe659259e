"""Write, check and run a config on this computer."""

import json
import shlex
import textwrap
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.app import AsJson, ConfigFile, Force, Sets, app
from trimtab.cli.output import Result, answering, cell, say, watch_stage
from trimtab.imports import importing


class Recipe(StrEnum):
    SENTIMENT = "sentiment"
    CHAT = "chat"
    AGENT = "agent"
    VERIFIER = "verifier"
    FLYWHEEL = "flywheel"
    DISTILL = "distill"


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(),
    recipe: Annotated[
        Recipe,
        typer.Option(
            help="A reward model and PPO; SFT and DPO; an agent with a tool; GRPO on a checker; "
            "a model that learns each night from its traces; or a small model that imitates a larger one."
        ),
    ] = Recipe.SENTIMENT,
) -> None:
    """Write a working, commented config and its small inputs."""
    from trimtab.operations.recipes import CONFIG, write_recipe

    say(f"Wrote {', '.join(write_recipe(recipe, folder))}. Next: trimtab run {shlex.quote(str(folder / CONFIG))}")


@app.command()
def validate(file: ConfigFile, sets: Sets = None, as_json: AsJson = False) -> None:
    """Check the config, read all its data and try its scorers, without loading model weights."""
    from trimtab.config.reading import read_config
    from trimtab.data.sources import temporary_sources
    from trimtab.preflight import validation
    from trimtab.runtime.warnings import collecting_warnings

    with answering(as_json, _show_validation) as result, collecting_warnings() as warnings:
        config = read_config(file, sets or ())
        with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
            validation.validate(config, sources, result)
        result.update(warnings=warnings)


def _show_validation(result: Result) -> None:
    from trimtab.data.tally import reading_lines
    from trimtab.preflight.news import in_sentences
    from trimtab.preflight.plan import in_lines

    for role, report in result["data"].items():
        say(f"{role}: {report['rows']} rows, {report.get('held_out', 0)} of them held out")
        for line in reading_lines(report):
            say(f"  {line}")
        say("  tokens: median {p50}, 90 % up to {p90}, 99 % up to {p99}, longest {p100}".format(**report["tokens"]))
        say(f"  example: {json.dumps(report['example'], ensure_ascii=False)[:1000]}")
        if shown := report["rendered"]:
            legend = ", with ⟦the tokens that earn loss⟧" if "⟦" in shown else ""
            say(f"  as the model reads it{legend}:\n{textwrap.indent(shown[:2000], '    ')}")
        for what, places in report["places"].items():
            count, kind = (report["dropped"][what], "dropped for ") if what in report["dropped"] else (report[what], "")
            say(f"  {count} {kind}{what}: {'; '.join(places)}{'; ...' if count > len(places) else ''}")
    for line in in_sentences(result["start"]) if "start" in result else ():
        say(line)
    for tool in result.get("tools", ()):
        say(f"tool: {json.dumps(tool['function'], ensure_ascii=False)}")
    for key, scores in result["scorers"].items():
        say(f"{key} gave {', '.join(cell(score) or 'no score' for score in scores)} to made-up responses")
    for line in in_lines(result["plan"]):
        say(line)
    if gate := result.get("gate"):
        shown = f"a lead of {gate['lead']} standard deviations, four times in five" if gate["lead"] else "no lead"
        say(f"The gate will have {gate['rows']} {gate['unit']}. They can show {shown}.")
    say("Estimated memory: " + ", ".join(f"{gb} GB for {stage}" for stage, gb in result["memory_gb"].items()))
    say(f"The config is valid. Its stages are {', '.join(result['stages'])}.")


@app.command()
def run(
    file: ConfigFile,
    until: Annotated[str, typer.Option(metavar="STAGE", help="Stop after this stage.")] = "",
    processes: Annotated[int, typer.Option(min=1, help="Train in this many processes, one for each GPU.")] = 1,
    force: Force = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Run the pipeline on this computer."""
    with importing():
        from trimtab.backends.local import run_here
        from trimtab.cli.summary import show_summary
        from trimtab.config.reading import read_config

    with answering(as_json, lambda outcome: show_summary(config, outcome)) as result:
        config = read_config(file, sets or ())
        run_here(config, until, processes, watch_stage, result, force=force or ())
