"""Read, check, split and tokenise a config's prompts and texts."""

import json
import logging
from itertools import chain
from pathlib import Path

from trimtab.data.codec import Codec
from trimtab.data.content import as_text
from trimtab.data.roles import Roles, columns_json
from trimtab.data.rows import blaming
from trimtab.data.split import prompt_id
from trimtab.data.tally import Report, Tally
from trimtab.data.token_tables import PROMPTS, TEXTS, TableWriter
from trimtab.data.truncation import fit, leaving_room
from trimtab.data.unrendered import unrendered_fields
from trimtab.errors import InputError

log = logging.getLogger(__name__)


def write_prompts(roles: Roles, codec: Codec, max_new_tokens: int, folder: Path) -> Report:
    data, tally, sides = roles.data, Tally("data.prompts"), {False: set[int](), True: set[int]()}
    if data.prompts:
        tally.survey = roles.reader.survey(roles.own("prompts").files, "passed to the scorers")
    limit = codec.room_for_prompt(max_new_tokens, data.max_length)
    with TableWriter(folder / "prompts.parquet", PROMPTS) as table:
        for exchange, held in chain(roles.prompts(tally), roles.validation_prompts(tally)):
            row, prompt, *_ = exchange
            with blaming(row):
                ids = whole = codec.encode(prompt) or [codec.start]
                if len(whole) > limit:
                    ids = codec.prompt(prompt, limit).ids
                row.unrendered = unrendered_fields(codec.chat, prompt)
            columns, key = columns_json(roles.columns(exchange)), roles.key(exchange)
            known_by = {"prompt_id": key, "source": exchange.source_name}
            table.add(exchange.copies, prompt=json.dumps(prompt), ids=ids, held_out=held, columns=columns, **known_by)
            tally.keep(row, prompt, len(whole), ids != whole and "truncated")
            tally.rendered = tally.rendered or codec.spelled(ids)
            sides[held].add(prompt_id(prompt))
    report = tally.close(data.max_dropped_share)
    if data.validation and not sides[False]:
        raise InputError("Every prompt is in data.validation too, so none is left to tune on. Test on other prompts.")
    if not all(sides.values()):
        log.warning("There are too few prompts to hold any out, so evaluation samples the same ones afresh.")
    return {"prompts": report | {"held_out": len(sides[True]) if sides[False] else 0}}


def write_texts(roles: Roles, codec: Codec, with_rewards: bool, folder: Path) -> Report:
    data, part, held_count = roles.data, roles.own("texts"), 0
    tally, limit = Tally("data.texts", survey=roles.reader.survey(part.files)), min(data.max_length, codec.context - 1)
    with TableWriter(folder / "texts.parquet", TEXTS) as table:
        for exchange, held in roles.chosen(part, tally):
            row, prompt, [response], *_ = exchange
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
            table.add(
                exchange.copies,
                text=as_text(prompt, response),
                prompt=json.dumps(prompt),
                response=response,
                input_ids=context + tail,
                prompt_length=len(context),
                truncated=length > limit,
                opening_id=roles.key(exchange),
                held_out=held,
                reward=roles.reader_of(exchange.source).reward(row) if with_rewards else None,
            )
            tally.keep(row, {"prompt": prompt, "response": response}, length, length > limit and "truncated")
            held_count += held
    report = tally.close(data.max_dropped_share)
    if held_count == report["rows"] and data.role_of_prompts != "texts":
        raise InputError("data.texts: every text opens with a held-out prompt. Add texts to tune on.")
    return {"texts": report | {"held_out": held_count % report["rows"]}}  # if all are, all are tuned on
