"""Read, check, split and tokenise the demonstrations that `sft` learns from."""

import logging
from collections.abc import Iterator
from pathlib import Path

from trimtab.config.data import Data
from trimtab.data.codec import Codec
from trimtab.data.content import Content, Messages, Response
from trimtab.data.messages import checked_text, with_tools
from trimtab.data.records import Reader, split_dialogues
from trimtab.data.sources import DataFile, Sources
from trimtab.data.split import is_held_out, prompt_id
from trimtab.data.tables import Row, blaming
from trimtab.data.tally import Report, Tally
from trimtab.data.token_tables import DEMONSTRATIONS, TableWriter
from trimtab.data.truncation import fit
from trimtab.data.turns import Demonstration, encode_dialogue, is_partly_unrendered, marked

log = logging.getLogger(__name__)

DIALOGUE_COLUMNS = ("messages", "conversations")


def read_demonstrations(reader: Reader, files: list[DataFile], codec: Codec) -> Iterator[tuple[Row, Content, Response]]:
    return ((row, *demonstration(reader, row, bool(codec.tokenizer.chat_template))) for row in reader.rows(files))


def demonstration(reader: Reader, row: Row, as_chat: bool) -> tuple[Content, Response]:
    """Return all that comes before the last assistant turn, and that turn. With `as_chat`, Alpaca rows become turns."""
    is_renamed = reader.renamed.keys() & {"prompt", "response", "text"}
    dialogue = next((cell for name in DIALOGUE_COLUMNS if isinstance(cell := row.plain.get(name), list)), None)
    turns = "" if is_renamed else reader.content(row, dialogue)
    if isinstance(turns, list) and (turns[-1]["role"] == "assistant" or not reader.has(row, "response")):
        prompt, response = _until_last_answer(row, turns)  # other columns beside a whole dialogue only repeat it
    elif "instruction" in row.plain and "output" in row.plain and not is_renamed:
        prompt, response = _alpaca(reader, row, as_chat)
    else:
        if isinstance(reader.get(row, "prompt"), str) and "text" not in reader.renamed:
            reader.need(row, "response")  # a `text` column beside a prompt could be its answer, or repeat it
        prompt, response = reader.turn(row)
    return _with_system(row, prompt, as_chat), response


def _with_system(row: Row, prompt: Content, as_chat: bool) -> Content:
    if not (system := row.plain.get("system")):
        return prompt
    if not as_chat:
        raise row.error("its system column needs a chat template. Set data.chat_template.")
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if any(turn["role"] == "system" for turn in turns):
        return turns
    rest = [{key: turn[key] for key in turn if key != "tools"} for turn in turns]
    return with_tools(row, [{"role": "system", "content": checked_text(row, str(system))}, *rest])


def _alpaca(reader: Reader, row: Row, as_chat: bool) -> tuple[Content, Response]:
    prompt, output = str(reader.given_prompt(row) or ""), checked_text(row, str(row.plain["output"] or ""))
    if as_chat:
        return [*_history(row), {"role": "user", "content": prompt}], output
    if row.plain.get("history"):
        raise row.error("its history column needs a chat template. Set data.chat_template.")
    return prompt, f"\n{output}"


def _until_last_answer(row: Row, turns: Messages) -> tuple[Content, Response]:
    answers = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
    if not answers or not answers[-1]:
        return turns, ""  # it is dropped, and counted
    prompt, [response] = split_dialogues(row, None, [turns[: answers[-1] + 1]])
    return prompt, response


def _history(row: Row) -> Messages:
    """Alpaca's `history` column holds the earlier turns as pairs of question and answer."""
    pairs = row.plain.get("history") or []
    if not all(isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in pairs):
        raise row.error('its history must be a list of pairs: [["question", "answer"]].')
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def first_prompt(prompt: Content) -> Content:
    """Return what comes before a dialogue's first answer. A dialogue is held out by this, and evaluated on it."""
    if isinstance(prompt, str):
        return prompt
    return prompt[: next((n for n, turn in enumerate(prompt) if n and turn["role"] == "assistant"), None)]


def write_demonstrations(data: Data, sources: Sources, codec: Codec, folder: Path) -> Report:
    """Write train.parquet and validation.parquet."""
    tally, held_count = Tally("data.demonstrations"), 0
    reader, files = Reader(data.columns, codec.tokenizer), sources.data(str(data.demonstrations))
    with (
        TableWriter(folder / "train.parquet", DEMONSTRATIONS) as train,
        TableWriter(folder / "validation.parquet", DEMONSTRATIONS) as validation,
    ):
        for row, prompt, response in read_demonstrations(reader, files, codec):
            if not str(response).strip():
                tally.drop(row, "empty response")
                continue
            with blaming(row):
                whole = encode_dialogue(codec, prompt, response)
                unrendered = is_partly_unrendered(codec, prompt, [response]) and "unrendered"
            fitted = [_fit(codec, each, data.max_length) for each in whole]
            held = is_held_out(first_prompt(prompt) or str(response), data.validation_share)
            held_count += held
            for each in fitted:
                (validation if held else train).add(**each._asdict(), prompt_id=prompt_id(first_prompt(prompt)))
            lacks_prompt = not prompt and (reader.has(row, "response") or reader.has(row, "prompt"))
            remarks = (fitted != whole and "truncated", unrendered, lacks_prompt and "no_prompt")
            tally.keep(row, {"prompt": prompt, "response": response}, max(len(each.ids) for each in whole), *remarks)
            tally.rendered = tally.rendered or marked(codec, fitted[-1])
    report = tally.close(data.max_dropped_share)
    if not (train.count and validation.count):
        log.warning("There are too few demonstrations to hold any out, so the loss is that on the training data.")
    return {"demonstrations": report | {"held_out": held_count if train.count else 0}}


def _fit(codec: Codec, row: Demonstration, limit: int) -> Demonstration:
    first = row.trained.index(True)
    prompt, [rest], _ = fit(codec, row.ids[:first], [row.ids[first:]], limit)
    return Demonstration(prompt + rest, [False] * len(prompt) + row.trained[first : first + len(rest)])
