"""Read, check, split and tokenise a config's prompts and texts."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.data.codec import Codec
from trimtab.data.content import as_text
from trimtab.data.repeats import Seen
from trimtab.data.roles import Exchange, Roles
from trimtab.data.rows import blaming
from trimtab.data.split import opening, prompt_id
from trimtab.data.tally import Report, Tally
from trimtab.data.token_tables import PROMPTS, TEXTS, TableWriter
from trimtab.data.truncation import fit, leaving_room
from trimtab.data.turns import is_partly_unrendered
from trimtab.errors import InputError

log = logging.getLogger(__name__)


def write_prompts(roles: Roles, codec: Codec, max_new_tokens: int, folder: Path) -> tuple[Report, set[int]]:
    """Also returns the ids of the held-out prompts."""
    data, tally, has_tuning = roles.data, Tally("data.prompts"), False
    if data.prompts:
        tally.survey = roles.reader.survey(roles.files("prompts"), "passed to the scorers")
    held_out: set[int] = set()
    limit = codec.room_for_prompt(max_new_tokens, data.max_length)
    with TableWriter(folder / "prompts.parquet", PROMPTS) as table:
        for (row, prompt, _), held in _split_prompts(roles, tally):
            with blaming(row):
                ids = whole = codec.encode(prompt) or [codec.start]
                if len(whole) > limit:
                    ids = codec.prompt(prompt, limit).ids
                unrendered = is_partly_unrendered(codec, prompt) and "unrendered"
            table.add(prompt=json.dumps(prompt), ids=ids, held_out=held, columns=columns_json(roles.columns(row)))
            tally.keep(row, prompt, len(whole), ids != whole and "truncated", unrendered)
            tally.rendered = tally.rendered or codec.spelled(ids)
            has_tuning |= not held
            if held:
                held_out.add(prompt_id(prompt))
    report = tally.close(data.max_dropped_share)
    if not (has_tuning and held_out):
        log.warning("There are too few prompts to hold any out, so evaluation samples the same ones afresh.")
        held_out.clear()
    return {"prompts": report | {"held_out": len(held_out)}}, held_out


def write_texts(roles: Roles, codec: Codec, held_out: set[int], with_rewards: bool, folder: Path) -> Report:
    data, files, held_count = roles.data, roles.files("texts"), 0
    tally, limit = Tally("data.texts", survey=roles.reader.survey(files)), min(data.max_length, codec.context - 1)
    with TableWriter(folder / "texts.parquet", TEXTS) as table:
        for row, prompt, [response] in roles.read("texts", tally):
            assert isinstance(response, str)
            with blaming(row):
                turns, [answer] = codec.exchange_as_read(prompt, [response])
                context, continuation = codec.encode(turns), codec.continuation(turns, answer)
                length = len(context) + len(continuation)
                if (shorter := leaving_room(codec, turns, length, limit)) != turns:
                    context = codec.encode(shorter)
            if not response.strip() or not continuation:
                tally.drop(row, "empty text")
                continue
            context, [tail], *_ = fit(codec, context, [continuation], limit, not isinstance(turns, str))
            opening_id = prompt_id(opening(prompt, response, data.opening_words))
            held = opening_id in held_out
            table.add(
                text=as_text(prompt, response),
                prompt=json.dumps(prompt),
                response=response,
                input_ids=context + tail,
                prompt_length=len(context),
                truncated=length > limit,
                opening_id=opening_id,
                held_out=held,
                reward=roles.reader.reward(row) if with_rewards else None,
            )
            tally.keep(row, {"prompt": prompt, "response": response}, length, length > limit and "truncated")
            held_count += held
    report = tally.close(data.max_dropped_share)
    if held_count == report["rows"]:
        raise InputError("data.texts: every text opens with a held-out prompt. Add texts to tune on.")
    return {"texts": report | {"held_out": held_count}}


def _split_prompts(roles: Roles, tally: Tally) -> Iterator[tuple[Exchange, bool]]:
    """A validation file's own prompts are the held-out ones, where it has any. Otherwise the split key decides."""
    own = []
    if roles.data.validation and roles.data.role_of_prompts in ("preferences", "feedback"):
        seen = Seen()
        for each in roles.prompts():
            seen.add(prompt_id(each.prompt))
        own = [(each, True) for each in roles.prompts_of("validation") if prompt_id(each.prompt) not in seen]
    yield from ((each, not own and roles.is_held_out(each)) for each in roles.prompts(tally))
    yield from own


def columns_json(columns: dict[str, Any]) -> str:
    return json.dumps(columns, default=str)  # Parquet's dates and decimals become text
