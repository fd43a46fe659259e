"""Measure a config's models and data for the plan. It counts every row, and tokenises a sample."""

import heapq
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from trimtab.config.schema import Config
from trimtab.data.codec import Codec
from trimtab.data.records import Reader
from trimtab.data.roles import Exchange, Roles
from trimtab.data.rows import blaming
from trimtab.data.sources import Sources
from trimtab.data.split import split_key
from trimtab.data.turns import encode_turn
from trimtab.errors import TransientError
from trimtab.models.families import check_policy, check_reward_backbone, reward_class
from trimtab.models.loading import load_skeleton
from trimtab.models.roles import original_codec
from trimtab.preflight.plan import DataFacts, Facts, plan_data
from trimtab.rollouts.environment import Environment

SAMPLE = 1024  # rows of each role
MOST_PROMPTS = 2**17  # no setting depends on whether there are more
OUTLIER = 4  # times the 99th percentile of length
# "The food was" + " cold." goes on in mid-sentence. "Name a colour." + " Red" does not.
_MID_SENTENCE, _GOES_ON = re.compile(r"[\w,]\Z"), re.compile(r"\s+[^\W\d]|[,.;'\u2019]")


def measure(config: Config, sources: Sources, prompts: Iterable[Exchange] = ()) -> Facts:
    """`prompts` stand in for `data.prompts`, where they are in no file."""
    model = sources.model(config.model, weights=False)
    check_policy(model, config.model)
    parameters = backbone_parameters = load_skeleton(model).num_parameters()
    if config.trains_reward and config.reward.model:
        backbone = sources.model(config.backbone, weights=False)
        check_reward_backbone(backbone, config.backbone)
        backbone_parameters = load_skeleton(backbone, reward_class(backbone)).num_parameters()

    codec = original_codec(config, sources)
    codec = replace(codec, as_chat=config.data.as_chat is not False)  # the longer reading, if the plan is to choose
    roles = Roles(config.data, sources, Reader.of(config.data, codec.tokenizer))
    rows = {"prompts": prompts} | {role: roles.read(roles.own(role)) for role in config.data.roles}
    data = {role: found for role, exchanges in rows.items() if (found := _measure_role(exchanges, codec))}
    is_chat, tool_tokens = bool(codec.tokenizer.chat_template), 0
    if config.environment and is_chat:
        with suppress(TransientError) if config.platform else nullcontext():  # only the cluster may reach a server
            tool_tokens = Environment.of(config.environment, sources).tool_tokens(codec)
    starts_reward_anew = bool(sources.start and not sources.start.reward)
    facts = Facts(parameters, backbone_parameters, codec.context, is_chat, data, tool_tokens, starts_reward_anew)
    planned = plan_data(config, facts).config.data  # it says which rows are held out
    roles = Roles(planned, sources, Reader.of(planned, codec.tokenizer))
    return replace(facts, data={role: _with_selection(each, role, roles) for role, each in data.items()})


def _with_selection(facts: DataFacts, role: str, roles: Roles) -> DataFacts:
    ledger, sources = roles.sources.ledger, roles.data.sources_of(role)
    if not (ledger or any(source.weight != 1 for source in sources)):
        return facts
    rows = roles.identified(roles.own(role)) if ledger and ledger.aside else ()
    aside = Counter(why for each in rows if ledger and (why := ledger.aside.get(each.id)))
    selection = roles.selection(role)
    return replace(facts, chosen_rows=selection.rows, new_rows=selection.new, set_aside=dict(aside))


def _measure_role(exchanges: Iterable[Exchange], codec: Codec) -> DataFacts | None:
    rows, prompts = 0, set[int]()

    def ranked() -> Iterator[tuple[int, int, Exchange]]:
        """The sample is chosen by a hash of the content, so that it barely changes when rows are added."""
        nonlocal rows
        for rows, each in enumerate(exchanges, start=1):
            if len(prompts) < MOST_PROMPTS:
                prompts.add(split_key(each.prompt, each.responses))
            yield zlib.crc32(ascii(each[1:3]).encode()), rows, each

    sample = [each for _, _, each in sorted(heapq.nsmallest(SAMPLE, ranked()), key=lambda entry: entry[1])]
    if not sample:
        return None  # the stage that reads it will say that it is empty
    prompt_tokens, response_tokens = zip(*(_tokens(each, codec) for each in sample), strict=True)
    row_tokens = list(map(sum, zip(prompt_tokens, response_tokens, strict=True)))
    plain = [_continues(each) for each in sample if isinstance(each.prompt, str) and each.responses]
    return DataFacts(
        rows=rows,
        prompts=len(prompts),
        prompt_tokens=_longest_but_outliers(prompt_tokens),
        row_tokens=_longest_but_outliers(row_tokens),
        response_tokens=_percentile(response_tokens, 95),
        median_row=_percentile(row_tokens, 50),
        median_response=_percentile(response_tokens, 50),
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
