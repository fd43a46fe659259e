"""Every kind of causal model gives what plain transformers gives, or is refused with a reason."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from tests.families import gaps_from_plain, prompts_of, save_family
from tests.models.test_models import policy_of
from tests.tiny import make_tokenizer
from trimtab.config.core import RewardSettings
from trimtab.data.codec import Codec
from trimtab.errors import InputError
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.models import long_rope
from trimtab.models.families import backbone_of, check_policy, check_reward_backbone, reward_class
from trimtab.models.packing import Branch
from trimtab.models.policy_files import load_policy, save_policy
from trimtab.models.reward import RewardModel
from trimtab.sampling.sampler import sample
from trimtab.training.loop import train
from trimtab.training.randomness import generator

FAMILIES = """bloom cohere cohere2 deepseek_v3 exaone4 falcon falcon_h1 gemma gemma2 gemma3 gemma3_text gemma3n_text
gemma4_text glm4 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe jamba lfm2 llama llama4_text mamba mamba2
mistral mistral3 mixtral olmo2 olmo3 opt phi phi3 qwen2 qwen3 qwen3_5_text qwen3_moe smollm3 starcoder2""".split()  # noqa: SIM905


def fallbacks(caplog):
    return [message for message in caplog.messages if "Falling back" in message]


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda family: root / family if (root / family).exists() else save_family(root / family, family)


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_and_training_give_the_log_probabilities_of_plain_transformers(families, family, caplog):
    check_policy(families(family), family)
    assert max(gaps_from_plain(families(family))) < 1e-4
    assert not fallbacks(caplog)


@pytest.mark.parametrize(
    ("family", "fast_path"),
    [("hyperclovax", "output head"), ("modernbert-decoder", "output head"), ("recurrent_gemma", "Cached decoding")],
)
def test_a_family_that_a_fast_path_gets_wrong_is_right_by_a_fallback(families, family, fast_path, caplog):
    assert max(gaps_from_plain(families(family))) < 1e-4
    [warning] = fallbacks(caplog)
    assert fast_path in warning


def test_the_long_rope_model_does_cross_its_boundary(families, monkeypatch):
    monkeypatch.setattr(long_rope, "boundary", lambda model: None)
    monkeypatch.setattr(long_rope, "choose_by_row", lambda model: None)
    _, in_training = gaps_from_plain(families("phi3"))
    assert in_training > 0.05


def test_long_rope_also_holds_in_a_family_that_could_be_packed(tmp_path, caplog):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    save_family(tmp_path, "llama", rope_parameters=rope | {"original_max_position_embeddings": 10, "factor": 9.6})
    assert max(gaps_from_plain(tmp_path)) < 1e-4 and not fallbacks(caplog)


def test_llama_4_is_right_past_the_length_at_which_it_scales_queries(tmp_path, caplog):
    assert max(gaps_from_plain(save_family(tmp_path, "llama4_text", floor_scale=24, attn_scale=2.0))) < 1e-4
    assert not fallbacks(caplog)


@pytest.mark.parametrize("family", ["llama4_text", "mistral3"])
def test_a_policy_with_an_unusual_class_saves_and_loads(families, family, tmp_path):
    policy = policy_of(families(family))
    samples = sample(policy, prompts_of(3, 9), generator(0))
    save_policy(policy, tmp_path)
    torch.testing.assert_close(load_policy(tmp_path, "fp32").read(samples).logp, samples.logp, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "lora_rank"),
    [(name, None) for name in ("gemma4_text", "gemma3", "granite", "cohere", "lfm2", "mamba", "phi3", "mistral3")]
    + [("granite", 2), ("llama4_text", None), ("ctrl", None)],
)
def test_any_causal_model_trains_as_a_reward_model_and_loads_again(families, family, lora_rank, tmp_path, caplog):
    check_reward_backbone(families(family), family)
    shared, good, bad = (prompt.ids for prompt in prompts_of(5, 3, 9))
    settings = RewardSettings(batch_size=1, epochs=3, learning_rate=3e-3, warmup_steps=0, lora_rank=lora_rank)
    model = RewardModel.new(families(family), "{prompt}", "fp32", 0, settings)
    branches = [Branch(shared + good, 1), Branch(shared + bad, 1)]
    first_choice = int(model.read(branches).argmin())
    train(RewardModelling(model, [Comparison(shared, [good, bad], [first_choice])], settings), 0, lambda event: None)
    scores = model.read(branches).cpu()
    assert scores.softmax(0)[first_choice] > 0.15, "the scaled head starts two apart, which is 0.12"

    model.make_plain()
    model.save(tmp_path)
    loaded = RewardModel.load(tmp_path, "fp32")
    torch.testing.assert_close(loaded.read(branches).cpu(), scores, atol=1e-3, rtol=1e-3)
    plain = backbone_of(reward_class(tmp_path).from_pretrained(tmp_path))
    states = torch.stack([plain(torch.tensor([shared + tail])).last_hidden_state[0, -1] for tail in (good, bad)])
    torch.testing.assert_close(loaded.head.cpu()(states)[:, 0], scores, atol=1e-3, rtol=1e-3)
    assert not fallbacks(caplog)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("t5", {}, "has an encoder and a decoder"),
        ("bert", {}, "see the tokens after it"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "see the tokens after it"),
        ("xlnet", {}, "see the tokens after it"),
        ("vit", {}, "has no causal language model"),
    ],
)
def test_a_model_that_cannot_be_a_policy_is_refused_from_its_config(tmp_path, family, changes, reason):
    AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"model: org/name cannot be tuned.*{family}.*{reason}"):
        check_policy(tmp_path, "org/name")


def test_a_reward_backbone_may_be_an_encoder_but_must_read_text(tmp_path):
    AutoConfig.for_model("bert").save_pretrained(tmp_path)
    check_reward_backbone(tmp_path, "org/name")
    for family in ("vit", "t5"):
        AutoConfig.for_model(family).save_pretrained(tmp_path)
        with pytest.raises(InputError, match=r"reward\.model: org/name .* no classifier"):
            check_reward_backbone(tmp_path, "org/name")


def save_longer_tokenizer(folder, **settings):
    """As Gemma 3 1B has it: the last token stands for an image, and has no embedding."""
    tokenizer = make_tokenizer()
    AutoConfig.for_model("gemma3_text", vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    assert len(AutoTokenizer.from_pretrained(folder)) == 311


def test_a_spare_token_past_the_embedding_table_is_spelled_out(tmp_path):
    save_longer_tokenizer(tmp_path, image_token="<image_soft_token>")
    for _ in ("as published", "as saved again"):
        codec = Codec.load(tmp_path)
        ids = codec.encode("the <image_soft_token> was good")
        assert max(ids) < 310 and codec.decode("", ids) == "the <image_soft_token> was good"
        codec.tokenizer.save_pretrained(tmp_path)


@pytest.mark.parametrize("use", ["pad_token", "chat_template"])
def test_a_needed_token_past_the_embedding_table_is_refused(tmp_path, use):
    save_longer_tokenizer(tmp_path, **{use: "<image_soft_token>"})
    with pytest.raises(InputError, match="311 tokens"):
        Codec.load(tmp_path)
