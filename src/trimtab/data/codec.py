"""Text to tokens and back. Every stage goes through a `Codec`, so all of them build the same ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from transformers import PreTrainedTokenizerBase

from trimtab.data.content import (
    END_THINK,
    PROBE,
    THINK,
    Content,
    Messages,
    Prompt,
    Response,
    as_context,
    as_text,
    fill_template,
    prefill_of,
    set_apart,
    standard,
    turns_of,
    without_reasoning,
)
from trimtab.data.messages import as_turns
from trimtab.data.shortening import shortened
from trimtab.data.templates import ChatTemplate, open_tag
from trimtab.data.tokenizer import load_tokenizer
from trimtab.errors import InputError

if TYPE_CHECKING:
    from trimtab.config.data import Data

R = TypeVar("R", bound=Response)

_CUT = "\ue000"  # a private-use character, which marks where a rendered answer ends
TEXT_TAG = re.compile(r"</?[a-z_]+>")  # such as <think>; a template may mention it, but the model writes it as text
# The usual names of tokens that start, end or pad a text. A tokenizer declares only one of each.
_FRAME = re.compile(
    r"(im_)?(start|end)|(start|begin|end).?of.?(text|turn|sentence|prompt)|eo[mst](_id)?|pad|mask|sep|cls|s"
    r"|(unused|reserved|extra_id)\w*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Codec:
    tokenizer: PreTrainedTokenizerBase
    context: int  # the most tokens that the model reads
    template: str = "{prompt}"
    as_chat: bool = False  # whether a plain prompt is read as a user's turn, if the model has a chat template
    # Whether a reward model scores every text at the same closing token. An odd last word then cannot sway it.
    closes_texts: bool = False

    @classmethod
    def load(cls, source: str | Path, template: str = "{prompt}", as_chat: bool = False) -> Self:
        return cls(*load_tokenizer(source), template, as_chat)

    @classmethod
    def of(cls, source: str | Path, data: "Data") -> Self:
        return cls.load(source, data.prompt_template, bool(data.as_chat))

    @classmethod
    def restore(cls, source: str | Path, saved: dict[str, Any]) -> Self:
        """Load a saved model's codec, from its `settings`. A model that was saved without `as_chat` read plain text."""
        codec = cls.load(source, saved["prompt_template"], saved.get("as_chat", False))
        return replace(codec, closes_texts=saved.get("closes_texts", False))

    def settings(self) -> dict[str, Any]:
        return {"prompt_template": self.template, "as_chat": self.as_chat} | (
            {"closes_texts": True} if self.closes_texts else {}
        )

    def as_read(self, prompt: Content) -> Content:
        """Return a prompt as the model reads it. Scorers and the split still see it as it was written."""
        if not (self.as_chat and self.tokenizer.chat_template and prompt and isinstance(prompt, str)):
            return prompt
        return prompt if self.is_rendered(prompt) else as_turns(str(fill_template(self.template, prompt)))

    def exchange_as_read(self, prompt: Content, responses: Sequence[R]) -> tuple[Content, Sequence[R]]:
        """`as_read`, with responses. The space that joined one to a plain prompt is no part of a turn."""
        if (turns := self.as_read(prompt)) is prompt:
            return prompt, responses
        return as_context(turns), [cast(R, each.lstrip(" ")) if isinstance(each, str) else each for each in responses]

    def is_rendered(self, prompt: str) -> bool:
        """Return whether a plain prompt is already written out in the chat template. A mere quote is not."""
        if not self.tokenizer.chat_template:
            return False
        text, (opening, closing) = str(fill_template(self.template, prompt)).strip(), self._around_a_turn
        return text.startswith(opening) or text.endswith(closing)

    def is_chat(self, prompt: Content) -> bool:
        """Return whether the model answers this prompt in a turn, which it ends by itself."""
        return not isinstance(prompt, str) or self.as_read(prompt) is not prompt or self.is_rendered(prompt)

    @cached_property
    def _around_a_turn(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The control tokens that the chat template writes before a user's text, and all that it writes after it."""
        before, _, after = self.render(PROBE, True).rpartition(PROBE[0]["content"])
        opening = [token for token in self.ids(before) if token in self.control_tokens]
        return tuple(self.tokenizer.convert_ids_to_tokens(opening)), tuple(filter(None, [after.strip()]))

    def prompt(self, content: Content, limit: int | None = None, columns: dict[str, Any] | None = None) -> Prompt:
        """Return what the policy continues, cut to any limit. An empty prompt is the start token alone."""
        ids = self.encode(content) or [self.start]
        limit = min(limit, self.context) if limit else len(ids)
        if len(ids) > limit and not isinstance(turns := self.as_read(content), str):
            ids = self.encode(shortened(self, turns, limit))
        return Prompt(content, self.keep_end(ids, limit), columns or {})

    def room_beside(self, response_length: int, limit: int) -> int:
        """Return how many tokens a prompt may keep. When it and its response are both long, each gets half."""
        limit = min(limit, self.context)
        return max(limit - response_length, limit // 2)

    def encode(self, prompt: Content, response: Response | None = None) -> list[int]:
        """Encode a prompt, or a prompt and its response, as the one text that plain transformers would be given."""
        prompt, responses = self.exchange_as_read(prompt, [] if response is None else [response])
        answer = [turn for each in responses for turn in turns_of(each)]
        text: str = answer[0]["content"] if answer else ""
        if isinstance(prompt, str):
            if self.as_chat and not self.tokenizer.chat_template:  # a reward model for a chat model's answers
                text = set_apart(prompt, text)
            ids = self.ids(f"{fill_template(self.template, prompt)}{text}")
            return ids if ids[: len(self._opening)] == self._opening else self._opening + ids
        if self.appends_tokens and not self.tokenizer.chat_template:  # an encoder, which reads dialogues as text
            return self._opening + self.ids(as_text(prompt + answer[:-1], answer[-1]["content"] if answer else ""))
        if not answer:
            return self.ids(self.opened(prompt))
        if (prefill := prefill_of(prompt)) is not None:
            prompt, answer = prompt[:-1], [answer[0] | {"content": prefill + text}, *answer[1:]]
        return self.ids(self.render(prompt + answer, add_generation_prompt=False))

    def opened(self, prompt: Messages) -> str:
        """Return the text up to where the model starts to write, which is after any prefill."""
        if (prefill := prefill_of(prompt)) is None:
            return self.render(prompt, True)
        if self.chat.opened_reasoning and prefill.startswith(THINK):
            prefill = prefill.removeprefix(THINK).lstrip()
        return self.render(prompt[:-1], True) + prefill

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def render(self, messages: Messages, add_generation_prompt: bool) -> str:
        return self.chat.render(messages, add_generation_prompt)

    def scored_ids(self, prompt: Content, response: Response, is_finished: bool = True) -> list[int]:
        """Return the tokens that a reward model reads, which leave the reasoning out. The last one is scored.

        A chat answer that was cut off does not get the tokens that end a turn.
        """
        prompt, [response] = self.exchange_as_read(prompt, [response])
        turns = standard(turns_of(response))
        if (prefill := prefill_of(prompt)) is not None:
            prompt, turns[0]["content"] = prompt[:-1], prefill + turns[0]["content"]
        for turn in filter(lambda turn: turn["role"] == "assistant", turns):
            turn.pop("reasoning_content", None)
            turn["content"] = without_reasoning(turn["content"])
        *steps, answer = turns
        if is_finished or self.closes_texts or isinstance(prompt, str) or not self.tokenizer.chat_template:
            ids = self.encode(prompt, answer | {"steps": steps}) or [self.start]
        else:
            whole = self.render([*prompt, *steps, answer | {"content": answer["content"] + _CUT}], False)
            ids = self.ids(whole.rpartition(_CUT)[0] or whole)
        # transformers reads the last token that is not the padding token, even where a text really ends in it.
        while len(ids) > 1 and ids[-1] == self.padding:
            ids.pop()
        return ids + self.ids("\n") if self.closes_texts else ids

    def scored_within_context(self, prompt: Content, response: Response, is_finished: bool = True) -> list[int]:
        """Return `scored_ids`, cut to what the model can read. A chat prompt loses whole turns first."""
        prompt, [response] = self.exchange_as_read(prompt, [response])
        ids = self.scored_ids(prompt, response, is_finished)
        if len(ids) > self.context and not isinstance(prompt, str):
            room = self.context - (len(ids) - len(self.encode(prompt)))
            ids = self.scored_ids(shortened(self, prompt, room), response, is_finished)
        return self.keep_end(ids, self.context)

    @property
    def padding(self) -> int:
        return self.tokenizer.eos_token_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id

    def continuation(self, prompt: Content, response: str) -> list[int]:
        """The tokens that a policy would sample after the prompt to give this response."""
        if isinstance(prompt, str):
            before, whole = self.encode(prompt), self.encode(prompt, response)
            if whole[: len(before)] == before:  # else a token spans the two
                return whole[len(before) :]
        return self.ids(response)

    def decode(self, prompt: Content, response: list[int]) -> str:
        # SentencePiece drops a text's first space, which a continuation needs. An anchor keeps it.
        prompt = self.as_read(prompt)
        prefill = prefill_of(prompt) or ""
        continues = fill_template(self.template, prompt) if isinstance(prompt, str) else prefill
        anchor, width = self._anchor if continues else ([], 0)
        text = self._text(anchor + response)[width:]
        if isinstance(prompt, str):
            opened = open_tag(str(continues))
            return opened + text if opened and self.is_rendered(prompt) else text
        # A format check looks for the tag that the prompt holds, and without it cut reasoning would pass for an answer.
        return text if prefill and END_THINK in prefill + text else self.chat.opened_reasoning + text

    def keep_end(self, ids: list[int], limit: int) -> list[int]:
        """The last `limit` tokens. A start token stays, since models that have one rely on it."""
        if len(ids) <= limit:
            return ids
        kept = ids[:1] if ids[0] == self.tokenizer.bos_token_id and limit > 1 else []
        return kept + ids[len(ids) - limit + len(kept) :]

    def tokens_ending_in(self, character: str) -> list[int]:
        anchor, width = self._anchor
        pieces = self.tokenizer.batch_decode([[*anchor, token] for token in range(len(self.tokenizer))])
        return [token for token, piece in enumerate(pieces) if piece[width:].endswith(character)]

    def spelled(self, ids: list[int]) -> str:
        """Decode with every special token."""
        anchor, width = self._anchor
        return self.tokenizer.decode(anchor + ids, clean_up_tokenization_spaces=False)[width:]

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        """The special tokens that frame a text. Tags that belong to it, such as `<answer>`, are not among them."""
        tokenizer = self.tokenizer
        special = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        named = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
        # A template may put a role's tag together, so that only its output holds it.
        template = "".join([str(tokenizer.chat_template), *self.chat.after_answer.values()])

        def frames(text: str) -> bool:
            return bool(_FRAME.fullmatch(text.strip("<|\uff5c>[/]"))) or (
                text in template and not TEXT_TAG.fullmatch(text)
            )

        return frozenset(id_ for id_, text in special.items() if id_ in named or frames(text))

    def room_for_prompt(self, max_new_tokens: int, max_length: int | None = None) -> int:
        if max_new_tokens >= self.context:
            raise InputError(
                f"generation.max_new_tokens is {max_new_tokens}, but the model reads only "
                f"{self.context} tokens, its prompt included. Lower it."
            )
        return min(self.context - max_new_tokens, max_length or self.context)

    @cached_property
    def start(self) -> int:
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return token
        raise InputError("the tokenizer has no start or end token, so an empty prompt needs a template.")

    @property
    def appends_tokens(self) -> bool:
        return self.tokenizer.num_special_tokens_to_add() > len(self._opening)

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one would end the prompt."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        count = sum(takewhile(bool, encoded["special_tokens_mask"]))
        return encoded["input_ids"][:count]

    @cached_property
    def _anchor(self) -> tuple[list[int], int]:
        ids = self.ids("a")
        return ids, len(self._text(ids))

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            [id_ for id_ in ids if id_ not in self.control_tokens], clean_up_tokenization_spaces=False
        )
