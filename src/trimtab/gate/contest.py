"""Set a challenger against its rivals, under this run's settings and on data that none of them was tuned on.

Every model answers the same prompts, by sampling and greedily. Those responses show the challenger's health, and then
the referee scores them. More are drawn while the result is open, in rounds that `sequential.py` calls looks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.config.gate import Promote
from trimtab.config.scorers import ScorerSpec
from trimtab.data.content import Prompt
from trimtab.data.split import prompt_id
from trimtab.evaluation.health import Health, Readings, Sign, faults_in
from trimtab.evaluation.intervals import PROMPTS_FOR_A_LEAD
from trimtab.evaluation.scores import BASE, SIDE_BY_SIDE, WORSE, worst_drops
from trimtab.evaluation.suites import read_suites
from trimtab.gate.candidate import Candidate
from trimtab.gate.contestants import GREEDY, LEAD, START, Contestants, UnfairContest
from trimtab.gate.criteria import GreedyCriterion, LeadCriterion, SuiteCriterion
from trimtab.gate.held_out import HeldOut
from trimtab.gate.referee import MEASURES, Referee
from trimtab.gate.sequential import (
    CHALLENGER,
    Criterion,
    Entry,
    Finding,
    Look,
    Scored,
    draw_for,
    hold_contest,
    plan_looks,
    scored_pairs,
)
from trimtab.models.roles import original_codec
from trimtab.rollouts.source import beside, transcript
from trimtab.tracking.events import FreshSamples

NONE_NEW = "No held-out prompt is new to both. Add data, or set promote.allow_seen_prompts."
HEALTH_SAMPLES = 128  # from each model, greedily, and also by sampling if nothing scores them
SHOWN = 6  # prompts whose responses are shown side by side


class Result(NamedTuple):
    signs: list[Sign]
    findings: dict[Entry, Finding]


@dataclass
class Challenge:
    run: Candidate
    gate: Promote
    champion: Mapping[str, Path]  # one entry, from its name in a verdict to its folder; empty if there is none
    rows: HeldOut
    referee: Referee
    seed: object

    @property
    def rivals(self) -> list[str]:
        return [*self.champion, BASE]

    @cached_property
    def contestants(self) -> Contestants:
        suites = read_suites(self.run.whole_config, self.run.sources)
        prompts: dict[str, Sequence[Prompt]] = {f"suite/{name}": each for name, each in suites.items()}
        prompts |= dict.fromkeys((LEAD, GREEDY), self.rows.prompts)
        return Contestants(self.run, self.champion, prompts, self.referee.kind)

    def run_contest(self) -> Result:
        if not self.rows.prompts or (self.referee.kind == "likelihood" and not self.rows.examples):
            raise UnfairContest(NONE_NEW)
        criteria = dict(self._criteria())
        signs, readings = self._examine(criteria)
        settled = self._by_likelihood(readings)

        if self.referee.kind == "teacher":  # it compares distributions, and greedy decoding has none
            criteria.pop(GREEDY, None)
        if not self._has_scorer:
            criteria = {name: each for name, each in criteria.items() if name not in (LEAD, GREEDY)}
        elif isinstance(lead := criteria[LEAD], LeadCriterion):
            # A broken challenger is refused whatever its score, so one look is enough to report it.
            looks = plan_looks(self.gate.samples, self.gate.samples) if faults_in(signs) else lead.looks
            criteria[LEAD] = replace(lead, looks=looks, any_length=[entry.model for entry in settled])
        rivals, skipped = self.rivals, []
        if settled and self.referee.is_trained:
            # It has never seen text like the base model's, so it is asked only that tuning has not undone SFT's gain.
            rivals = [*rivals, START]
            skipped = [
                Entry(LEAD, BASE),
                Entry(GREEDY, BASE),
                *(Entry(name, START) for name in criteria if name != GREEDY),
            ]
        findings, responses = hold_contest(criteria, rivals, self.contestants.play, self.seed, skipped)
        self._show_worst(responses)
        return Result(signs, settled | findings)

    @property
    def _has_scorer(self) -> bool:
        return self.referee.kind not in ("likelihood", None)

    def _criteria(self) -> Iterator[tuple[str, Criterion]]:
        gate, config, ids = self.gate, self.run.config, torch.tensor(self.rows.keys)
        few = min(gate.samples, HEALTH_SAMPLES)
        looks = plan_looks(gate.samples, gate.sample_limit) if self._has_scorer else plan_looks(few, few)
        measure = MEASURES[self.referee.kind or "likelihood"]
        lead = replace(self._lead(measure, ids, looks), allow_length_lead=self._allows_length_lead)
        if self.referee.kind == "constraints":  # they describe a distribution, which greedy decoding does not follow
            wanted = [constraint.wanted for constraint in config.policy.named_constraints().values()]
            lead = replace(lead, targets=torch.tensor(wanted, dtype=torch.float64))
        yield LEAD, lead
        if lead.targets is None and len(ids.unique()) >= PROMPTS_FOR_A_LEAD:
            looks = plan_looks(count := min(len(ids), few), count)
            yield GREEDY, GreedyCriterion(ids, looks, lambda: self._is_learned * self.contestants.spread)
        for name, suite in config.evaluate.suites.items():
            ids = torch.tensor([prompt_id(prompt.content) for prompt in self.contestants.prompts[f"suite/{name}"]])
            looks = plan_looks(max(gate.samples, len(ids)), gate.sample_limit)
            yield f"suite/{name}", SuiteCriterion(name, ids, looks, suite.max_drop)

    def _lead(self, measure: str, ids: Tensor, looks: Sequence[Look]) -> LeadCriterion:
        earlier = ledger.held_out if (ledger := self.run.sources.ledger) else ()
        return LeadCriterion(measure, ids, looks, only_these_prompts=self._are_the_whole_task(ids), earlier=earlier)

    def _examine(self, criteria: Mapping[str, Criterion]) -> tuple[list[Sign], dict[str, Readings]]:
        """Return the challenger's health, and every model's readings."""
        run = self.run
        draws = {name: draw_for(criteria, name, 0, self.seed) for name in (LEAD, GREEDY) if name in criteria}
        prompts = [self.rows.prompts[row] for row in draws[LEAD].rows.tolist()]
        health = Health.of(run.whole_config, original_codec(run.whole_config, run.sources), prompts, self.rows.examples)
        others = [*self.champion, *[START] * ({"sft", "tune-policy"} <= run.inputs.keys()), BASE]
        readings = {model: self.contestants.examine(model, health, draws) for model in (CHALLENGER, *others)}
        self._show_side_by_side()
        return health.signs(readings[CHALLENGER], {model: readings[model] for model in others}), readings

    def _by_likelihood(self, readings: Mapping[str, Readings]) -> dict[Entry, Finding]:
        """Return what the likelihood decides: all, if it is the referee, and otherwise at most that SFT has paid."""
        if not (self.run.config.data.demonstrations and self.rows.examples):
            return {}
        keys = torch.tensor([each.key for each in self.rows.examples])
        rows, [look] = torch.arange(len(keys)), plan_looks(len(keys), len(keys))
        lead = self._lead(MEASURES["likelihood"], keys, [look])
        ours = -readings[CHALLENGER]["text_loss"]
        findings = {
            Entry(LEAD, rival): lead.weigh(ours, -readings[rival]["text_loss"], rows, rival, look)
            for rival in self.rivals
        }
        if self.referee.kind == "likelihood":
            return findings
        return {entry: finding for entry, finding in findings.items() if entry.model == BASE and finding.passed}

    @property
    def _scorer(self) -> ScorerSpec | None:
        return self.run.config.evaluate.judge or self.run.config.reward.scorer

    @property
    def _is_learned(self) -> bool:
        leaves = self._scorer.leaves("").values() if self._scorer else ()
        return self.referee.is_trained or any(each.is_learned for each in leaves)

    @property
    def _allows_length_lead(self) -> bool:
        """If a checker or an environment prefers longer responses, it is because more of them are right."""
        checks = (self._scorer and self._scorer.checks_answers) or (
            self.run.config.environment and not self._is_learned
        )
        return self.gate.allow_length_lead or bool(checks) or self.referee.kind == "teacher"

    def _are_the_whole_task(self, ids: Tensor) -> bool:
        """Whether these few prompts are the whole task, and not a sample from it."""
        distinct = set(ids.tolist())
        return distinct == {prompt_id("")} or (self.gate.allow_seen_prompts and len(distinct) < PROMPTS_FOR_A_LEAD)

    def _show_side_by_side(self) -> None:
        rival = self.rivals[0]
        ours, theirs = (self.contestants.first[Entry(LEAD, model)] for model in (CHALLENGER, rival))
        shown = range(0, len(ours.texts), max(1, len(ours.texts) // SHOWN))[:SHOWN]
        rows = [transcript(ours, row) | {"rival": rival} | beside(transcript(theirs, row), "_rival") for row in shown]
        self.run.emit(FreshSamples(0, rows, SIDE_BY_SIDE))

    def _show_worst(self, responses: Mapping[Entry, Scored]) -> None:
        """`evaluate` shows the same against the base model."""
        for (criterion, rival), drawn in responses.items():
            if rival in self.champion and drawn.scores.dim() == 1 and criterion != GREEDY:
                ours, theirs = scored_pairs(responses[Entry(criterion, CHALLENGER)], drawn)
                prompts = [self.contestants.prompts[criterion][row] for row in theirs.rows.tolist()]
                measure = str(self.referee.kind) if criterion == LEAD else criterion
                pair = (ours.texts, ours.scores), (theirs.texts, theirs.scores)
                self.run.emit(FreshSamples(0, worst_drops(measure, rival, prompts, *pair), WORSE))
