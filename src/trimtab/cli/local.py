"""Write, check and run a config on this computer."""

import json
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.app import AsJson, ConfigFile, Sets, app
from trimtab.cli.output import Result, answering, say, watch_stage
from trimtab.errors import InputError

STARTER = ("trimtab.yaml", "prompts.txt")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a working, commented config and its prompts."""
    if taken := [name for name in STARTER if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists already, and is left as it is. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in STARTER:
            (folder / name).write_bytes(files("trimtab").joinpath("starter", name).read_bytes())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Name another folder.") from error
    say(f"Wrote {' and '.join(STARTER)}. Next: trimtab run {shlex.quote(str(folder / STARTER[0]))}")


@app.command()
def validate(file: ConfigFile, sets: Sets = None, as_json: AsJson = False) -> None:
    """Check the config and read all its data, without loading model weights."""
    from trimtab.config.reading import read_config
    from trimtab.data.sources import temporary_sources
    from trimtab.stages.catalog import stages_of
    from trimtab.stages.keys import Keys

    with answering(as_json, _show_validation) as result:
        config = read_config(file, sets or ())
        with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
            stages = list(stages_of(config))
            Keys(config, sources)
            from trimtab.stages import preflight  # imports torch, which a missing file need not wait for

            preflight.check_models(config, sources)
            result.update(data=preflight.check_data(config, sources), stages=stages)
            result.update(memory_gb=preflight.estimate_memory(config, sources, result["data"]))


def _show_validation(result: Result) -> None:
    for role, report in result["data"].items():
        say(f"{role}: {report['rows']} rows, {report.get('held_out', 0)} of them held out")
        say("  tokens: median {p50}, 90 % up to {p90}, 99 % up to {p99}, longest {p100}".format(**report["tokens"]))
        say(f"  example: {json.dumps(report['example'], ensure_ascii=False)[:1000]}")
        for what, places in report["places"].items():
            count, kind = (report["dropped"][what], "dropped for ") if what in report["dropped"] else (report[what], "")
            say(f"  {count} {kind}{what}: {'; '.join(places)}{'; ...' if count > len(places) else ''}")
    say("Estimated memory: " + ", ".join(f"{gb} GB for {stage}" for stage, gb in result["memory_gb"].items()))
    say(f"The config is valid. Its stages are {', '.join(result['stages'])}.")


@app.command()
def run(
    file: ConfigFile,
    until: Annotated[str, typer.Option(metavar="STAGE", help="Stop after this stage.")] = "",
    processes: Annotated[int, typer.Option(min=1, help="Train in this many processes, one for each GPU.")] = 1,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Run the pipeline on this computer."""
    from trimtab.backends.local import run_here
    from trimtab.cli.summary import show_summary
    from trimtab.config.reading import read_config

    with answering(as_json, lambda outcome: show_summary(config, outcome)) as result:
        config = read_config(file, sets or ())
        run_here(config, until, processes, watch_stage, result)
