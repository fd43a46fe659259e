"""The application, and the arguments that its commands share."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.versions import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The run's YAML file.", show_default=False)]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a config key. The value is YAML.")
]
Force = Annotated[
    list[str] | None, typer.Option("--force", metavar="STAGE", help="Redo this stage, and all that depends on it.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object. Progress goes to standard error.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trimtab {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print it and exit.")] = False,
) -> None:
    """Tune a language model to a reward. Start with `trimtab init`."""
