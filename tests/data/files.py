"""Write rows in each file format, as the usual tools write them."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl import Workbook

from trimtab.data.sources import DataFile


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def grid(rows, spell=json.dumps):
    """Return the header and the rows, with lists and objects spelled as text."""
    return [list(rows[0]), *([spell(c) if isinstance(c, list | dict) else c for c in row.values()] for row in rows)]


def delimited(lines, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(lines)
    return text.getvalue().encode()


def numpy_text(cell):
    """pandas holds a Parquet list as an array, whose text has no commas."""
    is_flat = isinstance(cell, list) and not any(isinstance(each, list) for each in cell)
    return str(np.array(cell, object)) if is_flat else repr(cell)


def workbook(sheets, merged=()):
    book, saved = Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(saved)
    return saved.getvalue()


def parquet(table, **options):
    saved = io.BytesIO()
    pq.write_table(table, saved, **options)
    return saved.getvalue()


def arrow(table):
    saved = io.BytesIO()
    with pa.ipc.new_stream(saved, table.schema) as writer:
        writer.write_table(table)
    return saved.getvalue()


FORMATS = {
    "lines.jsonl": json_lines,
    "array.json.gz": lambda rows: gzip.compress(json.dumps(rows, indent=1).encode(), mtime=0),
    "json-cells.csv": lambda rows: delimited(grid(rows)),
    "python-cells.tsv": lambda rows: delimited(grid(rows, repr), "\t"),
    "numpy-cells.csv": lambda rows: delimited(grid(rows, numpy_text), ";"),
    "book.xlsx": lambda rows: workbook({"Rows": grid(rows)}),
    "table.parquet": lambda rows: parquet(pa.Table.from_pylist(rows)),
    "saved.arrow": lambda rows: arrow(pa.Table.from_pylist(rows)),
}


def saved(folder, name, content):
    """Write a file, and return it as a reader takes it. A list is saved as JSON Lines."""
    content = json_lines(content) if isinstance(content, list) else content
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [DataFile(name, folder / name)]
