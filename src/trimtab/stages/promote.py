"""Register the policy, and make it the champion if it passes the gate."""

import shutil
import time
from dataclasses import replace

from trimtab import __version__
from trimtab.data.adapter_folders import digests_beneath, is_adapter
from trimtab.models.policy_files import save_generation
from trimtab.serving import package
from trimtab.stages.catalog import tuned_by
from trimtab.stages.changes import RELEASE, made_with
from trimtab.stages.job import Job, Results
from trimtab.stages.keys import Keys
from trimtab.stages.verdict import Champion, decide
from trimtab.store.hashing import digest
from trimtab.tracking.model_files import write_manifest
from trimtab.tracking.model_version import (
    ARTIFACT_URI,
    BASE_DIGEST,
    FILES_DIGEST,
    RECIPE,
    Change,
    Verdict,
    Version,
    number_of,
)
from trimtab.tracking.registry import POLICY, Registry
from trimtab.tracking.standing import standing
from trimtab.tracking.succession import Succession

_RECIPE_SECTIONS = ("model", "sft", "label", "reward", "normalize", "generation", "policy")


def run(job: Job) -> Results:
    registry = Registry(job.config.tracking_uri, job.config.name)
    version = registry.holding(job.inputs[tuned_by(job.inputs)].digest)
    if version and not version.is_expired:
        registry.verify(version)
    else:
        version = _register(job, registry)

    succession = Succession(registry, job.store)
    while not _challenge(job, succession, version.number):
        pass  # another run changed the champion meanwhile, so the new one must be beaten too

    version, champion = registry.version(version.number), number_of(registry.champion())
    result = standing(version, version.verdicts_of(job.key)[-1], champion, job.open_run().id)
    job.reasons += result.reasons
    return result.metrics


def _challenge(job: Job, succession: Succession, number: int) -> bool:
    """Get a verdict against the current champion, and act on it. Return False if that came too late."""
    registry, champion = succession.registry, succession.champion()
    version = registry.version(number)
    if not (verdict := version.verdict(job.key, number_of(champion))):
        verdict = _decide(job, registry, version, champion)
        registry.record_verdict(version, verdict)
        if version.is_unused(verdict):  # it won, maybe under another judge than it was registered with
            registry.tag(number, made_with(job))
    if not version.is_unused(verdict) or number == number_of(champion):
        return True
    if verdict.needs_approval:
        return number_of(succession.champion()) == verdict.rival
    change = Change("promoted", number, number_of(champion), time.time(), verdict.name, job.open_run().id)
    return succession.commit(change)


def _decide(job: Job, registry: Registry, version: Version, champion: Version | None) -> Verdict:
    assert job.config.promote
    earlier = len(version.verdicts_of(job.key))
    name = job.key[:16] + (f".{earlier + 1}" if earlier else "")
    refused = Verdict(name, False, [], {}, rival=number_of(champion), time=time.time())
    is_champion = version.number == number_of(champion)
    rolled_back = [] if is_champion else [each for each in registry.versions() if each.was_rolled_back]
    if same := [each.number for each in rolled_back if each.digest == version.digest]:
        reason = f"These weights were rolled back, as version {same[0]}. To restore them, move the alias by hand."
        return replace(refused, reasons=[reason])

    scratch = job.sources.scratch / "champion"
    try:
        folder = registry.download(champion.number, scratch) if champion and not is_champion else None
        passed, reasons, figures = decide(job, Champion(champion.number, champion.tags, folder) if champion else None)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

    doubts = [each.number for each in rolled_back if _casts_doubt(each, _recipe(job), champion)]
    if passed and doubts:
        reasons = [f"Version {doubts[-1]} was made with the same settings, and was rolled back.", *reasons]
    waits = passed and not is_champion and (bool(doubts) or job.config.promote.approval == "manual")
    return replace(refused, promoted=passed and not waits, needs_approval=waits, reasons=reasons, figures=figures)


def _casts_doubt(rolled_back: Version, recipe: str, champion: Version | None) -> bool:
    """Return whether a rollback speaks against these settings. It does until a later version of them is serving."""
    # A version from another release may have had any settings.
    its_recipe = rolled_back.tags.get(RECIPE) if rolled_back.tags.get(RELEASE) == __version__ else None
    if champion and champion.number > rolled_back.number and its_recipe in (None, champion.tags.get(RECIPE)):
        return False
    return its_recipe in (None, recipe)


def _recipe(job: Job) -> str:
    """Return a digest of how the model was tuned, whatever the data, the plan that follows from it, and the seed."""
    values = Keys(job.unplanned, job.sources).hashed
    return digest([values.get(section) for section in _RECIPE_SECTIONS])[:16]


def _register(job: Job, registry: Registry) -> Version:
    config, tuned = job.config, tuned_by(job.inputs)
    tags = {ARTIFACT_URI + stage: artifact.uri for stage, artifact in job.inputs.items()} | made_with(job)
    tags |= {"trimtab.method": job.whole_config.method_name, "trimtab.base_model": config.model, RECIPE: _recipe(job)}
    if normalize := job.inputs.get("normalize"):
        tags |= {f"trimtab.{name}": repr(normalize.manifest.metrics[name]) for name in ("gain", "bias")}
    if is_adapter(job.input(tuned)):
        tags[BASE_DIGEST] = " ".join(digests_beneath(config.model, job.sources))
    model = job.sources.scratch / "model"
    prompts = job.prompts.evaluation
    tuned_on_chat = bool(config.data.as_chat) or any(not isinstance(prompt.content, str) for prompt in prompts)
    package(job.input(tuned), model, tuned_on_chat)
    try:
        if tuned == "sft":  # it is served as it was evaluated
            save_generation(model / POLICY, config.generation)
        tags[FILES_DIGEST] = write_manifest(model / POLICY, job.inputs[tuned].manifest)
        return registry.register(model, job.open_run(), job.inputs[tuned].digest, tags)
    finally:
        shutil.rmtree(model)
