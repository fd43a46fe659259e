"""Account for the texts that are too long for a scorer's model."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trimtab.scorers.base import Completions, Scores

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

CUT = "lost their start"
UNREAD = "got no score, as the response alone is too long. Lower generation.max_new_tokens, or use a longer model"


class ContextLimit:
    """A long text loses its start. A sampled response that loses some of itself gets no score.

    Otherwise a policy could write anything in the part that is never read. Text from a file cannot adapt in that way.
    """

    def __init__(self, kind: str, tokens: int) -> None:
        self.kind, self.tokens, self.counts, self.seen = kind, tokens, Counter[str](), 0

    def scores(
        self, batch: Completions, values: Sequence[float], lengths: Sequence[int], own_lengths: Sequence[int]
    ) -> Scores:
        """`lengths` count the tokens of each whole text, and `own_lengths` those that remain without its prompt."""
        cut = {row for row, length in enumerate(lengths) if length > self.tokens}
        unread = {row for row in cut if batch.ids is not None and own_lengths[row] > self.tokens}
        self.seen += len(values)
        self._count(CUT, len(cut - unread))
        self._count(UNREAD, len(unread))
        return Scores([math.nan if row in unread else value for row, value in enumerate(values)], unread=unread)

    def _count(self, outcome: str, more: int) -> None:
        """Warn as the count reaches 1, 10, 100 and so on."""
        before = self.counts[outcome]
        self.counts[outcome] = now = before + more
        if more and (not before or len(str(now)) > len(str(before))):
            message = "The %s reads only %d tokens, so %d of %d texts so far %s."
            log.warning(message, self.kind, self.tokens, now, self.seen, outcome)


def token_counts(tokenizer: "PreTrainedTokenizerBase", texts: list[str]) -> list[int]:
    return list(map(len, tokenizer(texts, verbose=False)["input_ids"]))
