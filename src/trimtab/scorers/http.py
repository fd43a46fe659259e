"""Score by posting prompts and responses to a server of the user's."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field

from trimtab.data.content import fill_template
from trimtab.scorers.base import Completions, Scorer, Scores
from trimtab.scorers.checks import MAX_SCORE, columns_as_lists
from trimtab.scorers.remote import RemoteSpec, Reply, Server, Url

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers

KEY_VARIABLE = "TRIMTAB_SCORER_TOKEN"


class HttpSpec(RemoteSpec):
    """Posts {"prompts": [...], "responses": [...], "columns": {NAME: [...]}}, and reads {"scores": [...]}."""

    unhashed = (*RemoteSpec.unhashed, "batch_size")

    http: Url
    batch_size: int = Field(16, ge=1)  # responses in one request

    def load(self, context: "Scorers") -> Scorer:
        return partial(self._score, Server(self.http, KEY_VARIABLE, self), context.template)

    def _score(self, server: Server, template: str, batch: Completions) -> Scores:
        prompts, columns = [fill_template(template, prompt) for prompt in batch.prompts], columns_as_lists(batch)
        bodies: list[dict[str, Any]] = [
            {
                "prompts": prompts[rows],
                "responses": batch.responses[rows],
                "columns": {name: cells[rows] for name, cells in columns.items()},
            }
            for rows in (slice(start, start + self.batch_size) for start in range(0, len(prompts), self.batch_size))
        ]
        answered = zip(bodies, server.post_all(bodies), strict=True)
        return Scores([score for body, reply in answered for score in _scores(server, reply, len(body["responses"]))])


def _scores(server: Server, reply: Reply, count: int) -> list[float]:
    """A null means that the scorer does not apply. Anything else that is no number is counted as unreadable."""
    scores = body.get("scores") if isinstance(body := reply.json, dict) else None
    if not isinstance(scores, list) or len(scores) != count:
        return [server.unread(reply) for _ in range(count)]

    def read(score: Any) -> float:
        if isinstance(score, int | float) and abs(score) <= MAX_SCORE:
            return float(score)
        return math.nan if score is None else server.unread(reply)

    return list(map(read, scores))
