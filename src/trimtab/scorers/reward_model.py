"""Score with a reward model: one from another run, or any classifier with a single output."""

from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.config.locations import ModelSource
from trimtab.errors import InputError
from trimtab.scorers.base import Scorer
from trimtab.scorers.spec import Spec
from trimtab.store.artifacts import Artifact

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class RewardModelSpec(Spec):
    is_learned = True

    reward_model: ModelSource

    def load(self, context: "Scorers") -> Scorer:
        from trimtab.scorers.neural import load_reward_model

        source = self.reward_model
        artifact = Artifact.at(source) if "://" in source or Path(source).is_absolute() else None
        if artifact and artifact.manifest.stage == "normalize":
            return context.normalized(artifact)
        if artifact and artifact.manifest.stage != "train-reward":
            raise InputError(f"{source} is from {artifact.manifest.stage}. Use train-reward's or normalize's URI.")
        return load_reward_model(context.sources.model(source), context.template, context.precision, context.as_chat)
