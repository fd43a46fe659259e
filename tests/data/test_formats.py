"""Workbooks, spreadsheets' habits, folders, and files that are damaged."""

import bz2
import gzip
import json
import lzma
from datetime import datetime

import pytest

from tests.data.files import json_lines, saved, workbook
from trimtab.config.locations import path_or_hub_id
from trimtab.data.folders import data_files
from trimtab.data.formats import json_text
from trimtab.data.records import Reader
from trimtab.data.sources import Sources
from trimtab.errors import InputError

HEADER, PAIR = ["prompt", "chosen", "rejected"], {"prompt": "p", "chosen": "x", "rejected": "y"}
PACKED = gzip.compress(json_lines([PAIR | {"id": n * n} for n in range(500)]))


def cells(folder, name, content):
    return [row.cells for row in Reader({}).rows(saved(folder, name, content))]


def test_a_workbooks_cells_are_read_as_text_from_the_sheet_that_holds_the_data(tmp_path):
    table = [["Week 3"], [], [None, *HEADER], [None, "007", 42, datetime(2024, 5, 6)], [], [None, "a_x000D_\nb", 1.5]]
    assert cells(tmp_path, "a.xlsx", workbook({"Notes": [["prompt", "what the user asked"]], "Rows": table})) == [
        {"prompt": "007", "chosen": "42", "rejected": "2024-05-06"},
        {"prompt": "a\r\nb", "chosen": "1.5", "rejected": ""},
    ]


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    table = [["prompt", "response"], ["p", "x"], [None, "y"], [None, "z"]]
    assert [row["prompt"] for row in cells(tmp_path, "a.xlsx", workbook({"Rows": table}, ["A2:A3"]))] == ["p", "p", ""]


def test_a_comma_is_the_decimal_mark_where_semicolons_part_the_cells(prepare):
    rated = "prompt;response;rating\nwe; a;4,5\nwe; b;4,25\n"
    assert prepare("preferences", rated, "a.csv")["example"]["grades"] == [4.5, 4.25]


def test_totals_and_units_are_not_prompts(prepare):
    report = prepare("prompts", "prompt,points\n,pts\nwe,2\nTotal recall,1\nTotal,3\n", "a.csv")
    assert [json.loads(row["prompt"]) for row in report["table"]] == ["we", "Total recall"]
    assert report["dropped"] == {"being a row of units": 1, "being a totals row": 1}


def test_no_column_of_a_csv_file_is_lost_to_its_name(tmp_path):
    assert cells(tmp_path, "a.csv", ",prompt,note,note\n0,p,x,y\n") == [
        {"column 1": "0", "prompt": "p", "note": "x", "note (column 4)": "y"}
    ]


def test_a_space_after_every_separator_belongs_to_the_separator(tmp_path):
    assert cells(tmp_path, "a.csv", 'prompt, chosen, rejected\np, "x, z", y\n') == [PAIR | {"chosen": "x, z"}]


def test_an_array_is_read_through_a_window(tmp_path, monkeypatch):
    monkeypatch.setattr(json_text, "MAX_ROW_CHARACTERS", 40)
    rows = [{"prompt": "]," * (n % 9), "n": n} for n in range(200)]
    text = "[" + ("," + "\n" * 100).join(map(json.dumps, rows)) + " " * 99 + "]"
    assert cells(tmp_path, "a.json", text) == rows
    with pytest.raises(InputError, match="line 15001: not valid JSON"):
        cells(tmp_path, "a.json", text.replace('"n": 150', '"n": ?'))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", PACKED[:200] + bytes(50) + PACKED[250:], "a.jsonl.gz is damaged"),
        ("a.jsonl.gz", PACKED[:-9], "a.jsonl.gz is damaged"),
        ("a.jsonl.bz2", PACKED, "a.jsonl.bz2 is damaged"),
        ("a.jsonl.xz", PACKED, "a.jsonl.xz is damaged"),
        ("a.jsonl.xz", lzma.compress(b"\n" * 2**26, preset=0), "unpacks to more than 100 times"),
        ("a.jsonl", '{"id": ' + "7" * 5000 + "}", "line 1: it holds a number of more than 4,300 digits"),
        ("a.json", '[{"id": ' + "7" * 5000 + "}]", "row 1: it holds a number of more than 4,300 digits"),
        ("a.jsonl", [{"responses": ["x", "y"], "scores": [1, 10**400]}], "line 1: in scores, 1000"),
        ("a.jsonl", [PAIR, PAIR | {"rejected": True}], "line 2: in rejected, True is neither"),
        ("a.jsonl", '{"chosen": "x", "chosen": "y"}', "line 1: it has the key 'chosen' twice"),
        ("a.jsonl", [PAIR | {"Chosen": "z"}], "two columns are called chosen"),
        ("a.json", json.dumps([PAIR])[:-1], "not valid JSON"),
        ("a.json", json.dumps([PAIR]) * 2, "Extra data"),
        ("a.csv", "prompt,chosen,rejected\np,#NAME?,y\n", "line 2: it holds #NAME"),
        ("a.csv", "prompt;chosen;rejected\n[{'role': 'user', 'content': 'cut;x;y\n", "its prompt starts as chat"),
        ("a.csv", 'prompt,response,rating\np,x,"4,5"\n', "in rating, '4,5' is not a number"),
        ("a.xlsx", workbook({"Rows": [HEADER, ["p", "=A2", "y"]]}), "the formula in B2 has no saved value"),
        ("a.xlsx", workbook({"Train": [HEADER], "Test": [HEADER]}), "the sheets Train and Test both hold data"),
        ("a.arrow", "not Arrow", "not what its name says"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_files_are_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        list(Reader({}).preferences(saved(tmp_path, name, content)))


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("train.jsonl", "test.jsonl validation.jsonl README.txt"),
        ("data/train_prefs-00000-of-00001.parquet", "data/test_prefs-00000-of-00001.parquet"),
        ("train/data-0.arrow", "train/state.json train/cache-1f.arrow test/data-0.arrow dataset_dict.json"),
        ("pairs.csv contest.csv dev-team.csv more.xlsx", "pairs.dev.csv pairs.xlsx ~$more.xlsx"),
        ("test-00000-of-00002.parquet test-00001-of-00002.parquet", "notes.md"),
    ],
)
def test_a_folders_test_split_is_not_read(read, left_out, caplog):
    uris = [f"/my/test/{name}" for name in f"{read} {left_out}".split()]
    assert data_files("/my/test", uris) == uris[: len(read.split())]
    assert ("so it is not read" in caplog.text) == (left_out != "notes.md")


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    splits = {"train": [PAIR, PAIR | {"prompt": "q"}], "test": [PAIR | {"prompt": "held out"}]}
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    dataset.save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    files = Sources(tmp_path, "").data(str(tmp_path / "set"))
    assert [row.cells for row in Reader({}).rows(files)] == splits["train"]


def prompts_in(folder, tmp_path):
    return [row.cells["prompt"] for row in Reader({}).rows(Sources(tmp_path / "scratch", "").data(str(folder)))]


def write(path, pack=bytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pack(json_lines([{"prompt": path.name[0]}])))


def test_a_folders_compressed_and_linked_files_are_read_once(tmp_path, caplog):
    folder = tmp_path / "_all/rows"
    write(folder / "a.jsonl.bz2", bz2.compress)
    write(folder / "b.jsonl.xz", lzma.compress)
    write(folder / "may/c.jsonl")
    write(tmp_path / "elsewhere/d.jsonl")
    write(tmp_path / "_all/e.jsonl")
    links = {"latest": "may", "more": "../../elsewhere", "may/loop": "../..", "one.jsonl": "../e.jsonl"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert prompts_in(folder, tmp_path) == list("abcde")
    assert "latest is not read" in caplog.text and "loop is not read" in caplog.text


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("_old/b.jsonl", "starts with _ or a dot"),
        (".b.jsonl", "starts with _ or a dot"),
        ("b.jsonl.zst", "has no known format"),
        ("part-00000", "has no known format"),
        ("a.jsonl.gz", "has the name of a file in another format"),
        ("link.jsonl", "is a broken link"),
        *((name, None) for name in ("_SUCCESS", ".git/HEAD", ".a.jsonl.crc", "README.md", "LICENSE")),
    ],
)
def test_a_file_that_may_hold_data_is_not_skipped_in_silence(tmp_path, caplog, name, reason):
    write(tmp_path / "rows/a.jsonl")
    path = tmp_path / "rows" / name
    path.symlink_to("gone") if name == "link.jsonl" else write(path)
    assert prompts_in(tmp_path / "rows", tmp_path) == ["a"]
    assert (str(path) in caplog.text and reason in caplog.text) if reason else not caplog.text


def test_a_link_into_a_cache_keeps_the_name_that_tells_its_format(tmp_path):
    write(tmp_path / "blobs/1f2e")
    (tmp_path / "rows.jsonl").symlink_to("blobs/1f2e")
    assert prompts_in(path_or_hub_id("rows.jsonl", tmp_path), tmp_path) == ["1"]
