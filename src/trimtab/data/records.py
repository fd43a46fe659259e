"""Make sense of a row: as a comparison, a prompt or a text."""

import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from trimtab.data.columns import Columns, number
from trimtab.data.content import Content, Messages, Response, as_message
from trimtab.data.judgements import graded, judged_rows
from trimtab.data.messages import as_response, checked_text, read_message, with_tools
from trimtab.data.sources import DataFile
from trimtab.data.tables import Row, plain_name

GOOD_LABELS, BAD_LABELS = ("true", "1", "yes", "good", "up"), ("false", "0", "-1", "no", "bad", "down")


class Preference(NamedTuple):
    prompt: Content
    responses: Sequence[Response]
    grades: list[float]  # higher is better


class Reader(Columns):
    def __init__(self, renamed: Mapping[Any, str], tokenizer: Any = None) -> None:
        """With a tokenizer, a cell may hold token ids in place of text."""
        super().__init__(renamed)
        self.tokenizer = tokenizer

    def preferences(self, files: Iterable[DataFile]) -> Iterator[tuple[Row, Preference]]:
        return ((row, self._preference(row)) for row in judged_rows(self, self.rows(files)))

    def _preference(self, row: Row) -> Preference:
        prompt, (answers, grades) = self.given_prompt(row), graded(self, row)
        contents = [self.content(row, answer) for answer in answers]
        if prompt is None and all(isinstance(content, str) for content in contents):
            return Preference(*_split_texts([str(content) for content in contents]), grades)
        return Preference(*split_dialogues(row, prompt, contents), grades)

    def has_blank_side(self, row: Row) -> bool:
        """In a pair, a blank cell is more likely a gap in the data than an answer."""
        pair = ("chosen", "rejected") if self.has(row, "chosen") else ("first", "second")
        sides = [self.get(row, role) for role in pair if self.has(row, role)]
        return any(not side or not str(side).strip() for side in sides)

    def prompt(self, row: Row) -> Content:
        role = "text" if self.has(row, "text") and not self.has(row, "prompt") else "prompt"
        prompt = self.content(row, _with_input(row, self.need(row, role)))
        answered = not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant"
        return with_tools(row, prompt[:-1] if answered else prompt)

    def other_columns(self, row: Row) -> dict[str, Any]:
        """Return the cells beside the prompt, under their own names."""
        role = "text" if self.has(row, "text") and not self.has(row, "prompt") else "prompt"
        used = next((name for name in self.names[role] if row.plain.get(name) is not None), role)
        return {name: cell for name, cell in row.cells.items() if plain_name(name) != used}

    def feedback(self, files: Iterable[DataFile]) -> Iterator[tuple[Row, Preference]]:
        """Yield single responses, graded 1 for good and 0 for bad. A pair gives one of each."""
        for row in self.rows(files):
            if self.has(row, "chosen"):
                prompt, responses, grades = self._preference(row)
                yield from ((row, Preference(prompt, [r], [g])) for r, g in zip(responses, grades, strict=True))
            else:
                prompt, response = self.turn(row)
                yield row, Preference(prompt, [response], [_thumb(row, self.need(row, "label"))])

    def exchange(self, row: Row) -> tuple[Content, str]:
        """Return a prompt and the text of its response."""
        prompt, response = self.turn(row)
        return prompt, as_message(response)["content"]

    def turn(self, row: Row) -> tuple[Content, Response]:
        """A prompt and its response. A bare text is a response to the empty prompt."""
        if self.has(row, "response") and "text" not in self.renamed:
            prompt, answer = self.given_prompt(row), self.get(row, "response")
        elif self.has(row, "text") or not self.has(row, "prompt"):
            prompt, answer = self.given_prompt(row) if "prompt" in self.renamed else "", self.need(row, "text")
        else:
            dialogue = self.get(row, "prompt")
            prompt, answer = None, dialogue if isinstance(dialogue, list) else self.need(row, "response")
        prompt, [response] = split_dialogues(row, prompt, [self.content(row, answer)])
        return prompt, response

    def reward(self, row: Row) -> float:
        if not self.has(row, "reward"):
            raise row.error(
                "it has no reward column, and the config has no scorer. "
                "Set reward.scorer, or name the column: data.columns: {reward: NAME}."
            )
        return number(row, self.get(row, "reward"))

    def given_prompt(self, row: Row) -> Content | None:
        cell = self.need(row, "prompt") if "prompt" in self.renamed else self.get(row, "prompt")
        return None if cell is None else self.content(row, _with_input(row, cell))

    def content(self, row: Row, cell: Any) -> Content:
        if cell is None or isinstance(cell, str):
            return checked_text(row, cell or "")
        if isinstance(cell, list) and {type(entry) for entry in cell} == {int}:
            return self._decoded(row, cell)
        turns = cell.get("messages", [cell]) if isinstance(cell, dict) else cell
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise row.error(f"{str(cell)[:40]} is neither text nor chat messages. Write text in quotes.")
        return [read_message(row, turn) for turn in turns] or ""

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


def _thumb(row: Row, label: Any) -> float:
    word = str(label).strip().lower().removesuffix(".0")
    if word not in (*GOOD_LABELS, *BAD_LABELS):
        raise row.error(f"its label is {str(label)[:40]!r}. Write true for a good response, and false for a bad one.")
    return float(word in GOOD_LABELS)


def _split_texts(texts: list[str]) -> tuple[str, list[str]]:
    """The shared start is the prompt, up to its last whole word."""
    prompt = commonprefix(texts).rstrip(string.ascii_letters + string.digits).rstrip()  # noqa: RUF071
    return prompt, [text[len(prompt) :] for text in texts]


def split_dialogues(row: Row, prompt: Content | None, answers: list[Content]) -> tuple[Content, list[Response]]:
    """Answers may be texts, single messages, or dialogues that repeat the prompt or stand in for it."""
    dialogues = [answer for answer in answers if not isinstance(answer, str)]
    if not dialogues:
        return with_tools(row, prompt or ""), [str(answer) for answer in answers]
    lead: Messages = dialogues[0][:-1]
    if any(turns[:-1] != lead or turns[-1]["role"] != "assistant" for turns in dialogues):
        raise row.error("the dialogues must end with the assistant's message, and differ only there.")
    if isinstance(prompt, list) and lead[: len(prompt)] != prompt:
        lead = prompt + lead
    if not lead and not prompt:
        raise row.error("the assistant's messages answer nothing. Add a prompt column.")
    responses = [answer if isinstance(answer, str) else as_response(answer[-1]) for answer in answers]
    return with_tools(row, lead or [{"role": "user", "content": str(prompt)}]), responses


def clean_spacing(text: str) -> str:
    """Undo what a word tokeniser did: "did n't ( really ) ," becomes "didn't (really),"."""
    text = re.sub(r" (?=(?:n't|'(?:s|re|ve|ll|d|m))\b|[,.;:!?%)\]]+(?!\w))", "", text, flags=re.IGNORECASE)
    return re.sub(r"(?<=[(\[$]) ", "", text)
