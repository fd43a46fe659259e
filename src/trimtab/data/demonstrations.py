"""Read, check, split and tokenise the demonstrations that `sft` learns from."""

import logging
from pathlib import Path
from typing import Any

from trimtab.config.data import Data
from trimtab.data.codec import Codec
from trimtab.data.content import Content, is_empty, is_learned, turns_of
from trimtab.data.records import Reader
from trimtab.data.roles import Part, Roles
from trimtab.data.rows import blaming
from trimtab.data.sources import Sources
from trimtab.data.tally import Report, Tally
from trimtab.data.token_tables import DEMONSTRATIONS, Split, TableWriter
from trimtab.data.truncation import fit, leaving_room
from trimtab.data.turns import NOT_LEARNED, Demonstration, check_thinking, dialogue_rows, marked
from trimtab.data.unrendered import unrendered_fields

log = logging.getLogger(__name__)


def write_demonstrations(data: Data, sources: Sources, codec: Codec, folder: Path) -> Report:
    """Write train.parquet and validation.parquet."""
    roles = Roles(data, sources, Reader.of(data, codec.tokenizer))
    with (
        TableWriter(folder / "train.parquet", DEMONSTRATIONS) as train,
        TableWriter(folder / "validation.parquet", DEMONSTRATIONS) as validation,
    ):
        report = {part.name: _write(roles, part, codec, train, validation) for part in roles.parts("demonstrations")}
    if not (train.count and validation.count) and not data.validation and (train.count or not sources.start):
        log.warning("There are too few demonstrations to hold any out, so the loss is that on the training data.")
        report["demonstrations"]["held_out"] = 0
    return report


def _write(roles: Roles, part: Part, codec: Codec, train: TableWriter, validation: TableWriter) -> dict[str, Any]:
    tally, held_count = Tally(f"data.{part.name}", survey=roles.reader.survey(part.files)), 0
    for exchange, held in roles.chosen(part, tally):
        row, prompt, [response], *_ = exchange
        if is_empty(response) and is_learned(turns_of(response)[-1]):
            tally.drop(row, "empty response")
            continue
        with blaming(row):
            turns, [answer] = codec.exchange_as_read(prompt, [response])
            check_thinking(codec, turns, [answer])
            row.unrendered = unrendered_fields(codec.chat, turns, [answer])
            rows = dialogue_rows(codec, turns, answer, min(roles.data.max_length, codec.context))
            whole = [each for _, each in rows]
            fitted = [_fit(codec, each, lead, roles.data.max_length) for lead, each in rows]
        if not rows:
            tally.drop(row, NOT_LEARNED)
            continue
        held_count += held
        known_by = {"prompt_id": roles.key(exchange), "source": exchange.source_name}
        for each in fitted:
            (validation if held else train).add(exchange.copies, **each._asdict(), **known_by)
        cut = fitted != whole and "truncated"
        tally.keep(row, {"prompt": prompt, "response": response}, max(len(each.ids) for each in whole), cut)
        tally.rendered = tally.rendered or marked(codec, fitted[-1])
    return tally.close(roles.data.max_dropped_share, may_be_empty=bool(roles.sources.start)) | {"held_out": held_count}


def _fit(codec: Codec, row: Demonstration, lead: Content, limit: int) -> Demonstration:
    """Cut a row to the limit. It loses the start of the `lead` to its first answer, and its own end."""
    if len(row.ids) <= min(limit, codec.context):
        return row
    first, is_chat = row.trained.index(True), not isinstance(lead, str)
    before = row.ids[:first]
    if is_chat and codec.encode(lead) == before:
        before = codec.encode(leaving_room(codec, lead, len(row.ids), limit))
    kept, [rest], *_ = fit(codec, before, [row.ids[first:]], limit, is_chat)
    return Demonstration(kept + rest, [False] * len(kept) + row.trained[first : first + len(rest)])


def read_demonstrations(data: Data, sources: Sources, codec: Codec, for_checks: bool = False) -> Split:
    folder = sources.scratch / "demonstrations"
    folder.mkdir(exist_ok=True)
    write_demonstrations(data, sources, codec, folder)
    return Split.read(folder, for_checks, is_nightly=bool(sources.start))
