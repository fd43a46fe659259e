"""A group sequential test: sample a challenger and its rivals, look, and sample more while the result is open."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from trimtab.evaluation.intervals import clustered_mean
from trimtab.evaluation.measurement import comparable
from trimtab.training.randomness import generator

ERROR = 0.01  # the chance, over all looks, of showing a lead where there is none
UNSCORED_EXCESS = 0.05  # how much more of its responses than of its rival's a challenger may leave without a score
CHALLENGER = "the challenger"


class Look(NamedTuple):
    start: int  # the responses that earlier looks drew
    stop: int
    error: float
    is_last: bool


def plan_looks(first: int, limit: int) -> list[Look]:
    """Double the responses at each look. Each look spends the share of `ERROR` that it adds of the responses.

    The shares sum to `ERROR`, so looking again cannot raise it. Early looks are the strictest, which suits long-tailed
    scores, whose rare losses a small sample misses.
    """
    sizes = [0, first]
    while sizes[-1] < limit:
        sizes.append(min(2 * sizes[-1], limit))
    return [Look(start, stop, ERROR * (stop - start) / sizes[-1], stop == sizes[-1]) for start, stop in pairwise(sizes)]


@dataclass(frozen=True)
class Scored:
    """One model's responses in one criterion."""

    rows: Tensor  # which of the criterion's prompts each one answers
    texts: list[str]
    lengths: Tensor  # from `lengths_of`
    scores: Tensor  # [rows], or [rows, constraints]; NaN where the scorer gave none
    raw: Tensor | None = None  # before a reward's gain and bias

    def __add__(self, more: Self) -> "Scored":
        return Scored(
            torch.cat([self.rows, more.rows]),
            self.texts + more.texts,
            torch.cat([self.lengths, more.lengths]),
            torch.cat([self.scores, more.scores]),
            None if self.raw is None or more.raw is None else torch.cat([self.raw, more.raw]),
        )

    @property
    def is_unscored(self) -> Tensor:
        return self.scores.reshape(len(self.scores), -1).isnan().any(1)

    def take(self, indexes: list[int]) -> "Scored":
        texts, raw = [self.texts[index] for index in indexes], None if self.raw is None else self.raw[indexes]
        return Scored(self.rows[indexes], texts, self.lengths[indexes], self.scores[indexes], raw)


def scored_pairs(ours: Scored, theirs: Scored) -> tuple[Scored, Scored]:
    """Return the pairs that can be compared. No model gains by a response that has no score."""
    ours = ours.take(list(range(len(theirs.rows))))  # ours may have gone on longer, against another rival
    if ours.scores.dim() == 1:  # a constraint's features have no worst value
        own, rivals = comparable(ours.scores, theirs.scores)
        ours, theirs = replace(ours, scores=own), replace(theirs, scores=rivals)
    kept = (~ours.is_unscored & ~theirs.is_unscored).nonzero().flatten().tolist()
    return ours.take(kept), theirs.take(kept)


class Finding(NamedTuple):
    passed: bool | None  # None while it is open
    reason: str
    figures: dict[str, float]


class Criterion(Protocol):
    """Something that a challenger must show against each rival."""

    @property
    def prompt_ids(self) -> Tensor: ...

    @property
    def looks(self) -> Sequence[Look]: ...

    def judge(self, ours: Scored, theirs: Scored, rival: str, look: Look) -> Finding:
        """Weigh all responses so far. The last look must leave nothing open."""


class Draw(NamedTuple):
    """The new responses that one look wants in one criterion. All models use the same random numbers for them."""

    rows: Tensor
    seed: object


class Entry(NamedTuple):
    criterion: str
    model: str


class Contest(NamedTuple):
    findings: dict[Entry, Finding]  # by criterion and rival
    responses: dict[Entry, Scored]


Play = Callable[[Mapping[Entry, Draw]], Mapping[Entry, Scored]]


def hold_contest(
    criteria: Mapping[str, Criterion], rivals: Sequence[str], play: Play, seed: object, skipped: Container[Entry] = ()
) -> Contest:
    """Look until all criteria are passed against all rivals, or one is failed. `play` samples and scores.

    A challenger must pass every one of them, so their number does not raise the chance of a false promotion.
    """
    findings: dict[Entry, Finding] = {}
    responses: dict[Entry, Scored] = {}
    undecided = [entry for name in criteria for rival in rivals if (entry := Entry(name, rival)) not in skipped]
    for number in count():
        if not undecided or any(finding.passed is False for finding in findings.values()):
            break
        draws = {name: draw_for(criteria, name, number, seed) for name, _ in undecided}
        wanted = {Entry(name, model): draws[name] for name, rival in undecided for model in (CHALLENGER, rival)}
        for entry, new in play(wanted).items():
            responses[entry] = responses[entry] + new if number else new
        for entry in undecided:
            criterion, ours = criteria[entry.criterion], responses[Entry(entry.criterion, CHALLENGER)]
            findings[entry] = _judge(criterion, entry, ours, responses[entry], criterion.looks[number])
        undecided = [entry for entry in undecided if findings[entry].passed is None]
    return Contest(findings, responses)


def _judge(criterion: Criterion, entry: Entry, ours: Scored, theirs: Scored, look: Look) -> Finding:
    own, rivals = ours.is_unscored[: len(theirs.rows)].double(), theirs.is_unscored.double()
    if len(own) > 1 and clustered_mean(own - rivals, torch.arange(len(own)), look.error).low > UNSCORED_EXCESS:
        reason = (
            f"In measuring its {entry.criterion}, {own.mean():.0%} of its responses got no score, against "
            f"{rivals.mean():.0%} for {entry.model}. Read them: the scorer may refuse them, or find them too long."
        )
        return Finding(False, reason, {})
    ours, theirs = scored_pairs(ours, theirs)
    if len(ours.rows) > 1:
        return criterion.judge(ours, theirs, entry.model, look)
    reason = f"Too few responses got a score to measure its {entry.criterion} against {entry.model}. Check the scorer."
    return Finding(False if look.is_last else None, reason, {})


def draw_for(criteria: Mapping[str, Criterion], name: str, number: int, seed: object) -> Draw:
    """No prompt comes twice until all have come once. Repeats lie together, so that they are computed once."""
    criterion, seed = criteria[name], (seed, name)
    look, size, rng = criterion.looks[number], len(criterion.prompt_ids), generator("gate prompts", seed)
    order = torch.cat([torch.randperm(size, generator=rng) for _ in range(0, look.stop, size)])
    return Draw(order[look.start : look.stop].sort().values, (seed, number))
