"""Try everything that a run relies on."""

import tempfile
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.config.schema import Config
from trimtab.data.sources import temporary_sources
from trimtab.errors import InputError, TrimtabError
from trimtab.operations.cluster_checks import cluster_checks
from trimtab.preflight.plan import make_plan
from trimtab.preflight.validation import facts_of
from trimtab.redaction import redacted
from trimtab.registry.client import Registry
from trimtab.registry.versions import predecessors
from trimtab.stages.catalog import stages_of
from trimtab.stages.keys import Keys
from trimtab.store.storage import storage_for
from trimtab.tracking.run import Run
from trimtab.tracking.server import connect, explained


def examine(
    config: Config, host: str | None = None, namespace: str | None = None, token: str | None = None
) -> dict[str, dict[str, Any]]:
    """Return each check's finding. `host` is KFP's API. Without it, the engine is Argo."""
    local = {
        "store": _store,
        "mlflow": _mlflow,
        "artifacts": _artifacts,
        "champion": _champion,
        "model": _model,
        "device": _device,
    }
    checks: dict[str, Callable[[], str]] = {name: partial(check, config) for name, check in local.items()}
    if config.platform:
        checks |= cluster_checks(config, host, namespace, token)
    findings = {}
    for name, check in checks.items():
        try:
            findings[name] = {"ok": True, "detail": redacted(check())}
        except TrimtabError as fault:
            findings[name] = {"ok": False, "detail": redacted(str(fault))}
    return findings


def _store(config: Config) -> str:
    storage, probe = storage_for(config.store), f"{config.store}/probe-{uuid.uuid4().hex}"
    try:
        written = [storage.write(probe, content, only_if_new=True) for content in (b"first", b"second")]
        kept = storage.read(probe)
        storage.delete(probe)
    except OSError as error:
        raise InputError(f"{config.store} cannot be written: {error.strerror}. Set store to another place.") from error
    if written != [True, False] or kept != b"first":
        raise InputError(f"{config.store} ignores If-None-Match, so racing runs are not safe. Upgrade that server.")
    return f"{config.store} can be read and written, conditionally too."


def _mlflow(config: Config) -> str:
    with explained(config.tracking_uri):
        experiment = connect(config.tracking_uri).get_experiment_by_name(config.name)
    if experiment and experiment.lifecycle_stage == "deleted":
        raise InputError(f"The experiment {config.name} is deleted. Restore it, or rename it by changing `name`.")
    return f"{config.tracking_uri} answers."


def _artifacts(config: Config) -> str:
    """Write a file where a promoted model would go, in a run that is then deleted, and read it back."""
    probe = f"doctor-{uuid.uuid4().hex}"
    with explained(config.tracking_uri), tempfile.TemporaryDirectory() as folder:
        run = Run(config.tracking_uri, config.name, probe, time.time())
        try:
            run.require_shared_artifacts(same_disk_will_do=not config.platform)
            run.client.log_text(run.id, probe, "model/probe")
            read = Path(run.client.download_artifacts(run.id, "model/probe", folder)).read_text()
        finally:
            run.client.delete_run(run.id)
    root = run.info.artifact_uri.partition(f"/{run.id}")[0]
    if read != probe:
        raise InputError(f"{root} gave back another file than was written. Check MLflow's artifact root.")
    return f"A model that is written to {root} can be read back."


def _champion(config: Config) -> str:
    """Check the files of the champion, and of the version that a rollback would restore."""
    registry = Registry(config.tracking_uri, config.name)
    if not (champion := registry.champion()):
        return f"{config.name} has no champion yet."
    fallback = [version for version in predecessors(champion, registry.versions())[:1] if not version.is_expired]
    for version in (champion, *fallback):
        registry.verify(version)
    also = f" So does version {fallback[0].number}, which a rollback would restore." if fallback else ""
    return f"The champion, version {champion.number}, matches its hashes.{also}"


def _model(config: Config) -> str:
    from trimtab.preflight.checks import check_environment, check_models

    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        Keys(config, sources)
        planned = make_plan(config, facts_of(config, sources), stages_of(config)).config
        check_models(planned, sources)
        check_environment(planned, sources)
    return f"{config.model} has a config and a tokenizer, and all other inputs are there."


def _device(config: Config) -> str:
    import torch

    from trimtab.models.hardware import best_device, uses_bf16

    device = best_device()
    if config.precision == "bf16" and not uses_bf16("auto", device):
        raise InputError("This device emulates bf16, which is many times slower. Set precision: auto.")
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"The CPU, with {torch.get_num_threads()} threads"
    unused = " Apple's GPU is not supported." if torch.backends.mps.is_available() else ""
    return f"{name}, in {'bf16' if uses_bf16(config.precision, device) else 'fp32'}.{unused}"
