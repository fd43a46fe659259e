"""The scorers that are models: a classifier, a reward model, and sentence embeddings. neural.py runs them."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.config.locations import ModelSource, Text
from trimtab.config.scorers import Spec
from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores
from trimtab.scorers.context_limit import ContextLimit, token_counts
from trimtab.store.artifacts import Artifact

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class ClassifierSpec(Spec):
    """The log-odds of one label."""

    is_log_odds = is_learned = True

    classifier: ModelSource
    label: Text | None = None

    def load(self, context: "Scorers") -> Scorer:
        from trimtab.scorers.neural import load_classifier

        folder = context.sources.model(self.classifier)
        return load_classifier(folder, self._label_index(folder), context.template, context.precision, context.as_chat)

    def check(self, context: "Scorers") -> None:
        self._label_index(context.sources.model(self.classifier, weights=False))

    def _label_index(self, folder: Path) -> int:
        labels = json.loads((folder / "config.json").read_bytes()).get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
        for index, known in labels.items():
            if known.casefold() == (self.label or "").casefold() or (self.label is None and len(labels) == 1):
                return int(index)
        raise InputError(f"The classifier {self.classifier} needs `label` to be one of {', '.join(labels.values())}.")


class RewardModelSpec(Spec):
    """The score of a reward model from another run, or of any classifier with a single output."""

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


class SimilaritySpec(Spec):
    """The cosine between a text's embedding and that of a fixed review, such as "good"."""

    is_learned = True

    similarity: ModelSource
    review: Text

    def load(self, context: "Scorers") -> Scorer:
        from sentence_transformers import SentenceTransformer
        from transformers import AutoModel

        from trimtab.models.hardware import best_device
        from trimtab.models.loading import CPU, load_frozen, merge_adapters

        folder = context.sources.model(self.similarity)
        load_frozen(AutoModel, folder, ("pooler",), CPU)  # sentence-transformers would accept missing weights
        encoder = SentenceTransformer(str(folder), device=str(best_device()), trust_remote_code=False)
        merge_adapters(encoder.transformers_model, folder)
        embed = partial(
            encoder.encode, batch_size=64, convert_to_tensor=True, normalize_embeddings=True, show_progress_bar=False
        )
        review, limit = embed([self.review])[0], ContextLimit("similarity model", encoder.max_seq_length)
        encoder.tokenizer.truncation_side = "left"  # the response matters most

        def score(batch: Completions) -> Scores:
            texts = batch.texts(context.template, context.as_chat)
            lengths = (token_counts(encoder.tokenizer, each) for each in (texts, batch.answers))
            return limit.scores(batch, (embed(texts) @ review).tolist(), *lengths)

        return score
