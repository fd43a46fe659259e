"""A registered version, with the history that its tags hold. Verdicts and changes are added, and never rewritten."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from trimtab.versions import from_json

DIGEST = "trimtab.policy_digest"  # of the artifact that it was registered from
FILES_DIGEST = "trimtab.files_digest"  # of its own files, which may have other sampling settings
BASE_DIGEST = "trimtab.base_digest"  # of each model that it cannot be loaded without, parted by spaces
SETTINGS = "trimtab.recipe"  # a digest of the settings that made it, whatever the data
PARENT = "trimtab.parent"  # with `start: champion`, the version that it went on from, or 0
FOUNDATION = "trimtab.foundation"  # a digest of the original model and its chat template
REWARD_FOUNDATION = "trimtab.reward_foundation"  # the same for its reward model, with the kind of data
TRIAL = "trimtab.trial"  # a digest of how it was tuned and judged
RELEASE = "trimtab.code_version"  # digests of settings can be compared only within one release
MADE_WITH = "trimtab.made_with."
ARTIFACT_URI = "trimtab.uri."
PREVIOUS = "trimtab.previous_champion"
ROLLED_BACK = "trimtab.rolled_back_to"
EXPIRED = "trimtab.expired"
VERDICT = "trimtab.verdict."
CHANGE = "trimtab.change."

NO_VERSION = 0


@dataclass(frozen=True)
class Verdict:
    """What the gate decided, at the time. The earliest verdicts have only the first four fields."""

    name: str  # the gate's key, and a count if that gate has decided before
    promoted: bool
    reasons: list[str]
    figures: dict[str, float]
    needs_approval: bool = False  # it passed, but a person decides
    rival: int | None = None  # the champion that it met
    time: float = 0.0

    @property
    def passed(self) -> bool:
        return self.promoted or self.needs_approval


@dataclass(frozen=True)
class Change:
    """One move of the alias."""

    kind: Literal["promoted", "approved", "rolled back"]
    champion: int
    previous: int
    time: float
    verdict: str | None = None  # the name of the one that allowed it
    run_id: str | None = None  # the run that made it, unless a person did


@dataclass(frozen=True)
class Version:
    model: str
    number: int
    run_id: str
    source: str  # the URI of its files
    created: float
    tags: dict[str, str] = field(repr=False)

    @property
    def uri(self) -> str:
        return f"models:/{self.model}/{self.number}"

    @property
    def digest(self) -> str:
        return self.tags[DIGEST]

    @property
    def previous(self) -> int | None:
        """The champion that it last replaced, or None if trimtab never made it the champion."""
        return _number(self.tags.get(PREVIOUS))

    @property
    def parent(self) -> int | None:
        """None unless it was made with `start: champion`."""
        return _number(self.tags.get(PARENT))

    @property
    def rolled_back_to(self) -> int | None:
        return _number(self.tags.get(ROLLED_BACK))

    @property
    def was_rolled_back(self) -> bool:
        return ROLLED_BACK in self.tags

    @property
    def is_expired(self) -> bool:
        return EXPIRED in self.tags

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """Oldest first."""
        return sorted((Verdict(name, **record) for name, record in self._records(VERDICT)), key=lambda v: v.time)

    @cached_property
    def changes(self) -> list[Change]:
        """The moves that gave it the alias, and the rollbacks that took it away. Oldest first."""
        return sorted((Change(**record) for _, record in self._records(CHANGE)), key=lambda change: change.time)

    def verdicts_of(self, gate: str) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.name.startswith(gate[:16])]

    def verdict(self, gate: str, champion: int) -> Verdict | None:
        """Return the gate's last verdict, unless it has lapsed.

        An unapplied pass lapses when the champion that it met is replaced, and a refusal when that is rolled back.
        """
        if not (verdicts := self.verdicts_of(gate)):
            return None
        last = verdicts[-1]
        if champion == self.number or self.was_rolled_back or last.rival is None:
            return last
        if last.passed:
            return None if self.has_unapplied_pass(last) and champion != last.rival else last
        return None if champion < last.rival else last

    def has_unapplied_pass(self, verdict: Verdict) -> bool:
        """Return whether the verdict is a pass that the alias has not followed yet."""
        was_followed = any(change.verdict == verdict.name for change in self.changes)
        is_contest = verdict.rival not in (None, self.number)
        return verdict.passed and is_contest and not was_followed and not self.was_rolled_back

    def awaited(self) -> list[Verdict]:
        """Return its passes that nobody has approved."""
        return [verdict for verdict in self.verdicts if verdict.needs_approval and self.has_unapplied_pass(verdict)]

    def is_pending(self, champion: int) -> bool:
        """Return whether `trimtab approve` would take it now."""
        return not self.is_expired and any(verdict.rival == champion for verdict in self.awaited())

    def _records(self, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for tag, value in self.tags.items():
            if tag.startswith(prefix):
                yield tag.removeprefix(prefix), from_json(value.encode(), f"The tag {tag} of {self.uri}")


def number_of(version: Version | None) -> int:
    return version.number if version else NO_VERSION


def predecessors(champion: Version, versions: list[Version]) -> list[Version]:
    """Return the versions that repeated rollbacks would restore, in that order."""
    unvisited = {version.number: version for version in versions if version.number != champion.number}
    chain = [champion]
    while earlier := unvisited.pop(chain[-1].previous or NO_VERSION, None):
        chain.append(earlier)
    return [version for successor, version in pairwise(chain) if not _stays_rolled_back(version, successor)]


def ancestry(number: int, versions: list[Version]) -> list[Version]:
    """Return a version, the one that it went on from, and so on."""
    unvisited, line = {version.number: version for version in versions}, []
    while version := unvisited.pop(number, None):
        line.append(version)
        number = version.parent or NO_VERSION
    return line


def _stays_rolled_back(version: Version, successor: Version) -> bool:
    """A person can restore a rolled-back version by moving the alias. It was then serving when it was replaced."""
    losses = [change for change in (*version.changes, *successor.changes) if change.previous == version.number]
    last = max(losses, key=lambda change: change.time, default=None)
    return version.was_rolled_back and (not last or last.kind == "rolled back")


def _number(tag: str | None) -> int | None:
    return None if tag is None else int(tag) if tag.isdigit() else NO_VERSION


State = Literal["champion", "pending", "rolled back", "former champion", "lapsed", "rejected", "undecided"]


class Standing(NamedTuple):
    metrics: dict[str, Any]
    reasons: list[str]
    state: State


def state_of(version: Version, champion: int) -> State:
    if version.number == champion:
        return "champion"
    if version.was_rolled_back:
        return "rolled back"
    if version.is_pending(champion):
        return "pending"
    if version.previous is not None:
        return "former champion"
    if any(verdict.passed for verdict in version.verdicts):
        return "lapsed"
    return "rejected" if version.verdicts else "undecided"


def standing(version: Version, verdict: Verdict, champion: int, champion_changed: bool) -> Standing:
    """Return the result of `promote`."""
    state = state_of(version, champion)
    metrics = {
        "promoted": verdict.passed and state == "champion",
        "version": version.number,
        "champion": champion,
        "champion_changed": champion_changed,
        "pending": state == "pending",
    }
    restored = f" to version {version.rolled_back_to}" if version.rolled_back_to else ""
    news = {
        "pending": f"It passed the gate, and waits for `trimtab approve CONFIG {version.number}`.",
        "rolled back": f"It was rolled back{restored}.",
        "former champion": "It was the champion, and has been replaced.",
        "lapsed": "It passed the gate, but the champion that it beat has been replaced.",
    }
    first = [news[state]] if state in news and (verdict.passed or state == "pending") else []
    current = f"The champion is version {champion}." if champion else "There is no champion."
    last = [] if metrics["promoted"] else [current]
    return Standing(metrics | verdict.figures, first + verdict.reasons + last, state)
