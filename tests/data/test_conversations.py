"""A conversation gives the same tokens and masks however it is written, and they are those of its chat template."""

import random
from itertools import groupby

import pytest

from tests.data.chat_families import FAMILIES, VERBATIM, codec_of
from tests.data.conversations import LAYOUTS, TOOLS, conversation, for_template, hugging_face
from tests.data.files import FORMATS, saved
from tests.store.test_hub import NAME, data_set, hub  # noqa: F401
from trimtab.data.records import Reader
from trimtab.data.rows import Row
from trimtab.data.sources import temporary_sources
from trimtab.data.turns import encode_dialogue

ASKED = {"role": "user", "content": "Well?"}


def encoded(codec, cells):
    return encode_dialogue(codec, *Reader({}).demonstration(Row("here", cells)))


def answers_in(rows):
    """Yield the tokens before each run that earns loss, and the run."""
    for row in rows:
        for trained, run in groupby(range(len(row.ids)), row.trained.__getitem__):
            if trained and (places := list(run)):
                yield row.ids[: places[0]], row.ids[places[0] : places[-1] + 1]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_learned_answer_has_the_templates_own_tokens_and_follows_its_generation_prompt(name):
    family, rng = FAMILIES[name], random.Random(name)
    codec = codec_of(family)
    tools = [{"type": "function", "function": tool} for tool in TOOLS]

    def applied(messages, opened=False):
        return codec.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=opened)["input_ids"]

    for exchanges in (1, 2, 3, 6):
        turns = conversation(rng, exchanges, family.has_tools, bool(family.reasoning))
        messages = for_template(turns, family.reasoning, family.text_arguments)
        places = [place for place, turn in enumerate(turns) if turn.role == "assistant" and turn.learned]
        rows = encoded(codec, hugging_face(turns))
        for place, (before, answer) in zip(places, answers_in(rows), strict=True):
            assert before == applied(messages[:place], True)
            stored = applied(messages[: place + 1])
            if stored[: len(before)] != before:  # the template rewrites what came before, so the answer is taken alone
                before, stored = applied([ASKED], True), applied([ASKED, messages[place]])
            stored += codec.ids(family.next_tags[bool(turns[place].call)])
            assert stored[: len(before + answer)] == before + answer
            assert codec.spelled(stored[len(before + answer) :]) in ("", "\n", "<|endoftext|>")
            assert answer[-1] in codec.control_tokens
        assert all(encoded(codec, layout(turns)) == rows for layout in rng.sample(LAYOUTS, 2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_container_gives_the_same_tokens_and_masks(tmp_path, data_set, layout):  # noqa: F811
    rng, codec, reader = random.Random(layout.__name__), codec_of(VERBATIM), Reader({})

    def read(files):
        return [encode_dialogue(codec, *reader.demonstration(row)) for row in reader.rows(files)]

    every = [conversation(rng, rng.randrange(1, 4)) for _ in range(8)]
    wanted, rows = [encoded(codec, hugging_face(turns)) for turns in every], list(map(layout, every))
    for name in ("lines.jsonl", "json-cells.csv", "table.parquet", "saved.arrow"):
        assert read(saved(tmp_path, name, FORMATS[name](rows))) == wanted, name
    data_set({"data/train.parquet": FORMATS["table.parquet"](rows)})
    with temporary_sources("") as sources:
        assert read(sources.data(NAME)) == wanted
