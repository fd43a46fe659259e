"""Turn what an environment says into the tokens that go between two of a model's turns."""

import re
from dataclasses import dataclass
from functools import cached_property

from trimtab.data.codec import TEXT_TAG, Codec
from trimtab.data.content import PROBE, Messages, as_message, calling

_MARK = "Marked"


@dataclass(frozen=True)
class Observer:
    codec: Codec

    def defused(self, text: str) -> str:
        """Put a space into each of the template's own tags, so that a text cannot end its turn or forge another."""
        return self._tags.sub(lambda start: f"{start[0]} ", text)

    def ids(self, messages: Messages) -> list[int]:
        """Return all from the token that ended the model's turn, without it, up to where the model writes again.

        The conversation itself is not rendered again, since that could change the tokens that were sampled.
        """
        role, chat = messages[0]["role"], self.codec.chat
        turn = calling(messages[0]["name"], {"key": _MARK}) if role == "tool" else as_message(_MARK)
        answers = {"tool_call_id": turn["tool_calls"][0]["id"]} if role == "tool" else {}
        written = chat.written(PROBE, turn, role)[1].rstrip()
        whole = chat.render([*PROBE, turn, *(answers | each for each in messages)], True)
        own, following = (self.codec.ids(text.partition(_MARK)[2]) for text in (written, whole))
        return following[len(own) :]

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        """Matches the first character of each."""
        tokenizer = self.codec.tokenizer
        template, added = str(tokenizer.chat_template), tokenizer.added_tokens_decoder.values()
        tags = {each.content.strip() for each in added if each.special or each.content in template}
        tags |= set(TEXT_TAG.findall(template))
        starts = (f"{re.escape(tag[0])}(?={re.escape(tag[1:])})" for tag in sorted(tags) if len(tag) > 1)
        return re.compile("|".join(starts) or "(?!)")
