"""Hold prompts out by a stable hash, so that a prompt stays on its side as the data grows."""

import hashlib
import json

from trimtab.data.content import Content


def prompt_id(prompt: Content) -> int:
    """63 bits that ignore letter case and spacing. Stored policies hold these, so they must never change."""
    parts = [prompt] if isinstance(prompt, str) else [f"{turn['role']} {turn['content']}" for turn in prompt]
    plain = json.dumps([" ".join(part.casefold().split()) for part in parts])
    return int.from_bytes(hashlib.sha256(plain.encode()).digest()[:8]) >> 1


def is_held_out(prompt: Content, share: float) -> bool:
    return prompt_id(prompt) < share * 2**63


def opening(prompt: Content, response: str, words: int) -> Content:
    """What a text is held out by, and what a model is asked to continue in its place."""
    return prompt or " ".join(response.split()[:words])
