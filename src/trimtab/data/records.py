"""Make sense of a row: as a comparison, a prompt or a text."""

import math
import re
import string
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from trimtab.data.tables import Row, plain_name, read_rows
from trimtab.models.settings import Content, Messages
from trimtab.store.sources import DataFile

# The names that common tools give each role, first choice first.
NAMES = {
    "prompt": ("prompt", "query", "question", "conversations", "messages", "input"),
    "chosen": ("chosen", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "non_preferred_output"),
    "responses": ("responses",),
    "best": ("best",),
    "text": ("text",),
    "response": ("response", "completion"),
    "reward": ("reward",),
}
SPEAKERS = {"human": "user", "gpt": "assistant"}


class Preference(NamedTuple):
    prompt: Content
    responses: list[str]
    best: list[int]


class Columns:
    """Finds each role's cell, by the name in `data.columns` or a usual one, in any letter case."""

    def __init__(self, renamed: Mapping[Any, str]) -> None:
        self.renamed = renamed
        self.names = NAMES | {role: (plain_name(name), *NAMES[role][:1]) for role, name in renamed.items()}

    def rows(self, files: Iterable[DataFile]) -> Iterator[Row]:
        return read_rows(files, {name for names in self.names.values() for name in names})

    def get(self, row: Row, role: str) -> Any:
        cells = _plain(row)
        return next((cells[name] for name in self.names[role] if cells.get(name) is not None), None)

    def has(self, row: Row, role: str) -> bool:
        return not _plain(row).keys().isdisjoint(self.names[role])

    def need(self, row: Row, role: str) -> Any:
        if not self.has(row, role):
            raise row.error(
                f"it has no {self.renamed.get(role, role)} column, only {', '.join(row.cells) or 'nothing'}. "
                f"Name yours in the config: data.columns: {{{role}: NAME}}."
            )
        return self.get(row, role)

    def preference(self, row: Row) -> Preference:
        prompt = self._given_prompt(row)
        if self.has(row, "chosen") or not self.has(row, "best"):
            answers, best = [self.need(row, "chosen"), self.need(row, "rejected")], [0]
        else:
            answers = self._candidates(row)
            best = _indexes(row, self.get(row, "best"), len(answers))
        contents = [_content(row, "" if answer is None else answer) for answer in answers]
        if prompt is None and all(isinstance(content, str) for content in contents):
            return Preference(*_split_texts([str(content) for content in contents]), best)
        return Preference(*_split_dialogues(row, prompt, contents), best)

    def has_blank_side(self, row: Row) -> bool:
        """In a pair, a blank cell is more likely a gap in the data than an answer."""
        sides = [self.get(row, role) for role in ("chosen", "rejected") if self.has(row, role)]
        return any(not side or not str(side).strip() for side in sides)

    def prompt(self, row: Row) -> Content:
        role = "text" if self.has(row, "text") and not self.has(row, "prompt") else "prompt"
        prompt = _content(row, "" if (cell := self.need(row, role)) is None else cell)
        answered = not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant"
        return prompt[:-1] if answered else prompt

    def exchange(self, row: Row) -> tuple[Content, str]:
        """A prompt and its response. A bare text is a response to the empty prompt."""
        if self.has(row, "response") and "text" not in self.renamed:
            prompt, answer = self._given_prompt(row), self.get(row, "response")
        elif self.has(row, "text") or not self.has(row, "prompt"):
            prompt, answer = "", self.need(row, "text")
        else:
            dialogue = self.get(row, "prompt")
            prompt, answer = None, dialogue if isinstance(dialogue, list) else self.need(row, "response")
        prompt, [response] = _split_dialogues(row, prompt, [_content(row, "" if answer is None else answer)])
        return prompt, response

    def reward(self, row: Row) -> float:
        if not self.has(row, "reward"):
            raise row.error(
                "it has no reward column, and the config has no scorer. "
                "Set reward.scorer, or name the column: data.columns: {reward: NAME}."
            )
        try:
            if math.isfinite(value := float(cell := self.get(row, "reward"))):
                return value
        except (TypeError, ValueError):
            pass
        raise row.error(f"the reward {cell!r} is not a number. Write it like 4 or -0.5.")

    def _given_prompt(self, row: Row) -> Content | None:
        cell = self.need(row, "prompt") if "prompt" in self.renamed else self.get(row, "prompt")
        return None if cell is None else _content(row, cell)

    def _candidates(self, row: Row) -> list[Any]:
        cells = _plain(row)
        numbered = [cells[name] for name in takewhile(cells.__contains__, (f"sample{n}" for n in count()))]
        answers = numbered or self.need(row, "responses")
        if not isinstance(answers, list) or len(answers) < 2:
            raise row.error("responses must be a list of two or more, or the columns sample0, sample1, ...")
        return answers


def _plain(row: Row) -> dict[str, Any]:
    return {plain_name(name): cell for name, cell in row.cells.items()}


def _indexes(row: Row, cell: Any, size: int) -> list[int]:
    written = [str(index).strip() for index in (cell if isinstance(cell, list) else [cell])]
    if not written or not set(written) <= set(map(str, range(size))):
        raise row.error(f"best is {cell!r}. It must be a response's index, from 0 to {size - 1}.")
    return sorted(set(map(int, written)))


def _content(row: Row, cell: Any) -> Content:
    if isinstance(cell, str):
        return _text(row, cell)
    turns = cell.get("messages", [cell]) if isinstance(cell, dict) else cell
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise row.error(f"{str(cell)[:40]} is neither text nor chat messages. Write text in quotes.")
    return [_message(row, turn) for turn in turns] or ""


def _message(row: Row, turn: dict[str, Any]) -> dict[str, str]:
    turn = _plain(Row(row.where, turn))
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
