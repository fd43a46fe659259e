"""Hold prompts out by a stable hash, so that a prompt stays on its side as the data grows."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from trimtab.data.content import Content, Prompt, Response, as_message, fill_template
from trimtab.data.messages import as_turns

MIN_SIDE = 16  # distinct prompts


class Sides(NamedTuple):
    evaluation: Sequence[Prompt]
    gate: Sequence[Prompt]
    shared: bool  # true if there were too few, so that the two are the same


def prompt_id(prompt: Content) -> int:
    """63 bits that ignore letter case and spacing. Stored policies hold these, so they must never change."""
    parts = [prompt] if isinstance(prompt, str) else [f"{turn['role']} {turn['content']}" for turn in prompt]
    plain = json.dumps([" ".join(part.casefold().split()) for part in parts])
    return int.from_bytes(hashlib.sha256(plain.encode()).digest()[:8]) >> 1


def first_prompt(prompt: Content) -> Content:
    """Return what comes before a dialogue's first answer."""
    if isinstance(prompt, str):
        return prompt
    return prompt[: next((n for n, turn in enumerate(prompt) if n and turn["role"] == "assistant"), None)]


def split_key(prompt: Content, responses: Sequence[Response] = (), template: str = "{prompt}") -> int:
    """Return the number that decides a row's side. It is the same for every role, and for every turn of a dialogue.

    A plain prompt has the key of the user's turn that it would become. An empty one has nothing to give away, so its
    row goes by its responses.
    """
    if not prompt:
        return prompt_id(" ".join(sorted(as_message(response)["content"] for response in responses)))
    filled = fill_template(template, prompt)
    opening = first_prompt(as_turns(filled) if isinstance(filled, str) else filled)
    return prompt_id(opening[0]["content"] if len(opening) == 1 and not isinstance(opening, str) else opening)


def recorded_ids(prompt: Content) -> set[int]:
    """Return the ids under which a policy may have recorded that it was tuned on this prompt, or on its dialogue."""
    return {prompt_id(prompt), prompt_id(first_prompt(prompt)), split_key(prompt)}


def is_held_out(key: int, share: float) -> bool:
    return key < share * 2**63


def divide(held_out: Sequence[Prompt]) -> Sides:
    """Give half of the prompts to `evaluate` and half to the gate, so that choosing by one cannot flatter the other."""
    sides: tuple[list[Prompt], list[Prompt]] = [], []
    ids: tuple[set[int], set[int]] = set(), set()
    for prompt in held_out:
        key = split_key(prompt.content)
        sides[key % 2].append(prompt)  # `is_held_out` reads the high bits
        ids[key % 2].add(key)
    return Sides(*sides, shared=False) if min(map(len, ids)) >= MIN_SIDE else Sides(held_out, held_out, shared=True)


def opening(prompt: Content, response: str, words: int) -> Content:
    """What a text is held out by, and what a model is asked to continue in its place."""
    return prompt or " ".join(response.split()[:words])
