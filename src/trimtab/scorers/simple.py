"""Scorers that need no model."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from trimtab.errors import InputError
from trimtab.methods.scoring import Scorer
from trimtab.models.settings import Content
from trimtab.models.text import fill_template


def contains(phrases: Sequence[str]) -> Scorer:
    """1 if the response holds any of the phrases, in any letter case."""
    wanted = [phrase.casefold() for phrase in phrases]
    return lambda _, responses: [float(any(p in text.casefold() for p in wanted)) for text in responses]


def import_function(source: str, file: Path) -> Scorer:
    """`source` is file.py:name or module:name."""
    where, _, name = source.rpartition(":")
    try:
        if where.endswith(".py"):
            spec = importlib.util.spec_from_file_location(f"_scorer_{file.stem}", file)
            assert spec and spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            sys.path.append(str(file.parent))  # for the files beside it
            # From the source itself: cached bytecode goes by the file's size and time, not its content.
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        else:
            module = importlib.import_module(where)
    except Exception as error:
        raise InputError(f"{where} failed to import: {error!r}. Mend it.") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{where} has no function {name}. Define {name}(prompts, responses) there.")
    return function


def users_function(function: Scorer, name: str, template: str) -> Scorer:
    def scorer(prompts: list[Content], responses: list[str]) -> Sequence[float]:
        try:
            return function([fill_template(template, prompt) for prompt in prompts], list(responses))
        except Exception as error:
            raise InputError(f"The scorer {name} raised {error!r}. Mend it; it must take any text.") from error

    return checked(scorer, name)


def checked(scorer: Scorer, name: str) -> Scorer:
    """Insist on one finite number a response."""

    def checking(prompts: list[Content], responses: list[str]) -> Sequence[float]:
        returned = scorer(prompts, responses)
        try:
            scores = torch.tensor([float(score) for score in returned], dtype=torch.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"The scorer {name} must return a list of numbers: {error}.") from error
        if len(scores) != len(responses):
            raise InputError(
                f"The scorer {name} gave {len(scores)} scores for {len(responses)} responses. Return one each."
            )
        for row in (~scores.isfinite()).nonzero().flatten().tolist():
            raise InputError(
                f"The scorer {name} gave {scores[row]} for {responses[row]!r}. Return finite numbers only."
            )
        return scores.tolist()

    return checking
