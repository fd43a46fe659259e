"""Each shortcut that only a large model takes, forced on a tiny one, against the plain way."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks

from benchmarks.versus.products import Products
from tests.models.test_models import policy_of, random_ids
from tests.training.test_training import SETTINGS, build, logged
from trimtab.config.core import MemorySettings
from trimtab.data.batching import split_by_budget
from trimtab.data.content import Prompt
from trimtab.methods.online.learner import OnlineLearner
from trimtab.models import attention, half_precision, packing, reordering
from trimtab.models.half_precision import Centred
from trimtab.models.llama_blocks import LLAMA_LIKE
from trimtab.models.packing import PACKABLE, Branch, packed_states, unpacked_states
from trimtab.models.policy import Policy, Trajectories
from trimtab.models.vocabulary import token_logprobs
from trimtab.sampling.sampler import sample
from trimtab.training.loop import Step, accumulate
from trimtab.training.randomness import generator


@pytest.fixture
def branches():
    rng = random.Random(0)
    prefixes = [random_ids(rng, 5, 30) for _ in range(3)]
    return [Branch(prefix + random_ids(rng, 2, 9), wanted) for prefix in prefixes for wanted in (1, 3, 3)]


def assert_packed_as_padded(backbone, branches):
    def outcome(layout):
        states = layout(backbone, branches)
        return states, torch.autograd.grad(states.sin().mean(), list(backbone.parameters()))

    padded = outcome(unpacked_states)
    torch.testing.assert_close(outcome(packed_states), padded, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", PACKABLE)
def test_the_last_mlp_runs_only_on_wanted_tokens(models, monkeypatch, branches, family):
    monkeypatch.setattr(packing, "LEAST_SAVING", 0)
    backbone, shapes = policy_of(models(family)).backbone, []
    first_layer = next(packing.blocks_of(backbone)[-1].mlp.children())
    first_layer.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert_packed_as_padded(backbone, branches)
    assert shapes[-1][:-1].numel() <= sum(branch.wanted for branch in branches) < shapes[0][:-1].numel()


def test_gradient_checkpointing_recomputes_the_same_last_block(models, monkeypatch, branches):
    monkeypatch.setattr(packing, "LEAST_SAVING", 0)
    policy = policy_of(models()).prepare(MemorySettings(gradient_checkpointing=True), 0)
    assert_packed_as_padded(policy.backbone, branches)


def random_tree(seed):
    """Sequences that fork from each other anywhere. Some are equal, and some are the start of another."""
    rng = random.Random(seed)
    sequences = [random_ids(rng, 5, 12) for _ in range(2)]
    for _ in range(12):
        other = rng.choice(sequences)
        sequences.append(other[: rng.choice([len(other), rng.randint(1, len(other))])] + random_ids(rng, 0, 6))
    return [Branch(ids, rng.randint(1, len(ids))) for ids in sequences]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU uses masks")
@pytest.mark.parametrize("kernel", ["by_products", "_fused"])
@pytest.mark.parametrize("family", PACKABLE)
def test_attention_for_one_sequence_at_a_time_is_the_plain_one(models, monkeypatch, family, kernel):
    plain, calls = getattr(attention, kernel), []
    monkeypatch.setattr(attention, "WIDE_HEAD", 1)
    monkeypatch.setattr(attention, "SHORT_TOKENS", 0)
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 4)
    monkeypatch.setattr(attention, "has_slow_kernel", lambda _: kernel == "by_products")
    monkeypatch.setattr(attention, kernel, lambda *inputs: calls.append(1) or plain(*inputs))
    policy = policy_of(models(family)).prepare(MemorySettings(gradient_checkpointing=family == "llama"), 0)
    assert_packed_as_padded(policy.backbone, random_tree(family))
    assert calls


@pytest.mark.parametrize("wide_head", [1, 64], ids=["by forks", "under a mask"])
@pytest.mark.parametrize("seed", range(4))
def test_a_token_is_computed_once_for_all_sequences_that_start_alike(models, monkeypatch, seed, wide_head):
    monkeypatch.setattr(attention, "WIDE_HEAD", wide_head)
    monkeypatch.setattr(attention, "SHORT_TOKENS", 0)
    backbone, branches, read = policy_of(models("llama")).backbone, random_tree(seed), []
    backbone.embed_tokens.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].count_nonzero()))
    assert_packed_as_padded(backbone, branches)
    assert read[-1] == len({tuple(ids[: end + 1]) for ids, _ in branches for end in range(len(ids))})


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU uses masks")
@pytest.mark.parametrize("extra", [0, 1])
def test_only_a_batch_of_short_sequences_shares_one_mask(models, monkeypatch, extra):
    plain, calls = attention._fused, []
    monkeypatch.setattr(attention, "WIDE_HEAD", 1)
    monkeypatch.setattr(attention, "_fused", lambda *inputs: calls.append(1) or plain(*inputs))
    branches = [Branch([5] * (attention.SHORT_TOKENS + extra), 1), Branch([6, 7], 1)]
    packed_states(policy_of(models("llama")).backbone, branches)
    assert bool(calls) == bool(extra)


def answers_to(prompts, lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(3, 50, mask.shape, generator=generator(0))
    return Trajectories([Prompt("", ids) for ids in prompts], tokens, mask)


def test_answers_to_a_prompt_that_nearly_fills_the_budget_share_a_pass():
    sizes = answers_to([[5] * 1500] * 8 + [[6] * 1500] * 8, [30] * 16).packed_sizes()
    assert list(split_by_budget(sizes, 2048)) == [range(8), range(8, 16)]


@pytest.mark.parametrize("seed", range(40))
def test_rows_that_share_tokens_are_packed_within_the_budget(seed):
    rng = random.Random(seed)
    system, longest = random_ids(rng, 1, rng.choice([5, 200, 900])), rng.choice([10, 100, 600])
    prompts = [system + random_ids(rng, 1, rng.choice([5, 100, 600])) for _ in range(8)]
    prompts = [prompt for prompt in prompts for _ in range(rng.randint(1, 8))]
    batch = answers_to(prompts, [rng.randint(1, longest) for _ in prompts])
    runs = list(split_by_budget(batch.packed_sizes(), 2048))
    assert [row for run in runs for row in run] == list(range(len(prompts)))
    for part in (batch.take(run) for run in runs if len(run) > 1):
        branches = [Branch(prompt + ids, 1) for prompt, ids in zip(part.openings(), part.ids(), strict=True)]
        assert sum(group.tokens for group in packing._groups(branches, packing.GROUP_TOKENS)) <= 2048


@pytest.mark.parametrize("family", LLAMA_LIKE)
def test_a_norm_under_autocast_is_the_plain_one_rounded_once(models, family):
    norm = policy_of(models(family)).backbone.layers[0].input_layernorm
    norm.weight.data.uniform_(0.5, 2, generator=generator(0))
    # The second row is so small that epsilon counts.
    states = torch.randn(2, 5, len(norm.weight), generator=generator(1)) * torch.tensor([3, 1e-3])[:, None, None]
    inputs, gradient = [states.requires_grad_(), norm.weight], torch.randn(states.shape, generator=generator(2))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = norm(states)
    both = rounded, norm(states).bfloat16()
    torch.testing.assert_close(*both)
    # The backward pass reads the normalised states in bf16, as every product does its input.
    for ours, plain in zip(*(torch.autograd.grad(each, inputs, gradient.bfloat16()) for each in both), strict=True):
        assert ((ours - plain).norm(dim=-1) < 2**-8 * plain.norm(dim=-1)).all()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("family", LLAMA_LIKE)
def test_an_mlp_keeps_less_and_repeats_no_product(models, family, bf16):
    mlp = policy_of(models(family)).backbone.layers[0].mlp.cpu()
    states = torch.randn(7, mlp.up_proj.in_features, generator=generator(0), requires_grad=True)

    def outcome(kind):
        kept = []
        with Products() as products:
            keeping = saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each)
            with keeping, torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                output = kind.forward(mlp, states)
            gradients = torch.autograd.grad(output.sin().sum(), [states, *mlp.parameters()])
        return gradients, products.operations, sum(each.shape == (7, mlp.up_proj.out_features) for each in kept)

    (gradients, operations, wide), (plain_gradients, *plain) = outcome(type(mlp)), outcome(type(mlp).__base__)
    torch.testing.assert_close(gradients, plain_gradients, atol=0, rtol=0)
    assert wide == 2 and plain == [operations, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_softmax_in_pieces_is_the_plain_one(monkeypatch, dtype):
    logits = torch.randn(23, 50, generator=generator(0)).to(dtype).requires_grad_()
    tokens, weights = torch.randint(50, (23,), generator=generator(1)), torch.randn(23, generator=generator(2))
    monkeypatch.setattr(half_precision, "CPU_CHUNK", 200)
    both = (
        token_logprobs(lambda states: states, logits, tokens, 50, 0.7),
        -F.cross_entropy(logits.float() / 0.7, tokens, reduction="none"),
    )
    assert torch.equal(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, logits)[0] for each in both))


def test_centring_in_pieces_changes_no_bit(monkeypatch):
    monkeypatch.setattr(half_precision, "CPU_CHUNK", 32)
    matrix = torch.randn(23, 8, generator=generator(0), requires_grad=True)
    row = matrix.detach().mean(0)
    both = Centred.apply(matrix, row), (matrix - row).bfloat16()
    assert torch.equal(*both)
    assert torch.equal(*(torch.autograd.grad(each.square().sum(), matrix)[0] for each in both))


@pytest.mark.skipif(torch.cuda.is_available() or not torch.backends.mkldnn.is_available(), reason="it needs oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "llama", "phi"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_decoding_with_reordered_weights_follows_the_current_ones(models, monkeypatch, family, precision, tolerance):
    if precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this processor")
    monkeypatch.setattr(reordering, "LEAST_VALUES", 0)
    policy, prompts = policy_of(models(family), precision), [Prompt("", [5, 6, 7]), Prompt("", [8])] * 8
    for _ in range(2):
        with torch.profiler.profile() as profile:
            samples = sample(policy, prompts, generator(0))
        assert any("_linear_pointwise" in event.key for event in profile.key_averages())
        torch.testing.assert_close(samples.logp, policy.read(samples).logp, atol=tolerance, rtol=0)
        assert not any("forward" in vars(module) for module in policy.modules())
        for weight in policy.parameters():
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator(1))


@pytest.mark.parametrize(
    ("name", "changes", "saved"),
    [
        ("rloo", {}, 1),
        ("grpo", {"epochs": 2}, 1),
        ("ppo", {"minibatches": 1}, 1),
        ("ppo", {}, 0),
        ("rloo", {"micro_batch_tokens": 16}, 0),
        ("grpo", {"kl_coef": 0, "skip_tied_groups": True, "epochs": 2}, None),
    ],
)
def test_the_update_takes_over_the_pass_that_read_its_samples(models, monkeypatch, name, changes, saved):
    settings, forward, passes = replace(SETTINGS[name], **changes), Policy.forward, []
    monkeypatch.setattr(Policy, "forward", lambda *inputs: passes.append(1) or forward(*inputs))

    def outcome():
        passes.clear()
        steps = logged(learner := build(models(), settings, "bf16"))
        return learner.policy.state_dict(), len(passes), sum(not values["tied_groups"] for values in steps)

    weights, count, steps_without_ties = outcome()
    monkeypatch.setattr(OnlineLearner, "_read", lambda self, *inputs: self.policy.read(*inputs))
    plain_weights, plain_count, _ = outcome()
    torch.testing.assert_close(weights, plain_weights, atol=0, rtol=0)
    assert plain_count - count == (steps_without_ties if saved is None else saved * settings.steps)


@pytest.mark.parametrize("name", ["rloo", "grpo"])
def test_one_update_with_no_kl_needs_no_pass_to_read_its_samples(models, monkeypatch, name):
    settings, forward, passes = replace(SETTINGS[name], kl_coef=0, micro_batch_tokens=16), Policy.forward, []
    monkeypatch.setattr(Policy, "forward", lambda *inputs: passes.append(1) or forward(*inputs))

    def outcome(**changes):
        passes.clear()
        learner = build(models(), replace(settings, epochs=1, minibatches=1), "bf16")
        learner.source = replace(learner.source, **changes)
        accumulate(learner, next(learner.batches(Step(1, 0, lambda event: None))))
        return [each.grad for each in learner.policy.lm.parameters()], len(passes)

    (gradients, count), (plain_gradients, plain_count) = outcome(), outcome(needs_exact_logp=True)
    torch.testing.assert_close(gradients, plain_gradients)
    assert count < plain_count
