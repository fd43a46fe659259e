"""Score by posting prompts and responses to a server of the user's."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field

from trimtab.config.locations import Url
from trimtab.data.content import fill_template
from trimtab.scorers.base import MAX_SCORE, Completions, Scorer, Scores, columns_as_lists
from trimtab.scorers.posting import Reply
from trimtab.scorers.remote import RemoteSpec, Server, as_scores

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers

KEY_VARIABLE = "TRIMTAB_SCORER_TOKEN"


class HttpSpec(RemoteSpec):
    """Posts {"prompts": [...], "responses": [...], "columns": {NAME: [...]}}, and reads {"scores": [...]}."""

    unhashed = (*RemoteSpec.unhashed, "batch_size")

    http: Url
    batch_size: int = Field(16, ge=1)  # responses in one request

    def load(self, context: "Scorers") -> Scorer:
        server = Server(self.http, self.key_env or KEY_VARIABLE, self)
        return partial(self._score, server, context.template)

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
        return as_scores([each for body, reply in answered for each in _scores(server, reply, len(body["responses"]))])


def _scores(server: Server, reply: Reply, count: int) -> list[float | None]:
    """A null means that the scorer does not apply. Anything else that is no number is counted as unreadable."""
    scores = body.get("scores") if isinstance(body := reply.json, dict) else None
    read: list[float | None] = [None] * count
    if isinstance(scores, list) and len(scores) == count:
        read = list(map(_number, scores))
    for _ in range(read.count(None)):
        server.count_unread(reply)
    return read


def _number(score: Any) -> float | None:
    if score is None:
        return math.nan
    return float(score) if isinstance(score, int | float) and abs(score) <= MAX_SCORE else None
