"""Hold prompts out by a stable hash, so that a prompt stays on its side as the data grows."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from trimtab.data.content import Content, Prompt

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


def is_held_out(prompt: Content, share: float) -> bool:
    return prompt_id(prompt) < share * 2**63


def divide(held_out: Sequence[Prompt]) -> Sides:
    """Give half of the prompts to `evaluate` and half to the gate, so that choosing by one cannot flatter the other."""
    sides: tuple[list[Prompt], list[Prompt]] = [], []
    ids: tuple[set[int], set[int]] = set(), set()
    for prompt in held_out:
        id_ = prompt_id(prompt.content)
        sides[id_ % 2].append(prompt)  # `is_held_out` reads the high bits
        ids[id_ % 2].add(id_)
    return Sides(*sides, shared=False) if min(map(len, ids)) >= MIN_SIDE else Sides(held_out, held_out, shared=True)


def opening(prompt: Content, response: str, words: int) -> Content:
    """What a text is held out by, and what a model is asked to continue in its place."""
    return prompt or " ".join(response.split()[:words])
