"""The fast paths against plain transformers."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.learners import scores_of
from trimtab.config.core import Generation
from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.errors import InputError
from trimtab.models import vocabulary
from trimtab.models.loading import load_frozen
from trimtab.models.packing import PACKABLE, Branch, can_pack, packed_states, unpacked_states
from trimtab.models.policy_files import base_policy, load_policy, save_policy
from trimtab.models.reward import RewardModel
from trimtab.sampling.sampler import sample
from trimtab.scorers.neural import CausalScorer
from trimtab.training.randomness import generator

UNPACKABLE = [("mistral", {"sliding_window": 4}), ("gemma2", {"final_logit_softcapping": 2.0}), ("bloom", {})]
ARCHITECTURES = [(name, {}) for name in PACKABLE] + UNPACKABLE + [("mamba", {})]
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "we"}, {"role": "user", "content": "it"}]


def policy_of(folder, precision="fp32", **generation):
    return base_policy(folder, "{prompt}", Generation(**{"max_new_tokens": 8} | generation), precision)


def random_ids(rng, shortest, longest):
    return [rng.randrange(2, 300) for _ in range(rng.randint(shortest, longest))]


@pytest.mark.parametrize("architecture", PACKABLE)
@pytest.mark.parametrize("seed", range(2))
def test_packed_equals_unpacked_in_scores_and_gradients(models, architecture, seed):
    model, rng = RewardModel.new(models(architecture), "{prompt}", "fp32", 0).classifier, random.Random(seed)
    assert can_pack(model.base_model)
    prefixes = [[], *(random_ids(rng, 1, 40) for _ in range(5))]
    tails = [random_ids(rng, 1, 30) for _ in range(40)]
    branches = [Branch(rng.choice(prefixes) + tail, rng.randint(1, len(tail))) for tail in tails]

    def outcome(read):
        scores = model.score(read(model.base_model, branches))
        return scores, torch.autograd.grad(scores.sin().mean(), list(model.parameters()))

    torch.testing.assert_close(outcome(packed_states), outcome(unpacked_states), atol=1e-5, rtol=1e-4)


def test_chunked_logprobs_equal_whole_ones_in_values_and_gradients(monkeypatch):
    head, states = torch.nn.Linear(8, 50), torch.randn(23, 8, requires_grad=True)
    tokens = torch.randint(50, (23,))
    monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", 200)
    both = (
        vocabulary.token_logprobs(head, states, tokens, 50, 0.7),
        (head(states) / 0.7).log_softmax(1)[range(23), tokens],
    )
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), [states, head.weight]) for each in both))


def test_many_rollouts_hold_no_more_logits_than_few(models, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", 310 * 16)
    policy = policy_of(models())

    def kept_logits(rows):
        samples, sizes = sample(policy, [Prompt("", [5])] * rows, generator(0)), []

        def note(tensor):
            sizes.append(tensor.numel() if tensor.shape[-1:] == (310,) and tensor.shape[0] != policy.width else 0)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy(samples)
        return sum(sizes)

    assert 0 < kept_logits(64) <= 2 * 310 * 16 >= kept_logits(8)


def test_a_saved_policy_samples_the_same_and_loads_in_plain_transformers(models, tmp_path):
    policy = policy_of(models("llama", "chat"), temperature=0.7, stop=("e",))
    policy.value_head.weight.data.normal_()
    save_policy(policy, tmp_path)
    prompts = [policy.codec.prompt(CHAT)] * 4
    before, after = (sample(each, prompts, generator(0)) for each in (policy, load_policy(tmp_path, "fp32")))
    assert before.texts == after.texts and torch.equal(before.values, after.values)
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_a_missing_weight_is_named(models, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"transformer\.h\.1\.mlp\.c_fc\.weight is missing"):
        policy_of(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"n_positions": 50}, r"wpe\.weight has shape \[96, 32\]"), ({"vocab_size": 99}, "310 tokens")],
)
def test_a_mismatch_is_named(models, tmp_path, change, message):
    config = shutil.copytree(models(), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        policy_of(config.parent)


def test_a_reward_head_is_never_made_up_when_scoring(models):
    with pytest.raises(InputError, match=r"score\.weight is missing"):
        load_frozen(AutoModelForSequenceClassification, models())


def test_there_is_exactly_one_start_token(models):
    codec = Codec.load(models("llama", "chat"))
    for prompt in ("Hi", "", CHAT):
        for ids in (codec.prompt(prompt).ids, codec.encode(prompt, "Yes"), codec.scored_ids(prompt, "No")):
            assert ids[0] == 1 and ids.count(1) == 1
        assert codec.encode(prompt, " Yes")[: len(codec.encode(prompt))] == codec.prompt(prompt).ids


@pytest.mark.parametrize("tokenizer", ["plain", "pieces"])
def test_a_continuation_keeps_its_leading_space(models, tokenizer):
    codec = Codec.load(models(tokenizer=tokenizer))
    assert codec.decode("the food", codec.continuation("the food", " was good")) == " was good"


def test_the_template_leaves_other_braces_alone(models):
    codec = Codec.load(models(), "{x} {prompt} {{y}}")
    assert codec.tokenizer.decode(codec.prompt("{0}").ids) == "{x} {0} {{y}}"


def test_a_saved_reward_model_scores_as_plain_transformers_does(models, tmp_path):
    RewardModel.new(models("llama", "chat"), "{prompt}", "fp32", 0).save(tmp_path)
    answers = ["good", "the soup was very bad"]
    scores = scores_of(CausalScorer(RewardModel.load(tmp_path, "fp32")), [CHAT, CHAT], answers)
    plain, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(tmp_path),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    chats = [[*CHAT, {"role": "assistant", "content": answer}] for answer in answers]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    assert scores == pytest.approx(plain(**batch).logits[:, 0].tolist(), abs=1e-5)
    assert scores[0] != pytest.approx(scores[1], abs=1e-3), "an end token inside the prompt is not the end"
