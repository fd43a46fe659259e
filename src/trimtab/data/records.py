"""Make sense of a row: as a comparison, a prompt, or a prompt and its response."""

import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from trimtab.config.data import Data
from trimtab.data import layouts
from trimtab.data.cells import checked_text, shown, structured, thumb
from trimtab.data.codec import Codec
from trimtab.data.columns import Columns, Fields
from trimtab.data.content import Content, Response, as_context, fill_template, last_turn, prefill_of, role_of, turns_of
from trimtab.data.judgements import graded, too_many_responses
from trimtab.data.messages import (
    ANSWER_MARK,
    as_turns,
    is_transcript,
    read_messages,
    unspelled,
    with_tools,
    within_limit,
)
from trimtab.data.prompt_parts import earlier_turns, looks_like_prefill, with_context
from trimtab.data.repeats import Groups
from trimtab.data.rows import MAX_RESPONSES, Row, plain_name
from trimtab.data.tally import Survey, Tally
from trimtab.data.trajectories import split_dialogues
from trimtab.data.turns import check_thinking

if TYPE_CHECKING:
    from trimtab.data.sources import DataFile

SEVERAL_TURNS = "several turns, which need a model with a chat template"


class Preference(NamedTuple):
    prompt: Content
    responses: Sequence[Response]
    grades: list[float]  # higher is better


Preferences = Iterator[tuple[Row, Preference]]


class Reader(Columns):
    def __init__(
        self, renamed: Mapping[Any, str | None], tokenizer: Any = None, data: Data | None = None, has_ids: bool = True
    ) -> None:
        """`tokenizer` is that of the model that will read the rows. With `has_ids`, a cell may hold its token ids."""
        super().__init__(renamed)
        self.data, self.tokenizer = data or Data(), tokenizer if has_ids else None
        self.codec = None if tokenizer is None else Codec(tokenizer, 0, self.data.prompt_template)

    @classmethod
    def of(cls, data: Data, tokenizer: Any, has_ids: bool = True) -> Self:
        return cls(data.columns, tokenizer, data, has_ids)

    def with_columns(self, renamed: Mapping[Any, str | None]) -> Self:
        Columns.__init__(other := copy(self), renamed)
        return other

    def survey(self, files: Sequence["DataFile"], otherwise: str = "not used") -> Survey:
        return Survey([file.name for file in files], otherwise, warns=self.renamed.get("context", "") is not None)

    def preferences(self, files: Iterable["DataFile"], tally: Tally | None = None) -> Preferences:
        """Yield the comparisons. Rows that each rate one response are gathered by prompt, and come last."""
        rated = Groups()
        for row in self.rows(files, tally):
            fields = self.fields(row, layouts.COMPARISONS)
            preference = self._preference(fields, tally)
            if fields.layout.form != "rated":
                yield row, preference
            elif preference.responses:
                rated.add(preference.prompt, (row, preference))
        for group in rated.each(MAX_RESPONSES + 1):
            (row, first), each = group[0], [preference for _, preference in group]
            if len(each) > MAX_RESPONSES:
                raise too_many_responses(row)
            yield row, Preference(first.prompt, [p.responses[0] for p in each], [p.grades[0] for p in each])

    def feedback(self, files: Iterable["DataFile"], tally: Tally | None = None) -> Preferences:
        """Yield single responses, graded 1 for good and 0 for bad. A pair gives one of each."""
        return ((row, each) for row in self.rows(files, tally) for each in self._rated(row, tally))

    def try_reading(self, role: str, row: Row) -> None:
        """Raise an InputError if the row cannot serve the role, or the chat template refuses its messages."""
        responses: Sequence[Response]
        if role == "prompts":
            prompt, responses = self.prompt(row), []
        elif role == "demonstrations":
            prompt, response = self.demonstration(row)
            responses = [response]
        elif role == "feedback":
            prompt, responses, _ = self._rated(row, None)[0]
        else:
            prompt, responses, _ = self._preference(self.fields(row, layouts.COMPARISONS), None)
        if self.codec and self.codec.tokenizer.chat_template and not isinstance(prompt, str):
            for turns in [turns_of(response) for response in responses] or [[]]:
                self.codec.render(prompt + turns, add_generation_prompt=not turns)
            check_thinking(self.codec, as_context(prompt), responses)

    def prompt(self, row: Row) -> Content:
        fields = self.fields(row, layouts.PROMPTS)
        fields.need("prompt")
        prompt = self._given_prompt(fields) or ""
        if _lacks_prompt(fields, prompt):
            row.remarks.append("no_prompt")
        if not isinstance(prompt, str) and len(prompt) > 1 and role_of(prompt[-1]) == "assistant":
            is_prefill, start = self.data.prefill, prefill_of(prompt)
            if start is None or is_prefill is None:
                is_prefill = looks_like_prefill(fields.column("prompt"), start or "")
            row.remarks.append("prefilled" if is_prefill else "answered")
            prompt = prompt if is_prefill else prompt[:-1]
        return self._completed(fields, prompt, [])[0]

    def other_columns(self, row: Row) -> dict[str, Any]:
        """Return the cells beside the prompt, under their own names."""
        fields = self.fields(row, layouts.PROMPTS)
        inner = {"ground_truth": fields.get("ground_truth")} if fields.has("ground_truth") else {}
        return inner | {name: cell for name, cell in row.cells.items() if plain_name(name) != fields.column("prompt")}

    def exchange(self, row: Row) -> tuple[Content, str]:
        """Return a prompt and the text of its response. A bare text is a response to the empty prompt."""
        prompt, response = last_turn(*self._turn(self.fields(row, layouts.EXCHANGES)))
        return prompt, turns_of(response)[0]["content"]

    def demonstration(self, row: Row) -> tuple[Content, Response]:
        """Return all that comes before the last assistant turn, and that turn.

        Every answer of a dialogue is learned, but beside a completion those in the prompt are only context.
        """
        fields = self.fields(row, layouts.DEMONSTRATIONS)
        if fields.layout.form == "text" and isinstance(fields.peek("prompt"), str) and "text" not in self.renamed:
            fields.need("response")  # a `text` column beside a prompt could be its answer, or repeat it
        prompt, response = last_turn(*self._turn(fields, is_demonstration=True))
        if not prompt and fields.layout.form != "text":
            row.remarks.append("no_prompt")
        return prompt, response

    def reward(self, row: Row) -> float:
        fields = self.fields(row, layouts.EXCHANGES)
        if not fields.has("reward"):
            raise row.error(
                "it has no reward column, and the config has no scorer. "
                "Set reward.scorer, or name the column: data.columns: {reward: NAME}."
            )
        return fields.number("reward")

    def _rated(self, row: Row, tally: Tally | None) -> list[Preference]:
        fields = self.fields(row, layouts.COMPARISONS)
        if fields.layout.form == "pair" and fields.has("chosen"):
            prompt, responses, grades = self._preference(fields, tally)
            return [Preference(prompt, [each], [grade]) for each, grade in zip(responses, grades, strict=True)]
        fields = self.fields(row, layouts.EXCHANGES)
        prompt, response = self._turn(fields)
        return [Preference(prompt, [response], [_thumb(row, fields.need("label"))])]

    def _preference(self, fields: Fields, tally: Tally | None) -> Preference:
        row, form = fields.row, fields.layout.form
        every = graded(fields, self.data.winner_values)
        if form == "rated":
            fields.need("prompt")
        for each in every:
            if tally and each.grade is None:
                tally.leave_out(row, "being a response without a rating")
        prompt, grades = self._given_prompt(fields), [each.grade for each in every if each.grade is not None]
        answers = [self._content(fields, each.column, each.cell) for each in every if each.grade is not None]
        if fields.layout.lists_turns:
            answers = [self._listed_turns(fields, each.column, each.cell) for each in every if each.grade is not None]
        # In a pair, a blank cell is more likely a gap in the data than an answer.
        if form in ("pair", "winner", "two ratings") and any(not str(answer).strip() for answer in answers):
            row.flaw = "empty response"
        responses: Sequence[Response]
        if prompt is None and form != "rated" and all(isinstance(answer, str) for answer in answers):
            prompt, responses = _split_texts(row, [str(answer) for answer in answers])
        else:
            prompt, responses = split_dialogues(row, prompt, answers)
        if _lacks_prompt(fields, prompt):
            row.remarks.append("no_prompt")
        return Preference(*self._completed(fields, prompt, responses), grades)

    def _turn(self, fields: Fields, is_demonstration: bool = False) -> tuple[Content, Response]:
        """A demonstration may go on after its last answer."""
        row, form = fields.row, fields.layout.form
        prompt = "" if form == "text" and "prompt" not in self.renamed else self._given_prompt(fields)
        turns = prompt if form == "dialogue" and isinstance(prompt, list) else []
        answer: Content
        if turns and (role_of(turns[-1]) == "assistant" or not fields.has("response")):
            last = max((n for n, turn in enumerate(turns) if role_of(turn) == "assistant"), default=0)
            if is_demonstration and not last:
                return turns, ""  # it is dropped, and counted
            if is_demonstration and turns[last + 1 :]:
                row.remarks.append("trailing")
            prompt, answer = None, turns[: last + 1] if is_demonstration else turns
        else:
            role = "text" if form == "text" or not (fields.has("prompt") or fields.has("response")) else "response"
            answer = self._content(fields, fields.column(role), fields.need(role))
        is_context = is_demonstration and prompt is not None
        prompt, [response] = self._completed(fields, *split_dialogues(row, prompt, [answer]), is_context)
        is_plain = isinstance(prompt, str) and isinstance(response, str) and not self._is_rendered(prompt)
        return prompt, f"\n{response}" if is_plain and fields.layout.is_instruction else response

    def _is_rendered(self, prompt: str) -> bool:
        return bool(self.codec and self.codec.is_rendered(prompt))

    def _given_prompt(self, fields: Fields) -> Content | None:
        cell = fields.need("prompt") if self.renamed.get("prompt") else fields.get("prompt")
        if cell is None:
            return None
        return with_context(fields, self._content(fields, fields.column("prompt"), cell))

    def _completed(
        self, fields: Fields, prompt: Content, responses: Sequence[Response], is_context: bool = False
    ) -> tuple[Content, Sequence[Response]]:
        """Add the row's system message, history and tools. Plain text becomes turns if the row or the config asks.

        With `is_context`, the prompt's own answers are marked as not learned.
        """
        row, earlier, as_chat = fields.row, earlier_turns(fields, prompt) if prompt else None, self.data.as_chat
        if isinstance(prompt, str):
            if not isinstance(as_chat, bool):
                is_for_chat = not self.codec or bool(self.codec.tokenizer.chat_template)
                as_chat = (earlier is not None or fields.layout.is_instruction) and is_for_chat
            if not (as_chat and prompt) or self._is_rendered(prompt):
                return "\n\n".join([*(turn["content"] for turn in earlier or ()), prompt]), responses
            prompt = as_turns(str(fill_template(self.data.prompt_template, prompt)))
            responses = [each.lstrip(" ") if isinstance(each, str) else each for each in responses]
        tools, own = prompt[0].get("tools"), list(as_context(prompt) if is_context else prompt)
        turns: list[Any] = own[: prompt[0]["role"] == "system"]
        turns = within_limit(row, [*turns, *(earlier or ()), *own[len(turns) :]])
        return with_tools(row, [turns[0] | {"tools": tools}, *turns[1:]] if tools else turns), responses

    def _listed_turns(self, fields: Fields, column: str, cell: Any) -> Content:
        """Return an answer whose cell lists a text for each of the prompt's, as the turns after the first question."""
        row = fields.row
        questions, texts = structured(row, fields.peek("prompt")), structured(row, cell)
        if not (isinstance(questions, list) and isinstance(texts, list) and texts[1:]):
            return self._content(fields, column, cell)
        if len(questions) != len(texts) or not all(isinstance(text, str) for text in questions + texts):
            return ""
        if self.codec and not self.codec.tokenizer.chat_template:
            row.flaw = SEVERAL_TURNS
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in zip(questions, texts, strict=True))
        return read_messages(row, [{"role": role, "content": text} for pair in turns for role, text in pair], column)

    def _content(self, fields: Fields, column: str, cell: Any) -> Content:
        row, cell = fields.row, unspelled(fields.row, column, cell)
        if fields.layout.lists_turns and isinstance(texts := structured(row, cell), list):
            cell = texts[0] if texts else None
        if isinstance(cell, str):
            return checked_text(row, cell)
        if cell is None or cell != cell:  # pandas writes NaN for an empty cell
            return ""
        if isinstance(cell, list) and {type(entry) for entry in cell} == {int}:
            return self._decoded(row, column, cell)
        turns = cell.get("messages", [cell]) if isinstance(cell, dict) else cell
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise row.error(f"in {column}, {shown(cell)} is neither text nor chat messages. Write text in quotes.")
        template = str(self.codec.tokenizer.chat_template) if self.codec else ""
        return read_messages(row, turns, column, template) or ""

    def _decoded(self, row: Row, column: str, ids: list[int]) -> str:
        """Ids outside the vocabulary are padding, which lies only at the ends."""
        if self.tokenizer is None:
            raise row.error(
                f"its {column} holds token ids, which need `model` and `reward.model` to share them. Write it as text."
            )
        vocabulary = range(len(self.tokenizer))
        known = [place for place, token in enumerate(ids) if token in vocabulary]
        if known and known[-1] - known[0] >= len(known):
            raise row.error(
                f"it holds token ids that the model does not have, in {column}. Use their own model, or write text."
            )
        return self.tokenizer.decode([ids[place] for place in known], clean_up_tokenization_spaces=False)


def _lacks_prompt(fields: Fields, prompt: Content) -> bool:
    """An empty text is meant as one, but a null or a sheet's blank cell is a gap. Dialogues may fill it."""
    if not fields.has("prompt"):
        return not prompt
    is_gap = fields.peek("prompt") is None or (not prompt and fields.row.separator is not None)
    return is_gap and isinstance(prompt, str)


def _thumb(row: Row, label: Any) -> float:
    if (is_good := thumb(label)) is None:
        raise row.error(f"its label is {str(label)[:40]!r}. Write true for a good response, and false for a bad one.")
    return float(is_good)


def _split_texts(row: Row, texts: list[str]) -> tuple[str, list[str]]:
    """The shared start is the prompt, up to its last whole word or, in a transcript, up to the last answer."""
    shared = commonprefix(texts)  # noqa: RUF071
    if is_transcript(shared):
        prompt, row.layout = shared.rpartition(ANSWER_MARK)[0] + ANSWER_MARK, layouts.TRANSCRIPTS
    else:
        prompt = shared.rstrip(string.ascii_letters + string.digits).rstrip()
    return prompt, [text[len(prompt) :] for text in texts]


def clean_spacing(text: str) -> str:
    """Undo what a word tokeniser did: "did n't ( really ) ," becomes "didn't (really),"."""
    text = re.sub(r" (?=(?:n't|'(?:s|re|ve|ll|d|m))\b|[,.;:!?%)\]]+(?!\w))", "", text, flags=re.IGNORECASE)
    return re.sub(r"(?<=[(\[$]) ", "", text)
