"""Put a config on a cluster, and look after it."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab.cli.app import AsJson, ConfigFile, Force, Sets, app
from trimtab.cli.output import Result, answering, say, show_table
from trimtab.cli.sweep import Grid, show_sweep, sweep_on_cluster
from trimtab.errors import BY_EXIT_STATUS, InputError, TrimtabError

if TYPE_CHECKING:
    from trimtab.config.schema import Config

PANEL = "On a cluster"
Upload = Annotated[bool, typer.Option("--upload", help="Copy local data, models and scorers into the store.")]
Host = Annotated[str | None, typer.Option(metavar="URL", help="The KFP API. Without it, Argo through KUBECONFIG.")]
Namespace = Annotated[str | None, typer.Option(help="Yours, on multi-user Kubeflow. For Argo, the context's.")]
Token = Annotated[str | None, typer.Option(envvar="KFP_TOKEN", help="A bearer token for KFP.")]


class Orchestrator(StrEnum):
    KFP = "kfp"
    ARGO = "argo"


@app.command("compile", rich_help_panel=PANEL)
def compile_(
    file: ConfigFile,
    target: Annotated[Orchestrator, typer.Option(help="The engine to run it.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The YAML file to write.")],
    upload: Upload = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Write the KFP IR, or the Argo resources. Without --upload, it contacts no server."""
    import yaml

    from trimtab.backends.argo.resources import compile_argo
    from trimtab.backends.kubeflow.pipeline import compile_kfp
    from trimtab.config.reading import read_config
    from trimtab.stages.catalog import stages_of

    with answering(as_json, lambda _: say(f"Wrote {output}.")) as result:
        config = read_config(file, sets or ())
        documents = (compile_kfp if target == Orchestrator.KFP else compile_argo)(config, upload)
        output.parent.mkdir(parents=True, exist_ok=True)
        # Through JSON, so that shared parts are written out and not as YAML aliases.
        output.write_text(yaml.safe_dump_all(json.loads(json.dumps(documents)), sort_keys=False))
        result.update(file=str(output.resolve()), target=target, stages=list(stages_of(config)))


@app.command(rich_help_panel=PANEL)
def submit(
    file: ConfigFile,
    host: Host = None,
    namespace: Namespace = None,
    token: Token = None,
    once: Annotated[bool, typer.Option("--once", help="Start one run, even if there is a schedule.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Start one run, and wait for its end.")] = False,
    override: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Start one run, with this key changed.")
    ] = None,
    controller_timezone: Annotated[str, typer.Option(help="The zone that KFP reads schedules in.")] = "UTC",
    until: Annotated[str, typer.Option(metavar="STAGE", help="Start one run, which stops after this stage.")] = "",
    force: Force = None,
    grid: Grid = None,
    upload: Upload = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Start a run on Argo or KFP or, with platform.schedule, set the schedule."""
    from trimtab.backends.argo.submit import ArgoSubmission
    from trimtab.backends.cluster import platform_of
    from trimtab.backends.kube import Cluster
    from trimtab.backends.kubeflow.submit import KfpSubmission
    from trimtab.config.reading import read_config, read_override
    from trimtab.runtime.outcome import in_words
    from trimtab.runtime.parameter import FORCE, check_forced

    with answering(as_json, show_sweep if grid else lambda result: _show_submission(config, result)) as result:
        config, overrides = read_config(file, sets or ()), dict(map(read_override, override or ()))
        if grid and (force or until):
            raise InputError("--grid cannot go with --force or --until. Leave those out.")
        check_forced(config, force or (), until)
        overrides |= {FORCE: force} if force else {}
        scheduling = platform_of(config).schedule and not (once or wait or overrides or until)
        submission = (
            KfpSubmission(config, host, namespace, token, upload)
            if host
            else ArgoSubmission(config, Cluster.connect(namespace), upload)
        )
        if grid:
            sweep_on_cluster(submission, file, sets or [], grid, overrides, result)
        elif not scheduling:
            result.update(submission.run(overrides, wait, until))
            if status := result.get("exit_status"):
                raise BY_EXIT_STATUS[status](in_words(result))
        elif isinstance(submission, KfpSubmission):
            result.update(submission.schedule(controller_timezone))
        else:
            result.update(submission.schedule())


def _show_submission(config: "Config", result: Result) -> None:
    from trimtab.cli.summary import show_summary
    from trimtab.runtime.outcome import in_words

    if "verdict" not in result:
        show_table(("", ""), result.items())
        return
    try:
        show_summary(config, result)
    except TrimtabError:  # its samples are in the store, which may be out of this computer's reach
        say(in_words(result))


@app.command(rich_help_panel=PANEL)
def doctor(
    file: ConfigFile,
    host: Host = None,
    namespace: Namespace = None,
    token: Token = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Check the store, MLflow, the model and the device and, with a platform section, the cluster."""
    from trimtab.config.reading import read_config
    from trimtab.operations.doctor import examine

    with answering(as_json, lambda result: say(_findings(result))) as result:
        result.update(checks=examine(read_config(file, sets or ()), host, namespace, token))
        if not all(finding["ok"] for finding in result["checks"].values()):
            raise InputError(f"Not all is well.\n{_findings(result)}")


def _findings(result: Result) -> str:
    checks = result["checks"].items()
    return "\n".join(f"{'ok' if found['ok'] else 'FAILED':7}{name}: {found['detail']}" for name, found in checks)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors and CI."""
    from trimtab.config.schema import Config

    print(json.dumps(Config.model_json_schema(), indent=1))
