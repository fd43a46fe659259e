"""Score every prefix of a text, in the policy's tokens. Differences of these scores are per-token rewards."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from trimtab.data.codec import Codec
from trimtab.data.content import Content, fill_template
from trimtab.errors import InputError
from trimtab.models.packing import Branch
from trimtab.scorers.base import Completions, Scorer, quoted
from trimtab.scorers.neural import CausalScorer

Query = tuple[Content, str]


class Text(NamedTuple):
    prompt: Content
    response: str
    ids: list[int]  # the response's tokens


class PrefixScorer:
    def __init__(self, scorer: Scorer, codec: Codec) -> None:
        self.scorer, self.codec = scorer, codec

    def has_prompt(self, text: Text) -> bool:
        return bool(fill_template(self.codec.template, text.prompt))

    def offset(self) -> float:
        """Return the mean score of all one-token texts, which stands in for the score of the empty text."""
        tokenizer = self.codec.tokenizer
        tokens = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
        counts = Counter(self.codec.decode("", [token]) for token in tokens)
        scores = self._score_queries([("", piece) for piece in counts])
        return math.fsum(score * n for score, n in zip(scores, counts.values(), strict=True)) / len(tokens)

    def whole(self, texts: Sequence[Text]) -> list[list[float]]:
        return [[score] for score in self._score_queries([(text.prompt, text.response) for text in texts])]

    def prefixes(self, texts: Sequence[Text]) -> list[list[float]]:
        """Return, for each text, the score of its prompt (if it has one) and then the score after each token.

        A token that ends in the middle of a UTF-8 character gets NaN, which `differences` treats as no change.
        """
        branches = {row: branch for row, text in enumerate(texts) if (branch := self._single_pass(text))}
        queries = {row: self._queries(text) for row, text in enumerate(texts) if row not in branches}
        answers = iter(self._score_queries([query for row in queries.values() for query in row if query]))
        scores = {row: [next(answers) if query else math.nan for query in own] for row, own in queries.items()}
        if branches:
            assert isinstance(self.scorer, CausalScorer)
            read = iter(self.scorer.model.read(list(branches.values())).tolist())
            for row, branch in branches.items():
                scores[row] = list(islice(read, branch.wanted))
                if not texts[row].response.isascii():
                    pairs = zip(scores[row], self._queries(texts[row]), strict=True)
                    scores[row] = [score if query else math.nan for score, query in pairs]
        return [scores[row] for row in range(len(texts))]

    def _single_pass(self, text: Text) -> Branch | None:
        """Return the input that scores all prefixes in one pass, if the scorer is causal and tokenises alike."""
        if not self._shares_vocabulary or not isinstance(text.prompt, str):
            return None
        assert isinstance(self.scorer, CausalScorer)
        codec = self.scorer.model.codec
        before = codec.encode(text.prompt)
        ids = codec.scored_ids(text.prompt, text.response)
        if ids != before + text.ids or len(ids) > codec.context or (self.has_prompt(text) and not before):
            return None
        return Branch(ids, len(text.ids) + self.has_prompt(text))

    @cached_property
    def _shares_vocabulary(self) -> bool:
        causal = isinstance(self.scorer, CausalScorer) and self.scorer.model.codec
        return bool(causal and causal.tokenizer.get_vocab() == self.codec.tokenizer.get_vocab())

    def _queries(self, text: Text) -> list[Query | None]:
        starts = [self.codec.decode(text.prompt, text.ids[:count]) for count in range(1, len(text.ids))]
        queries: list[Query | None] = [(text.prompt, "")] if self.has_prompt(text) else []
        for start in starts:
            partial = start.endswith("\ufffd") and not text.response.startswith(start)
            queries.append(None if partial else (text.prompt, start))
        return [*queries, (text.prompt, text.response)]

    def _score_queries(self, queries: list[Query]) -> list[float]:
        """Score each distinct query once, in batches of similar length."""
        distinct = sorted({repr(query): query for query in queries}.items(), key=lambda item: len(item[0]))
        scores: dict[str, float] = {}
        for start in range(0, len(distinct), 4096):
            names, batch = zip(*distinct[start : start + 4096], strict=True)
            completions = Completions([prompt for prompt, _ in batch], [response for _, response in batch])
            scores.update(zip(names, self.scorer(completions).values, strict=True))
        if unscored := next((query for query in queries if math.isnan(scores[repr(query)])), None):
            raise InputError(
                f"The scorer gave no score for {quoted(unscored[1])}, after the prompt {quoted(unscored[0])}. "
                "Cached rewards need one for every text, and with cache.per_token for every start of a text."
            )
        return [scores[repr(query)] for query in queries]


def differences(scores: Sequence[float]) -> list[float]:
    """Subtract from each score the one before it. The results sum to the last score minus the first."""
    previous, steps = scores[0], []
    for score in scores[1:]:
        steps.append(0.0 if math.isnan(score) else score - previous)
        previous = previous if math.isnan(score) else score
    return steps
