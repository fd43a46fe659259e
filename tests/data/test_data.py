"""Files as people save them give the clean file's tokens, or a message that names the cause."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.conftest import PLANNED
from tests.project import pairs
from tests.tiny import PLAIN, sentence
from trimtab.config.data import Data
from trimtab.data.codec import Codec
from trimtab.data.comparisons import ComparisonWriter
from trimtab.data.records import Reader, clean_spacing
from trimtab.data.roles import OVERLAP
from trimtab.data.sources import DataFile, Sources
from trimtab.data.split import split_key
from trimtab.data.truncation import fit_comparison
from trimtab.errors import InputError

ROWS = [
    *pairs(6),
    {"prompt": "007", "chosen": " NA", "rejected": " null"},
    {"prompt": "true", "chosen": ' says "hi", twice;\nthen\tgoes', "rejected": " naïve 🍰"},
]
USER = [{"role": "user", "content": "Hi"}]
YES, NO = ([{"role": "assistant", "content": word}] for word in ("Yes", "No"))


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(delimiter=",", header=("prompt", "chosen", "rejected"), ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def preferences(name, content, tokenizer=None, **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [tuple(each) for _, each in Reader(columns, tokenizer).preferences([DataFile(name, tmp_path / name)])]

    return preferences


@pytest.fixture
def tokenised(tmp_path, models):
    def comparisons(rows, **settings):
        path = rows if not isinstance(rows, list) else tmp_path / "rows.jsonl"
        if isinstance(rows, list):
            path.write_text(lines(rows))
        sources, data = Sources(tmp_path, ""), Data(preferences=str(path), **PLANNED | settings)
        ComparisonWriter(data, sources, Reader(data.columns), Codec.load(models())).write([], tmp_path)
        return [
            pq.read_table(tmp_path / f"{side}.parquet").drop_columns(["prompt_id", "aliases"]).to_pylist()
            for side in ("train", "validation")
        ]

    return comparisons


SAVED_AS = {
    "lines.jsonl": lines(ROWS),
    "lines.json": lines(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "windows.jsonl": "\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n"),
    "packed.JSONL.gz": gzip.compress(lines(ROWS).encode()),
    "plain.csv": table(),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": "\ufeff" + table(";", ending="\r\n"),
    "header.csv": table(header=(" Prompt ", "CHOSEN", "Rejected")),
    "title.csv": "Pairs, week 3\n\n" + table() + ",,\n\n",
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_same_rows(read, name):
    assert read(name, SAVED_AS[name]) == [(row["prompt"], [row["chosen"], row["rejected"]], [1, 0]) for row in ROWS]


def test_parquet_and_renamed_columns(read):
    stored = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS).rename_columns(["Q", "j", "k"]), stored)
    assert read("a.parquet", stored.getvalue(), prompt="q", chosen="j", rejected="k") == read("a.jsonl", lines(ROWS))


def vote(side, **more):
    return {"result": [{"type": "pairwise", "value": {"selected": side}}], **more}


def parts(turns):
    return [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in turns]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": USER, "chosen": YES, "rejected": NO},
        {"prompt": USER, "chosen": "Yes", "rejected": "No"},
        {"chosen": USER + YES, "rejected": USER + NO},
        {"prompt": "Hi", "chosen": USER + YES, "rejected": USER + NO},
        {"chosen_messages": parts(USER + YES), "rejected_messages": parts(USER + NO)},
        {"input": {"messages": USER}, "preferred_output": YES, "non_preferred_output": NO},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_chat_layouts(read, row):
    assert read("a.jsonl", lines([row])) == [(USER, ["Yes", "No"], [1, 0])]


@pytest.mark.parametrize(
    ("row", "grades"),
    [
        ({"text_a": "x", "text_b": "y", "preferred_text": "text_b"}, [0, 1]),
        ({"Response A": "x", "Response B": "y", "Winner": "A"}, [1, 0]),
        ({"response_a": "x", "response_b": "y", "winner": "tie"}, [0, 0]),
        ({"responses": ["x", "y"], "best": 1}, [0, 1]),
        ({"sample0": "x", "sample1": "y", "best": "0"}, [1, 0]),
        ({"responses": ["x", "y"], "ratings": [2, 4.5]}, [2, 4.5]),
        ({"responses": ["x", "y"], "ranks": [2, 1]}, [-2, -1]),
        ({"responses": ["x", "y"], "ranking": [1, 0]}, [-1, 0]),
    ],
)
def test_ways_to_say_which_is_better(read, row, grades):
    assert read("a.jsonl", lines([{"prompt": "p"} | row])) == [("p", ["x", "y"], grades)]


def test_one_rated_response_a_row(read):
    found = read("a.csv", "prompt,response,rating\np,x,2\nq,z,1\np,y,5\n")
    assert found == [("p", ["x", "y"], [2, 5]), ("q", ["z"], [1])]


def test_label_studio_goes_by_most_votes(read):
    data = {"prompt": "p", "answer1": "x", "answer2": "y"}
    votes = [[vote("right"), vote("left"), vote("right")], [vote("left"), vote("right", was_cancelled=True)], []]
    found = read("export.json", json.dumps([{"id": 1, "data": data, "annotations": each} for each in votes]))
    assert [grades for _, _, grades in found] == [[0, 1], [1, 0], [0, 0]]


def test_token_ids_lose_only_their_padding(read, models):
    tokenizer = Codec.load(models()).tokenizer
    query, good, bad = (tokenizer.encode(text) for text in ("the soup", " good", " bad"))
    row = {"query": [*query, 999], "sample0": good, "sample1": [*bad, 999, 999], "best": 0}
    assert read("a.json", json.dumps([row]), tokenizer) == [("the soup", [" good", " bad"], [1, 0])]
    with pytest.raises(InputError, match="row 1: it holds token ids that the model does not have"):
        read("a.json", json.dumps([row | {"query": [5, 999, 5]}]), tokenizer)


def test_a_ranking_becomes_nested_comparisons_and_ties_share_first_place(tokenised):
    train, validation = tokenised([{"prompt": "we", "responses": [" a", " b", " c", " d"], "ratings": [3, 5, 1, 3]}])
    assert [(len(row["tails"]), row["best"]) for row in train + validation] == [(4, [1]), (3, [0, 2])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lines(ROWS[:2]) + '{"prompt": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", lines([{"prompt": "p", "good": "x"}]), "line 1: it has no chosen column, only prompt, good"),
        ("a.jsonl", lines([ROWS[0] | {"chosen": 7}]), "line 1: in chosen, 7 is neither text nor chat messages"),
        ("a.jsonl", lines([{"responses": ["x", "y"], "best": 2}]), "index, from 0 to 1"),
        ("a.jsonl", lines([{"responses": ["x", "y"], "ranking": [1, 2]}]), "call the column ranks"),
        ("a.jsonl", lines([{"responses": ["x", "y"], "ratings": [1, "high"]}]), "'high' is not a number"),
        ("a.jsonl", lines([{"text_a": "x", "text_b": "y", "winner": 1}]), "could be either response"),
        ("a.jsonl", lines([{"chosen": USER + YES, "rejected": NO + NO}]), "start with the same prompt"),
        ("a.jsonl", '{"chosen": ' + "[" * 100_000, "nested"),
        ("a.jsonl", lines([ROWS[0] | {"chosen": "x" * 5_000_000}]), "line 1 is past the limit"),
        ("a.csv", "prompt,chosen,rejected\np,x, y,z\n", "line 2 has 4 cells"),
        ("a.csv", 'prompt,chosen,rejected\np,"x,y\nq,x,y\n', "line 2: unexpected end of data"),
        ("a.csv", "p,x,y\n", "no header"),
        ("a.csv", table().encode("utf-16"), "not UTF-8"),
        ("a.parquet", "not Parquet", "not what its name says"),
        ("a.xlsx", "PK", "Save it again as .xlsx"),
        ("a.xls", "PK", "save it as one of"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_explained(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_prompt_stays_on_its_side_as_the_data_grows(tokenised):
    rows = pairs(600)
    (_, held_before), (train, held) = tokenised(rows[300:]), tokenised(rows)
    assert all(row in held for row in held_before) and 30 < len(held) < 90 and len(train) + len(held) == 600
    assert not {tuple(row["shared"]) for row in train} & {tuple(row["shared"]) for row in held}


def test_case_and_spacing_do_not_move_a_prompt_to_the_other_side():
    rng = random.Random(0)
    for prompt in (sentence(rng, PLAIN) for _ in range(100)):
        assert split_key(prompt) == split_key(f" {prompt.upper()}\n")


def test_a_question_has_one_split_key_as_text_as_a_turn_and_at_any_point_of_its_dialogue():
    rng = random.Random(0)
    for question in (sentence(rng, PLAIN) for _ in range(100)):
        turn = [{"role": "user", "content": question}]
        dialogue = [*turn, {"role": "assistant", "content": "So."}, {"role": "user", "content": sentence(rng, PLAIN)}]
        assert split_key(question) == split_key(turn) == split_key(dialogue) != split_key(f"{question} no")
        assert split_key(question) == split_key([{"role": "user", "content": f"Q: {question}"}], template="Q: {prompt}")
        assert split_key([{"role": "system", "content": "Be kind."}, *dialogue]) == split_key(f"Be kind.\n\n{question}")


def test_a_cut_fits_the_limit_and_keeps_a_pairs_first_difference(models):
    rng, codec = random.Random(0), Codec.load(models())
    for _ in range(300):
        shared, limit = [rng.randrange(2, 9) for _ in range(rng.randrange(40))], rng.randrange(4, 40)
        sequences = [[*shared, mark, *[9] * rng.randrange(40)] for mark in (10, 11)]
        fitted = fit_comparison(codec, sequences, limit)
        assert [tail[0] for tail in fitted.tails] == [10, 11]
        assert len(fitted.shared) + max(map(len, fitted.tails)) == min(limit, max(map(len, sequences)))
        assert fitted.truncated == (max(map(len, sequences)) > limit)


def test_validate_accounts_for_every_row(project):
    rows = pairs(20)
    rows += [rows[0], rows[1] | {"chosen": rows[1]["rejected"], "rejected": rows[1]["chosen"]}]
    rows += [rows[2] | {"rejected": rows[2]["chosen"]}, rows[3] | {"chosen": " "}, rows[4] | {"prompt": "it " * 90}]
    project.write("pairs.jsonl", rows)
    data = project.set(data__validation=project.write("dev.jsonl", [rows[5], *pairs(3, seed=9)])).validate()
    found, where = data["preferences"], f"{project.folder}/pairs.jsonl, line"
    dropped = {"identical or tied responses": 1, "empty response": 1, OVERLAP: 1}
    assert (found["rows"], found["dropped"]) == (22, dropped)
    assert found["places"] == {
        OVERLAP: [f"{where} 6"],
        "duplicates": [f"{where} 21"],
        "contradictions": [f"{where} 22"],
        "identical or tied responses": [f"{where} 23"],
        "empty response": [f"{where} 24"],
        "truncated": [f"{where} 25"],
    }
    assert (
        found["tokens"]["p50"] < 20 < 90 < found["tokens"]["p100"] and found["example"]["prompt"] == rows[0]["prompt"]
    )
    assert (data["validation"]["rows"], data["validation"]["overlap"]) == (4, 1)
    assert f"1 dropped for empty response: {where} 24" in project("validate").out
    project("run", "--set", "data.max_dropped_share=0.05").refused("too many of its 24 rows", "line 23")


def test_clean_spacing():
    assert clean_spacing("I did n't ( really ) like it , at .5 stars !") == "I didn't (really) like it, at .5 stars!"


def test_the_same_pairs_in_four_files_give_the_same_tokens(shared, tokenised):
    def sequences(sides):
        return sorted([row["shared"] + tail for tail in row["tails"]] for side in sides for row in side)

    names = ("same-explicit.jsonl", "same.csv", "same.parquet", "same-implicit.jsonl")
    explicit, as_csv, as_parquet, implicit = (tokenised(shared / "data/formats" / name) for name in names)
    assert explicit == as_csv == as_parquet and len(sequences(explicit)) == 200
    assert sequences(implicit) == sequences(explicit)


@pytest.mark.parametrize(
    ("name", "count", "columns"),
    [
        ("sharegpt.json", 20, {}),
        ("typed-parts.jsonl", 10, {}),
        ("openai-dpo.jsonl", 20, {}),
        ("prompt-repeated-in-messages.jsonl", 20, {}),
        ("stack-exchange.json", 25, {"chosen": "response_j", "rejected": "response_k"}),
        ("winner-column.csv", 1, {}),
    ],
)
def test_other_tools_files(shared, read, name, count, columns):
    found = read(name, (shared / "data/formats" / name).read_bytes(), **columns)
    assert len(found) == count
    for prompt, responses, grades in found:
        assert prompt and all(responses) and sorted(grades) == [0, 1]
        assert isinstance(prompt, str) or [turn["role"] for turn in prompt[-2:]] != ["user", "user"]


def test_text_with_stray_quotes_and_labels(shared):
    reader = Reader({})
    rows = list(reader.rows([DataFile("a.txt", shared / "data/formats/stray-quotes.txt")]))
    assert len(rows) == 1000 and sum(map(reader.reward, rows)) == 500
    assert not any("\t" in reader.exchange(row)[1] for row in rows)


def test_an_instruction_and_its_input_make_the_prompt(project):
    rows = [{"instruction": "Rate", "input": text, "chosen": " good", "rejected": " bad"} for text in ("the soup", "")]
    project.write("pairs.jsonl", rows)
    assert project.validate()["preferences"]["example"]["prompt"] == "Rate\nthe soup"


def test_a_prompt_under_an_unknown_name_is_not_lost_in_silence(project):
    project.write("pairs.jsonl", [{"context": "Rate it.", "chosen": "good", "rejected": "bad"}])
    assert "data.columns: {prompt: NAME}" in project("validate").err
    assert project.set(data__columns={"prompt": "context"}).validate()["preferences"]["no_prompt"] == 0
