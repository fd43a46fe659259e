"""The plan: a value and a reason for each setting that depends on the model or the data, unless the user set it.

It is a function of the config and the facts alone. Counts and lengths are rounded to powers of two, so that a few more
rows seldom change it. docs/plan.md gives the rules.
"""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from trimtab.config.changing import value_at, with_settings
from trimtab.config.core import NEW_TOKENS
from trimtab.config.schema import Config
from trimtab.config.sizing import Choice, Choices, Workload, clamp, nearest_power_of_two
from trimtab.stages.catalog import SECTIONS

FEWEST_NEW_TOKENS, SHORTEST_MAX_LENGTH = 16, 512
TURN_TOKENS, CONVERSATION_TOKENS = 256, 2048  # the least room that is planned in an environment
FEW_PROMPTS, MANY_PROMPTS = 1500, 50_000
FIT_ALIKE = "the gate's referee must fit where the policy does"


@dataclass(frozen=True)
class DataFacts:
    """One role's data. All but the first two numbers are from a sample of its rows."""

    rows: int
    prompts: int  # distinct ones; a row with no prompt counts as one
    prompt_tokens: int  # the longest but for outliers
    row_tokens: int  # the same, with the response
    response_tokens: int  # enough for 95 in 100, or 0 if there are no responses
    median_row: int
    median_response: int
    continuations: int  # plain-text rows whose response goes on with the prompt's sentence
    answers: int  # the other plain-text rows that have a response
    # Where weights or `start: champion` choose among the rows: those that are trained on, with their copies.
    chosen_rows: int | None = None
    new_rows: int = 0
    set_aside: dict[str, int] = field(default_factory=dict)  # rows, by the reason


@dataclass(frozen=True)
class Facts:
    parameters: int
    backbone_parameters: int  # of the reward model
    context: int
    has_chat_template: bool
    data: dict[str, DataFacts] = field(default_factory=dict)  # by role, in the order of `Data.roles`
    tool_tokens: int = 0  # that an environment adds to each prompt
    starts_reward_anew: bool = False  # with `start: champion`, whether a reward model needs the old rows too

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return replace(cls(**record), data={role: DataFacts(**each) for role, each in record["data"].items()})

    @property
    def source_of_prompts(self) -> DataFacts | None:
        return next(iter(self.data.values()), None)

    @property
    def prompt_tokens(self) -> int:
        return self.source_of_prompts.prompt_tokens if self.source_of_prompts else 1


@dataclass
class Plan:
    config: Config  # with the choices so far
    choices: Choices = field(default_factory=dict)  # by dotted path, as `--set` takes it

    def choose(self, choices: Choices) -> None:
        """Adopt the choices for settings that have no value yet."""
        self.adopt({path: choice for path, choice in choices.items() if value_at(self.config, path) is None})

    def adopt(self, choices: Choices) -> None:
        self.config = with_settings(self.config, {path: choice.value for path, choice in choices.items()})
        self.choices |= choices

    def as_json(self) -> dict[str, dict[str, Any]]:
        return {path: choice._asdict() for path, choice in self.choices.items()}


def make_plan(config: Config, facts: Facts, stages: Collection[str]) -> Plan:
    """Plan all that changes the result of these stages. `memory_plan.py` adds what only makes them fit."""
    plan = plan_data(config, facts)
    if config.trains_referee and config.policy.quantize and not config.reward.fsdp:
        plan.choose({"reward.quantize": Choice(config.policy.quantize, FIT_ALIKE)})
    if config.trains_referee and (rank := config.policy.lora_rank):
        plan.choose({"reward.lora_rank": Choice(rank, FIT_ALIKE)})
    for stage, section in SECTIONS.items():
        if stage in stages:
            if getattr(plan.config, section).quantize:
                plan.choose({f"{section}.lora_rank": Choice(16, "quantized weights are frozen, so adapters learn")})
            choices = getattr(plan.config, section).choices(_workload(plan.config, facts, stage))
            plan.choose({f"{section}.{name}": choice for name, choice in choices.items()})
    if "evaluate" in stages:
        plan.choose({"evaluate.samples": _evaluation_samples(config)})
    return plan


def plan_data(config: Config, facts: Facts) -> Plan:
    """Plan how the data is read and split."""
    plan = Plan(config)
    plan.choose({"data.as_chat": _chat(facts), "generation.max_new_tokens": _new_tokens(config, facts)})
    plan.choose({"data.max_length": _max_length(plan.config, facts), "data.validation_share": _share(facts)})
    return plan


def in_lines(plan: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return a plan's JSON as a person reads it."""
    settings = {path: f"{path}: {json.dumps(choice['value'])}" for path, choice in plan.items()}
    width = max(map(len, settings.values()), default=0)
    return ["Plan:"] * bool(plan) + [f"  {settings[path]:{width}}  # {plan[path]['why']}" for path in plan]


def _chat(facts: Facts) -> Choice:
    if not facts.has_chat_template:
        return Choice(False, "the model has no chat template")
    if sum(each.continuations - each.answers for each in facts.data.values()) > 0:
        return Choice(False, "the responses continue their prompts' text, so they are no answers in a chat")
    return Choice("template", "the model has a chat template, so it reads a plain prompt as a user's turn")


def _new_tokens(config: Config, facts: Facts) -> Choice:
    if needed := max((each.response_tokens for each in facts.data.values()), default=0):
        wanted, why = max(_rounded_up(needed), FEWEST_NEW_TOKENS), "it fits at least 95 % of the data's responses"
    else:
        wanted, why = NEW_TOKENS, "the data has no responses to go by"
    if config.environment:  # the data shows only last answers, which may be shorter than a call
        wanted, why = min(max(wanted, TURN_TOKENS), facts.context // 4), "it is room for one turn of a conversation"
    if wanted <= config.generation.stop_after:
        wanted, why = _rounded_up(2 * config.generation.stop_after), "it leaves room to stop after stop_after"
    # Prompts get eighths of the context, and at most six, so that a slightly longer one changes nothing.
    eighths = clamp(math.ceil(8 * facts.prompt_tokens / facts.context), 1, 6)
    if (room := facts.context * (8 - eighths) // 8) < wanted:
        return Choice(room, f"it is what the prompts leave of the model's {facts.context:,} tokens")
    return Choice(wanted, why)


def _max_length(config: Config, facts: Facts) -> Choice:
    lengths = [each.row_tokens for each in facts.data.values()]
    if config.label or not any(each.response_tokens for each in facts.data.values()):  # the responses are sampled
        lengths.append(facts.prompt_tokens + config.generation.max_new_tokens)
    if config.environment:
        lengths.append(facts.tool_tokens + facts.prompt_tokens + CONVERSATION_TOKENS)
    if (wanted := _rounded_up(max([SHORTEST_MAX_LENGTH, *lengths]))) > facts.context:
        return Choice(facts.context, "it is all that the model can read")
    return Choice(wanted, "it fits the data's rows, but for any far outliers")


def _share(facts: Facts) -> Choice:
    counts = [each.prompts for each in facts.data.values()]
    if (prompts := min(counts, default=1)) < FEW_PROMPTS:
        if max(counts, default=1) >= MANY_PROMPTS:
            return Choice(0.1, "the gate needs a large share of the smallest file, which is costly in the largest")
        return Choice(0.25, f"of fewer than {FEW_PROMPTS:,} prompts, the gate needs a large share")
    if prompts < MANY_PROMPTS:
        return Choice(0.1, f"of {FEW_PROMPTS:,} prompts or more, a tenth is enough for the gate")
    return Choice(0.02, f"of {MANY_PROMPTS:,} prompts or more, a small share is enough for the gate")


def _evaluation_samples(config: Config) -> Choice:
    if config.has_reward or config.evaluate.judge or config.evaluate.suites or config.policy.has_own_aim:
        return Choice(256, "enough to compare the two models' scores")
    return Choice(32, "nothing scores the responses, so a few are enough to read and to measure")


def _workload(config: Config, facts: Facts, stage: str) -> Workload:
    role, source = config.role_of(stage), facts.source_of_prompts
    trained_share = 1 if config.data.validation else 1 - config.data.validation_share
    if data := facts.data.get(role):
        takes_all = data.chosen_rows is None or (stage == "train-reward" and facts.starts_reward_anew)
        rows = data.rows * trained_share if takes_all else data.chosen_rows or 0
    elif role == "preferences" and config.label:
        rows = config.label.comparisons * trained_share
    else:
        rows = min(source.prompts * trained_share, source.chosen_rows or math.inf) if source else 1
    scorers = config.reward.scorer.leaves("").values() if config.reward.scorer else ()
    return Workload(
        parameters=facts.backbone_parameters if stage == "train-reward" else facts.parameters,
        rows=nearest_power_of_two(rows),
        reward_is_learned=(config.trains_reward and config.has_reward) or any(each.is_learned for each in scorers),
    )


def _rounded_up(length: int) -> int:
    return 1 << (length - 1).bit_length()
