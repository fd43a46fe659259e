"""Score by the cosine between a text's embedding and that of a fixed review, such as "good"."""

from functools import partial
from typing import TYPE_CHECKING

from trimtab.config.locations import ModelSource, Text
from trimtab.scorers.base import Scorer, Scores
from trimtab.scorers.spec import Spec

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class SimilaritySpec(Spec):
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
        review = embed([self.review])[0]
        return lambda batch: Scores((embed(batch.texts(context.template, context.as_chat)) @ review).tolist())
