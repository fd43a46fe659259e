"""Choose the one referee that scores every contestant."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trimtab.gate.candidate import Candidate

MEASURES = {
    "constraints": "closeness to the constraints' targets",
    "judge": "the judge's score",
    "reward": "reward",
    "referee": "the score of a reward model that was trained on your data",
    "teacher": "closeness to the teacher, in nats a token,",
    "likelihood": "log-likelihood of good held-out responses, in bits per byte,",
}


class Referee(NamedTuple):
    kind: str | None  # one of `MEASURES`, or None if nothing can decide
    is_trained: bool = False  # on this run's data
    doubt: str | None = None  # why a trained one may not decide


def choose_referee(run: Candidate) -> Referee:
    config, has_reward = run.config, "normalize" in run.inputs
    if config.policy.named_constraints() and not has_reward:
        return Referee("constraints")
    if config.evaluate.judge:
        return Referee("judge")
    if config.policy.named_teacher() and not has_reward:
        return Referee("teacher")
    if not (trained := run.inputs.get("train-reward")):
        return Referee("reward" if has_reward else "likelihood")
    assert config.promote
    if doubt := doubt_of(trained.manifest.metrics, config.promote.allow_length_lead):
        return Referee("likelihood" if config.data.demonstrations else None, doubt=doubt)
    return Referee("reward" if has_reward else "referee", is_trained=True)


def doubt_of(metrics: Mapping[str, Any], allow_length_lead: bool) -> str | None:
    """Say why a trained reward model cannot referee, unless it beats chance, and by more than length explains."""
    opening = "The reward model cannot referee:"
    if not (metrics["held_out"] and "pair_accuracy" in metrics):
        return f"{opening} too few rows were held out to test it. Add data, or set evaluate.judge."
    if metrics["pair_accuracy_low"] <= 0.5:
        return (
            f"{opening} it ranks {_accuracy(metrics, 'pair_accuracy')} of held-out pairs rightly, which may be chance. "
            "Check the labels, add data, or set evaluate.judge."
        )
    name = "accuracy_at_equal_length"
    if allow_length_lead or metrics.get(f"{name}_low", 0) > 0.5:
        return None
    found = "length decides nearly all pairs"
    if name in metrics:
        found = f"with length held equal it is {_accuracy(metrics, name)}"
    return (
        f"{opening} length may explain its accuracy of {metrics['pair_accuracy']:.0%}, since {found}. "
        "Set evaluate.judge or, if length is what you want, promote.allow_length_lead."
    )


def _accuracy(metrics: Mapping[str, Any], name: str) -> str:
    return f"{metrics[name]:.0%} ({max(0, metrics[f'{name}_low']):.0%} to {min(1, metrics[f'{name}_high']):.0%})"
