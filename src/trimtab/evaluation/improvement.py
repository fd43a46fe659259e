"""Whether a stage's model beats the one that it started from, on held-out rows and beyond noise."""

from collections.abc import Sequence

from torch import Tensor

from trimtab.evaluation.intervals import PROMPTS_FOR_A_LEAD, Resampling

LEAST_MOVE = 1e-3  # in nats; a model that has moved less is still its start, however consistent the change


def improvement(gains: Tensor, prompts: Sequence[object], moved: float, held_out: bool = True) -> dict[str, float]:
    """Return the metrics for each row's gain over the start. `learned` is left out where the rows cannot tell."""
    if gains.isnan().all():
        return {}
    mean = Resampling(prompts).mean(gains)
    learned = mean.low > 0 and moved > LEAST_MOVE
    is_evidence = held_out and len(gains) >= PROMPTS_FOR_A_LEAD
    verdict = {"learned": learned} if is_evidence or moved <= LEAST_MOVE else {}
    return mean.as_metrics("improvement") | {"moved": moved} | verdict
