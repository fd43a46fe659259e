"""What a verdict amounts to now. The champion may have changed since it was given."""

from typing import Any, Literal, NamedTuple

from trimtab.tracking.model_version import Verdict, Version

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


def standing(version: Version, verdict: Verdict, champion: int, run_id: str | None) -> Standing:
    """Return the result of `promote` for the run with this id."""
    state = state_of(version, champion)
    metrics = {
        "promoted": verdict.passed and state == "champion",
        "version": version.number,
        "champion": champion,
        "champion_changed": any(change.run_id == run_id for change in version.changes if change.run_id),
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
