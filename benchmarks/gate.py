"""How often the gate promotes, over many nights of simulated scores, with its default settings.

Only the models and the scorer are simulated. The draws, the looks and the verdicts are the gate's own.
"""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist, fmean

import torch
from torch import Tensor

from trimtab.config.gate import Promote
from trimtab.gate.criteria import LeadCriterion
from trimtab.gate.sequential import CHALLENGER, Draw, Entry, Finding, Scored, hold_contest, plan_looks
from trimtab.training.randomness import generator

CHAMPION = "the champion"
# A response's quality is standard normal. These shares of its variance come from its prompt, and prompt and model.
DIFFICULTY, APTITUDE = 0.2, 0.05

# A kind of scorer. It takes qualities, a lead in standard deviations, and whether the responses are the challenger's.
Shape = Callable[[Tensor, float, bool], Tensor]


def binary(rate: float) -> Shape:
    def shape(quality: Tensor, lead: float, _: bool) -> Tensor:
        return (quality < NormalDist().inv_cdf(rate + lead * (rate * (1 - rate)) ** 0.5)).double()

    return shape


def _lognormal(quality: Tensor) -> Tensor:
    return (quality.exp() - 1.6487) / 2.1612  # mean 0, standard deviation 1


def _rare_losses(quality: Tensor, lead: float, is_challenger: bool) -> Tensor:
    """The challenger is a little better on nearly all responses, and far worse on one in a hundred."""
    is_loss = quality < NormalDist().inv_cdf(0.01)
    return (0.01 - is_loss.double()) / 0.0995 + lead if is_challenger else quality


SHAPES: dict[str, Shape] = {
    "normal": lambda quality, lead, _: quality + lead,
    "binary, half pass": binary(0.5),
    "binary, one in twenty passes": binary(0.05),
    "long tail, both models": lambda quality, lead, _: _lognormal(quality) + lead,
    "long tail of losses, challenger only": lambda q, lead, ours: lead - _lognormal(-q) if ours else q,
    "rare large losses, challenger only": _rare_losses,
}


@dataclass(frozen=True)
class Night:
    """A challenger that leads the champion by `lead` standard deviations. Its responses are drawn independently."""

    seed: object
    lead: float
    shape: Shape = SHAPES["normal"]
    prompts: int = 1000
    gate: Promote = field(default_factory=Promote)

    def finding(self) -> Finding:
        looks = plan_looks(self.gate.samples, self.gate.sample_limit)
        criterion = LeadCriterion("score", torch.arange(self.prompts), looks, self.gate.allow_length_lead)
        [finding] = hold_contest({"lead": criterion}, [CHAMPION], self.play, self.seed).findings.values()
        return finding

    def play(self, draws: Mapping[Entry, Draw]) -> dict[Entry, Scored]:
        return {entry: self.respond(entry.model, draw) for entry, draw in draws.items()}

    def respond(self, model: str, draw: Draw) -> Scored:
        def normal(size: int, *keys: object) -> Tensor:
            return torch.randn(size, generator=generator(self.seed, *keys)).double()

        count, ours = len(draw.rows), model == CHALLENGER
        of_prompt = DIFFICULTY**0.5 * normal(self.prompts) + APTITUDE**0.5 * normal(self.prompts, model)
        quality = of_prompt[draw.rows] + (1 - DIFFICULTY - APTITUDE) ** 0.5 * normal(count, model, draw.seed)
        tokens = (3 + normal(count, "length", model, draw.seed) / 2).exp().round()
        lengths = tokens[:, None] * torch.tensor([1, 0.75, 4])
        return Scored(draw.rows, [model] * count, lengths, self.shape(quality, self.lead * ours, ours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--prompts", type=int, default=1000, help="the gate's held-out prompts")
    options = parser.parse_args()
    print("| Scores | Equal | Worse by 0.1 | Better by 0.2 |\n| --- | --- | --- | --- |")
    for name, shape in SHAPES.items():
        cells = []
        for lead in (0, -0.1, 0.2):
            nights = [Night((name, lead, n), lead, shape, options.prompts).finding() for n in range(options.nights)]
            samples = fmean(night.figures["samples"] for night in nights)
            cells.append(f"{100 * fmean(bool(night.passed) for night in nights):.1f} % ({samples:,.0f})")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
