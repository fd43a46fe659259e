"""Decide where a response meets one of `generation.stop`.

A single character counts only at the end of a token, so `.` does not end a response at `.com`. That test runs on the
device. Any other string is looked for in the text of the latest tokens, however they fall.
"""

from functools import partial
from os.path import commonprefix

import torch
from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.models.policy import Policy


class StopStrings:
    def __init__(self, policy: Policy) -> None:
        self.codec, self.in_text = policy.codec, policy.stop_texts
        self.tokens = set(policy.stop_tokens)
        self.window = max((len(text.encode()) for text in self.in_text), default=0)  # a token holds at least a byte

    def completed_at(self, tokens: Tensor, columns: Tensor) -> Tensor:
        """Return whether the token at each row's column completes a stop string. `tokens` is [rows, longest]."""
        window = columns[:, None] + torch.arange(1 - self.window, 1, device=tokens.device)
        pairs = zip(tokens.gather(1, window.clamp(min=0)).tolist(), (columns + 1).tolist(), strict=True)
        return torch.tensor([self._completes_text(ids[-length:]) for ids, length in pairs], device=tokens.device)

    def stop_at_last(self, ids: list[int]) -> bool:
        """Return whether one response meets a stop of either kind at its last token."""
        return ids[-1] in self.tokens or (bool(self.in_text) and self._completes_text(ids))

    def text(self, prompt: Prompt, ids: list[int], finished: bool) -> str:
        """Return a response's text, which ends with its stop string if it has one."""
        decode = partial(self.codec.decode, prompt.content)
        return self._trimmed(decode(ids), decode(ids[:-1])) if finished and self.in_text else decode(ids)

    def _completes_text(self, ids: list[int]) -> bool:
        latest = ids[-self.window :]
        return self._count(latest) > self._count(latest[:-1])

    def _trimmed(self, text: str, before: str) -> str:
        """Cut what the last token holds beyond the stop string. `before` is the text without that token."""
        known = len(commonprefix([before, text]))  # noqa: RUF071
        starts = {stop: text.find(stop, max(0, known - len(stop) + 1)) for stop in self.in_text}
        return text[: min((start + len(stop) for stop, start in starts.items() if start >= 0), default=None)]

    def _count(self, ids: list[int]) -> int:
        text = self.codec.spelled(ids)
        return sum(text.count(stop) for stop in self.in_text)
