"""Files past each limit, with the words of their refusals. `megabytes` is what a compressed one unpacks to."""

import gzip
import io
import json
import zipfile

import pyarrow as pa

from tests.data.files import json_lines, parquet, workbook

PAIR = {"prompt": "p", "chosen": "x", "rejected": "y"}
LONG = "x" * (2**22 + 1)
TURN = {"role": "user", "content": "a"}


def _gzipped(start, repeated, megabytes):
    """A gzip file may be many joined together, so this packs one megabyte only."""
    return gzip.compress(start) + gzip.compress(repeated * (2**20 // len(repeated))) * megabytes


def _sheet(*pieces):
    """Return a workbook with a header, and these pieces of XML below it."""
    source, saved = zipfile.ZipFile(io.BytesIO(workbook({"Rows": [list(PAIR)]}))), io.BytesIO()
    with zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as book:
        for name in source.namelist():
            before, end, after = source.read(name).partition(b"</sheetData>")
            with book.open(name, "w") as part:
                part.writelines([before, *(pieces if end else ()), end, after])
    return saved.getvalue()


def _column(values):
    return parquet(pa.table({"chosen": values}), compression="zstd")


def _blank_rows(count):
    saved, batch = io.BytesIO(), pa.table({"chosen": pa.nulls(2**20, pa.int8())})
    with pa.parquet.ParquetWriter(saved, batch.schema) as writer:
        for _ in range(count):
            writer.write_table(batch)
    return saved.getvalue()


def data_files(megabytes):
    """Return a function that makes each file, and its message, by the file's name."""
    row, expands = json.dumps(PAIR).encode(), "unpacks to more than"
    return {
        "array-of-rows.json.gz": (lambda: _gzipped(b"[", row + b",", megabytes), expands),
        "array-of-lists.json.gz": (lambda: _gzipped(b"[[", b"[],", megabytes), expands),
        "blank-lines.jsonl.gz": (lambda: _gzipped(row, b"\n", megabytes), expands),
        "one-line.jsonl": (
            lambda: json_lines([PAIR | {"chosen": LONG * (megabytes // 20)}]),
            "line 1 is past the limit",
        ),
        "one-text.json": (lambda: json.dumps([PAIR, {"chosen": LONG * 3}]).encode(), "row 2 is past the limit"),
        "one-list.json": (lambda: b"[[" + b'"soup and bread",' * 2**20, "row 1 is past the limit"),
        "one-line.txt": (lambda: LONG.encode(), "line 1 is past the limit"),
        "one-row.csv": (lambda: b"prompt\n" + b'"soup and bread\n",' * 2**18, "line 2 is past the limit"),
        "wide.csv": (lambda: b"prompt" + b",c" * 2000, "more than 1,000 columns"),
        "python-list.csv": (
            lambda: f"prompt;chosen;rejected\n{[TURN] * 10_000};x;y".encode(),
            "past the limit of 262,144 characters",
        ),
        "deep.jsonl": (lambda: b'{"id": ' + b"[" * 101 + b"]" * 101 + b"}", "more than 100 levels"),
        "turns.jsonl": (lambda: json_lines([PAIR | {"prompt": [TURN] * 1025}]), "more than 1,024 turns"),
        "responses.jsonl": (lambda: json_lines([{"responses": ["x"] * 1025, "best": 0}]), "more than 1,024 responses"),
        "rated.csv": (lambda: b"prompt,response,rating\n" + b"p,x,1\n" * 1025, "more than 1,024 responses"),
        "cells.xlsx": (lambda: _sheet(b"<row>", *[b"<c/>" * 2**18] * megabytes, b"</row>"), expands),
        "wide.xlsx": (lambda: _sheet(b'<row r="2"><c r="XFD2"><v>1</v></c></row>'), "more than 1,000 columns"),
        "tall.xlsx": (lambda: _sheet(b'<row r="999999999"><c><v>1</v></c></row>'), "limit of 1,048,576 rows"),
        "one-text.parquet": (lambda: _column(["x" * 2**20 * megabytes]), expands),
        "one-row.parquet": (lambda: _column([LONG * 5]), "row 1 is past the limit"),
        "one-cell.parquet": (
            lambda: parquet(pa.Table.from_pylist([PAIR | {"chosen": LONG}])),
            "row 1 is past the limit",
        ),
        "one-list.parquet": (
            lambda: _column(pa.ListArray.from_arrays([0, 2**18 * megabytes], pa.repeat(True, 2**18 * megabytes))),
            expands,
        ),
        "blank-rows.parquet": (lambda: _blank_rows(megabytes // 4), expands),
    }


def _doubling(first, form):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('?', f'*a{n}')}\n" for n in range(60))


CONFIGS = {
    "lists.yaml": (lambda: _doubling("[1, 1]", "[?, ?]"), "more than 100,000 values"),
    "merges.yaml": (lambda: _doubling("{k: 1}", "{<<: [?, ?]}"), "more than 100,000 values"),
    "texts.yaml": (lambda: _doubling("x" * 10_000, "[?, ?]"), "more than 4,194,304 characters"),
    "loop.yaml": (lambda: "a: &a [*a]", "alias inside the value"),
    "number.yaml": (lambda: "seed: 0x" + "f" * 5000, "more than 100 digits"),
    "deep.yaml": (lambda: "a: " + "{a: " * 200, "nested too deeply"),
    "large.yaml": (lambda: "#" * 2_000_000, "larger than 1 MB"),
}
