"""Find the tokens that a policy should learn to write: each assistant turn, with the token that ends it.

Few chat templates mark those tokens. So a dialogue is rendered up to a turn and through it, and the two are compared.
"""

from collections.abc import Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from trimtab.data.codec import Codec
from trimtab.data.content import END_THINK, PROBE, THINK, Content, Message, Messages, Response, as_message, prefill_of


class Turn(NamedTuple):
    prompt: list[int]
    response: list[int]


class Demonstration(NamedTuple):
    ids: list[int]
    trained: list[bool]  # true for the tokens that earn loss


def encode_turn(codec: Codec, prompt: Content, response: Response, is_finished: bool = True) -> Turn:
    """Encode a prompt and its response, which continues any prefill. One that was cut off gets no end token."""
    prompt, [response] = codec.exchange_as_read(prompt, [response])
    if prefill_of(prompt) is not None and isinstance(response, str):
        turn = Turn(codec.encode(prompt), codec.ids(response) + end_of_turn(codec))
    else:
        turn = _new_turn(codec, prompt, response)
    return turn if is_finished else Turn(turn.prompt, turn.response[:-1] or turn.response)


def _new_turn(codec: Codec, prompt: Content, response: Response) -> Turn:
    message, end = as_message(response), [id_ for id_ in [codec.tokenizer.eos_token_id] if id_ is not None]
    if isinstance(prompt, str):
        text = message["content"]
        if codec.is_rendered(prompt):  # its response may be written out too, with its end token
            end = end_of_turn(codec)
            text = text.rstrip().removesuffix(codec.spelled(end))
        return Turn(codec.encode(prompt) or [codec.start], codec.continuation(prompt, text) + end)

    before, whole = codec.render(prompt, True), codec.render([*prompt, message], False)
    if not whole.startswith(before):
        whole = before + _as_generated(codec, prompt[-1:], message)
    prompt_ids, ids = codec.ids(before), codec.ids(whole)
    ids = ids[len(prompt_ids) :] if ids[: len(prompt_ids)] == prompt_ids else codec.ids(whole[len(before) :])
    # Templates often put a line break after the end token, which a policy never gets to write.
    ends = [place for place, id_ in enumerate(ids) if id_ in codec.control_tokens]
    is_ended = ends and not codec.spelled(ids[ends[-1] + 1 :]).strip()
    return Turn(prompt_ids, ids[: ends[-1] + 1] if is_ended else ids + end)


def _as_generated(codec: Codec, last_turn: Messages, message: Message) -> str:
    """Return the answer as the model would write it, for a template that stores a dialogue differently.

    Mistral's moves the system message, so only the last turn is rendered here. DeepSeek-R1's opens the reasoning in
    its generation prompt, and cuts it from stored answers.
    """
    before, whole = codec.render(last_turn, True), codec.render([*last_turn, message], False)
    opening = before.rpartition(THINK)[0] if THINK in before else before
    answer = whole[len(commonprefix([opening, whole])) :]  # noqa: RUF071
    if not codec.opens_reasoning:
        return answer
    if END_THINK in answer:
        return answer.lstrip().removeprefix(THINK).lstrip()
    reasoning = message.get("reasoning_content") or message["content"].rpartition(END_THINK)[0]
    return f"{reasoning.lstrip().removeprefix(THINK).lstrip()}{END_THINK}{answer}"


def end_of_turn(codec: Codec) -> list[int]:
    """Return the token that ends an answer in the chat template. A base model may not know it as an end token."""
    return encode_turn(codec, PROBE, "Answer").response[-1:] if codec.tokenizer.chat_template else []


def encode_dialogue(codec: Codec, prompt: Content, response: Response) -> list[Demonstration]:
    """Return one row for the whole dialogue, or more where the template rewrites earlier turns."""
    turns = [] if isinstance(prompt, str) else [(prompt[:n], turn) for n, turn in enumerate(prompt) if n]
    earlier = [_new_turn(codec, before, turn) for before, turn in turns if turn["role"] == "assistant"]
    rows: list[Demonstration] = []
    for turn in [*earlier, _new_turn(codec, prompt, response)]:
        known = rows.pop().trained if rows and turn.prompt[: len(rows[-1].ids)] == rows[-1].ids else []
        trained = known + [False] * (len(turn.prompt) - len(known)) + [True] * len(turn.response)
        rows.append(Demonstration(turn.prompt + turn.response, trained))
    return rows


def is_partly_unrendered(codec: Codec, prompt: Content, responses: Sequence[Response] = ()) -> bool:
    """Return whether the chat template passes over tools, tool calls, reasoning or the system turn."""
    if isinstance(prompt, str) or not codec.tokenizer.chat_template:
        return False
    if at_risk := [turn["content"] for turn in prompt if turn["role"] == "system" or END_THINK in turn["content"]]:
        opened = codec.opened(prompt)
        if not all(text.rpartition(THINK)[2].partition(END_THINK)[0].strip() in opened for text in at_risk):
            return True
    calls = [*prompt[0].get("tools", ()), *(call for turn in prompt for call in turn.get("tool_calls", ()))]
    checks: list[tuple[list[Any], str, Response]] = [(calls, "", "")] if calls else []
    checks += [(r.get("tool_calls", []), r.get("reasoning_content", ""), r) for r in responses if isinstance(r, dict)]
    for named, reasoning, response in checks:
        text = codec.spelled([id_ for ids in encode_turn(codec, prompt, response) for id_ in ids])
        if not all(
            part in text for part in (reasoning.strip(), *(each.get("function", each)["name"] for each in named))
        ):
            return True
    return False


def marked(codec: Codec, row: Demonstration) -> str:
    """Return the row as the model reads it, with ⟦ and ⟧ around the tokens that earn loss."""
    runs = groupby(zip(row.ids, row.trained, strict=True), key=lambda pair: pair[1])
    pieces = ((codec.spelled([id_ for id_, _ in run]), trained) for trained, run in runs)
    return "".join(f"⟦{piece}⟧" if trained else piece for piece, trained in pieces)
