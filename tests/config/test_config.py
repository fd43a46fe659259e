import json

import jsonschema
import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.project import ROOT, VOWELS, ended, spawn, trimtab
from trimtab.config.reading import read_config

EXAMPLES = [*(ROOT / "pipelines").glob("*.yaml"), *ROOT.glob("src/trimtab/starter/*/trimtab.yaml")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy.kl_ceof=1", "policy.kl_ceof is not a known key. Did you mean kl_coef?"),
        ("Seed=1", "Did you mean seed?"),
        ("evaluate.judge={classifier: a, lable: b}", "Did you mean label?"),
        ("policy.steps=0", "policy.steps is 0"),
        ("policy.learning_rate=.nan", "finite"),
        ("policy.method=sac", "method must be one of ppo, rloo"),
        ("policy={method: rloo, samples_per_prompt: 1}", "at least 2"),
        ("policy={method: grpo, samples_per_prompt: 1}", "at least 2"),
        ("policy.method=ilql", "Set data.texts"),
        ("generation.top_k=5", "generation.top_k is not a known key"),
        ("generation.top_p=0.9", "generation.top_p is not a known key"),
        ("generation.min_new_tokens=2", "generation.min_new_tokens is not a known key"),
        ("generation.repetition_penalty=1.5", "generation.repetition_penalty is not a known key"),
        ("generation={engine: vllm, temperature: 3}", "no temperature above 2"),
        ("generation.max_new_tokens=96", "reads only 96"),
        ("data.preferences=null", "nothing to learn from"),
        ("data.preferences=absent.jsonl", "absent.jsonl: no data file"),
        ("data.prompt_template=TL;DR", "{prompt}"),
        ("reward={scorer: {function: 'scorers.py:absent'}}", "has no function absent"),
        ("promote.limits={distinct2: {min: 1}}", "will not measure distinct2"),
        ("promote.limits={policy/kl: {max: 1}}", "will not measure policy/kl"),
        ("platform={image: x, schedule: 0 0 2 * * *}", "five fields"),
        ("platform={image: x, schedule: 0 24 * * *}", "not a valid hour"),
        ("platform={image: x, timezone: Mars/Olympus}", "tz database"),
        ("policy.steps", "key=value"),
    ],
)
def test_a_bad_config_is_refused_with_its_remedy(project, override, message):
    result = project("validate", "--json", "--set", override)
    result.refused(message)
    assert json.loads(result.out)["exit_status"] == 2


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nname: b\n", "line 2: not valid YAML: name is set twice"),
        ("name: [a\n", "not valid YAML"),
        ("", "must hold keys and values"),
        ("name: a\n", "model is required"),
        ("name: !!python/name:builtins.print\n", "not valid YAML"),
        ("#" * 2_000_000, "larger than 1 MB"),
        ("a: " + "[" * 5000, "nested too deeply"),
        (ALIASES, "more than 100,000 values"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(project, text, message):
    project.write("trimtab.yaml", text)
    project("validate").refused("trimtab.yaml", message)


def test_paths_start_at_the_configs_folder_and_numbers_may_be_typed_freely(project):
    config = read_config(project.file, ["policy.learning_rate=1e-5"])
    assert (config.data.preferences, config.policy.learning_rate) == (str(project.folder / "pairs.jsonl"), 1e-5)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_fit_the_config_and_its_schema(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), trimtab("schema").json)
    assert read_config(path).name


def test_the_schema_rejects_an_unknown_key():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"name": "a", "model": "b", "policy": {"step": 1}}, trimtab("schema").json)


def copied(model, folder):
    folder.mkdir()
    for path in model.iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    return folder


def test_pickled_weights_need_consent(project, models):
    folder = copied(models(), project.folder / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    project.scored_by(VOWELS, model="pickled")("run").refused("allow_pickle")
    assert "normalize" in project.set(allow_pickle=True).stages("--until", "normalize")


def test_a_models_own_code_is_never_run(project, models):
    folder = copied(models(), project.folder / "custom")
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    project.set(model="custom")("run").refused("custom code")
    assert not (folder / "ran").exists()


def test_help_imports_no_torch():
    result = ended(spawn("--help", python=["-X", "importtime"]))
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "mlflow"}
