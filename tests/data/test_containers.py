"""The same rows come from JSON Lines, Parquet and Arrow, down to the order of keys and the spelling of numbers."""

import io
import json

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from tests.data.files import json_lines, parquet, saved
from trimtab.data.formats import arrow
from trimtab.data.records import Reader
from trimtab.data.rows import Row
from trimtab.data.sources import DataFile
from trimtab.data.tables import read_rows
from trimtab.errors import InputError


def dialogue(name, arguments, result="Done"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    schema = {"type": "object", "properties": {key: {"description": f"The {key}"} for key in arguments}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}]}


ROWS = [
    dialogue("pay", {"amount": 20, "rate": 1.0, "day": "2024-05-06"}),
    dialogue("route", {"stops": [{"town": "Ayr"}, {"miles": 3}, None], "avoid": [], "at": "2024-05-06T07:30:00"}),
    dialogue("ping", {}),
    dialogue("pay", {"amount": 12.5, "rate": 2.0}),
]
WRITERS = {
    "a.parquet": pq.write_table,
    "indexed.arrow": pyarrow.feather.write_feather,
    "stream.arrow": lambda table, path: pa.ipc.new_stream(path, table.schema).write_table(table),
}
TABLES = {
    "structs": pa.Table.from_pylist,
    "guessed types": lambda rows: pyarrow.json.read_json(io.BytesIO(json_lines(rows))),
    "Json feature": lambda rows: datasets.Dataset.from_list(rows, on_mixed_types="use_json").data.table,
}


def reread(folder, table, name="a.parquet"):
    WRITERS[name](table, str(folder / name))
    return [row.cells for row in read_rows([DataFile(name, folder / name)], ())]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kind", TABLES)
def test_messages_and_tools_come_back_as_they_were_written(tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 2)  # 20 and 12.5 are then in different batches
    assert json.dumps(reread(tmp_path, TABLES[kind](ROWS), name)) == json.dumps(ROWS)


def test_the_json_type_keeps_nulls_and_the_order_of_keys(tmp_path):
    rows = [dialogue("a", {"x": None, "y": 2.0}), dialogue("b", {"y": 2.5, "x": 1, "z": 0})]
    assert json.dumps(reread(tmp_path, TABLES["Json feature"](rows))) == json.dumps(rows)


def test_a_text_that_looks_like_json_stays_a_text_beside_blocks(tmp_path):
    contents = ["42", '{"a": 1}', "[1, 2]", "null", "Hi", [{"type": "text", "text": "Hi"}]]
    rows = [{"messages": [{"role": "user", "content": content}]} for content in contents]
    assert reread(tmp_path, TABLES["Json feature"](rows)) == rows


def test_a_map_is_an_object(tmp_path):
    maps = pa.array([[("b", 1), ("a", 2.5)]], pa.map_(pa.string(), pa.float64()))
    assert json.dumps(reread(tmp_path, pa.table({"tools": maps}))) == '[{"tools": {"b": 1, "a": 2.5}}]'


def test_a_scorers_columns_keep_their_nulls_and_floats(tmp_path):
    rows = [{"role": "x", "hint": None, "extra_info": {"unit": None, "truth": truth}} for truth in (2.0, 2.5)]
    assert json.dumps(reread(tmp_path, pa.Table.from_pylist(rows))) == json.dumps(rows)


def test_a_json_cell_that_is_not_json_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.parquet, row 2: a cell of the JSON type"):
        reread(tmp_path, pa.table({"messages": pa.array(["[]", "[{"], pa.json_())}))


def test_the_columns_of_other_layouts_do_not_hide_a_rows_own(tmp_path):
    rows = [{"prompt": "p", "completion": "c"}, {"text": "t"}, {"instruction": "i", "output": "o"}, ROWS[3]]
    padded, reader = parquet(pa.Table.from_struct_array(pa.array(rows))), Reader({})
    plain, other = (reader.rows(saved(tmp_path, *file)) for file in (("a.jsonl", rows), ("a.parquet", padded)))
    assert list(map(reader.demonstration, other)) == list(map(reader.demonstration, plain))


def test_a_null_response_is_still_a_gap():
    assert Reader({}).demonstration(Row("here", {"prompt": "p", "completion": None, "text": None})) == ("p", "")
