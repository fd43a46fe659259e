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


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("policy: {learning-rate: 1}", "Did you mean learning_rate?"),
        ("policy: {batchsize: 1}", "Did you mean batch_size?"),
        ("policy: {mxa_grad_norm: 1}", "Did you mean max_grad_norm?"),
        ("generation: {temprature: 1}", "Did you mean temperature?"),
        ("policy: {method: ilql, top_p: 1}", "known key. The keys here are"),
        ("policy: {vf_coef: 1}", "known key. The keys here are"),
        ("policy: {max_tokens: 1}", "known key. The keys here are"),
        ("promote: {min_samples: 1}", "known key. The keys here are"),
        ("sft: {max_steps: 1}", "known key. The keys here are"),
        ("sft: {max_length: 1}", "It is a key of data. The keys here are"),
        ("policy: {temperature: 1}", "It is a key of generation. The keys here are"),
        ("policy: {method: ilql, kl_coef: 1}", "It is a key of another policy.method."),
        ("scorer: {contains: a}", "It is a key of label and of reward."),
    ],
)
def test_only_a_misspelt_key_gets_a_suggestion(tmp_path, line, advice):
    (path := tmp_path / "trimtab.yaml").write_text(START + line)
    with pytest.raises(InputError) as caught:
        read_config(path)
    assert advice in str(caught.value)
