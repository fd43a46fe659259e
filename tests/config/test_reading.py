import pytest

from trimtab.config.reading import parse_yaml, read_config
from trimtab.errors import InputError

START = "name: a\nmodel: b/c\ndata: {preferences: d.csv}\n"


def test_a_leading_zero_is_not_octal_and_a_colon_is_not_base_sixty(tmp_path):
    (path := tmp_path / "trimtab.yaml").write_text(START + "seed: 010\ngeneration: {stop: [007, 1:30]}")
    config = read_config(path)
    assert (config.seed, config.generation.stop) == (10, ("007", "1:30"))


def test_aliases_and_merges_still_work():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "here")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed: !!int ''", "line 4: not valid YAML"),
        ("store: 2020-13-45", "line 4: not valid YAML"),
        ("store: ~no-such-user-/store", "cannot be followed"),
        ("evaluate: {samples: 1000000000}", "evaluate.samples is 1000000000"),
        ("policy: {batch_size: 1000000000}", "policy.batch_size is 1000000000"),
    ],
)
def test_odd_values_are_explained(tmp_path, line, message):
    (path := tmp_path / "trimtab.yaml").write_text(START + line)
    with pytest.raises(InputError, match=message):
        read_config(path)
