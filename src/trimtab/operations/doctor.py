"""Try everything that a run relies on."""

import uuid
from typing import Any

from trimtab.config.schema import Config
from trimtab.data.sources import temporary_sources
from trimtab.errors import InputError, TrimtabError
from trimtab.redaction import redacted
from trimtab.stages.keys import Keys
from trimtab.store.storage import storage_for
from trimtab.tracking.server import connect, explained


def examine(config: Config) -> dict[str, dict[str, Any]]:
    findings = {}
    for name, check in {"store": _store, "mlflow": _mlflow, "model": _model, "device": _device}.items():
        try:
            findings[name] = {"ok": True, "detail": redacted(check(config))}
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
        raise InputError(f"The experiment {config.name} is deleted. Restore it in MLflow, or change name.")
    return f"{config.tracking_uri} answers."


def _model(config: Config) -> str:
    from trimtab.stages.preflight import check_models

    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        Keys(config, sources)
        check_models(config, sources)
    return f"{config.model} has a config and a tokenizer, and all other inputs are there."


def _device(config: Config) -> str:
    import torch

    from trimtab.models.hardware import best_device, uses_bf16

    device = best_device()
    if config.precision == "bf16" and not uses_bf16("auto", device):
        raise InputError("This device emulates bf16, which is many times slower. Set precision: auto.")
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"The CPU, with {torch.get_num_threads()} threads"
    return f"{name}, in {'bf16' if uses_bf16(config.precision, device) else 'fp32'}."
