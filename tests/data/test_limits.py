"""Input past a limit is refused. benchmarks/limits.py measures how quickly, on far larger files."""

import pytest

from tests.data.files import saved
from tests.data.oversized import CONFIGS, data_files
from trimtab.config.reading import read_config
from trimtab.data.records import Reader
from trimtab.errors import InputError

FILES = data_files(megabytes=40)


@pytest.mark.parametrize("name", [name for name in FILES if name != "tall.xlsx"])  # it takes seconds
def test_data_past_a_limit_is_refused(tmp_path, name):
    make, message = FILES[name]
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        list(Reader({}).preferences(saved(tmp_path, name, make())))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_past_a_limit_is_refused(tmp_path, name):
    make, message = CONFIGS[name]
    (tmp_path / name).write_text(make())
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_config(tmp_path / name)
