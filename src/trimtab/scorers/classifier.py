"""Score with a text classifier."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.config.locations import ModelSource, Text
from trimtab.errors import InputError
from trimtab.scorers.base import Scorer
from trimtab.scorers.spec import Spec

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class ClassifierSpec(Spec):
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
