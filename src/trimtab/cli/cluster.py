"""Put a config on a cluster, and look after it."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.app import AsJson, ConfigFile, Sets, app
from trimtab.cli.output import Result, answering, say, show_table
from trimtab.errors import InputError, TrimtabError

PANEL = "On a cluster"
Upload = Annotated[bool, typer.Option("--upload", help="Copy local data, models and scorers into the store.")]


class Target(StrEnum):
    KFP = "kfp"
    ARGO = "argo"


@app.command("compile", rich_help_panel=PANEL)
def compile_(
    file: ConfigFile,
    target: Annotated[Target, typer.Option(help="The engine to run it.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The YAML file to write.")],
    upload: Upload = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Write the KFP IR, or the Argo resources. Without --upload, it contacts no server."""
    import yaml

    from trimtab.backends.argo import compile_argo
    from trimtab.backends.kubeflow import compile_kfp
    from trimtab.config.reading import read_config
    from trimtab.stages.catalog import stages_of

    with answering(as_json, lambda _: say(f"Wrote {output}.")) as result:
        config = read_config(file, sets or ())
        documents = (compile_kfp if target == Target.KFP else compile_argo)(config, upload)
        output.parent.mkdir(parents=True, exist_ok=True)
        # Through JSON, so that shared parts are written out and not as YAML aliases.
        output.write_text(yaml.safe_dump_all(json.loads(json.dumps(documents)), sort_keys=False))
        result.update(file=str(output.resolve()), target=target, stages=list(stages_of(config)))


@app.command(rich_help_panel=PANEL)
def submit(
    file: ConfigFile,
    host: Annotated[str, typer.Option(metavar="URL", help="The KFP API.")],
    namespace: Annotated[str | None, typer.Option(help="Yours, on multi-user Kubeflow.")] = None,
    token: Annotated[str | None, typer.Option(envvar="KFP_TOKEN", help="A bearer token.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Start one run, even if there is a schedule.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Start one run, and wait for its end.")] = False,
    override: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Start one run, with this key changed.")
    ] = None,
    controller_timezone: Annotated[str, typer.Option(help="The zone that KFP reads schedules in.")] = "UTC",
    upload: Upload = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Start a KFP run or, with platform.schedule, create or replace the recurring run."""
    from trimtab.backends.cluster import platform_of
    from trimtab.backends.submit import Submission
    from trimtab.config.reading import read_config, read_override

    with answering(as_json, lambda result: show_table(("", ""), result.items())) as result:
        config = read_config(file, sets or ())
        submission = Submission(config, host, namespace, token, upload)
        if platform_of(config).schedule and not (once or wait or override):
            result.update(submission.schedule(controller_timezone))
        else:
            result.update(submission.run(dict(map(read_override, override or ())), wait))
        if wait and result["state"] != "SUCCEEDED":
            raise TrimtabError(f"The run {result['kfp_run_id']} ended as {result['state']}. Its report says why.")


@app.command(rich_help_panel=PANEL)
def doctor(file: ConfigFile, sets: Sets = None, as_json: AsJson = False) -> None:
    """Check the store, MLflow, the model and the device."""
    from trimtab.config.reading import read_config
    from trimtab.operations.doctor import examine

    with answering(as_json, lambda result: say(_findings(result))) as result:
        result.update(checks=examine(read_config(file, sets or ())))
        if not all(finding["ok"] for finding in result["checks"].values()):
            raise InputError(f"Not all is well.\n{_findings(result)}")


def _findings(result: Result) -> str:
    checks = result["checks"].items()
    return "\n".join(f"{'ok' if found['ok'] else 'FAILED':7}{name}: {found['detail']}" for name, found in checks)


@app.command(rich_help_panel=PANEL)
def gc(
    file: ConfigFile,
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Keep what later runs used.")] = 30,
    delete: Annotated[bool, typer.Option("--delete", help="Delete them. Without it, they are listed.")] = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """List the artifacts and checkpoints that no recent run, running job or registered model uses."""
    from trimtab.config.reading import read_config
    from trimtab.operations import cleaning

    def show(result: Result) -> None:
        ending = "deleted." if delete else "can go. --delete removes them."
        say("\n".join([*result["unused"], f"{len(result['unused'])} folders {ending}"]))

    with answering(as_json, show) as result:
        config = read_config(file, sets or ())
        result.update(unused=cleaning.garbage(config, older_than), deleted=delete)
        cleaning.delete(config, result["unused"] if delete else ())


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors and CI."""
    from trimtab.config.schema import Config

    print(json.dumps(Config.model_json_schema(), indent=1))
