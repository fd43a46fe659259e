"""Load, sample and score the models in a contest. One model or scorer is in memory at a time."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.errors import InputError
from trimtab.evaluation.health import Health, Readings
from trimtab.evaluation.scores import BASE
from trimtab.evaluation.suites import encoded_for, suite_scorer
from trimtab.gate.candidate import Candidate
from trimtab.gate.length import lengths_of
from trimtab.gate.sequential import CHALLENGER, Draw, Entry, Scored
from trimtab.methods.teachers import has_same_tokens, kl_to
from trimtab.models.policy import Policy
from trimtab.models.roles import original_codec
from trimtab.rollouts.source import Loaders, Rollouts, RolloutSource
from trimtab.sampling.sampler import sampling_as
from trimtab.training.randomness import generator

log = logging.getLogger(__name__)

LEAD, GREEDY = "lead", "greedy"  # the referee's criteria; the others are named suite/NAME
START = "the model of sft"


class UnfairContest(Exception):
    """The models cannot be compared. The message says why, and what to do."""


@dataclass
class Contestants:
    run: Candidate
    champion: Mapping[str, Path]  # one entry, from its name in a verdict to its folder; empty if there is none
    prompts: Mapping[str, Sequence[Prompt]]  # by criterion
    referee: str | None
    first: dict[Entry, Rollouts] = field(default_factory=dict)  # drawn for the health checks, and not yet scored
    tokens: int = 0  # sampled so far
    spread: float = 0.0  # the standard deviation of the referee's scores for the first sampled responses

    def examine(self, model: str, health: Health, draws: Mapping[str, Draw]) -> Readings:
        """Sample a model's first responses, and return its health. The contest then scores the same ones."""
        policy = self._load(model)
        drawn = {criterion: self._sample(policy, Entry(criterion, model), draw) for criterion, draw in draws.items()}
        self.first |= {Entry(criterion, model): rollouts for criterion, rollouts in drawn.items()}
        return health.readings(policy, drawn[LEAD], drawn.get(GREEDY))

    def play(self, draws: Mapping[Entry, Draw]) -> dict[Entry, Scored]:
        """Sample each model in turn, and then score each criterion's responses."""
        rollouts = {entry: self.first.pop(entry) for entry in draws if entry in self.first}
        for model in dict.fromkeys(entry.model for entry in draws if entry not in rollouts):
            policy, entries = self._load(model), [entry for entry in draws.keys() - rollouts if entry.model == model]
            rollouts |= {entry: self._sample(policy, entry, draws[entry]) for entry in entries}
            del policy
        scored: dict[Entry, Scored] = {}
        for scorer in dict.fromkeys(map(_scorer_of, draws)):
            entries = [entry for entry in draws if _scorer_of(entry) == scorer]
            for entry, (each, scores) in zip(entries, self._score(scorer, [rollouts[e] for e in entries]), strict=True):
                lengths, raw = lengths_of(each.texts, each.sampled.sum(1)), each.scores.get("reward_raw")
                scored[entry] = Scored(draws[entry].rows, each.texts, lengths, scores, raw)
        if not self.spread and (sampled := [each.scores for entry, each in scored.items() if entry.criterion == LEAD]):
            self.spread = torch.cat(sampled)[~torch.cat(sampled).isnan()].std(correction=0).nan_to_num().item()
        return scored

    @cached_property
    def _codec(self) -> Codec:
        return original_codec(self.run.whole_config, self.run.sources)

    def _score(self, scorer: str, batches: list[Rollouts]) -> list[tuple[Rollouts, Tensor]]:
        if scorer == LEAD and self.referee == "teacher":
            teacher = self.run.teacher()
            return [(each, -kl_to(teacher, each) / each.sampled.sum(1).cpu()) for each in batches]
        source, are_features = self._source(scorer), scorer == LEAD and self.referee == "constraints"
        tables = [(each, torch.stack([each.scores[n] for n in source.scorers], 1)) for each in source.score(*batches)]
        return [(each, scores if are_features else scores[:, 0]) for each, scores in tables]

    def _load(self, model: str) -> Policy:
        models = self.run.models
        if model in self.champion:
            return models.load_tuned(self.champion[model])
        if model == CHALLENGER:
            return models.tuned_policy()
        return models.load_plain(models.original() if model == BASE else models.start())

    def _source(self, scorer: str) -> RolloutSource:
        config = self.run.config
        if scorer == LEAD:
            names = config.policy.named_constraints() if self.referee == "constraints" else [self.referee]
            loaders: Loaders = {name: load for name, load in self.run.measures.items() if name in names}
        else:
            loaders = suite_scorer(config, self.run.scorers, scorer.removeprefix("suite/"))
        return RolloutSource(config.generation, loaders, environment=self.run.environment)

    def _sample(self, policy: Policy, entry: Entry, draw: Draw) -> Rollouts:
        log.info("Sampling %d responses from %s.", len(draw.rows), entry.model)
        prompts = [self.prompts[entry.criterion][row] for row in draw.rows.tolist()]
        try:
            if self.referee == "teacher" and not has_same_tokens(policy.codec, self._codec):
                raise InputError("The teacher cannot read its tokens.")
            prompts = encoded_for(policy, prompts, self.run.config.data.max_length)
            if self.run.environment:
                self.run.environment.check(policy.codec, policy.generation.max_new_tokens)
        except InputError as fault:
            if entry.model not in self.champion:
                raise
            raise UnfairContest(
                f"The champion cannot answer this run's prompts ({fault}) Give this config another `name`, or withdraw "
                "the champion with `trimtab rollback CONFIG --to 0`, and run this config again."
            ) from fault
        generation = replace(policy.generation, temperature=0) if entry.criterion == GREEDY else policy.generation
        with sampling_as(policy, generation):
            rollouts = self._source(_scorer_of(entry)).sample(policy, prompts, generator("answer", draw.seed))
        self.tokens += int(rollouts.sampled.sum())
        return rollouts


def _scorer_of(entry: Entry) -> str:
    return LEAD if entry.criterion == GREEDY else entry.criterion
