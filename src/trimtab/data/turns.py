"""Find the tokens that a policy should learn to write: each assistant turn, with the token that ends it.

Few chat templates mark those tokens. So a dialogue is rendered up to a turn and through it, and the two are compared.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from trimtab.data.codec import Codec
from trimtab.data.content import (
    PROBE,
    Content,
    Message,
    Messages,
    Response,
    as_context,
    as_message,
    is_learned,
    prefill_of,
    reasoning_of,
    shared_length,
    standard,
    turns_of,
)
from trimtab.data.shortening import reaches, since
from trimtab.data.templates import open_tag
from trimtab.errors import InputError

NOT_LEARNED = "having no answer that is learned"
NEARBY = 2  # the earlier answers that are rendered with one, to find its place in a long dialogue


class Turn(NamedTuple):
    prompt: list[int]
    response: list[int]


class Demonstration(NamedTuple):
    ids: list[int]
    trained: list[bool]  # true for the tokens that earn loss


def encode_turn(codec: Codec, prompt: Content, response: Response, is_finished: bool = True) -> Turn:
    """Encode a prompt and its response, which continues any prefill. One that was cut off gets no end token."""
    unmarked = response if isinstance(response, str) else response | {"weight": 1}
    ids, trained = encode_response(codec, prompt, unmarked, is_finished)
    first = [*trained, True].index(True)
    return Turn(ids[:first], ids[first:])


def encode_response(codec: Codec, prompt: Content, response: Response, is_finished: bool = True) -> Demonstration:
    """`encode_turn`, as one row. Of a response's turns, only the assistant's earn loss, unless they are marked."""
    prompt, [response] = codec.exchange_as_read(prompt, [response])
    if prefill_of(prompt) is not None and isinstance(response, str):
        row = _as_row(Turn(codec.encode(prompt), codec.ids(response) + end_of_turn(codec)[:1]))
    elif not (rows := dialogue_rows(codec, as_context(prompt), response)):
        return Demonstration(ids := codec.encode(prompt, response), [False] * len(ids))
    else:
        row = _joined(codec, rows)
    return row if is_finished or sum(row.trained) < 2 else Demonstration(row.ids[:-1], row.trained[:-1])


def encode_dialogue(codec: Codec, prompt: Content, response: Response) -> list[Demonstration]:
    """Return one row for the whole dialogue, more where the template rewrites earlier turns, or none to learn."""
    return [row for _, row in dialogue_rows(codec, prompt, response)]


def dialogue_rows(
    codec: Codec, prompt: Content, response: Response, limit: int | None = None
) -> list[tuple[Content, Demonstration]]:
    """Return each row of `encode_dialogue`, after the turns that come before its first learned answer.

    If the rows will be cut to a `limit`, all but the last leave out exchanges that could not stay.
    """
    if isinstance(prompt, str):
        return [(prompt, _as_row(_plain_turn(codec, prompt, as_message(response)["content"])))]
    return list(_rows_from_last(codec, standard([*prompt, *turns_of(response)]), limit))[::-1]


def check_thinking(codec: Codec, prompt: Content, responses: Sequence[Response]) -> None:
    """Refuse to teach reasoning where the generation prompt has already closed it."""
    if isinstance(prompt, str):
        return
    turns = [*prompt, *(turn for each in responses for turn in turns_of(each))]
    if any(map(reasoning_of, filter(is_learned, turns))) and (switch := codec.chat.thinking_switch):
        raise InputError(
            "it holds reasoning, but the chat template has thinking switched off. "
            f"Set data.chat_template_args: {{{switch}: true}}, or remove the reasoning."
        )


def end_of_turn(codec: Codec) -> list[int]:
    """Return the token that ends an answer in the chat template, and then any other that ends one before a tool's turn.

    A base model may not know them as end tokens.
    """
    roles = ("user", "tool") if codec.tokenizer.chat_template else ()
    turns = (_chat_turn(codec, PROBE, as_message("Answer"), role) for role in roles)
    return list(dict.fromkeys(id_ for turn in turns for id_ in turn.response[-1:]))


def _rows_from_last(codec: Codec, turns: Messages, limit: int | None) -> Iterator[tuple[Content, Demonstration]]:
    """Each answer joins the row of the one after it, if that row holds it as it is written. Else it starts a row.

    To render all that precedes each answer would take quadratic time. So it is first sought with only its neighbours.
    """
    answers = [place for place, turn in enumerate(turns) if place and turn["role"] == "assistant"]
    roles = [*(turn["role"] for turn in turns), None]
    oldest = cache(lambda: reaches(codec, turns, limit) if limit else [0] * len(turns))
    # The row being marked, the turn that it starts from, and the turn and first token of its earliest answer so far.
    row, first, later, start = Demonstration([], []), 0, 0, 0
    for count, place in reversed([each for each in enumerate(answers) if is_learned(turns[each[1]])]):
        found = None
        if row.ids and (not first or first == oldest()[place]):
            nearby = turns[: answers[0]] + turns[answers[max(0, count - NEARBY)] : place]
            turn = _chat_turn(codec, nearby, turns[place], roles[place + 1])
            found = _start_in(row, start, turn, codec.ids(codec.render(nearby + turns[place:later], True)))
        if found is None:
            needed = oldest()[place] if row.ids else 0
            turn = _chat_turn(codec, since(turns[:place], needed), turns[place], roles[place + 1])
            found, ids = len(turn.prompt), turn.prompt + turn.response
            if needed != first or row.ids[: len(ids)] != ids:
                if row.ids:
                    yield since(turns[:later], first), row
                row, first = Demonstration(ids, [False] * len(ids)), needed
        row.trained[found : found + len(turn.response)] = [True] * len(turn.response)
        later, start = place, found
    if row.ids:
        yield since(turns[:later], first), row


def _start_in(row: Demonstration, later: int, turn: Turn, next_prompt: list[int]) -> int | None:
    """Return where a turn's response starts in a row, given the prompt of the answer that starts at `later`."""
    between = next_prompt[len(turn.prompt) :]
    start, ids = later - len(between), turn.prompt + turn.response
    return start if next_prompt[: len(ids)] == ids and start > 0 and row.ids[start:later] == between else None


def _joined(codec: Codec, rows: list[tuple[Content, Demonstration]]) -> Demonstration:
    """Return a dialogue's rows as one, in which each answer stays as it was written."""
    (_, (ids, trained)), *others = rows
    for lead, row in others:
        assert not isinstance(lead, str)
        after = max(place for place, turn in enumerate(lead) if is_learned(turn)) + 1
        # A change to the turns after the last answer shows where their text starts. That answer ends shortly before.
        changed = [*lead[:after], *(turn | {"content": "\ue000"} for turn in lead[after:])]
        fork = min(shared_length([row.ids, codec.ids(codec.render(changed, True))]), row.trained.index(True))
        ends = {ids[-1], *codec.ids(codec.chat.after_answer["user"].lstrip())[:1]}
        start = next((place for place in range(fork, 0, -1) if row.ids[place - 1] in ends), fork)
        ids, trained = ids + row.ids[start:], trained + row.trained[start:]
    return Demonstration(ids, trained)


def _chat_turn(codec: Codec, prompt: Messages, answer: Message, next_role: str | None) -> Turn:
    before, text = codec.chat.written(prompt, answer, next_role)
    prompt_ids, ids = codec.ids(before), codec.ids(before + text)
    ids = ids[len(prompt_ids) :] if ids[: len(prompt_ids)] == prompt_ids else codec.ids(text)
    # Templates often put a line break after the end token, which a policy never gets to write.
    ends = [place for place, id_ in enumerate(ids) if id_ in codec.control_tokens]
    is_ended = ends and not codec.spelled(ids[ends[-1] + 1 :]).strip()
    return Turn(prompt_ids, ids[: ends[-1] + 1] if is_ended else ids + _end_of_text(codec))


def _plain_turn(codec: Codec, prompt: str, text: str) -> Turn:
    end = _end_of_text(codec)
    if codec.is_rendered(prompt):  # its response may be written out too, with its tags
        end = end_of_turn(codec)[:1]
        text = text.rstrip().removesuffix(codec.spelled(end)).removeprefix(open_tag(prompt))
    return Turn(codec.encode(prompt) or [codec.start], codec.continuation(prompt, text) + end)


def _end_of_text(codec: Codec) -> list[int]:
    return [id_ for id_ in [codec.tokenizer.eos_token_id] if id_ is not None]


def _as_row(turn: Turn) -> Demonstration:
    return Demonstration(turn.prompt + turn.response, [False] * len(turn.prompt) + [True] * len(turn.response))


def marked(codec: Codec, row: Demonstration) -> str:
    """Return the row as the model reads it, with ⟦ and ⟧ around the tokens that earn loss."""
    runs = groupby(zip(row.ids, row.trained, strict=True), key=lambda pair: pair[1])
    pieces = ((codec.spelled([id_ for id_, _ in run]), trained) for trained, run in runs)
    return "".join(f"⟦{piece}⟧" if trained else piece for piece, trained in pieces)
