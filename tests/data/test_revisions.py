"""Data that release 0.1.0 misread gets new keys, and other data keeps its own."""

import pytest

from tests.data.files import saved
from tests.data.samples import assistant, user
from trimtab.data.revisions import was_misread
from trimtab.data.sources import Sources
from trimtab.store.hashing import digest, file_digest

PAIR = {"chosen": "x", "rejected": "y"}
DIALOGUES = {"chosen": [user("a"), assistant("x")], "rejected": [user("a"), assistant("y")]}


@pytest.mark.parametrize(
    "row",
    [
        {"system": "be", "question": "a"} | PAIR,
        {"instruction": "a", "history": [["b", "c"]]} | PAIR,
        {"instruction": "a", "context": "b"},
        {"messages": DIALOGUES["chosen"], "rejected_response": "y"},
        {"prompt": repr([user("a")])} | PAIR,
        {"prompt": [user("a"), assistant("First:")]},
        {side: f"\n\nHuman: a\n\nAssistant: {text}" for side, text in PAIR.items()},
        "prompt,points\na,1\nTotal,1\n",
    ],
)
def test_what_was_misread(tmp_path, row):
    name, content = ("a.csv", row) if isinstance(row, str) else ("a.jsonl", [{"prompt": "a"}, row])
    assert was_misread(saved(tmp_path, name, content))


def test_what_was_read_rightly(tmp_path):
    rows = [
        {"prompt": "a", "context": "b", "id": 1} | PAIR,
        {"instruction": "a", "input": "b"} | PAIR,
        {"prompt": "a", "messages": DIALOGUES["chosen"]} | DIALOGUES,
        {"messages": [user("a"), assistant("x")]},
        {"prompt": "a", "response": "x", "rating": 1},
        {"text": "a"},
        PAIR,
    ]
    assert not was_misread(saved(tmp_path, "a.jsonl", rows))


@pytest.mark.parametrize(("cells", "is_kept"), [({}, True), ({"system": "be"}, False)])
def test_only_misread_data_gets_another_digest(tmp_path, cells, is_kept):
    [file] = saved(tmp_path, "a.jsonl", [{"prompt": "a"} | PAIR | cells])
    first_release = digest([(".jsonl", file_digest(file.path))])
    assert (Sources(tmp_path, "").digest("data", str(file.path)) == first_release) == is_kept
