"""What the scorers that call a server share: parallel requests, time limits, retries and keys."""

import asyncio
import json
import logging
import math
import os
import re
import urllib.request
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from trimtab.config.locations import Text
from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.redaction import keep_secret, redacted
from trimtab.scorers.base import Completions, Scores
from trimtab.scorers.checks import quoted
from trimtab.scorers.event_loop import wait_for
from trimtab.scorers.spec import Spec

if TYPE_CHECKING:
    from aiohttp import ClientSession

    from trimtab.scorers.loading import Scorers

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0
MAX_REPLY_BYTES = 2**23
TRANSIENT = (408, 425, 429, 500, 502, 503, 504, 529)
REFUSED_CONTENT = (400, 413, 422)  # such as one text that is too long for the judge


def _public_url(url: str) -> str:
    """A config is stored and shown, so its URLs must hold no secret. Nor may these messages quote one."""
    if "@" in url or re.search(r"(?i)[?&][\w-]*(key|token|secret|password|auth|sig|signature|code)=", url):
        raise ValueError("it must hold no login or key. Put the key in the environment: see docs/scorers.md")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", url):
        raise ValueError("write it as http://host:port/path, or with https")
    return url


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("write the name of an environment variable, such as JUDGE_KEY, and not the key itself")
    return keep_secret(name)


Url = Annotated[Text, AfterValidator(_public_url)]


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


class Reply(NamedTuple):
    status: int
    text: str

    @property
    def json(self) -> Any:
        """The body of a successful reply, or None if it is not JSON."""
        try:
            return json.loads(self.text) if self.status < 300 else None
        except (ValueError, RecursionError):
            return None


@dataclass
class Server:
    url: str
    key_variable: str | None  # None if the server gets no key
    settings: RemoteSpec
    has_accepted: bool = False
    unreadable: int = 0

    def post_all(self, bodies: Sequence[dict[str, Any]]) -> list[Reply]:
        """Return the replies in the order of the requests. One request that fails for good cancels the others."""
        replies = wait_for(self._post_all(bodies))
        self.has_accepted |= any(reply.status < 300 for reply in replies)
        if replies and not self.has_accepted:
            raise InputError(f"{self._account_of(replies[0])} It refused every request. Check the scorer's settings.")
        return replies

    def count_unread(self, reply: Reply, shown: object = None) -> None:
        """Count a response whose score could not be read. Warn at the 1st, 10th, 100th and so on."""
        self.unreadable += 1
        if math.log10(self.unreadable).is_integer():
            account = self._account_of(reply, shown)
            log.warning("%s No score can be read from that. Responses left unscored: %d.", account, self.unreadable)

    async def _post_all(self, bodies: Sequence[dict[str, Any]]) -> list[Reply]:
        import aiohttp

        slots, unlimited = asyncio.Semaphore(self.settings.concurrency), aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=self.settings.timeout)
        try:
            async with (
                aiohttp.ClientSession(connector=unlimited, timeout=timeout, headers=self._headers()) as session,
                asyncio.TaskGroup() as group,
            ):
                tasks = [group.create_task(self._post(session, slots, _as_json(body))) for body in bodies]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _post(self, session: "ClientSession", slots: asyncio.Semaphore, body: str) -> Reply:
        import aiohttp

        async with slots:  # held through the pauses, so that an overloaded server gets a rest
            for attempt in range(self.settings.retries + 1):
                try:
                    reply, wanted_pause = await self._post_once(session, body)
                except (aiohttp.ClientError, TimeoutError) as error:
                    # Not its repr, which can hold the request's headers.
                    reason = str(error) or f"nothing whole came in {self.settings.timeout:g} s, its `timeout`"
                    fault, wanted_pause = redacted(f"{self.url} did not answer: {reason}."), 0
                else:
                    if reply.status not in TRANSIENT:
                        return self._unless_misconfigured(reply)
                    fault = self._account_of(reply)
                if attempt < self.settings.retries:
                    pause = max(wanted_pause, FIRST_PAUSE_SECONDS * 2**attempt)
                    await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        raise TransientError(f"{fault} Attempts made: {attempt + 1}. Check the server.")

    async def _post_once(self, session: "ClientSession", body: str) -> tuple[Reply, int]:
        """Return the reply, and the seconds that it asks a client to wait."""
        parts = urlsplit(self.url)
        proxy = None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)
        # A redirect could lead the key and the texts to another host.
        async with session.post(self.url, data=body, proxy=proxy, allow_redirects=False) as response:
            content = bytearray()
            while len(content) <= MAX_REPLY_BYTES and (chunk := await response.content.readany()):
                content += chunk
            pause = response.headers.get("Retry-After", "")
            return Reply(response.status, content.decode(errors="replace")), int(pause) if pause.isdecimal() else 0

    def _unless_misconfigured(self, reply: Reply) -> Reply:
        if reply.status < 300 or reply.status in REFUSED_CONTENT:
            return reply
        if reply.status < 400:
            remedy = "Redirects are not followed, so give the final URL."
        elif reply.status in (401, 403) and self.key_variable:
            remedy = f"Set {self.key_variable} to a key that it accepts."
        elif reply.status in (401, 403):
            remedy = "It was sent no key. Put one in an environment variable, and name that in the scorer's key_env."
        else:
            remedy = "Check the scorer's URL and settings."
        raise InputError(f"{self._account_of(reply)} {remedy}")

    def _headers(self) -> dict[str, str]:
        require_keys(self.settings.key_variables())
        key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{self.key_variable} holds characters that no key has. Set it again.")
        return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    def _account_of(self, reply: Reply, shown: object = None) -> str:
        """A server may echo the key, which must be masked before a cut could split it."""
        return f"{self.url} answered {reply.status}: {quoted(redacted(str(reply.text if shown is None else shown)))}."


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
