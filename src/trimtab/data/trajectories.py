"""Part responses from their prompt, where they are dialogues: they start at the first turn in which they differ."""

from collections.abc import Sequence

from trimtab.data.content import Content, Messages, Response, as_message, as_response, role_of, shared_length
from trimtab.data.rows import Row

OTHER_QUESTIONS = "dialogues that first differ in a user's or system turn"


def split_dialogues(row: Row, prompt: Content | None, answers: Sequence[Content]) -> tuple[Content, list[Response]]:
    """An answer is a text, the turns that follow the prompt, or a dialogue that repeats it or stands in for it."""
    tails = [[as_message(each)] if isinstance(each, str) else _through_last_answer(row, each) for each in answers]
    if isinstance(prompt, list):
        prompt = _without_answer(prompt, tails)
    if all(isinstance(each, str) for each in answers):
        return prompt or "", [as_response(tail) for tail in tails]
    whole = [tail for tail in tails if _holds_prompt(tail, prompt)]
    if isinstance(prompt, list):
        opening = prompt
    elif whole:
        questions = [place + 1 for place, turn in enumerate(whole[0]) if role_of(turn) == "user"]
        opening = whole[0][: max(questions, default=len(whole[0]) - 1)]
    elif prompt:
        opening = [{"role": "user", "content": prompt}]
    else:
        raise row.error("the assistant's messages answer nothing. Add a prompt column.")
    dialogues = [tail if tail in whole else opening + tail for tail in tails]

    first = dialogues[0]
    if dialogues[1:]:
        start = shared_length([_said(turns[:-1]) for turns in dialogues])
        while start and any(role_of(turns[start]) == "tool" for turns in dialogues):
            start -= 1  # the same call had other results
    else:
        start = next(place for place in range(len(opening), len(first)) if role_of(first[place]) == "assistant")
    if not start:
        raise row.error("the dialogues must start with the same prompt. Mend them, or add a prompt column.")
    if any(role_of(turns[start]) != "assistant" for turns in dialogues):
        row.flaw = OTHER_QUESTIONS
    return first[:start], [as_response(turns[start:]) for turns in dialogues]


def _through_last_answer(row: Row, turns: Messages) -> Messages:
    end = next((place for place in range(len(turns), 0, -1) if role_of(turns[place - 1]) != "tool"), 0)
    if not end or role_of(turns[end - 1]) != "assistant":
        raise row.error("the dialogues must end with the assistant's message.")
    if turns[end:]:
        row.remarks.append("trailing")
    return turns[:end]


def _without_answer(prompt: Messages, tails: list[Messages]) -> Messages:
    """The prompt's column may hold a whole dialogue, with one of the answers."""
    for tail in tails:
        for ending in (tail, tail[-1:]):
            if len(prompt) > len(ending) and _said(prompt[-len(ending) :]) == _said(ending):
                return prompt[: -len(ending)]
    return prompt


def _holds_prompt(turns: Messages, prompt: Content | None) -> bool:
    if isinstance(prompt, list):
        return _said(turns[:-1][: len(prompt)]) == _said(prompt)
    if role_of(turns[0]) != "assistant":
        return True
    if prompt:  # the assistant may have opened the dialogue with a greeting
        return len(turns) > 1 and turns[1]["content"] == prompt
    return len(turns) > 1 and role_of(turns[1]) != "tool"


def _said(turns: Messages) -> list[tuple[object, ...]]:
    """Return what makes two turns the same. Their ids and loss marks do not."""
    return [
        (
            role_of(turn),
            turn["content"],
            turn.get("reasoning_content"),
            [c["function"] for c in turn.get("tool_calls", ())],
        )
        for turn in turns
    ]
