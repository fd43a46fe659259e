"""Every stage, declared once. The graph, the keys, pruning and `promote.limits` all follow from this list.

The work of a stage is the function `run` in the module of the same name. This module imports no torch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trimtab.config.platform import Platform
from trimtab.config.schema import Config
from trimtab.errors import InputError

# The settings that several stages read.
_CHAT = ("data.chat_template", "data.chat_template_args", "data.as_chat")
_MODEL = ("model", "start", "precision", "data.prompt_template", *_CHAT)
_SAMPLING = (*_MODEL, "generation", "seed", "environment")
_SCORING = (*_SAMPLING, "reward.scorer")
_READING = (
    *("data.prompt_template", "data.columns", "data.prefill", "data.winner_values"),
    *("data.max_length", "data.validation_share", "data.validation", "data.max_dropped_share"),
    *("start", "data.replay"),
)
_OPENINGS = ("data.texts", "data.clean_spacing", "data.opening_words")  # a text's first words serve as its prompt


def _prompt_settings(config: Config) -> tuple[str, ...]:
    data = config.data
    others = _OPENINGS if data.texts else (*_OPENINGS, "data.demonstrations")
    source = ("data.preferences", "data.feedback") if data.preferences or data.feedback else others
    own = ("data.prompts", *(() if data.prompts else source), *_split_settings(config))
    return (*_READING, *_CHAT, "model", "generation.max_new_tokens", *own)


def _comparison_settings(config: Config) -> tuple[str, ...]:
    return (*_READING, *_CHAT, "policy_data", "data.preferences", "data.feedback", *_split_settings(config))


def _split_settings(config: Config) -> tuple[str, ...]:
    """Other roles' data changes a row's side only through these."""
    data = config.data
    return (*(_OPENINGS if data.texts else ()), *(("data.roles",) if data.validation else ()))


def _part_for_tuning(config: Config) -> str | None:
    if not config.policy_data:
        return "prompts"
    scores_checks = config.monitor.is_on and (config.evaluate.judge or config.reward.scorer or config.environment)
    return None if scores_checks else "for the policy"  # a scorer needs the prompts too, with their columns


def _gate_settings(config: Config) -> tuple[str, ...]:
    referees = ("evaluate.judge", "evaluate.suites", "evaluate.skip_health")
    return ("promote", "name", "tracking_uri", "policy", "data", *referees, *_SCORING)


def _monitor_settings(config: Config, *scorers: str) -> tuple[str, ...]:
    return ("monitor", *(("evaluate.skip_health", *scorers) if config.monitor.is_on else ()))


def _with_intervals(*names: str) -> list[str]:
    return [name + end for name in names for end in ("", "_low", "_high")]


def _evaluation_metrics(config: Config) -> list[str]:
    judge = config.evaluate.judge
    of_both = ["length", "finished", "repetition", "distinct_1", "distinct_2", "distinct_3"]
    of_both += ["reward", "reward_raw", "reward_unscored"] if config.has_reward else []
    of_both += [f"reward/{part}" for part in config.reward.scorer.part_names()] if config.reward.scorer else []
    of_both += ["turns", "tool_calls", "tool_errors"] if config.environment else []
    of_both += ["teacher_kl"] if config.policy.named_teacher() else []
    of_both += ["judge"] if judge else []
    of_both += ["judge_positive"] if judge and judge.is_log_odds else []
    of_both += [*config.policy.named_constraints(), *(f"suite/{name}" for name in config.evaluate.suites)]
    of_tuned = ["kl", "kl_original"]  # the second depends on the model's files, so `preflight` has the last word
    of_tuned += ["win_rate"] if config.has_reward else []
    of_tuned += ["judge_win_rate"] if judge else []
    return _with_intervals(*of_tuned, *of_both, *(f"{name}_base" for name in of_both))


@dataclass(frozen=True)
class Stage:
    name: str
    description: str
    prefix: str  # of its metrics in MLflow
    # Its cache key hashes these: dotted config keys, or properties of `Config` such as `backbone`.
    reads: Callable[[Config], Sequence[str]]
    upstream: tuple[str, ...] = ()  # the stages whose artifacts it takes, where the config needs them
    is_needed: Callable[[Config], object] = lambda config: True
    headline: tuple[str, ...] = ()  # the metrics that a run's summary shows
    metrics: Callable[[Config], Sequence[str]] = lambda config: ()  # those that `promote.limits` may bound
    ignores: Callable[[Config], Sequence[str]] = lambda config: ()  # upstream stages that this config makes irrelevant
    # `tokenize` has parts, the prompts and the comparisons for each model, with cache keys of their own. Its `parts`
    # lists the settings that each reads. Another stage's `part` names the one that it depends on, or None for all.
    parts: Callable[[Config], Mapping[str, Sequence[str]]] = lambda config: {}
    part: Callable[[Config], str | None] = lambda config: "prompts"
    gpus: Literal["none", "one", "all"] = "one"
    version: int = 7  # raise it when the same inputs would give another result


_IN_ORDER = (
    Stage(
        "sft",
        "Fine-tune the model on demonstrations. The result stands in for it in later stages.",
        prefix="sft",
        reads=lambda c: (
            *("sft", "seed", "data.demonstrations", *_MODEL, *_READING),
            *(*_split_settings(c), *_monitor_settings(c)),
        ),
        is_needed=lambda c: c.data.demonstrations,
        headline=("loss_base", "loss", "kept_step", "new_rows", "replayed_rows"),
        metrics=lambda c: ("loss", "loss_base"),
        gpus="all",
    ),
    Stage(
        "label",
        "Make model-labelled comparisons: sample the base model, and let a scorer pick the best of k.",
        prefix="label",
        reads=lambda c: ("label", *_SAMPLING, *_prompt_settings(c)),
        upstream=("sft",),
        is_needed=lambda c: c.label,
        headline=("comparisons",),
    ),
    Stage(
        "tokenize",
        "Read, check, split and tokenise the data into Parquet.",
        prefix="data",
        reads=lambda c: (
            "data",
            "model",
            "start",
            "backbone",
            "rewards_in_texts",
            "policy_data",
            "trains_referee",
            "generation.max_new_tokens",
        ),
        upstream=("label",),
        headline=("preferences/rows", "feedback/rows", "texts/rows", "prompts/rows"),
        parts=lambda c: {
            "for the policy": ("model", *_comparison_settings(c)),
            "for the reward": ("backbone", "trains_referee", *_comparison_settings(c)),
            "prompts": _prompt_settings(c),
        },
        gpus="none",
    ),
    Stage(
        "train-reward",
        "Fit a scalar reward model to the comparisons.",
        prefix="reward",
        reads=lambda c: ("reward_training", "backbone", "start", "precision", "seed", "data.prompt_template", *_CHAT),
        upstream=("tokenize", "sft"),
        ignores=lambda c: ("sft",) if c.reward.model else (),
        is_needed=lambda c: c.trains_reward,
        headline=("accuracy", "longer_wins_accuracy"),
        metrics=lambda c: (
            *_with_intervals("accuracy", "pair_accuracy", "accuracy_at_equal_length"),
            *("calibration_error", "length_correlation", "validation_loss", "validation_rows"),
        ),
        part=lambda c: "for the reward",
        gpus="all",
    ),
    Stage(
        "normalize",
        "Fit the reward's gain and bias on the base model's samples.",
        prefix="normalize",
        reads=lambda c: ("normalize", *_SCORING),
        upstream=("tokenize", "train-reward", "sft"),
        is_needed=lambda c: c.has_reward,
        headline=("gain", "bias"),
        metrics=lambda c: ("gain", "bias", "length_correlation"),
    ),
    Stage(
        "cache-rewards",
        "Store per-token rewards for the corpus.",
        prefix="cache",
        reads=lambda c: ("cache", "reward.scorer", *_MODEL),
        upstream=("tokenize", "normalize"),
        is_needed=lambda c: c.learns_from_texts,
        headline=("rows", "scored_rows"),
        part=lambda c: None,
    ),
    Stage(
        "tune-policy",
        "Tune the policy by the config's method.",
        prefix="policy",
        reads=lambda c: ("policy", *_SCORING, *_monitor_settings(c, "evaluate.judge")),
        upstream=("tokenize", "normalize", "cache-rewards", "sft"),
        is_needed=lambda c: c.tunes_policy,
        headline=("steps", "kept_step", "beta", "accuracy", "new_rows", "replayed_rows"),
        metrics=lambda c: ("accuracy",) if c.policy_data else (),
        part=_part_for_tuning,
        gpus="all",
    ),
    Stage(
        "evaluate",
        "Compare the tuned policy with the base model on held-out prompts.",
        prefix="evaluate",
        reads=lambda c: ("evaluate", "policy", "data", *_SCORING),
        upstream=("tokenize", "normalize", "tune-policy", "sft"),
        headline=("kl", "win_rate", "teacher_kl_base", "teacher_kl"),
        metrics=_evaluation_metrics,
    ),
    Stage(
        "promote",
        "Register the policy, and make it the champion if it passes the gate.",
        prefix="promote",
        reads=_gate_settings,
        upstream=("tokenize", "train-reward", "normalize", "tune-policy", "evaluate", "sft"),
        is_needed=lambda c: c.promote,
        headline=("promoted", "version"),
        part=lambda c: None,
    ),
)
STAGES = {stage.name: stage for stage in _IN_ORDER}
# The config's section for each stage that trains.
SECTIONS = {"sft": "sft", "train-reward": "reward", "tune-policy": "policy"}


def stages_of(config: Config, until: str = "") -> dict[str, list[str]]:
    """Return the stages that a config needs, in order, each with the stages whose artifacts it takes."""
    order = list(STAGES)
    if until and until not in order:
        raise InputError(f"--until {until}: the stages are {', '.join(order)}.")
    needed = [name for name in order if STAGES[name].is_needed(config)]
    _check_names(config, needed)
    if not (wanted := [name for name in needed if not until or order.index(name) <= order.index(until)]):
        raise InputError(f"--until {until}: this config has no stage up to that one. Name a later one.")
    relevant = {name: set(wanted) - set(STAGES[name].ignores(config)) for name in wanted}
    return {name: [other for other in STAGES[name].upstream if other in relevant[name]] for name in wanted}


def by_full_name(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return each stage's metrics under the names that `promote.limits` takes. Those of `evaluate` need no prefix."""
    prefixed = {f"{STAGES[stage].prefix}/{name}": value for stage in metrics for name, value in metrics[stage].items()}
    return {**metrics["evaluate"], **prefixed}


def gpus_of(step: str, platform: Platform) -> int:
    """Return how many GPUs a step's pod gets."""
    if step in platform.stages and (own := platform.stages[step].gpus) is not None:
        return own
    return {"none": 0, "one": min(1, platform.gpus), "all": platform.gpus}[STAGES[step].gpus] if step in STAGES else 0


def _check_names(config: Config, needed: Sequence[str]) -> None:
    """Refuse a config that names a stage or a metric that does not exist, or its own champion as its model."""
    if config.model == f"models:/{config.name}@champion":
        raise InputError(
            f"model: {config.model} is this config's own champion, so each night would tune it on the same rows again. "
            "Set `model` to the original model, and add `start: champion`."
        )
    steps = ["start", *STAGES, "finish"]
    for name in config.platform.stages if config.platform else ():
        if name not in steps:
            raise InputError(f"platform.stages: {name} is no step. Use one of {', '.join(steps)}.")
    gated = [STAGES[stage] for stage in needed if stage in STAGES["promote"].upstream]
    known = [f"{stage.prefix}/{name}".removeprefix("evaluate/") for stage in gated for name in stage.metrics(config)]
    for name in config.promote.limits if config.promote else ():
        if name.removeprefix("evaluate/") not in known:
            plain = ", ".join(each for each in known if not each.endswith(("_base", "_low", "_high")))
            raise InputError(f"promote.limits: this run will not measure {name}. Use one of {plain}.")
