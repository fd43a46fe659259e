"""Turn a config's description of a scorer, or a stored artifact, into a scorer."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from transformers import AutoModelForSequenceClassification

from trimtab.config.schema import DPGConfig
from trimtab.config.scorers import (
    ClassifierSpec,
    ContainsSpec,
    FeatureSpec,
    FunctionSpec,
    RewardModelSpec,
    ScorerSpec,
    SimilaritySpec,
)
from trimtab.errors import InputError
from trimtab.methods.scoring import Normalization, Scorer
from trimtab.methods.target import Constraint, Feature
from trimtab.models import reward
from trimtab.models.loading import load_model
from trimtab.models.settings import Precision
from trimtab.models.text import Codec
from trimtab.scorers import neural, simple
from trimtab.store.artifacts import Artifact
from trimtab.store.sources import Sources

NORMALIZATION = "normalization.json"

_SPEC: TypeAdapter[ScorerSpec] = TypeAdapter(ScorerSpec)


@dataclass(frozen=True)
class Scorers:
    sources: Sources
    template: str = "{prompt}"
    precision: Precision = "auto"

    def load(self, spec: ScorerSpec) -> Scorer:
        match spec:
            case ContainsSpec():
                return simple.contains(spec.contains)
            case FunctionSpec():
                function = simple.import_function(spec.function, self.sources.code(spec.function))
                return simple.users_function(function, spec.function, self.template)
            case ClassifierSpec():
                folder = self.sources.model(spec.classifier)
                label = neural.label_index(folder, spec.label, spec.classifier)
                return neural.classifier(folder, label, self.template, self.precision)
            case SimilaritySpec():
                return neural.Similarity(self.sources.model(spec.similarity), spec.review, self.template)
            case RewardModelSpec():
                return self._reward_model(spec.reward_model)

    def check(self, spec: ScorerSpec) -> None:
        """Find what can be found wrong without loading weights."""
        if isinstance(spec, FunctionSpec):
            self.load(spec)
        elif isinstance(spec, ClassifierSpec):
            neural.label_index(self.sources.model(spec.classifier, weights=False), spec.label, spec.classifier)

    def trained(self, artifact: Artifact) -> Scorer:
        return neural.CausalScorer(reward.RewardModel.load(self.sources.artifact(artifact), self.precision))

    def raw(self, normalize: Artifact, spec: ScorerSpec | None = None) -> tuple[Scorer, Normalization]:
        """The scorer that a `normalize` artifact was fitted to, and its gain and bias.

        A run gives its own `spec`, since the artifact may be from a run that had the same files elsewhere.
        """
        saved = normalize.read(NORMALIZATION)
        if spec:
            scorer = self.load(spec)
        elif saved["scorer"] is None:
            scorer = self.trained(normalize.input("train-reward"))
        else:
            scorer = self.as_recorded(saved).load(_SPEC.validate_python(saved["scorer"]))
        return scorer, Normalization(saved["gain"], saved["bias"])

    def normalized(self, normalize: Artifact, spec: ScorerSpec | None = None) -> Scorer:
        scorer, normalization = self.raw(normalize, spec)
        return normalization.of(scorer)

    def record(self) -> dict[str, Any]:
        """What `as_recorded` needs to load the same scorers in another process, another day."""
        pins = {name: pin for name, pin in self.sources.pins.items() if not name.startswith("data ")}
        return {"pins": pins, "prompt_template": self.template, "allow_pickle": self.sources.allow_pickle}

    def as_recorded(self, saved: dict[str, Any]) -> "Scorers":
        sources = replace(self.sources, pins=dict(saved["pins"]), allow_pickle=saved["allow_pickle"])
        return Scorers(sources, saved["prompt_template"], self.precision)

    def feature(self, name: str, spec: FeatureSpec) -> Feature:
        return Feature(name, self.load(spec.scorer), spec.cut)

    def constraints(self, policy: DPGConfig) -> list[Constraint]:
        return [
            Constraint(self.feature(name, spec), spec.wanted)
            for name, spec in zip(policy.constraint_names(), policy.constraints, strict=True)
        ]

    def _reward_model(self, source: str) -> Scorer:
        artifact = Artifact.at(source) if "://" in source or Path(source).is_absolute() else None
        if artifact and artifact.manifest.stage == "normalize":
            return self.normalized(artifact)
        if artifact and artifact.manifest.stage != "train-reward":
            raise InputError(f"{source} is from {artifact.manifest.stage}. Use train-reward's or normalize's URI.")
        folder = self.sources.model(source)
        if (folder / reward.SETTINGS).exists():
            return neural.CausalScorer(reward.RewardModel.load(folder, self.precision))
        model = load_model(AutoModelForSequenceClassification, folder)
        if model.config.num_labels != 1:
            raise InputError(f"{source} has {model.config.num_labels} outputs. Use it as a classifier, with a label.")
        codec = Codec.load(folder, self.template)
        if hasattr(model, "score") and not codec.appends_tokens:
            return neural.CausalScorer(reward.RewardModel(model, codec, self.precision))
        return neural.Classifier(model, folder, 0, self.template, self.precision)
