"""Tune a model in one process, with no pipeline, store or server."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from trimtab.config.core import Generation, SFTSettings
from trimtab.config.data import Data
from trimtab.config.locations import path_or_hub_id, tracking_uri
from trimtab.config.reading import checked
from trimtab.config.schema import PolicyConfig, default_tracking_uri
from trimtab.config.scorers import ConstraintSpec, ScorerSpec
from trimtab.data.adapter_folders import Base
from trimtab.data.codec import Codec
from trimtab.data.comparisons import ComparisonWriter
from trimtab.data.content import Content, Prompt
from trimtab.data.demonstrations import write_demonstrations
from trimtab.data.records import Reader
from trimtab.data.rows import Row
from trimtab.data.sources import Sources, temporary_sources
from trimtab.data.token_tables import Split
from trimtab.data.turns import end_of_turn
from trimtab.errors import InputError
from trimtab.methods.base import Task
from trimtab.methods.rollouts import draw_prompts
from trimtab.methods.sft import SFT, as_demonstration
from trimtab.models.policy import Policy
from trimtab.models.policy_files import base_policy
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import Scorer, TextFunction
from trimtab.scorers.function import users_function
from trimtab.scorers.loading import Scorers
from trimtab.scorers.scoring import Constraint, Feature, fit_normalization, score
from trimtab.stages.base_model import base_model, check_new_tokens
from trimtab.tracking.events import Subscriber, broadcast
from trimtab.training.loop import Learner, train
from trimtab.training.randomness import generator
from trimtab.tuned import TunedModel

Described = TextFunction | Mapping[str, Any]  # a function, or a scorer as a config writes it


Rows = Iterable[Mapping[str, Any]] | str | Path  # rows as in a data file, or the file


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
    max_length: int = 512,
    normalize_samples: int = 256,
    subscribers: Iterable[Subscriber] = (),
    seed: int = 0,
    **policy: Any,
) -> TunedModel:
    """Other keywords are the config's `policy` keys, such as `method` and `steps`. See docs/python.md."""
    tables = {"demonstrations": demonstrations, "preferences": preferences, "feedback": feedback}
    if policy.get("method", "sft" if demonstrations is not None else None) == "sft":
        settings = checked(SFTSettings, {key: policy[key] for key in policy.keys() - {"method"}}, "tune()")
        learns_from, kind = "demonstrations", Policy
    else:
        settings = checked(PolicyConfig, policy, "tune()")
        learns_from, kind = settings.learns_from, resolve_name(settings.policy_class)
    given = {"prompts": reward or constraints or None, **tables}
    _check_inputs(learns_from, [name for name, value in given.items() if value is not None], prompts)
    if (constraints or features) and not hasattr(settings, "constraints"):
        raise InputError("This method takes no constraints or features. Choose one that does.")
    sampling = checked(Generation, generation or {}, "tune(), generation")
    formatting = {"chat_template": chat_template and str(chat_template), "chat_template_args": chat_template_args or {}}
    data = checked(
        Data, formatting | {"prompt_template": prompt_template, "max_length": max_length}, "tune()", Path.cwd()
    )
    emit = broadcast(*subscribers)

    with temporary_sources(_tracking_uri()) as sources:
        check_new_tokens(_located(model), data, sources, learns_from == "demonstrations" and not settings.lora_rank)
        scorers, folder = Scorers(sources, prompt_template), base_model(_located(model), data, sources)
        scorer = _scorer(scorers, reward, "reward") if reward else None
        wanted = [_constraint(scorers, each, number) for number, each in enumerate(constraints, start=1)]
        watched = [Feature(name, _scorer(scorers, each, name)) for name, each in (features or {}).items()]
        rows = None if learns_from == "prompts" else _tokenized(learns_from, tables[learns_from], data, sources, folder)
        tuned = base_policy(folder, prompt_template, sampling, "auto", settings, seed, kind)
        base = Base.of(_located(model), sources)

    learner: Learner[Any]
    if rows and learns_from == "demonstrations":
        tuned.add_end_tokens(end_of_turn(tuned.codec))
        learner = SFT(tuned, rows.train.map(as_demonstration), rows.validation.map(as_demonstration), settings, seed)
    elif rows:
        learner = settings.build(Task(tuned, [], None, seed, rows=rows.train, held_out_rows=rows.validation, emit=emit))
    else:
        encoded = [_prompt(tuned.codec, each) for each in ([prompts] if isinstance(prompts, str) else prompts)]
        if scorer and normalize_samples:
            samples = sample(tuned, draw_prompts(encoded, normalize_samples, seed), generator("normalize", seed))
            scorer = fit_normalization(score(scorer, samples), samples).of(scorer)
        learner = settings.build(Task(tuned, encoded, scorer, seed, wanted, watched, emit=emit))
    train(learner, seed, emit)
    metrics = learner.finish(learner.steps)
    return TunedModel.from_tuning(tuned, metrics, base if getattr(settings, "publish", None) == "adapter" else None)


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


def _tokenized(role: str, rows: Any, data: Data, sources: Sources, model: Path) -> Split:
    """Read the rows as the pipeline reads a file."""
    folder, codec = sources.scratch, Codec.load(model, data.prompt_template)
    if not isinstance(rows, str | Path):
        (folder / f"{role}.jsonl").write_text("".join(json.dumps(dict(row), default=str) + "\n" for row in rows))
        rows = folder / f"{role}.jsonl"
    data = data.model_copy(update={role: _located(rows)})
    if role == "demonstrations":
        write_demonstrations(data, sources, codec, folder)
    else:
        ComparisonWriter(data, sources, Reader({}, codec.tokenizer), codec, role).write([], folder)
    return Split.read(folder)


def _prompt(codec: Codec, given: Content | Mapping[str, Any]) -> Prompt:
    if not isinstance(given, Mapping):
        return codec.prompt(given)
    reader, row = Reader({}, codec.tokenizer), Row("tune(), prompts", dict(given))
    return codec.prompt(reader.prompt(row), columns=reader.other_columns(row))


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
