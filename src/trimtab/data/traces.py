"""Make a row of a trace. Only the turn that was rated or corrected is learned, and all before it is its prompt.

It reads the spans that MLflow's autologging writes for OpenAI's Chat Completions and Responses, and for Anthropic.
"""

import json
from collections import Counter
from typing import Any, NamedTuple

from trimtab.config.sources import Source
from trimtab.data.cells import thumb
from trimtab.data.content import as_message
from trimtab.data.rows import Row
from trimtab.tracking.production import SESSION

Turns = list[dict[str, Any]]

INCOMPLETE = "being a trace whose spans are missing"


class Rating(NamedTuple):
    """What a trace's assessments come to."""

    value: Any = None
    span: str | None = None  # the one that was assessed, if it was not the whole trace
    doubt: str | None = None


class Call(NamedTuple):
    """One request to a model."""

    span: str
    messages: Turns
    tools: Any
    answer: Turns
    has_ended: bool  # false if the server's limit cut the answer


def rating_of(info: Any, source: Source) -> Rating | None:
    """People overrule judges. Of their thumbs the majority counts, and of their corrections the last."""
    if not (name := source.assessment or source.expectation):
        return Rating()
    kind = "feedback" if source.assessment else "expectation"
    given = [each for each in info.assessments if each.name == name and each.valid is not False]
    given = [each for each in given if getattr(each, kind) and each.value is not None]
    if not given:
        return None
    if not (given := [each for each in given if SESSION not in (each.metadata or ())]):
        return Rating(doubt="an assessment of a whole session, which says nothing of one turn")
    given = [each for each in given if each.source.source_type == "HUMAN"] or given
    last = max(given, key=lambda each: (each.last_update_time_ms, each.assessment_id))
    votes = Counter(thumb(each.value) for each in given if each.span_id == last.span_id)
    if source.expectation or None in votes:  # a transform may yet turn stars into thumbs
        return Rating(last.value, last.span_id)
    if votes[True] == votes[False]:
        return Rating(doubt="as many thumbs up as down")
    return Rating(votes[True] > votes[False], last.span_id)


def row_of(trace: Any, rating: Rating, role: str, source: Source, where: str) -> Row:
    if not (calls := _calls_in(trace)):
        return Row(where, {}, unreadable="being a trace with no request to a chat model")
    assessed = next((call for call in calls if call.span == rating.span), None)
    last = assessed or _answering(calls, trace)
    first = assessed or _first_of_turn(calls, last)
    prompt, steps = first.messages, last.messages[len(first.messages) :]
    if not last.answer and role != "prompts" and not (role == "demonstrations" and source.expectation):
        return Row(where, {}, unreadable="being a request that got no answer")

    cells: dict[str, Any]
    if role == "prompts":
        cells = {"prompt": prompt} | ({source.expectation: rating.value} if source.expectation else {})
    elif role == "feedback":
        cells = {"prompt": prompt, "completion": steps + last.answer, "label": rating.value}
        cells["finished"] = [last.has_ended]
    elif role == "preferences":
        cells = {"prompt": last.messages, "chosen": _as_turns(rating.value), "rejected": last.answer}
        cells["finished"] = [True, last.has_ended]
    elif source.expectation:
        cells = {"prompt": last.messages, "completion": _as_turns(rating.value)}
    elif source.assessment and not thumb(rating.value):
        return Row(where, {}, left_out="having no thumb up")
    elif not last.has_ended:
        return Row(where, {}, left_out="an answer that was cut off")
    else:
        cells = {"prompt": prompt, "completion": steps + last.answer}
    return Row(where, cells | ({"tools": last.tools} if last.tools else {}), is_traced=True)


def request_of(trace: Any) -> Turns | None:
    """Return the messages that the trace's turn answers."""
    calls = _calls_in(trace)
    return _first_of_turn(calls, _answering(calls, trace)).messages if calls else None


def _calls_in(trace: Any) -> list[Call]:
    """Return the trace's requests, in order. Without a model's span, any span that has messages will do."""
    spans = sorted(trace.data.spans, key=lambda span: span.start_time_ns)
    spans = [span for span in spans if span.span_type in ("CHAT_MODEL", "LLM")] or spans
    return [call for span in spans if (call := _call(span))]


def _call(span: Any) -> Call | None:
    request, reply = span.inputs, span.outputs
    if not isinstance(request, dict) or request.get("previous_response_id"):  # its history is on the server
        return None
    messages = request.get("messages") or (span.span_type == "CHAT_MODEL" and request.get("input"))
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not (messages and isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        return None
    if system := request.get("instructions") or request.get("system"):
        messages = [{"role": "system", "content": system}, *messages]
    match reply:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            answer, has_ended = [message], choice.get("finish_reason") != "length"
        case {"output": list(items)}:
            answer, has_ended = items, reply.get("status") != "incomplete"
        case {"role": "assistant", "content": _}:
            answer = [{name: reply.get(name) for name in ("role", "content", "tool_calls")}]
            has_ended = reply.get("stop_reason") != "max_tokens"
        case _:
            answer, has_ended = _as_turns(reply) if isinstance(reply, str) else [], True
    return Call(span.span_id, _without_nulls(messages), request.get("tools"), _without_nulls(answer), has_ended)


def _answering(calls: list[Call], trace: Any) -> Call:
    """Return the request whose answer the user saw. A later one may only have checked it."""
    shown = json.dumps([span.outputs for span in trace.data.spans if not span.parent_id])

    def was_shown(call: Call) -> bool:
        text = call.answer[-1].get("content") if call.answer else None
        return bool(text) and json.dumps(text) in shown

    return next(filter(was_shown, reversed(calls)), calls[-1])


def _first_of_turn(calls: list[Call], last: Call) -> Call:
    """An agent's turn began with an earlier request, after which only the model and its tools spoke."""
    earlier = (call for call in calls if last.messages[: len(call.messages)] == call.messages)
    return next(call for call in earlier if not any(map(_is_from_people, last.messages[len(call.messages) :])))


def _is_from_people(turn: dict[str, Any]) -> bool:
    return turn.get("role") in ("user", "system", "developer") and "tool_result" not in str(turn.get("content"))


def _as_turns(answer: Any) -> Any:
    if isinstance(answer, str | int | float):
        return [as_message(str(answer))]
    return [answer] if isinstance(answer, dict) and "role" in answer else answer


def _without_nulls(turns: Turns) -> Turns:
    """OpenAI's client writes every field that a message could have."""
    return [
        {name: value for name, value in turn.items() if value not in (None, [])} if isinstance(turn, dict) else turn
        for turn in turns
    ]
