"""Score a policy's samples: as a normalised reward, or as a feature to measure or constrain."""

from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trimtab.distributed import ranks
from trimtab.errors import InputError
from trimtab.sampling.sampler import Samples
from trimtab.scorers.base import Completions, Scorer, Scores


def score(scorer: Scorer, samples: Samples) -> Tensor:
    """Return one score for each sample, in float64. With several processes, each scores its share."""

    def score_rows(rows: range) -> list[Tensor]:
        part = samples.take(rows)
        scores = scorer(Completions([p.content for p in part.prompts], part.texts, part.ids(), part.finished.tolist()))
        return [torch.tensor(scores.values, dtype=torch.float64, device=samples.tokens.device)]

    return ranks.gathered(score_rows, [1] * len(samples.texts), len(samples.texts))[0]


class Normalization(NamedTuple):
    gain: float = 1.0
    bias: float = 0.0

    @classmethod
    def fit(cls, raw: Tensor, mean: float = 0.0, std: float = 1.0) -> Self:
        raw = raw.double()
        if len(raw) < 2 or not raw.isfinite().all():
            raise InputError("Normalising needs at least two scores, all of them finite.")
        if (raw_std := raw.std(correction=0).item()) < 1e-8:
            raise InputError(
                f"All {len(raw)} samples scored {raw[0].item():g}, and a constant reward teaches nothing. "
                "Check the scorer. If what it looks for is rare, raise normalize.samples."
            )
        return cls(std / raw_std, mean - std / raw_std * raw.mean().item())

    def of(self, scorer: Scorer) -> Scorer:
        return lambda batch: Scores([self.gain * raw + self.bias for raw in scorer(batch).values])


class Feature(NamedTuple):
    name: str
    scorer: Scorer
    threshold: float | None = None  # with one, the feature is 1 above it and 0 otherwise

    def of(self, samples: Samples) -> Tensor:
        scores = score(self.scorer, samples).cpu()
        return scores if self.threshold is None else (scores > self.threshold).double()


class Constraint(NamedTuple):
    feature: Feature
    moment: float  # the wanted mean; 1 or 0 on a binary feature makes it pointwise


def repetition(text: str) -> float:
    """The share of a text's word pairs that it has used before."""
    pairs = list(pairwise(text.lower().split()))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
