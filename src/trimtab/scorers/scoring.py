"""Score a policy's samples: as a normalised reward, or as a feature to measure or constrain."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trimtab.data.content import Content, as_text
from trimtab.distributed import ranks
from trimtab.errors import InputError
from trimtab.sampling.sampler import Samples
from trimtab.scorers.base import Completions, Scorer, Scores, quoted, weighted_sum

log = logging.getLogger(__name__)

MIN_STD = 1e-8


def score(scorer: Scorer, samples: Samples) -> Tensor:
    """Return one score for each sample, with stand-ins where the scorer gave none."""
    return with_stand_ins(score_columns(scorer, samples)["reward"], samples).to(samples.tokens.device)


def score_columns(scorer: Scorer, samples: Samples) -> dict[str, Tensor]:
    """Return the scores, and what they were made of, by the names that they have as a reward's metrics.

    Each is [rows], in float64 on the CPU, with NaN where there is no score. Each rank scores its share of the rows.
    """
    count, shares = len(samples.texts), shares_of([each.content for each in samples.prompts], ranks.world_size)
    own = shares[ranks.rank]
    parts = [part for part in ranks.all_gather(_scored(scorer, samples.take(own)) if own else {}) if part]
    order = torch.tensor([row for share in shares for row in share]).argsort()
    columns = {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}
    if columns["reward"].isnan().all():
        log.warning("The scorer gave no score for any of %d responses.", count)
    return {name: values for name, values in columns.items() if name == "reward" or not values.isnan().all()}


def shares_of(prompts: Sequence[Content], count: int) -> list[list[int]]:
    """Share out the rows. A prompt's responses stay together, since a reward function may rank them."""
    shares: list[list[int]] = [[] for _ in range(count)]
    owners: dict[str, int] = {}
    for row, prompt in enumerate(prompts):
        shares[owners.setdefault(repr(prompt), row * count // len(prompts))].append(row)
    return shares


def with_stand_ins(scores: Tensor, samples: Samples) -> Tensor:
    """An unscored sample gets the lowest score for its prompt, or else of all, so that evasion never pays."""
    if not (is_unscored := scores.isnan()).any() or is_unscored.all():
        return scores.nan_to_num()
    numbers: dict[str, int] = {}
    groups = torch.tensor([numbers.setdefault(repr(each.content), len(numbers)) for each in samples.prompts])
    lowest = scores.new_full([len(numbers)], float(scores[~is_unscored].min()))
    lowest.scatter_reduce_(0, groups[~is_unscored], scores[~is_unscored], "amin", include_self=False)
    return scores.where(~is_unscored, lowest[groups])


def above(scores: Tensor, threshold: float) -> Tensor:
    """Return 1 where a score is above the threshold, 0 where it is not, and NaN where there is none."""
    return (scores > threshold).double().masked_fill(scores.isnan(), math.nan)


def _scored(scorer: Scorer, samples: Samples) -> dict[str, Tensor]:
    episodes, cells = list(filter(None, samples.episodes)), [each.columns for each in samples.prompts]
    contents: list[Content] = [each.before_answer for each in episodes] or [each.content for each in samples.prompts]
    limit = episodes[0].max_new_tokens if episodes else samples.tokens.shape[1]
    finished = samples.finished.tolist()
    scores = scorer(Completions(contents, samples.texts, samples.ids(), finished, cells, limit, episodes or None))
    for value, text in zip(scores.values, samples.texts, strict=True):
        if math.isinf(value):
            raise InputError(f"A scorer gave {value} for {quoted(text)}. Check it, or its model's weights.")
    columns = {
        "reward": scores.values,
        "reward_raw": scores.values if scores.raw is None else scores.raw,
        "reward_unscored": list(map(math.isnan, scores.values)),
    } | {f"reward/{name}": values for name, values in scores.parts.items()}
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in columns.items()}


def plus_environment(scorer: Scorer | None) -> Scorer:
    """Add to a scorer's reward what the environment itself pays, as TRL does."""

    def total(batch: Completions) -> Scores:
        scores = scorer(batch) if scorer else Scores([math.nan] * len(batch.responses))
        paid = [each.reward for each in batch.episodes or ()]
        if all(reward is None for reward in paid):
            return scores
        own = [math.nan if reward is None else reward for reward in paid]
        unread = scores.unread | {row for row, reward in enumerate(paid) if reward is not None and math.isnan(reward)}
        terms = enumerate(zip(scores.values, own, strict=True))
        sums = [math.nan if row in unread else weighted_sum(pair, [1, 1]) for row, pair in terms]
        return Scores(sums, scores.parts | ({"environment": own} if scorer else {}), unread=unread)

    return total


class Normalization(NamedTuple):
    gain: float = 1.0
    bias: float = 0.0

    @classmethod
    def fit(cls, raw: Tensor, mean: float = 0.0, std: float = 1.0) -> Self:
        raw = raw.double()
        if len(raw) < 2 or not raw.isfinite().all():
            raise InputError("Normalising needs at least two scores, all of them finite.")
        if (raw_std := raw.std(correction=0).item()) < MIN_STD:
            raise InputError(
                f"All {len(raw)} rewards are {raw[0].item():g}, and a constant reward teaches nothing. Check them."
            )
        return cls(std / raw_std, mean - std / raw_std * raw.mean().item())

    def of(self, scorer: Scorer) -> Scorer:
        def normalized(completions: Completions) -> Scores:
            scores = scorer(completions)
            return replace(scores, values=[self.gain * raw + self.bias for raw in scores.values], raw=scores.values)

        return normalized


@dataclass(frozen=True)
class Feature:
    name: str
    scorer: Scorer
    threshold: float | None = None  # with one, the feature is 1 above it and 0 otherwise

    def of(self, samples: Samples) -> Tensor:
        """Return each sample's value, for training. Stand-ins fill in for missing scores."""
        return self._cut(score(self.scorer, samples).cpu())

    def __call__(self, batch: Completions) -> Scores:
        return Scores(self._cut(torch.tensor(self.scorer(batch).values, dtype=torch.float64)).tolist())

    def _cut(self, scores: Tensor) -> Tensor:
        return scores if self.threshold is None else above(scores, self.threshold)


class Constraint(NamedTuple):
    feature: Feature
    moment: float  # the wanted mean; 1 or 0 on a binary feature makes it pointwise


def repetition(text: str) -> float:
    """The share of a text's word pairs that it has used before."""
    pairs = list(pairwise(text.lower().split()))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def examples(samples: Samples) -> str:
    """Return three of the responses with their prompts, for a message."""
    shown = list(zip(samples.prompts, samples.texts, strict=True))[:: max(1, len(samples.texts) // 3)][:3]
    return "; ".join(f"{as_text(prompt.content, '')[-100:].strip()!r} -> {text[:200]!r}" for prompt, text in shown)


def warn_of_constant_parts(columns: Mapping[str, Tensor], names: Sequence[str], samples: Samples) -> None:
    """The other parts of a sum would hide one that never varies."""
    for name in names:
        values = columns.get(f"reward/{name}", torch.empty(0))
        if len(distinct := values[~values.isnan()].unique()) < 2:
            log.warning(
                "The part `%s` of the reward %s on %d samples of the base model, and a constant teaches nothing. "
                "Check its scorer. Some of them: %s",
                name,
                f"was always {distinct.item():g}" if len(distinct) else "gave no score",
                len(samples.texts),
                examples(samples),
            )


def fit_normalization(
    raw: Tensor, samples: Samples, mean: float = 0.0, std: float = 1.0, enabled: bool = True
) -> Normalization:
    """Fit to the base model's samples. A constant reward is only a warning, since a sparse one may still be found."""
    if is_constant := raw.std(correction=0) < MIN_STD:
        log.warning(
            "All %d samples of the base model scored %g, and a constant reward teaches nothing. Check the scorer, "
            "and that generation.max_new_tokens leaves room for an answer. Some of them: %s",
            len(raw),
            raw[0].item(),
            examples(samples),
        )
    if not enabled:
        return Normalization()
    return Normalization(1.0, mean - raw[0].item()) if is_constant else Normalization.fit(raw, mean, std)
