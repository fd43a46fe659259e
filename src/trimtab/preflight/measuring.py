"""Measure a config's models and data for the plan. It counts every row, and tokenises a sample."""

import heapq
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from trimtab.config.schema import Config
from trimtab.data.codec import Codec
from trimtab.data.content import Content, Response
from trimtab.data.demonstrations import first_prompt
from trimtab.data.records import Reader
from trimtab.data.rows import Row, blaming
from trimtab.data.sources import Sources
from trimtab.data.split import prompt_id
from trimtab.data.turns import encode_turn
from trimtab.models.families import check_policy, check_reward_backbone, reward_class
from trimtab.models.loading import load_skeleton
from trimtab.models.roles import original_model
from trimtab.preflight.facts import DataFacts, Facts

SAMPLE = 1024  # rows of each role
MOST_PROMPTS = 2**17  # no setting depends on whether there are more
OUTLIER = 4  # times the 99th percentile of length
# "The food was" + " cold." goes on in mid-sentence. "Name a colour." + " Red" does not.
_MID_SENTENCE, _GOES_ON = re.compile(r"[\w,]\Z"), re.compile(r"\s+[^\W\d]|[,.;'\u2019]")


class Exchange(NamedTuple):
    row: Row
    prompt: Content
    responses: Sequence[Response] = ()


def measure(config: Config, sources: Sources, prompts: Iterable[Exchange] = ()) -> Facts:
    """`prompts` stand in for `data.prompts`, where they are in no file."""
    model = sources.model(config.model, weights=False)
    check_policy(model, config.model)
    parameters = backbone_parameters = load_skeleton(model).num_parameters()
    if config.trains_reward and config.reward.model:
        backbone = sources.model(config.backbone, weights=False)
        check_reward_backbone(backbone, config.backbone)
        backbone_parameters = load_skeleton(backbone, reward_class(backbone)).num_parameters()

    codec = Codec.of(original_model(config.model, config.data, sources, weights=False), config.data)
    codec = replace(codec, as_chat=config.data.as_chat is not False)  # the longer reading, if the plan is to choose
    roles = {"prompts": prompts} | dict(_exchanges(config, sources, codec))
    data = {role: facts for role, exchanges in roles.items() if (facts := _measure_role(exchanges, codec))}
    return Facts(parameters, backbone_parameters, codec.context, bool(codec.tokenizer.chat_template), data)


def _exchanges(config: Config, sources: Sources, codec: Codec) -> Iterator[tuple[str, Iterable[Exchange]]]:
    """Yield each role's rows. The other columns of `data.prompts` are for the scorers, so they are no responses."""
    data, reader = config.data, Reader.of(config.data, codec.tokenizer)
    for role, read in (("demonstrations", reader.demonstration), ("texts", reader.exchange)):
        if source := getattr(data, role):
            yield role, _each_row(reader.rows(sources.data(source)), read)
    for role in ("preferences", "feedback", "validation"):
        if source := getattr(data, role):
            graded = (reader.feedback if data.feedback else reader.preferences)(sources.data(source))
            yield role, (Exchange(row, each.prompt, each.responses) for row, each in graded)
    if data.prompts:
        yield "prompts", (Exchange(row, reader.prompt(row)) for row in reader.rows(sources.data(data.prompts)))


def _each_row(rows: Iterable[Row], read: Callable[[Row], tuple[Content, Response]]) -> Iterator[Exchange]:
    for row in rows:
        prompt, response = read(row)
        yield Exchange(row, prompt, [response])


def _measure_role(exchanges: Iterable[Exchange], codec: Codec) -> DataFacts | None:
    rows, prompts = 0, set[int]()

    def ranked() -> Iterator[tuple[int, int, Exchange]]:
        """The sample is chosen by a hash of the content, so that it barely changes when rows are added."""
        nonlocal rows
        for rows, each in enumerate(exchanges, start=1):
            if len(prompts) < MOST_PROMPTS:
                prompts.add(prompt_id(first_prompt(each.prompt) or str(each.responses)))
            yield zlib.crc32(ascii(each[1:]).encode()), rows, each

    sample = [each for _, _, each in sorted(heapq.nsmallest(SAMPLE, ranked()), key=lambda entry: entry[1])]
    if not sample:
        return None  # the stage that reads it will say that it is empty
    prompt_tokens, response_tokens = zip(*(_tokens(each, codec) for each in sample), strict=True)
    plain = [_continues(each) for each in sample if isinstance(each.prompt, str) and each.responses]
    return DataFacts(
        rows=rows,
        prompts=len(prompts),
        prompt_tokens=_longest_but_outliers(prompt_tokens),
        row_tokens=_longest_but_outliers(list(map(sum, zip(prompt_tokens, response_tokens, strict=True)))),
        response_tokens=_percentile(response_tokens, 95),
        continuations=sum(plain),
        answers=len(plain) - sum(plain),
    )


def _tokens(exchange: Exchange, codec: Codec) -> tuple[int, int]:
    """Return the length of the prompt, and of its longest response."""
    with blaming(exchange.row):
        if not exchange.responses:
            return len(codec.prompt(exchange.prompt).ids), 0
        turn = encode_turn(codec, exchange.prompt, max(exchange.responses, key=lambda each: len(str(each))))
    return len(turn.prompt), len(turn.response)


def _continues(exchange: Exchange) -> bool:
    """Return whether a plain row is one running text, and not a request with its answer."""
    if not exchange.prompt:
        return True
    goes_on = any(
        isinstance(each, str) and _GOES_ON.match(each) and not each[1:2].isupper() for each in exchange.responses
    )
    return goes_on and bool(_MID_SENTENCE.search(str(exchange.prompt)))


def _percentile(lengths: Sequence[int], share: int) -> int:
    return sorted(lengths)[len(lengths) * share // 100]


def _longest_but_outliers(lengths: Sequence[int]) -> int:
    return min(max(lengths), OUTLIER * _percentile(lengths, 99))
