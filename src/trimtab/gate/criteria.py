"""The criteria that a challenger must meet to become the champion."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from trimtab.evaluation.intervals import PROMPTS_FOR_A_LEAD, Estimate, clustered_mean
from trimtab.evaluation.measurement import closeness
from trimtab.gate.length import at_equal_length
from trimtab.gate.sequential import Finding, Look, Scored

SMALL_LEAD = 0.1  # in standard deviations of the score; the gate does not sample on to find a smaller one
MIN_SHARE_AT_EQUAL_LENGTH = 0.1  # of a lead; no curve fits a length bias exactly, so some of it always remains
HEADROOM = 1.35  # a true lead of this many margins is shown about four times in five
GREEDY_ERROR = 0.01  # the chance of taking an equal model for a worse one
ROUNDING = 1e-9


def broken_limit(name: str, metrics: Mapping[str, float], low: float | None, high: float | None) -> str | None:
    if name not in metrics:
        return f"promote.limits names {name}, which this run did not measure."
    if low is not None and not metrics[name] >= low:
        return f"{name} is {metrics[name]:.4g}, below its limit of {low:g}."
    if high is not None and not metrics[name] <= high:
        return f"{name} is {metrics[name]:.4g}, above its limit of {high:g}."
    return None


@dataclass(frozen=True)
class LeadCriterion:
    """The challenger must be better than its rival, beyond noise, and not by length alone."""

    measure: str  # in words
    prompt_ids: Tensor
    looks: Sequence[Look]
    allow_length_lead: bool = False
    targets: Tensor | None = None  # with these, scores are features, and the model whose means are closer wins
    only_these_prompts: bool = False  # they stand for no others, so each response is evidence of its own
    any_length: Collection[str] = ()  # rivals over which a lead in length counts, since demonstrations taught it
    earlier: Collection[int] = ()  # the conversations that earlier nights held out

    def judge(self, ours: Scored, theirs: Scored, rival: str, look: Look) -> Finding:
        if self.targets is not None:
            near, rivals_near = (closeness(each.scores, self.targets) for each in (ours, theirs))
            return self.weigh(near, rivals_near, ours.rows, rival, look)
        passed, reason, figures = self.weigh(ours.scores, theirs.scores, ours.rows, rival, look)
        if ours.raw is not None and theirs.raw is not None:
            raw, rivals_raw = (values.nanmean().nan_to_num().item() for values in (ours.raw, theirs.raw))
            figures["lead_raw"] = raw - rivals_raw
            reason += f" Its raw reward is {raw:.3g}, against {rivals_raw:.3g}."
        if passed is None:
            return Finding(None, reason, figures)

        differs = torch.tensor([one != other for one, other in zip(ours.texts, theirs.texts, strict=True)])
        gains = at_equal_length(ours.scores - theirs.scores, ours.lengths, theirs.lengths, differs)
        equal = self._estimate(gains.where(gains.abs() > ROUNDING, 0), ours.rows, look)
        figures |= equal.as_metrics("lead_at_equal_length")
        least = MIN_SHARE_AT_EQUAL_LENGTH * figures["lead"]
        if not passed:
            return Finding(passed, reason, figures)
        if equal.low > least or self.allow_length_lead or rival in self.any_length:
            return Finding(True, f"{reason} With length held equal, its lead is {equal}.", figures)
        words, rivals_words = (each.lengths[:, 1].mean() for each in (ours, theirs))
        reason = (
            f"Length alone {'explains' if equal.high <= least else 'may explain'} its lead over {rival}: that lead in "
            f"{self.measure} is {figures['lead']:+.3g}, but with length held equal it is {equal}. Its responses have "
            f"{words:.1f} words, against {rivals_words:.1f}. If length is what you want, set promote.allow_length_lead."
        )
        return Finding(False if equal.high <= least or look.is_last else None, reason, figures)

    def weigh(self, ours: Tensor, theirs: Tensor, rows: Tensor, rival: str, look: Look) -> Finding:
        """Judge paired scores, whatever the length of what was scored."""
        lead, prompts = self._estimate(ours - theirs, rows, look), len(self.prompt_ids[rows].unique())
        figures = lead.as_metrics("lead") | {"samples": len(rows), "prompts": prompts}
        figures |= {"score": ours.mean().item(), "champion_score": theirs.mean().item()}
        its_lead = (
            f"its lead in {self.measure} is {lead}, from {len(rows)} responses to {_count(prompts, 'prompt')}. "
            f"It scores {ours.mean():.3g}, against {theirs.mean():.3g}."
        )
        is_earlier = torch.tensor([id_ in self.earlier for id_ in self.prompt_ids[rows].tolist()])
        if PROMPTS_FOR_A_LEAD <= len(self.prompt_ids[rows[is_earlier]].unique()) < prompts:
            kept = self._estimate((ours - theirs)[is_earlier], rows[is_earlier], look)
            figures |= kept.as_metrics("earlier/lead")
            its_lead += f" On the prompts of earlier nights alone, its lead is {kept}."
        not_better = f"It is not beyond noise better than {rival}: {its_lead}"
        small = SMALL_LEAD * torch.cat([ours, theirs]).std().item()

        unit, units = ("responses", len(rows)) if self.only_these_prompts else ("prompts", prompts)
        if units < PROMPTS_FOR_A_LEAD:
            could_grow = self.only_these_prompts or prompts < len(self.prompt_ids.unique())
            reason = f"{not_better} Those are too few {unit} to tell: the gate needs at least {PROMPTS_FOR_A_LEAD}."
            return Finding(
                None if could_grow and not look.is_last else False, f"{reason} {self._remedy(rows)}", figures
            )
        if lead.low > 0:
            return Finding(True, f"It beats {rival}: {its_lead}", figures)
        if lead.high < 0:
            return Finding(False, f"It is worse than {rival}: {its_lead}", figures)
        if lead.high <= small and (lead.low >= -small or look.is_last):
            reason = f"{not_better} That is enough to tell that any lead is under {SMALL_LEAD:g} standard deviations."
            return Finding(False, reason, figures)
        if not look.is_last:
            return Finding(None, not_better, figures)

        sought = max(lead.value, small)
        factor = max(1.0, (lead.value - lead.low) / sought) ** 2 * HEADROOM**2
        figures["samples_needed"] = ceil(factor * len(rows))
        if self.only_these_prompts:
            needed = f"{figures['samples_needed']:,}"
        else:
            figures["prompts_needed"] = ceil(factor * prompts)
            needed = f"{figures['prompts_needed']:,}, with {figures['samples_needed']:,} responses,"
        reason = f"{not_better} Those are too few {unit} to tell. About {needed} would show a lead of {sought:.2g}."
        return Finding(False, f"{reason} {self._remedy(rows)}", figures)

    def _estimate(self, gains: Tensor, rows: Tensor, look: Look) -> Estimate:
        if len(gains) == 1:
            return Estimate(*[gains.item()] * 3)
        groups = self.prompt_ids[rows]
        by_response = self.only_these_prompts or len(groups.unique()) == 1
        return clustered_mean(gains, torch.arange(len(rows)) if by_response else groups, look.error)

    def _remedy(self, rows: Tensor) -> str:
        if self.only_these_prompts or len(rows) < len(self.prompt_ids):
            return "Raise promote.max_samples."
        return "Add data, or raise data.validation_share."


@dataclass(frozen=True)
class GreedyCriterion:
    """The challenger must be no worse under greedy decoding. Sampling alone would reward a merely sharper model."""

    prompt_ids: Tensor
    looks: Sequence[Look]  # one, since a prompt has only one greedy response
    # If a model gives all prompts one greedy answer, even a learned scorer's whim about a word is beyond noise.
    spread: Callable[[], float] = lambda: 0.0  # of such a scorer's scores for the sampled responses

    def judge(self, ours: Scored, theirs: Scored, rival: str, look: Look) -> Finding:
        change = clustered_mean(ours.scores - theirs.scores, torch.arange(len(ours.rows)), GREEDY_ERROR)
        holds = change.high >= -ROUNDING or change.value >= -SMALL_LEAD * self.spread()
        reason = (
            f"Under greedy decoding it is {'no ' * holds}worse than {rival}: it scores {ours.scores.mean():.3g} "
            f"against {theirs.scores.mean():.3g}, a change of {change}."
        )
        return Finding(holds, reason, change.as_metrics("greedy/lead"))


@dataclass(frozen=True)
class SuiteCriterion:
    """The challenger's mean score on a fixed set of prompts must not fall below its rival's by more than `max_drop`."""

    name: str
    prompt_ids: Tensor
    looks: Sequence[Look]
    max_drop: float | None  # without one, only a fall that is beyond noise counts

    def judge(self, ours: Scored, theirs: Scored, rival: str, look: Look) -> Finding:
        change = clustered_mean(ours.scores - theirs.scores, torch.arange(len(ours.rows)), look.error)
        floor = -(self.max_drop or 0) - ROUNDING
        holds = (change.high if self.max_drop is None else change.value) >= floor
        is_open = change.low < floor <= change.high and not look.is_last
        reason = (
            f"The suite {self.name} {'holds' if holds else 'dropped'} against {rival}: it scores "
            f"{ours.scores.mean():.3g} against {theirs.scores.mean():.3g}, a change of {change}"
        ) + ("." if self.max_drop is None else f", and max_drop is {self.max_drop:g}.")
        return Finding(None if is_open else holds, reason, change.as_metrics(f"suite/{self.name}/lead"))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
