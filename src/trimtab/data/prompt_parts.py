"""Join the parts of a prompt that lie in columns of their own: its context, its history and its system message."""

import re
from typing import Any

from trimtab.data.cells import checked_text, structured
from trimtab.data.columns import Fields
from trimtab.data.content import Content, Messages
from trimtab.data.layouts import CONTEXT_BESIDE, DIALOGUE_COLUMNS
from trimtab.data.messages import read_messages, within_limit
from trimtab.data.rows import Row

_OPEN_END = re.compile(r"([:{\[(]|<\w+>|```\w+)\Z")
_CLOSED_END = re.compile(r"([.!?。\uff01\uff1f][\"'”)*]*|```|</\w+>)\Z")


def with_context(fields: Fields, prompt: Content) -> Content:
    """Put the passage that a prompt is about on a line after it."""
    row, columns = fields.row, fields.names["context"]
    if not ("context" in fields.renamed or fields.layout.names("context")):
        beside = (name for own, names in CONTEXT_BESIDE.items() if row.plain.get(own) == prompt for name in names)
        columns = tuple(name for name in dict.fromkeys(beside) if name in row.plain)
    elif row.plain.get("instruction") == prompt and "input" in row.plain:
        columns = tuple(dict.fromkeys(("input", *columns)))
    for column in columns:
        if (passage := _passage(row.plain[column])) is None:
            continue
        row.uses.setdefault(column, "context")
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        if passage and (column == "input" or passage not in text):
            text = f"{text}\n{checked_text(row, passage)}"
            prompt = text if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": text}]
    return prompt


def _passage(cell: Any) -> str | None:
    """Return a cell as text, or None if it holds something else."""
    if isinstance(cell, list) and all(isinstance(each, str) for each in cell):
        return "\n".join(cell)
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell
        return ""
    return str(cell) if isinstance(cell, str | int | float) else None


def earlier_turns(fields: Fields, prompt: Content) -> Messages | None:
    """Return the system message and the history that the prompt lacks, or None if the row has no such columns."""
    row, found = fields.row, None
    own = [] if isinstance(prompt, str) else prompt
    if fields.has("system") and (system := _system(row, fields.peek("system"))) is not None:
        found = []
        if not any(turn["role"] == "system" for turn in own):
            fields.get("system")
            is_needed = system.strip() and not (isinstance(prompt, str) and prompt.startswith(system))
            found = [{"role": "system", "content": checked_text(row, system)}] if is_needed else []
    if fields.has("history") and (history := _history(row, fields.peek("history"))) is not None:
        fields.get("history")
        is_repeated = [turn for turn in own if turn["role"] != "system"][: len(history)] == history
        found = (found or []) + ([] if is_repeated else history)
    return found


def _system(row: Row, cell: Any) -> str | None:
    """Anthropic writes the system message as text blocks."""
    blocks = cell if row.separator is None else structured(row, cell)
    if isinstance(blocks, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in blocks):
        return read_messages(row, [{"role": "system", "content": blocks}], "system")[0]["content"]
    return _passage(cell)


def _history(row: Row, cell: Any) -> Messages | None:
    """Return earlier turns from messages, or from pairs of question and answer. Anything else is no history."""
    entries = [] if _passage(cell) == "" else structured(row, cell)
    if not isinstance(entries, list):
        return None
    if all(isinstance(entry, dict) for entry in entries):
        return read_messages(row, entries, "history")
    if not all(isinstance(pair, list | tuple) and [type(text) for text in pair] == [str, str] for pair in entries):
        return None
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in within_limit(row, entries))
    return read_messages(row, [{"role": role, "content": text} for pair in turns for role, text in pair])


def looks_like_prefill(column: str, text: str) -> bool:
    """Return whether a prompt's closing assistant turn is the start of an answer, and not a whole one.

    A column of whole dialogues holds answers, unless one is plainly open. Any other holds starts, unless one has ended.
    """
    end = text.rstrip()[-40:]
    if column in DIALOGUE_COLUMNS:
        return bool(_OPEN_END.search(end)) and len(text) < 200
    return bool(end) and not _CLOSED_END.search(end)
