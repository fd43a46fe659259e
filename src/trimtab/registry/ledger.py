"""Which rows a model's lineage has seen, and which are set aside. Rows are known by ids, and never by their text.

POLICY/_rows.json                  in a registered model: all that it and its ancestors have seen
STORE/rows/MODEL/VERSION.json      the rows that were new to a version. They outlast its files
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from trimtab.registry.client import Registry
from trimtab.registry.versions import RELEASE, SETTINGS, Version, ancestry, number_of
from trimtab.store.artifacts import ORIGIN, Store
from trimtab.store.hashing import digest
from trimtab.versions import __version__

ROWS = "_rows.json"
WORSE = "worse"  # the figure by which a verdict says that training did harm


@dataclass(frozen=True)
class Ledger:
    seen: set[int] = field(default_factory=set)
    held_out: set[int] = field(default_factory=set)  # conversations, which stay so if the held-out share shrinks
    aside: dict[int, str] = field(default_factory=dict)  # each row's reason
    conversations: set[int] = field(default_factory=set)  # all that a version without a ledger says of its rows

    @classmethod
    def read(cls, registry: Registry, store: Store, start: int, aside: Mapping[str, str]) -> Self:
        """`start` is the version to go on from, or 0. `aside` is what `set_aside` returned."""
        record = registry.read(registry.version(start), ROWS) if start else {}
        origin = registry.read(registry.version(start), ORIGIN) if start and not record else {}
        seen, held_out = (set(record.get(name, ())) for name in ("seen", "held_out"))
        rows = {id_: why for number, why in aside.items() for id_ in store.read(_path(registry, number)).get("new", ())}
        rows = {id_: why for id_, why in rows.items() if id_ not in seen}
        return cls(seen, held_out, rows, set(origin.get("trained_prompts", ())))

    def has_seen(self, row: int, conversation: int) -> bool:
        return row in self.seen or conversation in self.conversations

    def as_json(self) -> dict[str, Any]:
        return {"seen": sorted(self.seen), "held_out": sorted(self.held_out)}


def record_new_rows(registry: Registry, store: Store, version: Version, rows: set[int]) -> None:
    store.write(_path(registry, version.number), {"new": sorted(rows)}, only_if_new=True)


def set_aside(versions: list[Version], champion: Version | None, settings: str) -> dict[str, str]:
    """Return why each version's new rows are set aside, by its number. `settings` is the digest of this run's."""
    own, reasons = ancestry(number_of(champion), versions), {}
    # If the settings have since been mended, and never made a champion, they may have done the harm, and not the rows.
    trusted = {settings, *(version.tags.get(SETTINGS) for version in versions if version.previous is not None)}
    for version in versions:
        is_trusted = version.tags.get(SETTINGS) in trusted or version.tags.get(RELEASE) != __version__
        if is_trusted and version.verdicts and version.verdicts[-1].figures.get(WORSE):
            reasons[version.number] = f"having made version {version.number} worse"
        if version.was_rolled_back:
            restored = ancestry(version.rolled_back_to or 0, versions)
            undone = [each.number for each in ancestry(version.number, versions) if each not in restored]
            reasons |= {number: f"having been rolled back with version {number}" for number in undone}
    nightly = [version.number for version in versions if version.parent is not None and version not in own]
    return {str(number): reasons[number] for number in nightly if number in reasons}


def _path(registry: Registry, number: object) -> str:
    return f"rows/{digest([registry.name, registry.created()])[:16]}/{number}.json"
