"""An adapter can be published alone, and any adapter's folder stands for a model. peft gives the right answers."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import trimtab
from tests.models.test_half_precision import EXPERTS, converted
from tests.tiny import share_of_vowels
from tests.training.test_training import SETTINGS, build, logged
from trimtab.data.adapter_folders import Base
from trimtab.data.sources import temporary_sources
from trimtab.errors import InputError
from trimtab.models.adapters import Adapter
from trimtab.models.policy_files import save_policy
from trimtab.models.reward import RewardModel
from trimtab.scorers.base import Completions
from trimtab.scorers.learned import RewardModelSpec
from trimtab.scorers.loading import Scorers

IDS = torch.arange(2, 14)[None]
ADAPTER = {"policy__lora_rank": 2, "policy__publish": "adapter"}


@pytest.fixture
def sources():
    with temporary_sources("sqlite:///unused.db") as sources:
        yield sources


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def made_by_peft(base, folder, config=None, auto_class=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    config = config or LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(auto_class.from_pretrained(base, dtype=torch.float32, **options), config)
    for weight in (each for name, each in model.named_parameters() if "modules_to_save" in name):
        weight.data += torch.randn_like(weight) / 10
    model.save_pretrained(folder)
    return model


def name_base(folder, name):
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": name}))


@pytest.mark.parametrize(("family", "config"), [("gpt2", {}), ("mamba", {}), ("qwen3_moe", EXPERTS)])
def test_our_adapter_gives_the_tuned_model_in_peft_in_trimtab_and_merged(models, sources, tmp_path, family, config):
    base = models(family, **config)
    learner = build(base, replace(SETTINGS["rloo"], steps=2, lora_rank=2, learning_rate=0.03))
    logged(learner)
    policy, plain = learner.policy, AutoModelForCausalLM.from_pretrained(base)
    tuned = logits(policy.lm)
    assert (tuned - logits(plain)).abs().max() > 0.05
    torch.testing.assert_close(logits(learner.reference.lm), logits(plain))

    save_policy(policy, tmp_path, Adapter.of(policy.lm, sources.as_base(str(base))))
    weights = load_file(tmp_path / "adapter_model.safetensors")
    assert any("experts" in name for name in weights) == bool(config) and all(map(torch.any, weights.values()))
    assert not list(tmp_path.glob("model*"))
    policy.make_plain()
    for model in (PeftModel.from_pretrained(plain, tmp_path), trimtab.load(tmp_path).model, policy.lm):
        torch.testing.assert_close(logits(model), tuned, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(r=2, target_modules=["q_proj", "lm_head"], use_rslora=True, init_lora_weights=False),
        LoraConfig(r=2, target_modules=["v_proj"], use_dora=True, modules_to_save=["norm"], init_lora_weights=False),
        IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False),
    ],
    ids=["rslora", "dora", "ia3"],
)
def test_pefts_adapter_loads_as_peft_runs_it(models, tmp_path, config):
    theirs = made_by_peft(models("llama"), tmp_path, config)
    torch.testing.assert_close(logits(trimtab.load(tmp_path).model), logits(theirs), atol=1e-4, rtol=0)


def test_an_adapter_on_a_bf16_model_beside_it_stays_in_bf16(models, tmp_path):
    theirs = made_by_peft(converted(models("llama"), tmp_path / "base"), tmp_path / "adapter")
    name_base(tmp_path / "adapter", "base")
    ours = trimtab.load(tmp_path / "adapter").model
    assert ours.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    torch.testing.assert_close(logits(ours), logits(theirs), atol=0.05, rtol=0)


def test_an_adapter_can_be_a_reward_model_or_its_backbone(models, sources, tmp_path):
    config = LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False)
    theirs = made_by_peft(
        models("llama"), tmp_path / "reward", config, AutoModelForSequenceClassification, num_labels=1
    )
    scorer = Scorers(sources, precision="fp32").load(RewardModelSpec(reward_model=str(tmp_path / "reward")))
    wanted = theirs.eval()(**AutoTokenizer.from_pretrained(models("llama"))("the food was", return_tensors="pt"))
    assert scorer(Completions(["the"], [" food was"])).values == pytest.approx([wanted.logits.item()], abs=1e-4)

    config = LoraConfig(r=2, target_modules=["v_proj", "lm_head"], init_lora_weights=False)
    merged = made_by_peft(models("llama"), tmp_path / "lm", config).merge_and_unload()
    backbone = RewardModel.new(sources.model(str(tmp_path / "lm")), "{prompt}", "fp32", 0).backbone
    torch.testing.assert_close(backbone.state_dict(), merged.model.state_dict())
    assert all(parameter.requires_grad for parameter in backbone.parameters())


def test_an_adapter_can_be_tuned_on_and_published_over_another(models, tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.models.network.uses_bf16", lambda *_: False)  # it would round the frozen weights
    made_by_peft(models("llama"), tmp_path / "first")
    options = {"method": "rloo", "steps": 1, "batch_size": 4, "learning_rate": 0.03, "normalize_samples": 0}
    options |= {"lora_rank": 2, "publish": "adapter"}
    tuned = trimtab.tune(tmp_path / "first", "we", reward=share_of_vowels, **options)
    tuned.save(tmp_path / "second")
    assert not list((tmp_path / "second").glob("model*"))
    loaded = trimtab.load(tmp_path / "second").model
    torch.testing.assert_close(logits(loaded), logits(tuned.model), atol=1e-4, rtol=0)


def test_an_adapter_over_another_names_every_model_beneath_it(models, sources, tmp_path):
    base = str(models())
    made_by_peft(models(), tmp_path / "adapter")
    sources.as_base(base).save(tmp_path / "adapter")
    wanted = [sources.digest("model", each) for each in (str(tmp_path / "adapter"), base)]
    assert sources.digests_beneath(str(tmp_path / "adapter")) == wanted


def test_an_adapters_digest_follows_its_base(models, sources, tmp_path):
    base = shutil.copytree(models("llama"), tmp_path / "base")
    made_by_peft(base, tmp_path / "adapter")
    before = sources.digest("model", str(tmp_path / "adapter"))
    shutil.copy(models("llama", seed=1) / "model.safetensors", base)
    assert replace(sources, pins={}).digest("model", str(tmp_path / "adapter")) != before


def drop_a_weight(folder):
    weights = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: name_base(folder, None), "names no base model"),
        (lambda folder: name_base(folder, "."), "names its own folder"),
        (lambda folder: name_base(folder, str(folder / "gone")), "needs its base model"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "names no base model"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("{"), "cannot be read"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model"),
        (lambda folder: Base("", None, "another digest").save(folder), "has changed since"),
        (drop_a_weight, "is missing"),
    ],
)
def test_a_faulty_adapter_is_refused(models, tmp_path, damage, words):
    made_by_peft(models("llama"), tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=words):
        trimtab.load(tmp_path)


def test_publishing_an_adapter_needs_lora(project):
    project.set(policy__publish="adapter")("validate").refused("lora_rank")


def test_a_registered_adapter_is_served_challenged_and_tuned_on(project, monkeypatch):
    import mlflow

    project.learning(steps=2, policy__learning_rate=0.05, promote={"samples": 8}, evaluate__samples=8, **ADAPTER)
    stages, champion = project.stages(), f"models:/{project.config['name']}@champion"
    project.mlflow.set_registered_model_alias(project.config["name"], "champion", "1")  # whatever the gate said
    monkeypatch.setenv("MLFLOW_TRACKING_URI", project.config["tracking_uri"])
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's copy of trimtab to it
    prompts = ["the food"] * 8
    served = mlflow.pyfunc.load_model(champion).predict(prompts, {"seed": 0})
    assert served == trimtab.load(stages["tune-policy"]["uri"]).generate(prompts)
    assert served != trimtab.load(project.config["model"]).generate(prompts, max_new_tokens=6)

    project.mlflow.set_registered_model_alias(project.config["name"], "base", "1")
    child = project.set(model=champion.replace("@champion", "@base"), policy__steps=1).stages()
    assert child["promote"]["metrics"]["champion_version"] == 1
    config = json.loads(Path(child["tune-policy"]["uri"], "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == champion.replace("@champion", "/1")
