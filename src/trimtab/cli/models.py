"""Score with a reward, and generate with a policy, that a run has made."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.app import app
from trimtab.cli.output import print_lines
from trimtab.errors import InputError

DataFile = Annotated[str, typer.Argument(metavar="FILE", help="JSON Lines, JSON, CSV, Parquet or plain text.")]
TrackingUri = Annotated[str | None, typer.Option(help="Default: MLFLOW_TRACKING_URI, else ./mlflow.db.")]
TrackingConfig = Annotated[Path | None, typer.Option("--config", help="Take the tracking URI from this config.")]


@app.command()
def score(
    reward: Annotated[str, typer.Argument(metavar="REWARD", help="train-reward's URI, or normalize's.")], file: DataFile
) -> None:
    """Print each row (prompt, response) as JSON Lines, with its score added."""
    from trimtab.data.sources import temporary_sources
    from trimtab.operations.inference import scored_rows

    with temporary_sources(tracking_uri_of(None, None)) as sources:
        print_lines(scored_rows(sources, _located(reward), _located(file)))


@app.command()
def generate(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="tune-policy's URI, or a models:/ URI.")],
    file: DataFile,
    samples: Annotated[int, typer.Option(min=1, help="Responses for each prompt.")] = 1,
    seed: int = 0,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Default: as in tuning, or until a chat model ends its answer.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: as in tuning.")] = None,
    beta: Annotated[float | None, typer.Option(help="ILQL's steering strength. Default: the saved one.")] = None,
    best_of: Annotated[int, typer.Option(min=1, help="Keep the best of this many, by the reward.")] = 1,
    reward: Annotated[str | None, typer.Option(help="For --best-of. Default: the policy's own.")] = None,
    qrs: Annotated[bool, typer.Option("--qrs", help="Quasi-rejection sampling toward the target.")] = False,
    acceptance: Annotated[float, typer.Option(min=0.001, max=1, help="The share that --qrs keeps.")] = 0.1,
    environment: Annotated[
        Path | None, typer.Option(metavar="CONFIG", help="Let the model use this config's tools and environment.")
    ] = None,
    tracking_uri: TrackingUri = None,
    config: TrackingConfig = None,
) -> None:
    """Print JSON Lines of prompt and response."""
    from trimtab.config.reading import read_config
    from trimtab.data.sources import temporary_sources
    from trimtab.operations.inference import Sampling, generated_rows

    if reward and best_of == 1:
        raise InputError("--reward picks the best of several responses. Add --best-of N.")
    rate, judged_by = acceptance if qrs else None, reward and _located(reward)
    world = read_config(environment).environment if environment else None
    if environment and not world:
        raise InputError(f"{environment} has no `environment` section. Add one, or leave --environment out.")
    if world and (qrs or best_of > 1):
        raise InputError("A tool may act on the world, so no conversation is thrown away. Drop --best-of and --qrs.")
    how = Sampling(samples, seed, max_new_tokens, temperature, beta, best_of, judged_by, rate, world)
    with temporary_sources(tracking_uri_of(tracking_uri, config or environment)) as sources:
        print_lines(generated_rows(sources, _located(policy), _located(file), how))


def _located(source: str) -> str:
    from trimtab.config.locations import path_or_hub_id

    return path_or_hub_id(source, Path.cwd())


def tracking_uri_of(given: str | None, config: Path | None) -> str:
    from trimtab.config.locations import TrackingLocation
    from trimtab.config.reading import checked, read_config
    from trimtab.config.schema import default_tracking_uri

    if config and not given:
        return read_config(config).tracking_uri
    return checked(TrackingLocation, given or default_tracking_uri(), "the tracking URI", Path.cwd())
