"""Score with a Python function of the user's."""

import importlib
import importlib.util
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.config.locations import FunctionSource
from trimtab.data.content import fill_template
from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores, TextFunction
from trimtab.scorers.spec import Spec

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class FunctionSpec(Spec):
    function: FunctionSource

    def load(self, context: "Scorers") -> Scorer:
        function = import_function(self.function, context.sources.code(self.function))
        return users_function(function, self.function, context.template)

    def check(self, context: "Scorers") -> None:
        self.load(context)


def import_function(source: str, file: Path) -> TextFunction:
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


def users_function(function: TextFunction, name: str, template: str) -> Scorer:
    """Wrap a user's function, so that its errors and malformed results are explained."""

    def scorer(batch: Completions) -> Scores:
        try:
            returned = function([fill_template(template, prompt) for prompt in batch.prompts], list(batch.responses))
        except Exception as error:
            raise InputError(f"The scorer {name} raised {error!r}. Mend it; it must take any text.") from error
        return Scores(_numbers(returned, batch.responses, name))

    return scorer


def _numbers(returned: Any, responses: list[str], name: str) -> list[float]:
    try:
        scores = [float(score) for score in returned]
    except (TypeError, ValueError) as error:
        raise InputError(f"The scorer {name} must return a list of numbers: {error}.") from error
    if len(scores) != len(responses):
        raise InputError(
            f"The scorer {name} gave {len(scores)} scores for {len(responses)} responses. Return one each."
        )
    for score, response in zip(scores, responses, strict=True):
        if not math.isfinite(score):
            raise InputError(f"The scorer {name} gave {score} for {response!r}. Return finite numbers only.")
    return scores
