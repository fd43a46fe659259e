"""Call a user's function the way that it expects: as f(prompts, responses), or by keyword as TRL does."""

import inspect
import logging
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from inspect import Parameter
from typing import Any

from trimtab.data.content import as_message, fill_template
from trimtab.errors import InputError
from trimtab.scorers.base import Completions
from trimtab.scorers.checks import cells_of, columns_as_lists

log = logging.getLogger(__name__)

TRL_TEXTS = {"completions", "completion_ids"}
NOT_COLUMNS = {"prompts", "responses", *TRL_TEXTS, "trainer_state", "log_extra", "log_metric"}


class Caller:
    def __init__(self, function: Callable[..., Any], name: str, template: str) -> None:
        self.function, self.name, self.template = function, name, template
        parameters = _parameters(function)
        named = [each for each in parameters if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)]
        self.names = [each.name for each in named]
        self.required = {each.name for each in named if each.default is Parameter.empty}
        self.takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
        # TRL passes more than two keywords, so f(prompts, completions) was not written for it.
        written_for_trl = TRL_TEXTS.intersection(self.names if self.takes_any else self.names[:1])
        self.by_keyword = bool(written_for_trl) or not _takes_two(parameters)
        if self.by_keyword and not (self.takes_any or {"responses", *TRL_TEXTS}.intersection(self.names)):
            raise InputError(f"The scorer {name} must take (prompts, responses), or (completions, **kwargs) as in TRL.")

    @property
    def needed_columns(self) -> set[str]:
        return self.required - NOT_COLUMNS if self.by_keyword else set()

    @property
    def needs_tokens(self) -> bool:
        return self.by_keyword and "completion_ids" in self.required

    def bind(self, batch: Completions) -> Callable[[], Any]:
        """Return the call, ready to be made. It gets copies, so that nothing it changes reaches the run."""
        prompts = [deepcopy(fill_template(self.template, prompt)) for prompt in batch.prompts]
        if not self.by_keyword:
            return partial(self.function, prompts, list(batch.responses))
        if batch.ids is None and self.needs_tokens:
            raise InputError(f"The scorer {self.name} needs completion_ids, which text from a file does not have.")
        columns = columns_as_lists(batch) | {name: cells_of(batch, name, self.name) for name in self.needed_columns}
        keywords: dict[str, Any] = {name: list(map(deepcopy, cells)) for name, cells in columns.items()}
        keywords |= {
            "prompts": prompts,
            "completions": [
                response if isinstance(prompt, str) else [as_message(response)]
                for prompt, response in zip(prompts, batch.responses, strict=True)
            ],
            "completion_ids": deepcopy(batch.ids),
            "trainer_state": _TrainerState(),
            "log_extra": lambda *_, **__: _warn_once("What a scorer passes to log_extra is not recorded."),
            "log_metric": lambda *_, **__: _warn_once("log_metric draws no curve. Each part of a `sum` gets one."),
        }
        if "responses" in self.names:
            keywords["responses"] = list(batch.responses)
        return partial(self.function, **{key: keywords[key] for key in keywords if self.takes_any or key in self.names})


class _TrainerState:
    """TRL's, as at the start of training. Normalising, the cache and the gate all need a reward that stays the same."""

    def __getattr__(self, name: str) -> Any:
        from transformers import TrainerState

        value = getattr(TrainerState(epoch=0, max_steps=1, num_train_epochs=1), name)
        _warn_once("A scorer reads trainer_state, which always shows step 0 of 1: a reward cannot follow a schedule.")
        return value


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        # A decorator that takes *args passes them on, so the signature that counts is the one beneath it.
        own = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        passes_on = any(each.kind is Parameter.VAR_POSITIONAL for each in own)
        return list(inspect.signature(function).parameters.values()) if passes_on else own
    except ValueError:  # compiled code has no signature
        return [Parameter("args", Parameter.VAR_POSITIONAL)]


def _takes_two(parameters: list[Parameter]) -> bool:
    try:
        inspect.Signature(parameters).bind("prompts", "responses")
    except TypeError:
        return False
    return True
