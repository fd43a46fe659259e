"""Turn a config's description of a scorer, or a stored artifact, into a scorer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trimtab.config.core import Precision
from trimtab.config.locations import Kind, dump
from trimtab.config.reading import checked
from trimtab.config.scorers import ConstraintSpec, FeatureSpec, ScorerSpec
from trimtab.data.sources import START_PIN, Sources
from trimtab.scorers.base import Scorer
from trimtab.scorers.neural import load_reward_model
from trimtab.scorers.scoring import Constraint, Feature, Normalization, plus_environment
from trimtab.store.artifacts import Artifact

NORMALIZATION = "normalization.json"


@dataclass(frozen=True)
class Scorers:
    sources: Sources
    template: str = "{prompt}"
    precision: Precision = "auto"
    as_chat: bool = False  # whether the policy reads a plain prompt as a user's turn

    def load(self, spec: ScorerSpec) -> Scorer:
        return spec.load(self)

    def trained(self, artifact: Artifact) -> Scorer:
        return load_reward_model(self.sources.artifact(artifact), self.template, self.precision)

    def raw(self, normalize: Artifact, spec: ScorerSpec | None = None) -> tuple[Scorer, Normalization]:
        """The scorer that a `normalize` artifact was fitted to, and its gain and bias.

        A run gives its own `spec`, since the artifact may be from a run that had the same files elsewhere.
        """
        saved = normalize.read(NORMALIZATION)
        scorer: Scorer | None
        if spec:
            scorer = self.load(spec)
        elif saved["scorer"] is None:
            is_trained = "train-reward" in normalize.manifest.inputs  # or else the environment alone rewards
            scorer = self.trained(normalize.input("train-reward")) if is_trained else None
        else:
            scorer = self.as_recorded(saved).load(checked(ScorerSpec, saved["scorer"], normalize.uri))
        return plus_environment(scorer), Normalization(saved["gain"], saved["bias"])

    def normalized(self, normalize: Artifact, spec: ScorerSpec | None = None) -> Scorer:
        scorer, normalization = self.raw(normalize, spec)
        return normalization.of(scorer)

    def record(self) -> dict[str, Any]:
        """What `as_recorded` needs to load the same scorers in another process, another day."""
        pins = {
            name: pin for name, pin in self.sources.pins.items() if not name.startswith(("data ", "traces ", START_PIN))
        }
        prompts = {"prompt_template": self.template, "as_chat": self.as_chat}
        return {"pins": pins, "allow_pickle": self.sources.allow_pickle} | prompts

    def as_recorded(self, saved: dict[str, Any]) -> "Scorers":
        sources = replace(self.sources, pins=dict(saved["pins"]), allow_pickle=saved["allow_pickle"])
        return Scorers(sources, saved["prompt_template"], self.precision, saved.get("as_chat", False))

    def feature(self, name: str, spec: FeatureSpec) -> Feature:
        return Feature(name, self.load(spec.scorer), spec.cut)

    def constraints(self, specs: Mapping[str, ConstraintSpec]) -> list[Constraint]:
        return [Constraint(self.feature(name, spec), spec.wanted) for name, spec in specs.items()]


def models_of(spec: ScorerSpec) -> list[str]:
    """Return the models that a scorer loads, as the config names them."""
    models = []

    def note(kind: Kind, source: str) -> str:
        if kind == "model":
            models.append(source)
        return source

    dump(spec, note)
    return models
