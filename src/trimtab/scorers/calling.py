"""Call a user's function the way that it expects: as f(prompts, responses), or by keyword as TRL or verl does."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from functools import cache
from inspect import Parameter
from itertools import islice
from typing import Any, NamedTuple

from trimtab.data.content import as_message, fill_template
from trimtab.errors import InputError
from trimtab.scorers import verl
from trimtab.scorers.base import MAX_SCORE, Completions, Scorer, Scores, cells_of, columns_as_lists, quoted
from trimtab.user_code import UserCode

log = logging.getLogger(__name__)

TRL_TEXTS = {"completions", "completion_ids"}
VERL_TEXTS = {"solution_str", "solution_strs"}
NOT_COLUMNS = {"prompts", "responses", *TRL_TEXTS, "environments", "trainer_state", "log_extra", "log_metric"}

_LOOP = asyncio.Runner()  # one for all function objects, so that they can share an async client


class Needs(NamedTuple):
    columns: set[str]
    tokens: bool


class Caller:
    def __init__(self, function: Callable[..., Any], name: str, template: str) -> None:
        self.function, self.name, self.template = function, name, template
        parameters = _parameters(function)
        named = [each for each in parameters if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)]
        self.names = [each.name for each in named]
        self.takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
        # TRL passes more than two keywords, so f(prompts, completions) was not written for it.
        written_for_trl = TRL_TEXTS.intersection(self.names if self.takes_any else self.names[:1])
        self.is_for_verl = bool(VERL_TEXTS.intersection(self.names))
        self.by_keyword = bool(written_for_trl) or self.is_for_verl or not _takes_two(parameters)
        if self.by_keyword and not (self.takes_any or {"responses", *TRL_TEXTS, *VERL_TEXTS}.intersection(self.names)):
            raise InputError(
                f"The scorer {name} must take (prompts, responses), (completions, **kwargs) as in TRL, "
                "or (data_source, solution_str, ground_truth, extra_info) as in verl."
            )
        self.required = {each.name for each in named if self.by_keyword and each.default is Parameter.empty}
        columns = set() if self.is_for_verl else self.required - NOT_COLUMNS
        self.needs = Needs(columns, "completion_ids" in self.required)

    def score(self, batch: Completions) -> Scores | Coroutine[Any, Any, Scores]:
        """The function gets copies, so that nothing it changes reaches the run or another response."""
        prompts = [deepcopy(fill_template(self.template, prompt)) for prompt in batch.prompts]
        if self.is_for_verl:
            returned = self._as_verl(batch)
        elif self.by_keyword:
            returned = self._call(self._keywords(batch, prompts))
        else:
            returned = self.function(prompts, list(batch.responses))

        async def later() -> Scores:
            return self._checked(await returned, batch.responses)

        return later() if inspect.isawaitable(returned) else self._checked(returned, batch.responses)

    def _call(self, keywords: dict[str, Any]) -> Any:
        return self.function(**{key: value for key, value in keywords.items() if self.takes_any or key in self.names})

    def _as_verl(self, batch: Completions) -> Any:
        """Call it once for each response or, if it takes `solution_strs`, once for all."""
        calls = verl.keywords_for_each(batch, self.name, bool({"ground_truth", "ground_truths"} & self.required))
        if "solution_strs" in self.names:
            return self._call({f"{name}s": [call[name] for call in calls] for name in verl.KEYWORDS})
        returned = list(map(self._call, calls))

        async def together() -> list[Any]:
            return await asyncio.gather(*returned)

        return together() if any(map(inspect.isawaitable, returned)) else returned

    def _keywords(self, batch: Completions, prompts: list[Any]) -> dict[str, Any]:
        if batch.ids is None and self.needs.tokens:
            raise InputError(f"The scorer {self.name} needs completion_ids, which text from a file does not have.")
        columns = columns_as_lists(batch) | {name: cells_of(batch, name, self.name) for name in self.needs.columns}
        keywords: dict[str, Any] = {name: list(map(deepcopy, cells)) for name, cells in columns.items()}
        keywords |= {
            "prompts": prompts,
            "completions": [
                response if isinstance(prompt, str) else [as_message(response)]
                for prompt, response in zip(prompts, batch.responses, strict=True)
            ],
            "completion_ids": batch.ids and list(map(list, batch.ids)),
            "trainer_state": _TrainerState(),
            "log_extra": lambda *_, **__: _warn_once("What a scorer passes to log_extra is not recorded."),
            "log_metric": lambda *_, **__: _warn_once("log_metric draws no curve. Each part of a `sum` gets one."),
        }
        if episodes := batch.episodes:
            keywords["prompts"] = [deepcopy(each.prompt) for each in episodes]
            keywords["completions"] = [deepcopy(each.turns) for each in episodes]
        if episodes and (self.takes_any or "environments" in self.names) and any(each.instance for each in episodes):
            keywords["environments"] = [each.instance and each.instance.restored() for each in episodes]
        elif "environments" in self.required:
            raise InputError(f"The scorer {self.name} needs `environments`. Set environment.factory.")
        if "responses" in self.names:
            keywords["responses"] = list(batch.responses)
        return keywords

    def _checked(self, returned: Any, responses: list[str]) -> Scores:
        if not isinstance(returned, Iterable) or isinstance(returned, Mapping | Set | str | bytes):
            raise InputError(f"The scorer {self.name} must return a list of numbers, but gave {quoted(returned)}.")
        scores = list(islice(returned, len(responses) + 1) if isinstance(returned, Iterator) else returned)
        if len(scores) != len(responses):
            raise InputError(
                f"The scorer {self.name} gave {len(scores)} scores for {len(responses)} responses. Return one each."
            )
        return Scores(list(map(self._number, scores, responses)))

    def _number(self, score: Any, response: str) -> float:
        if self.is_for_verl and isinstance(score, Mapping) and "score" in score:
            if others := ", ".join(str(key) for key in score if key != "score"):
                _warn_once(
                    f"Only the `score` of {self.name} is recorded, not {others}. Each part of a `sum` gets a curve."
                )
            score = score["score"]
        if score is None:
            return math.nan
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            number = float(score)
            if abs(number) <= MAX_SCORE or (math.isnan(number) and self.by_keyword):  # TRL reads NaN as None
                return number
        raise InputError(
            f"The scorer {self.name} gave {quoted(score)} for {quoted(response)}. "
            f"Return finite numbers only, within ±{MAX_SCORE:g}, or None where it does not apply."
        )


def users_function(function: Callable[..., Any], name: str, template: str) -> Scorer:
    """Return a scorer that calls a function object in this process."""
    caller = Caller(function, name, template)

    def score(batch: Completions) -> Scores:
        if isinstance(scores := caller.score(batch), Scores):
            return scores
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a loop running already
            return thread.submit(_LOOP.run, scores).result()

    return score


class Reference(NamedTuple):
    """Where a function is. A worker imports it when one of these methods is first called there."""

    code: UserCode
    template: str

    def needs(self) -> Needs:
        return self._caller().needs

    def score(self, batch: Completions) -> Scores | Coroutine[Any, Any, Scores]:
        return self._caller().score(batch)

    def _caller(self) -> Caller:
        if not callable(function := self.code.load()):
            raise InputError(f"{self.code.source} is no function. Name one that takes (prompts, responses).")
        return Caller(function, self.code.source, self.template)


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
