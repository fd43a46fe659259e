"""Look after a registered model: see what is serving, approve, roll back, export and clean up."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from trimtab.cli.app import AsJson, ConfigFile, Sets, app
from trimtab.cli.output import Result, answering, say, show_table
from trimtab.imports import importing

PANEL = "Operating"
SHOWN_VERSIONS = 10


@app.command(rich_help_panel=PANEL)
def status(
    file: ConfigFile,
    runs: Annotated[int, typer.Option(min=0, help="How many of the last runs to list.")] = 10,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Show what is serving, since when and why, what waits for approval, and how the last runs went."""
    from trimtab.config.reading import read_config
    from trimtab.operations.status import status

    with answering(as_json, _show_status) as result:
        result.update(status(read_config(file, sets or ()), runs))


def _show_status(result: Result) -> None:
    serving = f"version {result['champion']} is the champion" if result["champion"] else "there is no champion"
    say(f"{result['name']}: {serving}" + (f", since {_date(result['since'])} UTC." if result["since"] else "."))
    for reason in result["why"]:
        say(f"  {reason}")
    if pending := result["pending"]:
        say(f"\nVersion {pending} waits for approval: trimtab approve CONFIG {pending}")
        verdicts = next(version["verdicts"] for version in result["versions"] if version["version"] == pending)
        for reason in verdicts[0]["reasons"]:
            say(f"  {reason}")
    if versions := result["versions"][:SHOWN_VERSIONS]:
        say("")
        rows = [
            (v["version"], _date(v["created"]), v["state"] + (", expired" if v["expired"] else "")) for v in versions
        ]
        show_table(("Version", "Registered (UTC)", "State"), rows)
    if result["runs"]:
        say("")
        rows = [(_date(run["began"]), (run["run_id"] or "")[:8], _in_brief(run)) for run in result["runs"]]
        show_table(("Began (UTC)", "Run", "Verdict"), rows)


def _in_brief(run: Result) -> str:
    return run["verdict"] if run["status"] == "FINISHED" else " ".join([f"{run['verdict']}.", *run["reasons"]])[:200]


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(seconds))


@app.command(rich_help_panel=PANEL)
def approve(
    file: ConfigFile,
    version: Annotated[int, typer.Argument(metavar="VERSION", min=1, max=2**31 - 1, help="As `status` names it.")],
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Give the champion alias to a version that passed the gate and waits for a person."""
    from trimtab.config.reading import read_config
    from trimtab.registry.approval import approve

    def show(result: Result) -> None:
        say(f"The champion of {result['name']} is version {version}{'' if result['champion_changed'] else ' already'}.")

    with answering(as_json, show) as result:
        result.update(approve(read_config(file, sets or ()), version))


@app.command(rich_help_panel=PANEL)
def rollback(
    file: ConfigFile,
    to: Annotated[
        int | None,
        typer.Option(min=0, max=2**31 - 1, metavar="VERSION", help="Another former champion, or 0 for none."),
    ] = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Give the champion alias back to the previous champion. A first champion is withdrawn."""
    from trimtab.config.reading import read_config
    from trimtab.registry.approval import roll_back

    restored = "The champion of {name} is version {champion} again, in place of version {rolled_back}."
    withdrawn = "Version {rolled_back} is withdrawn. {name} has no champion, so models:/{name}@champion will not load."
    with answering(as_json, lambda done: say((restored if done["champion"] else withdrawn).format(**done))) as result:
        result.update(roll_back(read_config(file, sets or ()), to))


@app.command(rich_help_panel=PANEL)
def export(
    file: ConfigFile,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="An empty folder, an earlier export, or an s3:// URI.")],
    version: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Default: the champion.")] = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Write the champion as a plain Hugging Face folder, with a model card."""
    from trimtab.config.locations import StoreLocation
    from trimtab.config.reading import checked, read_config

    with answering(
        as_json, lambda done: say("Wrote version {version} of {name} to {folder}.".format(**done))
    ) as result:
        config, destination = read_config(file, sets or ()), checked(StoreLocation, folder, "DIR", Path.cwd())
        with importing():
            from trimtab.operations.export import export
        result.update(export(config, destination, version))


@app.command(rich_help_panel=PANEL)
def gc(
    file: ConfigFile,
    older_than: Annotated[
        float | None,
        typer.Option(min=0, metavar="DAYS", help="Keep what later runs used. Default: 30, and retention.days."),
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete them. Without it, they are listed.")] = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """List the artifacts that no recent run, running job or kept version uses, and what `retention` lets go."""
    from trimtab.config.reading import read_config
    from trimtab.operations.cleaning import clean

    with answering(as_json, lambda result: _show_cleaning(result, config.retention is not None)) as result:
        config = read_config(file, sets or ())
        result.update(clean(config, older_than, delete))


def _show_cleaning(result: Result, has_retention: bool) -> None:
    for place, size in result["sizes"].items():
        say(f"{decimal(size):>10}  {place}")
    ending = "deleted." if result["deleted"] else "can go. --delete removes them."
    say(f"{len(result['sizes'])} folders, with {decimal(result['bytes'])}, {ending}")
    if count := len(result["erased"]):
        say(f"{count} runs on older traces {'lost' if result['deleted'] else 'would lose'} all that quotes those.")
    if count := result["kept_versions"]:
        size, hint = decimal(result["kept_version_bytes"]), "" if has_retention else " `retention` lets old ones go."
        say(f"{count} registered versions keep {size} in MLflow, and their artifacts in the store.{hint}")
