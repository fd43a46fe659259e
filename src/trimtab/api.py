"""Tune a model in one process, with no pipeline, store or server."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from trimtab.config.core import Generation
from trimtab.config.locations import path_or_hub_id, tracking_uri
from trimtab.config.reading import checked
from trimtab.config.schema import PolicyConfig, Template, default_tracking_uri
from trimtab.config.scorers import ConstraintSpec, ScorerSpec
from trimtab.data.content import Content
from trimtab.data.sources import temporary_sources
from trimtab.errors import InputError
from trimtab.methods.base import Task
from trimtab.methods.rollouts import draw_prompts
from trimtab.models.policy_files import base_policy
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import Scorer, TextFunction
from trimtab.scorers.function import users_function
from trimtab.scorers.loading import Scorers
from trimtab.scorers.scoring import Constraint, Feature, Normalization, score
from trimtab.tracking.events import Subscriber, broadcast
from trimtab.training.loop import train
from trimtab.training.randomness import generator
from trimtab.tuned import TunedModel

Described = TextFunction | Mapping[str, Any]  # a function, or a scorer as a config writes it


def tune(
    model: str | Path,
    prompts: str | Sequence[Content] = "",
    *,
    reward: Described | None = None,
    constraints: Sequence[Mapping[str, Any]] = (),
    features: Mapping[str, Described] | None = None,
    generation: Mapping[str, Any] | None = None,
    prompt_template: str = "{prompt}",
    normalize_samples: int = 256,
    subscribers: Iterable[Subscriber] = (),
    seed: int = 0,
    **policy: Any,
) -> TunedModel:
    """Other keywords are the config's `policy` keys, such as `method` and `steps`. See docs/python.md."""
    settings: Any = checked(PolicyConfig, policy, "tune()")
    sampling = checked(Generation, generation or {}, "tune(), generation")
    template: str = checked(Template, prompt_template, "tune(), prompt_template")
    if settings.learns_from == "texts":
        raise InputError(f"{settings.method} tunes from cached rewards. Use `trimtab run`, then `trimtab.load`.")
    if (constraints or features) and not hasattr(settings, "constraints"):
        raise InputError(f"{settings.method} takes no constraints or features. Choose a method that does.")
    if not (contents := [prompts] if isinstance(prompts, str) else prompts) or not (reward or constraints):
        raise InputError("tune() needs at least one prompt, and a reward or constraints.")

    with temporary_sources(_tracking_uri()) as sources:
        scorers = Scorers(sources, template)
        scorer = _scorer(scorers, reward, "reward") if reward else None
        wanted = [_constraint(scorers, each, number) for number, each in enumerate(constraints, start=1)]
        watched = [Feature(name, _scorer(scorers, each, name)) for name, each in (features or {}).items()]
        tuned = base_policy(
            sources.model(_located(model)),
            template,
            sampling,
            "auto",
            settings,
            seed,
            resolve_name(settings.policy_class),
        )

    encoded = [tuned.codec.prompt(content) for content in contents]
    if scorer and normalize_samples:
        samples = sample(tuned, draw_prompts(encoded, normalize_samples, seed), generator("normalize", seed))
        scorer = Normalization.fit(score(scorer, samples)).of(scorer)
    emit = broadcast(*subscribers)
    learner = settings.build(Task(tuned, encoded, scorer, seed, wanted, watched, emit=emit))
    train(learner, seed, emit)
    learner.finish(learner.steps)
    tuned.make_plain()
    return TunedModel(tuned)


def load(policy: str | Path) -> TunedModel:
    """From a folder, an artifact's URI, a `models:/` URI or a hub id."""
    with temporary_sources(_tracking_uri()) as sources:
        return TunedModel.load(sources.model(_located(policy)))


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
