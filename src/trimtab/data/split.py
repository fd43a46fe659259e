"""One split for every role and stage. A hash of a row's conversation decides its side, however the data grows.

held out       a third for `evaluate`, which sweeps are ranked by, and the rest for the gate
not held out   a tenth for the checks that choose a checkpoint, and the rest for training
"""

import hashlib
import json
from collections.abc import Iterable, Sequence

from trimtab.data.content import Content, Response, as_message, role_of
from trimtab.data.messages import as_turns

FEWEST_CHECKED, MOST_CHECKED = 4, 256  # conversations


def prompt_id(prompt: Content) -> int:
    """63 bits that ignore letter case and spacing. Stored policies hold these, so they must never change."""
    parts = [prompt] if isinstance(prompt, str) else [f"{turn['role']} {turn['content']}" for turn in prompt]
    plain = json.dumps([" ".join(part.casefold().split()) for part in parts])
    return int.from_bytes(hashlib.sha256(plain.encode()).digest()[:8]) >> 1


def first_prompt(prompt: Content) -> Content:
    """Return what comes before a dialogue's first answer."""
    if isinstance(prompt, str):
        return prompt
    return prompt[: next((n for n, turn in enumerate(prompt) if n and role_of(turn) == "assistant"), None)]


def split_key(prompt: Content, responses: Sequence[Response] = (), template: str = "{prompt}") -> int:
    """Return the id of a row's conversation: that of its text before the first answer, in any layout or template.

    An empty prompt has nothing to give away, so its row goes by its responses.
    """
    if not prompt:
        return prompt_id(" ".join(sorted(as_message(response)["content"] for response in responses)))
    return prompt_id(first_words(prompt, template))


def first_words(prompt: Content, template: str) -> str:
    """Return a conversation's text before its first answer, as the user wrote it."""
    turns = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt[: len(first_prompt(prompt))]]
    # A plain text may be the transcript of a dialogue, even where it has been read as one turn.
    dialogues = (as_turns(_without_template(text, template)) for text in turns)
    return " ".join(turn["content"] for each in dialogues for turn in each[: len(first_prompt(each))])


def _without_template(text: str, template: str) -> str:
    """Some layouts have `data.prompt_template` filled in as they are read. The text may start like it, too."""
    before, *_, after = (part.strip() for part in template.split("{prompt}"))
    while (bare := text.strip().removeprefix(before).removesuffix(after)) != text:
        text = bare
    return text


def is_held_out(key: int, share: float) -> bool:
    return key < share * 2**63


def is_for_gate(key: int) -> bool:
    """Return whether a held-out conversation is the gate's. The others are those of `evaluate`."""
    return key % 3 > 0


def set_aside(keys: Iterable[int]) -> set[int]:
    """Return those of the training side's conversations that only the checks may use, or none if there are too few."""
    distinct = set(keys)
    chosen = sorted(key for key in distinct if key % 10 == 0)[:MOST_CHECKED]
    return set(chosen) if FEWEST_CHECKED <= len(chosen) < len(distinct) else set()


def opening(prompt: Content, response: str, words: int) -> Content:
    """What a text is held out by, and what a model is asked to continue in its place."""
    return prompt or " ".join(response.split()[:words])
