"""What the scorers that call a server share: their settings, their keys, and the words for their failures."""

import json
import logging
import math
import os
import re
import urllib.request
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from trimtab.config.scorers import Spec
from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.redaction import keep_secret, redacted
from trimtab.scorers.base import Completions, Scores, quoted
from trimtab.scorers.posting import TRANSIENT, Poster, Reply
from trimtab.worker import shared_worker

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 1.0


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("write the name of an environment variable, such as JUDGE_KEY, and not the key itself")
    return keep_secret(name)


class RemoteSpec(Spec):
    is_learned = True  # a server is most often a model
    unhashed: ClassVar[tuple[str, ...]] = ("timeout", "retries", "concurrency", "key_env")

    timeout: float = Field(60.0, gt=0, le=1e6)  # seconds for one request, to the end of its reply
    retries: int = Field(3, ge=0, le=100)
    concurrency: int = Field(8, ge=1, le=1024)  # requests in flight, for each process
    key_env: Annotated[str, AfterValidator(_variable)] | None = None  # the environment variable that holds its key

    def key_variables(self) -> set[str]:
        return {self.key_env} if self.key_env else set()

    def try_on(self, context: "Scorers", batch: Completions) -> Scores | None:
        """A fault is only a warning, since the server or its key may be within the cluster's reach alone."""
        try:
            return context.load(self.model_copy(update={"retries": 0, "timeout": min(self.timeout, 30)}))(batch)
        except TrimtabError as fault:
            log.warning("A scorer could not be tried from here. %s", fault)
            return None


class AllRefused(InputError):
    """A server has refused every request so far, so the fault lies with the settings and not with the texts."""

    said: str = ""


@dataclass
class Server:
    url: str
    key_variable: str | None  # None if the server gets no key
    settings: RemoteSpec
    has_accepted: bool = False
    unreadable: int = 0

    def post_all(self, bodies: Sequence[dict[str, Any]]) -> list[Reply]:
        """Return the replies in the order of the requests. One request that fails for good cancels the others."""
        parts, settings = urlsplit(self.url), self.settings
        proxy = None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)
        pauses = [FIRST_PAUSE_SECONDS * 2**attempt for attempt in range(settings.retries)]
        poster = Poster(self.url, self._headers(), proxy, settings.timeout, settings.concurrency, pauses)
        replies = shared_worker.call(poster.post_all, list(map(_as_json, bodies)))
        if replies and replies[0].is_failure:
            raise self._error_for(replies[0])
        self.has_accepted |= any(reply.status < 300 for reply in replies)
        if replies and not self.has_accepted:
            error = AllRefused(f"{self.account_of(replies[0])} It refused every request. Check the scorer's settings.")
            error.said = replies[0].text
            raise error
        return replies

    def count_unread(self, reply: Reply, shown: object = None) -> None:
        """Count a response whose score could not be read. Warn at the 1st, 10th, 100th and so on."""
        self.unreadable += 1
        if math.log10(self.unreadable).is_integer():
            account = self.account_of(reply, shown)
            log.warning("%s No score can be read from that. Responses left unscored: %d.", account, self.unreadable)

    def _error_for(self, reply: Reply) -> TrimtabError:
        if reply.status in TRANSIENT:
            attempts = self.settings.retries + 1
            return TransientError(f"{self.account_of(reply)} Attempts made: {attempts}. Check the server.")
        if reply.status < 400:
            remedy = "Redirects are not followed, so give the final URL."
        elif reply.status in (401, 403) and self.key_variable:
            remedy = f"Set {self.key_variable} to a key that it accepts."
        elif reply.status in (401, 403):
            remedy = "It was sent no key. Put one in an environment variable, and name that in the scorer's key_env."
        else:
            remedy = "Check the scorer's URL and settings."
        return InputError(f"{self.account_of(reply)} {remedy}")

    def _headers(self) -> dict[str, str]:
        require_keys(self.settings.key_variables())
        key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{self.key_variable} holds characters that no key has. Set it again.")
        return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    def account_of(self, reply: Reply, shown: object = None) -> str:
        """A server may echo the key, which must be masked before a cut could split it."""
        said = quoted(redacted(str(reply.text if shown is None else shown)))
        return f"{self.url} {f'answered {reply.status}' if reply.status else 'did not answer'}: {said}."


def require_keys(variables: Iterable[str]) -> None:
    for name in sorted(variables):
        if not os.environ.get(name, "").strip():
            raise InputError(
                f"A scorer's key_env names {name}, which is not set. Export it or, for a cluster, put it in the "
                "Secret that platform.secret names."
            )


def as_scores(read: Sequence[float | None]) -> Scores:
    """None stands for a reply that could not be read."""
    unread = {row for row, score in enumerate(read) if score is None}
    return Scores([math.nan if score is None else score for score in read], unread=unread)


def _as_json(body: dict[str, Any]) -> str:
    """A column may hold what JSON cannot. Dates become text, and NaN becomes null."""
    return json.dumps(json.loads(json.dumps(body, default=str), parse_constant=lambda _: None))
