"""The scorer interface, and the gain and bias that turn a scorer into a reward."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trimtab.errors import InputError
from trimtab.models import ranks
from trimtab.models.policy import Samples
from trimtab.models.settings import Content

Scorer = Callable[[list[Content], list[str]], Sequence[float]]


def score(scorer: Scorer, samples: Samples) -> Tensor:
    """[rows], in float64."""
    prompts, size = [prompt.content for prompt in samples.prompts], len(samples.texts)

    def scores(rows: range) -> list[Tensor]:
        raw = scorer(prompts[rows.start : rows.stop], samples.texts[rows.start : rows.stop])
        return [torch.tensor(raw, dtype=torch.float64, device=samples.tokens.device)]

    return ranks.gathered(scores, [1] * size, size)[0]


class Normalization(NamedTuple):
    gain: float = 1.0
    bias: float = 0.0

    @classmethod
    def fit(cls, raw: Tensor, mean: float = 0.0, std: float = 1.0) -> Self:
        raw = raw.double()
        if len(raw) < 2 or not raw.isfinite().all():
            raise InputError("Normalising needs at least two scores, all of them finite.")
        if (spread := raw.std(correction=0).item()) < 1e-8:
            raise InputError(
                f"All {len(raw)} samples scored {raw[0].item():g}, and a constant reward teaches nothing. "
                "Check the scorer. If what it looks for is rare, raise normalize.samples."
            )
        return cls(std / spread, mean - std / spread * raw.mean().item())

    def of(self, scorer: Scorer) -> Scorer:
        return lambda prompts, responses: [self.gain * raw + self.bias for raw in scorer(prompts, responses)]
