"""LoRA also trains the rows of tokens that the base model never learned. peft gives the right answers."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import trimtab
from tests.learners import planned
from tests.models.test_half_precision import converted
from tests.tiny import make_config, make_tokenizer
from tests.training.test_training import Folders, logged
from trimtab.config.core import Generation, MemorySettings, SFTSettings
from trimtab.data.content import Prompt
from trimtab.data.turns import Demonstration
from trimtab.methods.sft import SFT
from trimtab.models import token_rows
from trimtab.models.adapters import Adapter
from trimtab.models.chat_template import with_chat_template
from trimtab.models.packing import Branch
from trimtab.models.policy_files import base_policy, save_policy
from trimtab.models.reward import RewardModel
from trimtab.sampling.sampler import sample
from trimtab.training.loop import train
from trimtab.training.randomness import generator

TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' }}{{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
USER, ASSISTANT, EOT, SPARE, IN_DATA = ADDED = range(len(make_tokenizer()), len(make_tokenizer()) + 5)
IDS = torch.tensor([[USER, 7, EOT, ASSISTANT, 9, EOT]])
UNTRAINED = {
    "equal": lambda table: table[USER].clone(),
    "nearly equal": lambda table: table[USER] + torch.randn(5, 32) / 1000,
    "zero": lambda table: 0,
    "mean": lambda table: table[:USER].mean(0),
}


def base_model(folder, family="llama", rows="equal", **config):
    """It has chat tokens, which pretraining never saw."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|eot|>", "<|spare|>", "<|in_data|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    lm = AutoModelForCausalLM.from_config(make_config(family, len(tokenizer), **config))
    for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()) if rows else ():
        layer.weight.data[USER:] = UNTRAINED[rows](layer.weight.data)
    lm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def trained_tokens(folder, tokens=()):
    policy = base_policy(folder, "{prompt}", Generation(), "fp32", MemorySettings(lora_rank=2), tokens=tokens)
    rows = token_rows.rows_of(policy.lm.get_output_embeddings())
    return rows.tokens.tolist() if rows else []


def learner_on(folder, precision="fp32"):
    settings = SFTSettings(lora_rank=2, learning_rate=0.03, epochs=15, batch_size=2, checkpoint_every=10)
    policy = base_policy(folder, "{prompt}", Generation(max_new_tokens=4), precision, settings := planned(settings))
    rows = [Demonstration(IDS[0].tolist(), [False] * 4 + [True] * 2)] * 2
    return SFT(policy, rows, rows, settings, 0)


@torch.no_grad()
def logp(model):
    return model.eval()(input_ids=IDS).logits.float().log_softmax(-1)


@pytest.mark.parametrize("rows", UNTRAINED)
def test_the_untrained_tokens_that_the_template_or_the_data_uses_are_found(tmp_path, rows):
    assert trained_tokens(base_model(tmp_path, rows=rows), {7, IN_DATA}) == [USER, ASSISTANT, EOT, IN_DATA]


def test_a_model_that_knows_its_tokens_gets_a_plain_adapter(tmp_path):
    assert trained_tokens(base_model(tmp_path, rows=None), ADDED) == []


@pytest.mark.parametrize("spare_rows", [0, 8])
def test_the_tokens_that_a_chat_template_adds_are_trained(models, tmp_path, spare_rows):
    base = models("llama", vocab_size=USER + spare_rows)
    with_chat_template(base, "{% for m in messages %}<|new|>{{ m.content }}{% endfor %}", {}, tmp_path, weights=True)
    assert trained_tokens(tmp_path) == [USER]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"], ids=["untied", "tied", "scaled"])
def test_the_rows_are_learned_sampled_with_published_and_merged(tmp_path, family):
    base = base_model(tmp_path / "base", family)
    learner, plain = learner_on(base), AutoModelForCausalLM.from_pretrained(base)
    policy, reference = learner.policy, learner.policy.reference()
    logged(learner)
    tuned = logp(policy.lm)
    assert tuned[0, 4, EOT] > tuned[0, 4, SPARE] + 2
    torch.testing.assert_close(logp(reference.lm), logp(plain))
    torch.testing.assert_close(logp(policy.reference().lm), logp(plain))

    samples = sample(policy, [Prompt("", IDS[0, :5].tolist())] * 8, generator(0))
    assert EOT in samples.tokens[:, 0]
    for each in (samples.logp, policy.read(samples).logp):
        torch.testing.assert_close(each[:, 0], tuned[0, 4, samples.tokens[:, 0]], atol=1e-4, rtol=0)

    pytest.importorskip("pydantic", reason="it finds an adapter's base, and this is a bare GPU image")
    from trimtab.data.sources import temporary_sources

    with temporary_sources("") as sources:
        save_policy(policy, tmp_path / "adapter", Adapter.of(policy.lm, sources.as_base(str(base))))
        backbone = RewardModel.new(sources.model(str(tmp_path / "adapter")), "{prompt}", "fp32", 0).backbone
    policy.make_plain()
    save_policy(policy, tmp_path / "merged")
    loaded = [trimtab.load(tmp_path / name).model for name in ("adapter", "merged")]
    for model in (PeftModel.from_pretrained(plain, tmp_path / "adapter"), *loaded):
        torch.testing.assert_close(logp(model), tuned, atol=1e-4, rtol=0)
    torch.testing.assert_close(backbone.get_input_embeddings().weight, policy.lm.get_input_embeddings().weight)
    assert policy.lm.state_dict().keys() == loaded[1].state_dict().keys()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_bf16_model_learns_its_rows_too(tmp_path, precision):
    learner = learner_on(converted(base_model(tmp_path / "fp32"), tmp_path / "bf16"), precision)
    logged(learner)
    policy = learner.policy
    samples = sample(policy, [Prompt("", IDS[0, :5].tolist())] * 8, generator(0))
    policy.make_plain()
    merged = logp(policy.lm)[0, 4]
    assert merged[EOT] > merged[SPARE] + 2
    torch.testing.assert_close(samples.logp[:, 0], merged[samples.tokens[:, 0]], atol=0.1, rtol=0)


def test_the_rows_resume_from_a_checkpoint(tmp_path):
    base = base_model(tmp_path / "base")
    whole, resumed = learner_on(base), learner_on(base)
    (tmp_path / "steps").mkdir()
    assert [train(each, 0, lambda event: None, Folders(tmp_path / "steps")) for each in (whole, resumed)] == [0, 10]
    torch.testing.assert_close(logp(resumed.policy.lm), logp(whole.policy.lm))


def test_a_reward_model_trains_its_embeddings_rows(tmp_path):
    model = RewardModel.new(base_model(tmp_path), "{prompt}", "fp32", 0, MemorySettings(lora_rank=2))
    model(branches := [Branch(IDS[0].tolist(), 1)]).sum().backward()
    [rows] = token_rows.changed_tables(model).values()
    rows.change.data -= rows.change.grad
    score = model.read(branches)
    model.make_plain()
    assert rows.change.any(1).all()
    torch.testing.assert_close(model.read(branches), score, atol=1e-4, rtol=0)
