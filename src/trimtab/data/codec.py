"""Text to tokens and back. Every stage goes through a `Codec`, so all of them build the same ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trimtab.data.content import Content, Prompt, fill_template
from trimtab.data.tokenizer import load_tokenizer
from trimtab.errors import InputError


def shared_length(sequences: Sequence[Sequence[Any]]) -> int:
    """How many first items all the sequences have in common."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: all(item == column[0] for item in column), columns))


@dataclass(frozen=True)
class Codec:
    tokenizer: PreTrainedTokenizerBase
    context: int  # the most tokens that the model reads
    template: str = "{prompt}"

    @classmethod
    def load(cls, source: str | Path, template: str = "{prompt}") -> Self:
        return cls(*load_tokenizer(source), template)

    def prompt(self, content: Content, limit: int | None = None) -> Prompt:
        """What the policy continues. An empty prompt is the start token alone."""
        ids = self.encode(content) or [self.start]
        return Prompt(content, self.keep_end(ids, min(limit or self.context, self.context)))

    def encode(self, prompt: Content, response: str | None = None) -> list[int]:
        """A prompt, or a prompt and its response as the one text that plain transformers would be given."""
        if isinstance(prompt, str):
            return self._opening + self._ids(f"{fill_template(self.template, prompt)}{response or ''}")
        if not self.tokenizer.chat_template:
            raise InputError(
                "the prompt is a list of chat messages, but the model has no chat template. "
                "Use an instruction-tuned model, or plain-text prompts."
            )
        answer = [] if response is None else [{"role": "assistant", "content": response}]
        try:
            text = self.tokenizer.apply_chat_template(
                prompt + answer, tokenize=False, add_generation_prompt=response is None
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from error
        return self._ids(text)  # a chat template writes its own special tokens

    def scored_ids(self, prompt: Content, response: str) -> list[int]:
        """Return the tokens that a reward model reads. It takes the score at the last one."""
        ids = self.encode(prompt, response) or [self.start]
        # transformers reads the last token that is not the padding token, even where a text really ends in it.
        while len(ids) > 1 and ids[-1] == self.padding:
            ids.pop()
        return ids

    @property
    def padding(self) -> int:
        return self.tokenizer.eos_token_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id

    def continuation(self, prompt: Content, response: str) -> list[int]:
        """The tokens that a policy would sample after the prompt to give this response."""
        if isinstance(prompt, str):
            before, whole = self.encode(prompt), self.encode(prompt, response)
            if whole[: len(before)] == before:  # else a token spans the two
                return whole[len(before) :]
        return self._ids(response)

    def decode(self, prompt: Content, response: list[int]) -> str:
        # SentencePiece drops a text's first space, which a continuation needs. An anchor keeps it.
        continues = isinstance(prompt, str) and fill_template(self.template, prompt)
        anchor, width = self._anchor if continues else ([], 0)
        return self._text(anchor + response)[width:]

    def keep_end(self, ids: list[int], limit: int) -> list[int]:
        """The last `limit` tokens. A start token stays, since models that have one rely on it."""
        if len(ids) <= limit:
            return ids
        kept = ids[:1] if ids[0] == self.tokenizer.bos_token_id and limit > 1 else []
        return kept + ids[len(ids) - limit + len(kept) :]

    def tokens_ending_in(self, ending: str) -> list[int]:
        anchor, width = self._anchor
        pieces = self.tokenizer.batch_decode([[*anchor, token] for token in range(len(self.tokenizer))])
        tokens = [token for token, piece in enumerate(pieces) if piece[width:].endswith(ending)]
        if not ending or not tokens:
            raise InputError(f"generation.stop: no token of the model ends in {ending!r}. Use a shorter text.")
        return tokens

    def room_for_prompt(self, max_new_tokens: int) -> int:
        if max_new_tokens >= self.context:
            raise InputError(
                f"generation.max_new_tokens is {max_new_tokens}, but the model reads only "
                f"{self.context} tokens, its prompt included. Lower it."
            )
        return self.context - max_new_tokens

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
        ids = self._ids("a")
        return ids, len(self._text(ids))

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
