"""Which rows a model's lineage has seen, and which are set aside. Rows are known by ids, and never by their text.

POLICY/_rows.json                  in a registered model: all that it and its ancestors have seen
STORE/rows/MODEL/VERSION.json      the rows that were new to a version. They outlast its files
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from trimtab.registry.client import Registry
from trimtab.registry.versions import FOUNDATION, RELEASE, TRIAL, Version, ancestry, number_of
from trimtab.store.artifacts import ORIGIN, Store
from trimtab.store.hashing import digest
from trimtab.versions import __version__

ROWS = "_rows.json"
DID_HARM = "worse"  # the figure by which a verdict says so
Blame = Literal["worse", "rolled back"]
_REASONS = {"worse": "having made version {} worse", "rolled back": "having been rolled back with version {}"}


@dataclass(frozen=True)
class Ledger:
    seen: set[int] = field(default_factory=set)
    held_out: set[int] = field(default_factory=set)  # conversations, which stay so if the held-out share shrinks
    aside: dict[int, str] = field(default_factory=dict)  # each row's reason
    conversations: set[int] = field(default_factory=set)  # all that a version without a ledger says of its rows

    @classmethod
    def read(cls, registry: Registry, store: Store, start: int, blamed: Mapping[str, Blame]) -> Self:
        """`start` is the version to go on from, or 0. `blamed` is what `blamed_versions` returned."""
        record = registry.read(registry.version(start), ROWS) if start else {}
        origin = registry.read(registry.version(start), ORIGIN) if start and not record else {}
        seen, held_out = (set(record.get(name, ())) for name in ("seen", "held_out"))
        aside: dict[int, str] = {}
        for number, blame in blamed.items():
            own = store.read(_path(registry, number))
            rows = (blame == "worse" and own.get("untried")) or own.get("new", ())
            aside |= dict.fromkeys(set(rows) - seen, _REASONS[blame].format(number))
        return cls(seen, held_out, aside, set(origin.get("trained_prompts", ())))

    def has_seen(self, row: int, conversation: int) -> bool:
        return row in self.seen or conversation in self.conversations

    def as_json(self) -> dict[str, Any]:
        return {"seen": sorted(self.seen), "held_out": sorted(self.held_out)}


def record_new_rows(registry: Registry, store: Store, version: Version, rows: set[int]) -> None:
    """Rows that the last try had, and that did no harm then, are not blamed if this one does."""
    tries = [each for each in registry.versions() if each.parent == version.parent and each.number < version.number]
    is_clean = tries and not (_did_harm(tries[-1]) or tries[-1].was_rolled_back)
    tried = store.read(_path(registry, tries[-1].number)).get("new", ()) if is_clean else ()
    record = {"new": sorted(rows), "untried": sorted(rows.difference(tried))}
    store.write(_path(registry, version.number), record, only_if_new=True)


def blamed_versions(versions: list[Version], champion: Version | None, tags: Mapping[str, str]) -> dict[str, Blame]:
    """Return the versions whose new rows are set aside, by number. `tags` are those that this run's would get."""
    blamed: dict[int, Blame] = {}
    # Settings that have since been changed, and never made a champion, may have done the harm in place of the rows.
    trusted = {tags[TRIAL], *(version.tags.get(TRIAL) for version in versions if version.previous is not None)}
    for version in versions:
        if _did_harm(version) and (version.tags.get(TRIAL) in trusted or version.tags.get(RELEASE) != __version__):
            blamed[version.number] = "worse"
        if version.was_rolled_back and version.tags.get(FOUNDATION) == tags[FOUNDATION]:
            restored = ancestry(version.rolled_back_to or 0, versions)
            blamed |= {
                each.number: "rolled back" for each in ancestry(version.number, versions) if each not in restored
            }
    own = ancestry(number_of(champion), versions)
    nightly = [version.number for version in versions if version.parent is not None and version not in own]
    return {str(number): blamed[number] for number in nightly if number in blamed}


def _did_harm(version: Version) -> bool:
    return bool(version.verdicts and version.verdicts[-1].figures.get(DID_HARM))


def _path(registry: Registry, number: object) -> str:
    return f"rows/{digest([registry.name, registry.created()])[:16]}/{number}.json"
