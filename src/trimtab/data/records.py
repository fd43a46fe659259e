"""Make sense of a row: as a comparison, a prompt or a text."""

import re
import string
from collections.abc import Iterable, Iterator, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from trimtab.data.columns import Columns, number
from trimtab.data.content import Content, Messages
from trimtab.data.judgements import graded, judged_rows
from trimtab.data.sources import DataFile
from trimtab.data.tables import Row

SPEAKERS = {"human": "user", "gpt": "assistant"}


class Preference(NamedTuple):
    prompt: Content
    responses: list[str]
    grades: list[float]  # higher is better


class Reader(Columns):
    def __init__(self, renamed: Mapping[Any, str], tokenizer: Any = None) -> None:
        """With a tokenizer, a cell may hold token ids in place of text."""
        super().__init__(renamed)
        self.tokenizer = tokenizer

    def preferences(self, files: Iterable[DataFile]) -> Iterator[tuple[Row, Preference]]:
        for row in judged_rows(self, self.rows(files)):
            prompt, (answers, grades) = self._given_prompt(row), graded(self, row)
            contents = [self._content(row, answer) for answer in answers]
            if prompt is None and all(isinstance(content, str) for content in contents):
                yield row, Preference(*_split_texts([str(content) for content in contents]), grades)
            else:
                yield row, Preference(*_split_dialogues(row, prompt, contents), grades)

    def has_blank_side(self, row: Row) -> bool:
        """In a pair, a blank cell is more likely a gap in the data than an answer."""
        pair = ("chosen", "rejected") if self.has(row, "chosen") else ("first", "second")
        sides = [self.get(row, role) for role in pair if self.has(row, role)]
        return any(not side or not str(side).strip() for side in sides)

    def prompt(self, row: Row) -> Content:
        role = "text" if self.has(row, "text") and not self.has(row, "prompt") else "prompt"
        prompt = self._content(row, _with_input(row, self.need(row, role)))
        answered = not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant"
        return prompt[:-1] if answered else prompt

    def exchange(self, row: Row) -> tuple[Content, str]:
        """A prompt and its response. A bare text is a response to the empty prompt."""
        if self.has(row, "response") and "text" not in self.renamed:
            prompt, answer = self._given_prompt(row), self.get(row, "response")
        elif self.has(row, "text") or not self.has(row, "prompt"):
            prompt, answer = self._given_prompt(row) if "prompt" in self.renamed else "", self.need(row, "text")
        else:
            dialogue = self.get(row, "prompt")
            prompt, answer = None, dialogue if isinstance(dialogue, list) else self.need(row, "response")
        prompt, [response] = _split_dialogues(row, prompt, [self._content(row, answer)])
        return prompt, response

    def reward(self, row: Row) -> float:
        if not self.has(row, "reward"):
            raise row.error(
                "it has no reward column, and the config has no scorer. "
                "Set reward.scorer, or name the column: data.columns: {reward: NAME}."
            )
        return number(row, self.get(row, "reward"))

    def _given_prompt(self, row: Row) -> Content | None:
        cell = self.need(row, "prompt") if "prompt" in self.renamed else self.get(row, "prompt")
        return None if cell is None else self._content(row, _with_input(row, cell))

    def _content(self, row: Row, cell: Any) -> Content:
        if cell is None or isinstance(cell, str):
            return _text(row, cell or "")
        if isinstance(cell, list) and {type(entry) for entry in cell} == {int}:
            return self._decoded(row, cell)
        turns = cell.get("messages", [cell]) if isinstance(cell, dict) else cell
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise row.error(f"{str(cell)[:40]} is neither text nor chat messages. Write text in quotes.")
        return [_message(row, turn) for turn in turns] or ""

    def _decoded(self, row: Row, ids: list[int]) -> str:
        """Ids outside the vocabulary are padding, which lies only at the ends."""
        if self.tokenizer is None:
            raise row.error(
                "it holds token ids, which need `model` and `reward.model` to share them. Write it as text."
            )
        vocabulary = range(len(self.tokenizer))
        known = [place for place, token in enumerate(ids) if token in vocabulary]
        if known and known[-1] - known[0] >= len(known):
            raise row.error(
                "it holds token ids that the model does not have. Use their own model, or write it as text."
            )
        return self.tokenizer.decode([ids[place] for place in known], clean_up_tokenization_spaces=False)


def _with_input(row: Row, prompt: Any) -> Any:
    """Alpaca's layout has the prompt in two columns."""
    rest = row.plain.get("input")
    is_first_half = isinstance(prompt, str) and prompt == row.plain.get("instruction")
    return f"{prompt}\n{rest}" if is_first_half and isinstance(rest, str) and rest else prompt


def _message(row: Row, turn: dict[str, Any]) -> dict[str, str]:
    turn = Row(row.where, turn).plain
    speaker, said = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if isinstance(said, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in said):
        said = "".join(str(part.get("text", part.get("value"))) for part in said)
    if not isinstance(speaker, str) or not isinstance(said, str):
        raise row.error('each message needs a role and text: {"role": "user", "content": "..."}.')
    speaker = speaker.strip().lower()
    return {"role": SPEAKERS.get(speaker, speaker), "content": _text(row, said)}


def _text(row: Row, text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise row.error("its text holds half of a Unicode character, as if it was cut there. Remove it.")
    return text


def _split_texts(texts: list[str]) -> tuple[str, list[str]]:
    """The shared start is the prompt, up to its last whole word."""
    prompt = commonprefix(texts).rstrip(string.ascii_letters + string.digits).rstrip()  # noqa: RUF071
    return prompt, [text[len(prompt) :] for text in texts]


def _split_dialogues(row: Row, prompt: Content | None, answers: list[Content]) -> tuple[Content, list[str]]:
    """Answers may be texts, single messages, or dialogues that repeat the prompt or stand in for it."""
    dialogues = [answer for answer in answers if not isinstance(answer, str)]
    if not dialogues:
        return prompt or "", [str(answer) for answer in answers]
    lead: Messages = dialogues[0][:-1]
    if any(turns[:-1] != lead or turns[-1]["role"] != "assistant" for turns in dialogues):
        raise row.error("the dialogues must end with the assistant's message, and differ only there.")
    if isinstance(prompt, list) and lead[: len(prompt)] != prompt:
        lead = prompt + lead
    if not lead and not prompt:
        raise row.error("the assistant's messages answer nothing. Add a prompt column.")
    responses = [answer if isinstance(answer, str) else answer[-1]["content"] for answer in answers]
    return lead or [{"role": "user", "content": str(prompt)}], responses


def clean_spacing(text: str) -> str:
    """Undo what a word tokeniser did: "did n't ( really ) ," becomes "didn't (really),"."""
    text = re.sub(r" (?=(?:n't|'(?:s|re|ve|ll|d|m))\b|[,.;:!?%)\]]+(?!\w))", "", text, flags=re.IGNORECASE)
    return re.sub(r"(?<=[(\[$]) ", "", text)
