"""Change the champion by hand: approve a version that waits, or roll back."""

import time
from typing import Any

from trimtab.config.schema import Config
from trimtab.errors import InputError
from trimtab.registry.champion_log import ChampionLog
from trimtab.registry.client import CHAMPION, Registry
from trimtab.registry.versions import NO_VERSION, Change, Version, number_of, predecessors, state_of
from trimtab.store.artifacts import Store


def approve(config: Config, number: int) -> dict[str, Any]:
    """Give the alias to a version that beat the current champion. Approving it twice changes nothing."""
    registry = Registry(config.tracking_uri, config.name)
    version, champion_log = registry.version(number), ChampionLog(registry, Store(config.store))
    previous = number_of(champion_log.champion())
    if previous != number:
        passes = [verdict for verdict in version.awaited() if verdict.rival == previous]
        if not passes:
            raise _not_pending(version, previous)
        _commit(champion_log, Change("approved", number, previous, time.time(), passes[-1].name))
    return {"name": config.name, "champion": number, "previous": previous, "champion_changed": previous != number}


def roll_back(config: Config, to: int | None = None) -> dict[str, Any]:
    """Give the alias to an earlier champion. A first champion is withdrawn, which leaves none."""
    registry = Registry(config.tracking_uri, config.name)
    champion_log = ChampionLog(registry, Store(config.store))
    change = champion_log.resume_rollback()  # a retry must not go back a second step
    if not change or to not in (None, change.champion):
        _commit(champion_log, change := _rollback(registry, champion_log, to))
    return {"name": config.name, "champion": change.champion, "rolled_back": change.previous, "champion_changed": True}


def _rollback(registry: Registry, champion_log: ChampionLog, to: int | None) -> Change:
    champion = champion_log.champion() or registry.resolve(f"@{CHAMPION}")
    restored = _rollback_target(registry, champion, to)
    return Change("rolled back", number_of(restored), champion.number, time.time())


def _rollback_target(registry: Registry, champion: Version, to: int | None) -> Version | None:
    if (champion.previous if to is None else to) == NO_VERSION:
        return None
    earlier = predecessors(champion, registry.versions())
    if to is None:
        if earlier:
            return earlier[0]
        raise InputError(
            f"The registry has no champion from before version {champion.number} of {registry.name}. "
            "Name one with --to VERSION, or leave the model without a champion with --to 0."
        )
    state = state_of(version := registry.version(to), champion.number)
    if state != "former champion" and version not in earlier:
        raise InputError(f"--to takes a former champion, and version {to} is marked `{state}`. See `trimtab status`.")
    return version


def _not_pending(version: Version, champion: int) -> InputError:
    if lapsed := version.awaited():
        then, now = (f"version {number}" if number else "none" for number in (lapsed[-1].rival, champion))
        return InputError(
            f"The champion has changed since version {version.number} passed the gate: it was {then}, and is {now}. "
            "Run its config again, for a contest with the current champion."
        )
    return InputError(
        f"Version {version.number} does not wait for approval: it is marked `{state_of(version, champion)}`. "
        "Only a version that passed the gate can be approved. See `trimtab status`."
    )


def _commit(champion_log: ChampionLog, change: Change) -> None:
    registry = champion_log.registry
    with champion_log.holding(change.champion):
        try:
            if change.champion:
                registry.verify(registry.version(change.champion))
        except InputError as fault:
            if change.kind != "rolled back":
                raise
            raise InputError(f"Nothing was rolled back; --to VERSION picks another earlier champion. {fault}") from None
        if not champion_log.commit(change):
            raise InputError("The champion has changed just now, so nothing was done. See `trimtab status`.")
