import logging

import pyarrow.parquet as pq
import pytest

from tests.data.files import saved
from trimtab.config.data import Data
from trimtab.data.codec import Codec
from trimtab.data.comparisons import ComparisonWriter
from trimtab.data.demonstrations import write_demonstrations
from trimtab.data.prompts import write_prompts, write_texts
from trimtab.data.records import Reader
from trimtab.data.roles import Roles
from trimtab.data.sources import Sources

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

PLANNED = {"max_length": 512, "validation_share": 0.1}


@pytest.fixture(scope="session")
def plain_codec(models):
    return Codec.load(models())


@pytest.fixture(scope="session")
def chat_codec(models):
    codec = Codec.load(models())
    codec.tokenizer.chat_template, codec.tokenizer.pad_token = CHATML, "<|start|>"
    return codec


@pytest.fixture
def prepare(tmp_path, plain_codec, caplog):
    """Tokenise one data key's file, and return its report with the rows of its tables and the warnings."""

    def prepared(key, content, name="rows.jsonl", codec=plain_codec, policy_data=None, **settings):
        [file] = saved(tmp_path, name, content)
        data, sources = Data(**PLANNED | {key: str(file.path)} | settings), Sources(tmp_path, "")
        roles, tables = Roles(data, sources, Reader.of(data, codec.tokenizer)), ("train", "validation")
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            if key == "prompts":
                report, tables = write_prompts(roles, codec, 1, tmp_path), ("prompts",)
            elif key == "texts":
                report, tables = write_texts(roles, codec, False, tmp_path), ("texts",)
            elif key == "demonstrations":
                report = write_demonstrations(data, sources, codec, tmp_path)
            else:
                policy_data = "feedback" if key == "feedback" else policy_data
                report = ComparisonWriter(data, sources, roles.reader, codec, policy_data).write([], tmp_path)
        rows = [row for table in tables for row in pq.read_table(tmp_path / f"{table}.parquet").to_pylist()]
        return report[key] | {"table": rows, "warnings": caplog.text}

    return prepared
