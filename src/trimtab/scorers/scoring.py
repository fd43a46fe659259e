"""Score a policy's samples: as a normalised reward, or as a feature to measure or constrain."""

import logging
import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trimtab.data.content import as_text
from trimtab.distributed import ranks
from trimtab.errors import InputError
from trimtab.sampling.sampler import Samples
from trimtab.scorers.base import Completions, Scorer, Scores
from trimtab.scorers.checks import quoted

log = logging.getLogger(__name__)

MIN_STD = 1e-8


def score(scorer: Scorer, samples: Samples) -> Tensor:
    """Return one score for each sample, in float64, with the stand-ins of `score_in_detail`."""
    return score_in_detail(scorer, samples)[0]


def score_or_nan(scorer: Scorer, samples: Samples) -> Tensor:
    """Return the scores on the CPU, with NaN where the scorer does not apply."""
    return without_stand_ins(*score_in_detail(scorer, samples))


def without_stand_ins(scores: Tensor, details: list[dict[str, float]]) -> Tensor:
    """Return the scores on the CPU, with NaN where `score_in_detail` filled one in."""
    return scores.cpu().masked_fill(raw_scores(details).isnan(), math.nan)


def above(scores: Tensor, threshold: float) -> Tensor:
    """Return 1 where a score is above the threshold, 0 where it is not, and NaN where there is none."""
    return (scores > threshold).double().masked_fill(scores.isnan(), math.nan)


def raw_scores(details: list[dict[str, float]]) -> Tensor:
    return torch.tensor([row["reward_raw"] for row in details], dtype=torch.float64)


def score_in_detail(scorer: Scorer, samples: Samples) -> tuple[Tensor, list[dict[str, float]]]:
    """Return the scores, and for each sample what they were made of, under the names of the reward's metrics.

    Where the scorer does not apply, a sample gets the mean score of the other responses to its prompt, or else of all
    samples. It is then neither rewarded nor punished.
    """
    count = len(samples.texts)
    own = [_scored(scorer, samples.take(part.rows)) for part in ranks.micro_batches([1] * count, count) if part.counts]
    rows = [row for share in ranks.all_gather(own) for part in share for row in part]
    values = torch.tensor([value for value, _ in rows], dtype=torch.float64)
    if (missing := values.isnan()).all():
        log.warning("The scorer gave no score for any of %d responses, so all of them count as 0.", len(values))
    filled = values.clone()
    for row in missing.nonzero().flatten().tolist():
        group = values[[prompt.content == samples.prompts[row].content for prompt in samples.prompts]]
        filled[row] = (values if group.isnan().all() else group).nanmean().nan_to_num()
    return filled.to(samples.tokens.device), [details for _, details in rows]


def _scored(scorer: Scorer, samples: Samples) -> list[tuple[float, dict[str, float]]]:
    contents, columns = [p.content for p in samples.prompts], [p.columns for p in samples.prompts]
    scores = scorer(
        Completions(contents, samples.texts, samples.ids(), samples.finished.tolist(), columns, samples.tokens.shape[1])
    )
    for value, text in zip(scores.values, samples.texts, strict=True):
        if math.isinf(value):
            raise InputError(f"A scorer gave {value} for {quoted(text)}. Check it, or its model's weights.")
    details = {
        "reward_raw": scores.values if scores.raw is None else scores.raw,
        "reward_unscored": [float(math.isnan(each) or row in scores.unread) for row, each in enumerate(scores.values)],
    }
    details |= {f"reward/{name}": values for name, values in scores.parts.items()}
    return [(value, {name: values[row] for name, values in details.items()}) for row, value in enumerate(scores.values)]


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


class Feature(NamedTuple):
    name: str
    scorer: Scorer
    threshold: float | None = None  # with one, the feature is 1 above it and 0 otherwise

    def of(self, samples: Samples) -> Tensor:
        return self.of_scores(score(self.scorer, samples).cpu())

    def of_scores(self, scores: Tensor) -> Tensor:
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
