"""Set a challenger against its rivals, under this run's settings and on data that none of them was tuned on.

The referee is the first that the config has of: constraints alone, a judge, a reward, held-out preferences or
feedback, and held-out demonstrations. Responses are drawn in rounds, which `sequential.py` calls looks. One model or
scorer is in memory at a time, so each round loads them again.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from trimtab.config.gate import Promote
from trimtab.data.content import Prompt
from trimtab.data.split import divide, prompt_id, recorded_ids
from trimtab.errors import InputError
from trimtab.evaluation.intervals import PROMPTS_FOR_A_LEAD
from trimtab.evaluation.scores import BASE, WORSE, worst_drops
from trimtab.evaluation.suites import encoded_for, read_suites, suite_source
from trimtab.gate.candidate import Candidate
from trimtab.gate.criteria import LeadCriterion, SuiteCriterion
from trimtab.gate.length import lengths_of
from trimtab.gate.sequential import (
    CHALLENGER,
    Criterion,
    Draw,
    Entry,
    Finding,
    Scored,
    hold_contest,
    plan_looks,
    scored_pairs,
)
from trimtab.models.lineage import Origin, tuned_by
from trimtab.models.policy import Policy
from trimtab.rollouts.source import Rollouts, RolloutSource
from trimtab.tracking.events import FreshSamples
from trimtab.training.randomness import generator

log = logging.getLogger(__name__)

LEAD = "lead"  # the referee's criterion; the others are named suite/NAME
NONE_NEW = "No prompt is new to both. Add prompts, or set promote.allow_seen_prompts."
MEASURES = {"constraints": "closeness to the constraints' targets", "judge": "the judge's score", "reward": "reward"}


class UnfairContest(Exception):
    """The models cannot be compared. The message says why, and what to do."""


@dataclass
class Challenge:
    run: Candidate
    gate: Promote
    champion: Mapping[str, Path]  # one entry, from its name in a verdict to its folder; empty if there is none
    seed: object
    tokens: int = 0  # sampled so far

    @property
    def rivals(self) -> list[str]:
        return [*self.champion, BASE]

    @property
    def referee(self) -> Literal["constraints", "judge", "reward", "rows"]:
        config, has_reward = self.run.config, "normalize" in self.run.inputs
        if config.policy.named_constraints() and not has_reward:
            return "constraints"
        return "judge" if config.evaluate.judge else "reward" if has_reward else "rows"

    @cached_property
    def prompts(self) -> dict[str, Sequence[Prompt]]:
        """Return the prompts of each criterion that needs samples."""
        suites = read_suites(self.run.whole_config, self.run.sources)
        prompts: dict[str, Sequence[Prompt]] = {f"suite/{name}": each for name, each in suites.items()}
        if self.referee == "rows":
            return prompts
        held_out = divide(self.run.prompts.evaluation).gate
        if not (unseen := [prompt for prompt in held_out if self.seen.isdisjoint(recorded_ids(prompt.content))]):
            raise UnfairContest(NONE_NEW)
        return {LEAD: unseen} | prompts

    def run_contest(self) -> dict[Entry, Finding]:
        """Test the criteria that need samples. `row_contest.py` has the one that needs only held-out rows."""
        findings, responses = hold_contest(dict(self._criteria()), self.rivals, self._sample_and_score, self.seed)
        self._show_worst(responses)
        return findings

    def _criteria(self) -> Iterator[tuple[str, Criterion]]:
        gate, config = self.gate, self.run.config
        if prompts := self.prompts.get(LEAD):
            ids, looks = _ids(prompts), plan_looks(gate.samples, gate.sample_limit)
            criterion = LeadCriterion(
                MEASURES[self.referee],
                ids,
                looks,
                self.allows_length_lead,
                only_these_prompts=self.are_the_whole_task(ids),
            )
            if self.referee == "constraints":
                wanted = [constraint.wanted for constraint in config.policy.named_constraints().values()]
                criterion = replace(criterion, targets=torch.tensor(wanted, dtype=torch.float64))
            yield LEAD, criterion
        for name, suite in config.evaluate.suites.items():
            ids = _ids(self.prompts[f"suite/{name}"])
            looks = plan_looks(max(gate.samples, len(ids)), gate.sample_limit)
            yield f"suite/{name}", SuiteCriterion(name, ids, looks, suite.max_drop)

    @property
    def allows_length_lead(self) -> bool:
        """If a checker of answers prefers longer responses, it is because more of them are right."""
        config = self.run.config
        scorer = config.evaluate.judge or config.reward.scorer
        return self.gate.allow_length_lead or bool(scorer and scorer.checks_answers)

    def are_the_whole_task(self, ids: Tensor) -> bool:
        """Whether these few prompts are the whole task, and not a sample from it."""
        distinct = set(ids.tolist())
        return distinct == {prompt_id("")} or (self.gate.allow_seen_prompts and len(distinct) < PROMPTS_FOR_A_LEAD)

    @cached_property
    def seen(self) -> set[int]:
        if self.gate.allow_seen_prompts:
            return set()
        origins = map(Origin.read, [self.run.input(tuned_by(self.run.inputs)), *self.champion.values()])
        # An empty prompt holds nothing to memorise.
        return {id_ for origin in origins if origin for id_ in origin.trained_prompts} - {prompt_id("")}

    def load(self, model: str) -> Policy:
        if model in self.champion:
            return self.run.models.load_tuned(self.champion[model])
        return (
            self.run.models.load_plain(self.run.models.original()) if model == BASE else self.run.models.tuned_policy()
        )

    def _sample_and_score(self, draws: Mapping[Entry, Draw]) -> dict[Entry, Scored]:
        """Sample each model in turn, and then score each criterion's responses."""
        rollouts: dict[Entry, Rollouts] = {}
        for model in dict.fromkeys(entry.model for entry in draws):
            rollouts |= self._sample(model, {entry: draw for entry, draw in draws.items() if entry.model == model})
        self.tokens += sum(int(each.mask.sum()) for each in rollouts.values())
        scored: dict[Entry, Scored] = {}
        for criterion in dict.fromkeys(entry.criterion for entry in draws):
            source, entries = self._source(criterion), [entry for entry in draws if entry.criterion == criterion]
            for entry, each in zip(entries, source.score(*map(rollouts.__getitem__, entries)), strict=True):
                scores = torch.stack([each.scores[name] for name in source.scorers], 1)
                scores = scores if criterion == LEAD and self.referee == "constraints" else scores[:, 0]
                lengths, raw = lengths_of(each.texts, each.mask.sum(1)), each.scores.get("reward_raw")
                scored[entry] = Scored(draws[entry].rows, each.texts, lengths, scores, raw)
        return scored

    def _source(self, criterion: str) -> RolloutSource:
        config = self.run.config
        if criterion != LEAD:
            return suite_source(config, self.run.scorers, criterion.removeprefix("suite/"))
        names = list(config.policy.named_constraints()) if self.referee == "constraints" else [self.referee]
        return RolloutSource(config.generation, {name: self.run.measures[name] for name in names})

    def _sample(self, model: str, draws: Mapping[Entry, Draw]) -> dict[Entry, Rollouts]:
        log.info("Sampling %d responses from %s.", sum(len(draw.rows) for draw in draws.values()), model)
        policy, max_length = self.load(model), self.run.config.data.max_length

        def answers(criterion: str, draw: Draw) -> Rollouts:
            prompts = encoded_for(policy, [self.prompts[criterion][row] for row in draw.rows.tolist()], max_length)
            return self._source(criterion).sample(policy, prompts, generator("answer", draw.seed))

        try:
            return {entry: answers(entry.criterion, draw) for entry, draw in draws.items()}
        except InputError as fault:
            if model not in self.champion:
                raise
            raise UnfairContest(
                f"The champion cannot answer this run's prompts ({fault}) Give this config another `name`, or withdraw "
                "the champion with `trimtab rollback CONFIG --to 0`, and run this config again."
            ) from fault

    def _show_worst(self, responses: Mapping[Entry, Scored]) -> None:
        """`evaluate` shows the same against the base model."""
        for (criterion, rival), drawn in responses.items():
            if rival in self.champion and drawn.scores.dim() == 1:
                ours, theirs = scored_pairs(responses[Entry(criterion, CHALLENGER)], drawn)
                prompts = [self.prompts[criterion][row] for row in theirs.rows.tolist()]
                measure = self.referee if criterion == LEAD else criterion
                pair = (ours.texts, ours.scores), (theirs.texts, theirs.scores)
                self.run.emit(FreshSamples(0, worst_drops(measure, rival, prompts, *pair), WORSE))


def _ids(prompts: Sequence[Prompt]) -> Tensor:
    return torch.tensor([prompt_id(prompt.content) for prompt in prompts])
