"""Tell whether a model is broken, whatever its score. A scorer can be fooled by nonsense, so this comes first.

No threshold is absolute. A model fails a check if it is clearly worse than another model, and than the data's own
responses too. So a task whose answers are one word, or never end, passes.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.data.codec import Codec
from trimtab.data.content import Content, Prompt, as_text, without_reasoning
from trimtab.data.episodes import said
from trimtab.data.examples import Example
from trimtab.data.turns import encode_turn
from trimtab.evaluation.intervals import MIN_PROMPTS, clustered_mean
from trimtab.evaluation.likelihood import text_loss
from trimtab.models.policy import Policy
from trimtab.sampling.sampler import AT_LENGTH_LIMIT, Samples

if TYPE_CHECKING:  # the training core runs without pydantic
    from trimtab.config.schema import Config

Readings = dict[str, Tensor]  # by a check's name, one number for each response or example; lower is healthier

RISE, GREEDY_RISE = 0.25, 0.5  # that a share may rise by; greedy decoding makes even sound models loop
NEIGHBOURS = 8  # that each response is compared with
KNOWS, GUESSES = 0.8, 0.95  # shares of the loss of blind guessing
FEW_WORDS = 4

FAULTS = {
    "unfinished": "It does not end its answers",
    "repetitive": "It repeats itself",
    "empty": "Its answers are empty",
    "alike": "It gives different prompts the same answer",
    "text_loss": "It cannot predict good text",
}
MEASURES = {
    "unfinished": "the share of responses that run to the length limit",
    "repetitive": "the share of responses that loop",
    "empty": "the share of empty responses",
    "alike": "the overlap between responses",
    "text_loss": "the loss on held-out text, in bits per byte,",
}
REMEDY = (
    "Lower the learning rate if tuning broke it, and check `model` and the data if it never was sound. "
    "If the task calls for this, name the check in evaluate.skip_health."
)

# Text with no spaces is cut into syllables where they repeat, and otherwise into pieces of twelve letters.
_WORD = re.compile(r"([^\W\d]{1,6}?)(?=\1\1)|\w{1,12}|\S")


class Sign(NamedTuple):
    """The result of one check."""

    name: str
    value: float
    others: float  # the best of the other models' values
    fault: str | None  # in words


def symptoms(prompts: Sequence[Content], texts: Sequence[str], cut_off: Sequence[bool]) -> Readings:
    words = list(map(_words, texts))
    readings = {
        "unfinished": cut_off,
        "repetitive": list(map(_loops, words)),
        "empty": [not without_reasoning(text).strip() for text in texts],
        "alike": _overlaps([repr(prompt or row) for row, prompt in enumerate(prompts)], words),
        "words": list(map(len, words)),
    }
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in readings.items()}


@dataclass(frozen=True)
class Health:
    """The checks on some prompts and examples. Every model that is compared must answer the same `prompts`."""

    prompts: Sequence[Prompt]
    examples: Sequence[Example]  # good responses from the data, which no model was tuned on
    codec: Codec
    generation: Generation
    max_length: int
    skip: Collection[str] = ()
    imitates: bool = False  # whether it was taught to write like the data, and so is held to that alone too
    error: float = 0.01  # the chance that noise alone carries a model that is at a limit past it

    @classmethod
    def of(cls, config: "Config", codec: Codec, prompts: Sequence[Prompt], examples: Sequence[Example]) -> Self:
        """Return the checks for a run's final model."""
        data, skip = config.data, config.evaluate.skip_health
        return cls(prompts, examples, codec, config.generation, data.max_length, skip, bool(data.demonstrations))

    def readings(self, policy: Policy, samples: Samples, greedy: Samples | None = None) -> Readings:
        readings = _symptoms_of(samples)
        if greedy:
            readings |= {f"greedy/{name}": values for name, values in _symptoms_of(greedy).items()}
        if self.texts:
            rows, guessing = text_loss(policy, self.texts, self.max_length)
            readings |= {"text_loss": rows, "guessing": rows.new_tensor([guessing])}
        return readings

    def signs(self, ours: Readings, others: Mapping[str, Readings]) -> list[Sign]:
        """Check a model against the others, which are named as a verdict names them."""
        names = [*FAULTS, "greedy/unfinished", "greedy/repetitive", "greedy/empty"]

        def sign(name: str) -> Sign:
            value, *theirs = (each[name].mean().item() for each in (ours, *others.values()))
            return Sign(name, value, min(theirs), next(self._faults(name, ours, others), None))

        return [sign(name) for name in names if name in ours and name.removeprefix("greedy/") not in self.skip]

    @cached_property
    def texts(self) -> Sequence[Example]:
        """What a model must still predict. If the data has no responses, its prompts are the only good text."""
        written = dict.fromkeys(as_text(prompt.content, "").strip() for prompt in self.prompts)
        return self.examples or [Example("", text, key) for key, text in enumerate(written) if text]

    @cached_property
    def norms(self) -> dict[str, float]:
        """The readings that a model would get if it wrote the data's responses."""
        if not self.examples:
            return {}
        prompts, limit = [each.prompt for each in self.examples], self.generation.max_new_tokens
        written = [encode_turn(self.codec, each.prompt, each.response).response for each in self.examples]
        texts = [self.codec.decode(prompt, ids[:limit]) for prompt, ids in zip(prompts, written, strict=True)]
        readings = symptoms(prompts, texts, [len(ids) > limit for ids in written])
        return {name: values.mean().item() for name, values in readings.items()}

    def _faults(self, name: str, ours: Readings, others: Mapping[str, Readings]) -> Iterator[str]:
        check, values = name.removeprefix("greedy/"), ours[name]
        how = " under greedy decoding" * (check != name)
        found = f"{FAULTS[check]}{how} (`{check}`): {MEASURES[check]} is {values.mean():.2f}, against"
        if check == "text_loss":
            yield from (f"{found} {against}." for against in self._better_predictors(ours, others))
            return
        limit, norm = self._limit(name), self.norms.get(check)
        if norm is not None and not self._exceeds(name, values, limit(norm)):
            return
        data = "" if norm is None else f"{norm:.2f} for the data's own"
        for model, theirs in others.items():
            level = theirs[name].mean().item()
            if self._exceeds(name, values - theirs[name], limit(level) - level):
                yield f"{found} {level:.2f} for {model}{data and ' and '}{data}."
        if self.imitates and norm is not None and check == name and self._exceeds(name, values, limit(limit(norm))):
            yield f"{found} {data}."

    def _limit(self, name: str) -> Callable[[float], float]:
        """Return the function from a sound level to the highest that passes."""
        if name == "alike":  # without the data's responses, the task may be one of yes or no
            return lambda level: level + (1 - level) * (0.5 if self.examples else 0.9)
        return lambda level: level + (GREEDY_RISE if name.startswith("greedy/") else RISE)

    def _better_predictors(self, ours: Readings, others: Mapping[str, Readings]) -> Iterator[str]:
        values, guessing = ours["text_loss"], float(ours["guessing"])
        is_guessing = self._exceeds("text_loss", values, GUESSES * guessing)
        for model, theirs in others.items():
            level, blind = theirs["text_loss"].mean().item(), float(theirs["guessing"])
            if self.examples:
                is_worse = self._exceeds("text_loss", values - theirs["text_loss"], (blind - level) / 4)
            else:  # nothing keeps up a model's skill at writing prompts, and an answer of a word or two needs none
                is_worse = is_guessing and ours["words"].mean().item() >= FEW_WORDS
            if is_worse and level < KNOWS * blind:
                yield f"{level:.2f} for {model}"
        if is_guessing and self.examples:
            yield f"{guessing:.2f} for blind guessing"

    def _exceeds(self, name: str, values: Tensor, limit: float) -> bool:
        """Return whether the mean is above the limit, beyond noise. Responses to one prompt are correlated."""
        if name == "alike" and not self.examples:  # its limit is so near 1 that noise would hide a fixed answer
            return len(values) > 1 and values.mean().item() > limit + 1e-9
        is_sampled = name in FAULTS and name != "text_loss"
        groups = self._groups if is_sampled and self._groups.max() >= MIN_PROMPTS else torch.arange(len(values))
        return len(values) > 1 and clustered_mean(values.cpu(), groups, self.error).low > limit + 1e-9

    @cached_property
    def _groups(self) -> Tensor:
        numbers: dict[str, int] = {}
        return torch.tensor([numbers.setdefault(repr(each.content), len(numbers)) for each in self.prompts])


def faults_in(signs: Sequence[Sign]) -> list[str]:
    """Return each check's fault. One under greedy decoding is left out if sampling has shown it already."""
    faults: dict[str, str] = {}
    for sign in signs:
        if sign.fault:
            faults.setdefault(sign.name.removeprefix("greedy/"), sign.fault)
    return list(faults.values())


def _symptoms_of(samples: Samples) -> Readings:
    prompts, cut_off = [each.content for each in samples.prompts], [each in AT_LENGTH_LIMIT for each in samples.endings]
    if not (episodes := list(filter(None, samples.episodes))):
        return symptoms(prompts, samples.texts, cut_off)
    # An agent may rightly make one call many times, and say nothing else. So only a loop within a turn counts.
    readings = symptoms(prompts, ["\n".join(map(said, each.turns)) for each in episodes], cut_off)
    own = ([said(turn) for turn in each.turns if turn["role"] == "assistant"] for each in episodes)
    found = [(any(_loops(_words(text)) for text in texts), not "".join(texts).strip()) for texts in own]
    return readings | dict(zip(("repetitive", "empty"), torch.tensor(found, dtype=torch.float64).T, strict=True))


def _words(text: str) -> list[str]:
    return [word[0] for word in _WORD.finditer(text.casefold())]


def _loops(words: list[str]) -> bool:
    """Return whether at least half of a text's runs of three words have come before."""
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return bool(runs) and len(set(runs)) <= len(runs) / 2


def _overlaps(prompts: list[str], words: list[list[str]]) -> list[float]:
    """Return each response's Jaccard index, in word pairs, with some responses to other prompts.

    The empty prompt has no one right answer, so the caller makes it another prompt each time.
    """
    if len(set(prompts)) < MIN_PROMPTS:
        return [0.0] * len(prompts)
    pairs, count = [set(pairwise(["", *each, ""])) for each in words], len(words)
    offsets = range(1, count, max(1, count // NEIGHBOURS))

    def overlap(row: int) -> float:
        others = [other for offset in offsets if prompts[other := (row + offset) % count] != prompts[row]]
        return fmean([len(pairs[row] & pairs[other]) / len(pairs[row] | pairs[other]) for other in others] or [0])

    return list(map(overlap, range(count)))
