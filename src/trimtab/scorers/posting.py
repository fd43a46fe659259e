"""Post many requests to one server at once, with retries. A worker runs this, so that a stop need not wait for it."""

import asyncio
import json
from typing import Any, NamedTuple

LONGEST_PAUSE_SECONDS = 60.0
MAX_REPLY_BYTES = 2**23
NO_ANSWER = 0  # in place of a status
TRANSIENT = (NO_ANSWER, 408, 425, 429, 500, 502, 503, 504, 529)
REFUSED_CONTENT = (400, 413, 422)  # such as one text that is too long for the judge


class Reply(NamedTuple):
    status: int
    text: str
    retry_after: int = 0  # seconds

    @property
    def is_failure(self) -> bool:
        """Whether the fault lies with the server or the settings, and not with this request's texts."""
        return not (200 <= self.status < 300 or self.status in REFUSED_CONTENT)

    @property
    def json(self) -> Any:
        """The body of a successful reply, or None if it is not JSON."""
        try:
            return json.loads(self.text) if self.status < 300 else None
        except (ValueError, RecursionError):
            return None


class Poster(NamedTuple):
    url: str
    headers: dict[str, str]
    proxy: str | None
    timeout: float
    concurrency: int
    pauses: list[float]  # before each retry

    async def post_all(self, bodies: list[str]) -> list[Reply]:
        """Return the replies in the order of the requests or, as soon as one is a failure, only that one."""
        import aiohttp

        slots, unlimited = asyncio.Semaphore(self.concurrency), aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=self.timeout)
        async with (
            aiohttp.ClientSession(connector=unlimited, timeout=timeout, headers=self.headers) as session,
            asyncio.TaskGroup() as group,
        ):
            tasks = [group.create_task(self._post(session, slots, body)) for body in bodies]
            for task in asyncio.as_completed(tasks):
                if (reply := await task).is_failure:
                    for other in tasks:
                        other.cancel()
                    return [reply]
        return [task.result() for task in tasks]

    async def _post(self, session: Any, slots: asyncio.Semaphore, body: str) -> Reply:
        async with slots:  # held through the pauses, so that an overloaded server gets a rest
            for pause in self.pauses:
                if (reply := await self._post_once(session, body)).status not in TRANSIENT:
                    return reply
                await asyncio.sleep(min(max(pause, reply.retry_after), LONGEST_PAUSE_SECONDS))
            return await self._post_once(session, body)

    async def _post_once(self, session: Any, body: str) -> Reply:
        from aiohttp import ClientError

        try:
            # A redirect could lead the key and the texts to another host.
            async with session.post(self.url, data=body, proxy=self.proxy, allow_redirects=False) as response:
                content, pause = bytearray(), response.headers.get("Retry-After", "")
                while len(content) <= MAX_REPLY_BYTES and (chunk := await response.content.readany()):
                    content += chunk
                return Reply(response.status, content.decode(errors="replace"), int(pause) if pause.isdecimal() else 0)
        except (ClientError, TimeoutError) as error:  # its repr can hold the request's headers
            return Reply(NO_ANSWER, str(error) or f"nothing whole came in {self.timeout:g} s, its `timeout`")
