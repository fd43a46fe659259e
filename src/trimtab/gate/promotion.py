"""Register the policy, and make it the champion if it passes the gate.

A version keeps its verdicts, so a run that comes again acts on the stored one, and holds no second contest.
"""

import shutil
import time
from dataclasses import replace

from trimtab.data.adapter_folders import is_adapter
from trimtab.gate.candidate import Candidate, made_with
from trimtab.gate.decision import Champion, decide
from trimtab.gate.recipe import lineage_tags, settings_digest
from trimtab.models.lineage import tuned_by
from trimtab.models.policy_files import save_generation
from trimtab.registry.champion_log import ChampionLog
from trimtab.registry.client import POLICY, Registry, write_manifest
from trimtab.registry.ledger import ROWS, Ledger, record_new_rows
from trimtab.registry.versions import (
    ARTIFACT_URI,
    BASE_DIGEST,
    FILES_DIGEST,
    PARENT,
    RELEASE,
    SETTINGS,
    Change,
    Standing,
    Verdict,
    Version,
    number_of,
    standing,
)
from trimtab.serving import package
from trimtab.tracking.history import HISTORY
from trimtab.versions import __version__, to_json


def promote(run: Candidate) -> Standing:
    registry = Registry(run.config.tracking_uri, run.config.name)
    version = registry.holding(run.inputs[tuned_by(run.inputs)].digest)
    ledger, new_rows = _ledger(run)
    if version and not version.is_expired:
        registry.verify(version)
    else:
        version = _register(run, registry, ledger)
    if run.sources.start:
        record_new_rows(registry, run.store, version, new_rows)

    champion_log = ChampionLog(registry, run.store)
    while not _settle(run, champion_log, version.number):
        pass  # another run changed the champion meanwhile, so the new one must be beaten too

    version, champion = registry.version(version.number), number_of(registry.champion())
    has_news = champion_log.claim_news(run.open_run().id, champion)
    return standing(version, version.verdicts_of(run.key)[-1], champion, has_news)


def _settle(run: Candidate, champion_log: ChampionLog, number: int) -> bool:
    """Get a verdict against the current champion, and act on it. Return False if the champion changed meanwhile."""
    registry, champion = champion_log.registry, champion_log.champion()
    version = registry.version(number)
    if not (verdict := version.verdict(run.key, number_of(champion))):
        verdict = _decide(run, registry, version, champion)
        registry.record_verdict(version, verdict)
        if version.has_unapplied_pass(verdict):
            registry.tag(number, made_with(run))  # the judge may have changed since it was registered
    if not version.has_unapplied_pass(verdict) or number == number_of(champion):
        return True
    if verdict.needs_approval:
        return number_of(champion_log.champion()) == verdict.rival
    change = Change("promoted", number, number_of(champion), time.time(), verdict.name, run.open_run().id)
    return champion_log.commit(change)


def _decide(run: Candidate, registry: Registry, version: Version, champion: Version | None) -> Verdict:
    assert run.config.promote
    earlier = len(version.verdicts_of(run.key))
    name = run.key[:16] + (f".{earlier + 1}" if earlier else "")
    refused = Verdict(name, False, [], {}, rival=number_of(champion), time=time.time())
    is_champion = version.number == number_of(champion)
    rolled_back = [] if is_champion else [each for each in registry.versions() if each.was_rolled_back]
    if same := [each.number for each in rolled_back if each.digest == version.digest]:
        reason = f"These weights were rolled back, as version {same[0]}. To restore them, move the alias by hand."
        return replace(refused, reasons=[reason])

    scratch = run.sources.scratch / "champion"
    try:
        folder = registry.download(champion.number, scratch) if champion and not is_champion else None
        passed, reasons, figures = decide(run, Champion(champion.number, champion.tags, folder) if champion else None)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

    doubts = [each for each in rolled_back if _casts_doubt(each, settings_digest(run.hashed_settings), champion)]
    if passed and doubts:
        was = "was" if _known_settings(doubts[-1]) else "may have been"
        reasons = [f"Version {doubts[-1].number} {was} made with the same settings, and was rolled back.", *reasons]
    waits = passed and not is_champion and (bool(doubts) or run.config.promote.approval == "manual")
    return replace(refused, promoted=passed and not waits, needs_approval=waits, reasons=reasons, figures=figures)


def _casts_doubt(rolled_back: Version, settings: str, champion: Version | None) -> bool:
    """Return whether a rollback speaks against these settings. Settings that are not known may be any."""
    known = _known_settings(rolled_back)
    # A person has since approved a model with the rolled-back settings, and it is still serving.
    if champion and champion.number > rolled_back.number and known in (None, champion.tags.get(SETTINGS)):
        return False
    return known in (None, settings)


def _known_settings(version: Version) -> str | None:
    """Digests of settings can be compared only within one release."""
    return version.tags.get(SETTINGS) if version.tags.get(RELEASE) == __version__ else None


def _ledger(run: Candidate) -> tuple[Ledger, set[int]]:
    """Return the inherited ledger with this run's rows added, and those of them that are new."""
    inherited, roles = run.sources.ledger or Ledger(), run.roles
    seen, held_out, new = set(inherited.seen), set(inherited.held_out), set()
    for role in run.whole_config.learned_roles:
        for each, is_held_out in roles.sided(roles.own(role), with_ids=True):
            key = roles.key(each)
            if is_held_out:
                held_out.add(key)
            if each.copies:
                seen.add(each.id)
            if each.copies and not inherited.has_seen(each.id, key):
                new.add(each.id)
    return Ledger(seen, held_out), new


def _register(run: Candidate, registry: Registry, ledger: Ledger) -> Version:
    config, tuned = run.config, tuned_by(run.inputs)
    tags = {ARTIFACT_URI + stage: artifact.uri for stage, artifact in run.inputs.items()} | made_with(run)
    tags |= {"trimtab.method": run.whole_config.method_name, "trimtab.base_model": config.model}
    tags[SETTINGS] = settings_digest(run.hashed_settings)
    if normalize := run.inputs.get("normalize"):
        tags |= {f"trimtab.{name}": repr(normalize.manifest.metrics[name]) for name in ("gain", "bias")}
    if is_adapter(run.input(tuned)):
        tags["trimtab.adapter_base"] = run.models.adapter_base().name  # cleaning keeps the artifacts that tags name
        tags |= {BASE_DIGEST: digests} if (digests := " ".join(run.models.digests_beneath_adapter())) else {}
    tags |= lineage_tags(run.whole_config, run.hashed_settings)
    tags |= {PARENT: str(run.sources.start.version)} if run.sources.start else {}
    model = run.sources.scratch / "model"
    prompts = run.prompts.evaluation
    tuned_on_chat = bool(config.data.as_chat) or any(not isinstance(prompt.content, str) for prompt in prompts)
    package(run.input(tuned), model, tuned_on_chat)
    try:
        (model / POLICY / ROWS).write_bytes(to_json(ledger.as_json()))
        (model / POLICY / HISTORY).unlink(missing_ok=True)  # its samples quote the data, and a model gets passed on
        if tuned == "sft":  # it is served as it was evaluated
            save_generation(model / POLICY, config.generation)
        tags[FILES_DIGEST] = write_manifest(model / POLICY, run.inputs[tuned].manifest)
        return registry.register(model, run.open_run(), run.inputs[tuned].digest, tags)
    finally:
        shutil.rmtree(model)
