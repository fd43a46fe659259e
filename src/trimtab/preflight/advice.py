"""Warn of settings with which a run would work, and still waste a night."""

import logging
import math
from collections.abc import Iterator
from itertools import islice
from statistics import median_high

from trimtab.config.core import Training
from trimtab.config.schema import Config
from trimtab.data.codec import Codec
from trimtab.data.content import Content, Response, as_message
from trimtab.data.preparation import Preparation
from trimtab.data.tally import Report
from trimtab.stages.catalog import stages_of
from trimtab.training.warmup import warn_of_long_warmup

log = logging.getLogger(__name__)

ROWS = 256  # the first so many of each kind of data are measured


def warn_of_short_limits(config: Config, preparation: Preparation) -> None:
    """A limit is too short if it cuts most rows."""
    codec, max_new_tokens = preparation.codec, config.generation.max_new_tokens
    for role, source in _exchanges(config, preparation).items():
        if not (rows := list(islice(source, ROWS))):
            continue
        responses = [_tokens(codec, response) for _, response in rows]
        totals = [len(codec.encode(prompt)) + tokens for (prompt, _), tokens in zip(rows, responses, strict=True)]
        _warn_if_short("generation.max_new_tokens", max_new_tokens, f"responses in data.{role}", responses, codec)
        _warn_if_short("data.max_length", config.data.max_length, f"rows of data.{role}", totals, codec)


def warn_of_long_warmups(config: Config, report: Report) -> None:
    """Training that goes by epochs is covered only where the report gives its rows."""

    def check(section: str, settings: Training, role: str) -> None:
        if hasattr(settings, "steps"):
            warn_of_long_warmup(settings, settings.steps, f"{section}.warmup_steps")
        elif rows := _training_rows(config, report, role):
            steps = math.ceil(getattr(settings, "epochs", 1) * rows / getattr(settings, "batch_size", 1))
            warn_of_long_warmup(settings, steps, f"{section}.warmup_steps")

    stages = stages_of(config)
    if "sft" in stages:
        check("sft", config.sft, "demonstrations")
    if "train-reward" in stages:
        check("reward", config.reward, "preferences")
    if "tune-policy" in stages:
        check("policy", config.policy, config.policy.learns_from)


def _training_rows(config: Config, report: Report, role: str) -> int:
    if role == "preferences" and config.label:
        return config.label.comparisons
    return report[role]["rows"] - report[role]["held_out"] if role in report else 0


def _exchanges(config: Config, preparation: Preparation) -> dict[str, Iterator[tuple[Content, Response]]]:
    """Return each kind of data as prompts with responses. Those of `data.prompts` have empty ones."""
    data, reader, files = config.data, preparation.reader, preparation.sources.data
    found: dict[str, Iterator[tuple[Content, Response]]] = {}
    if data.demonstrations:
        found["demonstrations"] = map(reader.demonstration, reader.rows(files(data.demonstrations)))
    for role, read in (("preferences", reader.preferences), ("feedback", reader.feedback)):
        if source := getattr(data, role):
            found[role] = ((each.prompt, response) for _, each in read(files(source)) for response in each.responses)
    if data.texts and config.learns_from_texts:
        found["texts"] = map(reader.exchange, reader.rows(files(data.texts)))
    if data.prompts:
        found["prompts"] = ((prompt, "") for _, prompt in preparation.prompts())
    return found


def _tokens(codec: Codec, response: Response) -> int:
    message = as_message(response)
    return len(codec.ids(f"{message.get('reasoning_content') or ''}{message['content']}"))


def _warn_if_short(key: str, limit: int, what: str, lengths: list[int], codec: Codec) -> None:
    if limit < median_high(lengths) and limit < codec.context:
        log.warning(
            "%s is %d, but %.0f %% of the first %d %s are longer, and the median is %d "
            "tokens. Raise it, or most text is cut off. %d would fit nine in ten.",
            key,
            limit,
            100 * sum(length > limit for length in lengths) / len(lengths),
            len(lengths),
            what,
            median_high(lengths),
            sorted(lengths)[len(lengths) * 9 // 10],
        )
