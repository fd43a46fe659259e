"""Damaged data and configs are read, or refused with a reason. TRIMTAB_FUZZ=50 makes the run 50 times as long."""

import copy
import gzip
import io
import os
import random
import zipfile
from collections import Counter

import pytest
import yaml

from tests.data.chat_families import FAMILIES, codec_of
from tests.data.conversations import LAYOUTS, conversation
from tests.data.files import FORMATS, json_lines, saved
from tests.data.samples import assistant, user, written
from tests.data.test_trajectories import ASKED, BAD, GOOD
from tests.data.test_trees import EXPORTS
from tests.data.test_turns import OPENAI, SHAREGPT
from tests.project import ROOT
from trimtab.config.reading import read_config
from trimtab.data.records import Reader
from trimtab.errors import InputError

SCALE = int(os.environ.get("TRIMTAB_FUZZ", "1"))
PAIRS = [rows for _, rows, _ in written("the soup", " good", " bad", 1)]
OTHERS = [
    [OPENAI | {"label": True}],
    [SHAREGPT],
    [{"prompt": [user("we"), assistant("So:")], "reward_model": {"ground_truth": 4}, "completion": "a", "label": 0}],
    [{"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "system": "f"}],
    [{"question": "a", "context": ["b"], "text": "c", "reward": 1}],
    [{"prompt": ASKED, "chosen": GOOD, "rejected": BAD, "completion": GOOD}],
    *([layout(conversation(random.Random(2), 2))] for layout in LAYOUTS),
    *EXPORTS.values(),
]
VALUES = [
    *(None, True, 0, -1, 2, 0.5, 10**400, 1e308, float("nan"), float("inf")),
    *(
        "",
        " ",
        "a",
        "\0",
        "\ud800",
        "[",
        "{'a': 1}",
        "[1, 2]",
        "[{'role': 'user', 'content': 1}]",
        "{1, 2}",
        "~nobody-/x",
    ),
    *("x" * 300, "\n\nHuman:\n\nAssistant:", "<think>", "</think>", "[b'a', 1j]", "[{1: 2}]"),
    *([], {}, [[]], [{}], [None], [1, 2], ["a"], [["a", "b"]], {"messages": []}, {"messages": 1}, {"function": 1}),
    *([user("a")], [assistant("a")], [assistant("a")] * 2, user("a")),
]
SPLICES = [
    b'"',
    b",",
    b"\n",
    b"\r",
    b"\0",
    b"[",
    b"{",
    b"\\",
    b"\xff",
    b"9" * 30,
    b"-",
    b": ",
    b"<",
    b"&a ",
    b"*a",
    b"<<: ",
]
SPLICES += [
    b"? ",
    b"!!set ",
    b"!!int ",
    b"!!bool ",
    b"!!timestamp ",
    b"!!binary ",
    b"!!omap ",
    b"!!map ",
    b"2020-13-45",
]


def with_odd_value(rng, value):
    """Replace or remove one thing, at any depth."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return copy.deepcopy(rng.choice(VALUES))
    value, place = copy.copy(value), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[place] = with_odd_value(rng, value[place])
    if rng.random() < 0.1:
        del value[place]
    return value


def with_odd_bytes(rng, content):
    for _ in range(rng.randrange(1, 4)):
        place, splice = rng.randrange(len(content) + 1), rng.choice([*SPLICES, *[rng.randbytes(1)] * 9, b""])
        content = content[:place] + splice + content[place + rng.choice([0, len(splice), len(splice), 9]) :]
    return content


def damaged(rng, name, content):
    """A checksum would catch most damage to a compressed file, so half of it is done before packing."""
    if name.endswith(".gz") and rng.random() < 0.5:
        return gzip.compress(with_odd_bytes(rng, gzip.decompress(content)))
    if name.endswith(".xlsx") and rng.random() < 0.5:
        source, packed = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
        victim = rng.choice([*source.namelist(), *["xl/worksheets/sheet1.xml"] * 9])
        with zipfile.ZipFile(packed, "w") as book:
            for part in source.namelist():
                book.writestr(part, with_odd_bytes(rng, source.read(part)) if part == victim else source.read(part))
        return packed.getvalue()
    return with_odd_bytes(rng, content)


def outcome(read, *arguments, **options):
    try:
        read(*arguments, **options)
    except InputError:
        return "refused"
    return "read"


def read_all(files):
    return list(Reader({}).preferences(files))


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_files(tmp_path, name):
    rng = random.Random(name)
    whole = [FORMATS[name](rows * 2) for rows in rng.sample(PAIRS, min(len(PAIRS), 4 * SCALE))]
    files = (saved(tmp_path, name, damaged(rng, name, rng.choice(whole))) for _ in range(40 * SCALE))
    assert Counter(outcome(read_all, each) for each in files)["refused"]


@pytest.mark.parametrize("key", ["preferences", "feedback", "demonstrations", "prompts", "texts"])
def test_odd_rows_are_tokenised_or_refused(prepare, plain_codec, chat_codec, tmp_path, key):
    rng, outcomes = random.Random(key), Counter()
    for _ in range(60 * SCALE):
        rows = rng.choice(PAIRS if rng.random() < (0.8 if key == "preferences" else 0.3) else OTHERS)
        content = json_lines([with_odd_value(rng, row) for row in rows])
        settings = {
            "codec": rng.choice([plain_codec, chat_codec, codec_of(rng.choice([*FAMILIES.values()]))]),
            "policy_data": rng.choice([None, "preferences"]),
            "as_chat": rng.choice(["template", True, False]),
            "max_length": rng.choice([4, 24, 96]),
        }
        outcomes[outcome(prepare, key, content, **settings)] += 1
    assert outcomes["read"] and outcomes["refused"]


def test_damaged_configs(tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "trimtab.yaml", Counter()
    texts = [each.read_text() for each in sorted(ROOT.glob("src/trimtab/starter/*/trimtab.yaml"))]
    for _ in range(20 * SCALE):
        values = yaml.safe_load(rng.choice(texts))
        for content in (
            with_odd_bytes(rng, yaml.dump(values).encode()),
            yaml.dump(with_odd_value(rng, values)).encode(),
        ):
            path.write_bytes(content)
            outcomes[outcome(read_config, path)] += 1
    assert outcomes["read"] and outcomes["refused"]
