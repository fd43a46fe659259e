"""Tune a model in one process, with no pipeline, store or server."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from trimtab.config.changing import with_settings
from trimtab.config.core import Generation, SFTSettings
from trimtab.config.data import Data
from trimtab.config.locations import path_or_hub_id, tracking_uri
from trimtab.config.reading import checked
from trimtab.config.schema import Config, PolicyConfig, Reward, default_tracking_uri
from trimtab.config.scorers import ConstraintSpec, ScorerSpec
from trimtab.data.codec import Codec
from trimtab.data.comparisons import ComparisonWriter
from trimtab.data.content import Content, Prompt
from trimtab.data.demonstrations import read_demonstrations
from trimtab.data.records import Reader
from trimtab.data.roles import Exchange
from trimtab.data.rows import Row
from trimtab.data.sources import Sources, temporary_sources
from trimtab.data.token_tables import Split
from trimtab.data.truncation import fit_prompts
from trimtab.data.turns import Demonstration, end_of_turn
from trimtab.errors import InputError
from trimtab.methods.base import Task
from trimtab.methods.sft import SFT
from trimtab.methods.teachers import Teacher, load_teacher
from trimtab.models.policy import Policy
from trimtab.models.policy_files import base_policy
from trimtab.models.roles import Models, check_new_tokens, original_codec, original_model
from trimtab.preflight.checks import check_teacher
from trimtab.preflight.measuring import measure
from trimtab.preflight.memory_estimate import Estimator
from trimtab.preflight.memory_plan import fit_memory
from trimtab.preflight.plan import Plan, make_plan
from trimtab.rollouts.source import draw_prompts
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import Scorer, TextFunction
from trimtab.scorers.calling import users_function
from trimtab.scorers.loading import Scorers
from trimtab.scorers.scoring import Constraint, Feature, fit_normalization, score
from trimtab.stages.catalog import SECTIONS
from trimtab.tracking.events import Subscriber, broadcast
from trimtab.training.loop import Learner, train
from trimtab.training.randomness import generator
from trimtab.tuned import TunedModel

Described = TextFunction | Mapping[str, Any]  # a function, or a scorer as a config writes it
Rows = Iterable[Mapping[str, Any]] | str | Path  # rows as in a data file, or the file

_PROMPTS = Row("tune(), prompts", {})  # names the place in error messages


def tune(
    model: str | Path,
    prompts: str | Sequence[Content | Mapping[str, Any]] = "",
    *,
    reward: Described | None = None,
    demonstrations: Rows | None = None,
    preferences: Rows | None = None,
    feedback: Rows | None = None,
    constraints: Sequence[Mapping[str, Any]] = (),
    features: Mapping[str, Described] | None = None,
    generation: Mapping[str, Any] | None = None,
    prompt_template: str = "{prompt}",
    chat_template: str | Path | None = None,
    chat_template_args: Mapping[str, Any] | None = None,
    as_chat: bool | Literal["template"] | None = None,
    max_length: int | None = None,
    normalize_samples: int = 256,
    subscribers: Iterable[Subscriber] = (),
    seed: int = 0,
    **policy: Any,
) -> TunedModel:
    """Other keywords are the config's `policy` keys, such as `method` and `steps`. See docs/python.md."""
    tables = {"demonstrations": demonstrations, "preferences": preferences, "feedback": feedback}
    if policy.get("method", "sft" if demonstrations is not None else None) == "sft":
        settings = checked(SFTSettings, {key: policy[key] for key in policy.keys() - {"method"}}, "tune()")
        stage, learns_from, kind = "sft", "demonstrations", Policy
    else:
        settings = checked(PolicyConfig, policy, "tune()", Path.cwd())
        stage, learns_from, kind = "tune-policy", settings.learns_from, resolve_name(settings.policy_class)
    teacher = settings.named_teacher() if stage == "tune-policy" else None
    given = {"prompts": reward or constraints or teacher, **tables}
    _check_inputs(learns_from, [name for name, value in given.items() if value is not None], prompts)
    if (constraints or features) and not hasattr(settings, "constraints"):
        raise InputError("This method takes no constraints or features. Choose one that does.")
    reading: dict[str, Any] = {"prompt_template": prompt_template, "as_chat": as_chat, "max_length": max_length}
    reading |= {"chat_template": chat_template and str(chat_template), "chat_template_args": chat_template_args or {}}
    # A config cannot hold a function. The plan takes one for a checker, as it does one that a config names.
    spec = None if reward is None or callable(reward) else checked(ScorerSpec, reward, "tune(), reward", Path.cwd())
    sections = {
        "data": checked(Data, reading, "tune()", Path.cwd()),
        "generation": checked(Generation, generation or {}, "tune(), generation"),
        "reward": Reward(scorer=spec),
        SECTIONS[stage]: settings,
    }
    config, emit = Config.model_construct(name="tune", model=_located(model), **sections), broadcast(*subscribers)

    with temporary_sources(_tracking_uri()) as sources:
        check_new_tokens(config.model, config.data, sources, stage == "sft")
        if learns_from == "prompts":
            asked = _read_prompts([prompts] if isinstance(prompts, str) else prompts, config, sources)
        else:
            asked = []
            config = with_settings(config, {f"data.{learns_from}": _as_file(learns_from, tables[learns_from], sources)})
        plan = _plan(config, stage, asked, sources)
        data, sampling, settings = plan.config.data, plan.config.generation, getattr(plan.config, SECTIONS[stage])

        scorers = Scorers(sources, prompt_template, as_chat=bool(data.as_chat))
        scorer = _scorer(scorers, reward, "reward") if reward else None
        wanted = [_constraint(scorers, each, number) for number, each in enumerate(constraints, start=1)]
        watched = [Feature(name, _scorer(scorers, each, name)) for name, each in (features or {}).items()]
        folder = original_model(config.model, data, sources)
        rows = None if asked else _tokenized(learns_from, data, sources, folder)
        tokens = rows.train.token_ids() if rows else ()
        tuned = base_policy(folder, prompt_template, sampling, "auto", settings, seed, kind, bool(data.as_chat), tokens)
        base, taught_by = sources.as_base(config.model), _teacher(plan.config, sources, scorers) if teacher else None

    learner: Learner[Any]
    if rows and learns_from == "demonstrations":
        tuned.add_end_tokens(end_of_turn(tuned.codec))
        learner = SFT(tuned, rows.train.map(Demonstration), rows.validation.map(Demonstration), settings, seed)
    elif rows:
        learner = settings.build(Task(tuned, [], None, seed, rows=rows.train, held_out_rows=rows.validation, emit=emit))
    else:
        encoded = [tuned.codec.prompt(each.content, columns=each.columns) for each in asked]
        limit = tuned.codec.room_for_prompt(sampling.max_new_tokens, data.max_length)
        encoded = fit_prompts(tuned.codec, encoded, limit, "tune()")
        if scorer and normalize_samples:
            samples = sample(tuned, draw_prompts(encoded, normalize_samples, seed), generator("normalize", seed))
            scorer = fit_normalization(score(scorer, samples), samples).of(scorer)
        learner = settings.build(Task(tuned, encoded, scorer, seed, wanted, watched, emit=emit, teacher=taught_by))
    train(learner, seed, emit)
    metrics = learner.finish(learner.steps)
    result = TunedModel.from_tuning(tuned, metrics, base if getattr(settings, "publish", None) == "adapter" else None)
    result.plan = plan.as_json()
    return result


def load(policy: str | Path) -> TunedModel:
    """From a folder, an artifact's URI, a `models:/` URI or a hub id."""
    with temporary_sources(_tracking_uri()) as sources:
        return TunedModel.load(sources.model(_located(policy)))


def _check_inputs(learns_from: str, given: list[str], prompts: str | Sequence[object]) -> None:
    if learns_from == "texts":
        raise InputError("This method tunes from cached rewards. Use `trimtab run`, then `trimtab.load`.")
    if learns_from == "prompts" and (given != ["prompts"] or not (prompts or prompts == "")):
        raise InputError(
            "tune() needs at least one prompt, and a reward or constraints. "
            "To learn from preferences or feedback, name a method that does."
        )
    if given != [learns_from]:
        raise InputError(f"This method learns from `{learns_from}` alone. Pass that, and no other data or reward.")


def _plan(config: Config, stage: str, prompts: Sequence[Prompt], sources: Sources) -> Plan:
    facts = measure(config, sources, [Exchange(_PROMPTS, prompt.content) for prompt in prompts])
    plan = make_plan(config, facts, [stage])
    fit_memory(plan, Estimator(sources, facts), [stage])
    return plan


def _as_file(role: str, rows: Any, sources: Sources) -> str:
    """Return a file with the rows, so that they are read as the pipeline reads them."""
    if isinstance(rows, str | Path):
        return _located(rows)
    file = sources.scratch / f"{role}.jsonl"
    file.write_text("".join(json.dumps(dict(row), default=str) + "\n" for row in rows))
    return str(file)


def _tokenized(role: str, data: Data, sources: Sources, model: Path) -> Split:
    codec = Codec.of(model, data)
    if role == "demonstrations":
        return read_demonstrations(data, sources, codec)
    ComparisonWriter(data, sources, Reader.of(data, codec.tokenizer), codec, role).write([], sources.scratch)
    return Split.read(sources.scratch)


def _read_prompts(given: Sequence[Content | Mapping[str, Any]], config: Config, sources: Sources) -> list[Prompt]:
    """Return the prompts with their columns. They get their ids once the plan has said how the model reads them."""
    codec = original_codec(config, sources)
    reader = Reader.of(config.data, codec.tokenizer)

    def read(each: Content | Mapping[str, Any]) -> Prompt:
        if not isinstance(each, Mapping):
            return Prompt(codec.as_read(each) if config.data.as_chat is True else each, [])
        row = Row(_PROMPTS.where, dict(each))
        return Prompt(reader.prompt(row), [], reader.other_columns(row))

    return list(map(read, given))


def _teacher(config: Config, sources: Sources, scorers: Scorers) -> Teacher:
    check_teacher(config, sources)
    return load_teacher(config, Models(config, sources, {}), scorers)


def _scorer(scorers: Scorers, described: Described, name: str) -> Scorer:
    if callable(described):
        return users_function(described, name, scorers.template)
    return scorers.load(checked(ScorerSpec, described, f"tune(), {name}", Path.cwd()))


def _constraint(scorers: Scorers, described: Mapping[str, Any], number: int) -> Constraint:
    name = f"constraint_{number}"
    # A config cannot hold a function, so another scorer stands in while the other keys are checked.
    stand_in = {"scorer": {"contains": name}} if callable(described.get("scorer")) else {}
    spec = checked(ConstraintSpec, {**described, **stand_in}, f"tune(), {name}", Path.cwd())
    return Constraint(Feature(spec.name or name, _scorer(scorers, described["scorer"], name), spec.cut), spec.wanted)


def _located(model: str | Path) -> str:
    return path_or_hub_id(str(model), Path.cwd())


def _tracking_uri() -> str:
    return tracking_uri(default_tracking_uri(), Path.cwd())
