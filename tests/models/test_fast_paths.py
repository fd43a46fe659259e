"""The checks on the first batch, against planted faults, and the budget of a model that cannot pack."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import gaps_from_plain, prompts_of
from tests.models.test_families import fallbacks
from tests.models.test_models import policy_of, random_ids
from tests.training.test_training import SETTINGS, build
from trimtab.data.batching import Padded, split_by_budget
from trimtab.distributed import ranks
from trimtab.errors import InputError
from trimtab.methods.reward_modelling import Comparison, Comparisons
from trimtab.models import attention, packing
from trimtab.models import policy as policy_module
from trimtab.models.packing import Branch
from trimtab.models.reward import RewardModel
from trimtab.sampling import decoding
from trimtab.sampling.sampler import sample
from trimtab.training.loop import accumulate
from trimtab.training.randomness import generator

BRANCHES = [Branch([5, 6, *prompt.ids], 1) for prompt in prompts_of(2, 9, 21)]


def leak_between_tails(monkeypatch):
    plain = attention.Visibility
    monkeypatch.setattr(attention, "Visibility", lambda ends: plain(torch.full_like(ends, ends.shape[1])))


def stretch_positions(monkeypatch):
    plain = packing._last_layer
    monkeypatch.setattr(packing, "_last_layer", lambda model, ids, at, mask: plain(model, ids, 2 * at, mask))


def crash_when_packing(monkeypatch):
    monkeypatch.setattr(packing, "_assign_rows", lambda *_: {}["row"])


def scale_the_head(monkeypatch):
    plain = policy_module.output_head
    monkeypatch.setattr(
        policy_module, "output_head", lambda lm, bf16, *_: lambda states: 1.05 * plain(lm, bf16)(states)
    )


def count_padding_in_the_cache(monkeypatch):
    monkeypatch.setattr(decoding, "positions_of", lambda mask: 2 * mask.cumsum(1))


FAULTS = {
    leak_between_tails: ["Packing"],
    stretch_positions: ["Packing", "Padding"],
    crash_when_packing: ["Packing for LlamaForCausalLM fails with KeyError"],
    scale_the_head: ["The linear output head"],
    count_padding_in_the_cache: ["Cached decoding"],
}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_gives_a_warning_and_still_the_right_result(models, plant, monkeypatch, caplog):
    plant(monkeypatch)
    assert max(gaps_from_plain(models("llama"))) < 1e-4
    assert all(map(str.startswith, fallbacks(caplog), FAULTS[plant])) and len(fallbacks(caplog)) == len(FAULTS[plant])


@pytest.mark.parametrize("is_faulty", [False, True])
def test_in_bf16_the_check_tells_a_fault_from_rounding(models, is_faulty, monkeypatch):
    if is_faulty:
        leak_between_tails(monkeypatch)
    model = RewardModel.new(models("llama"), "{prompt}", "bf16", 0)
    model.read(BRANCHES)
    assert model.packs != is_faulty


def test_the_checks_run_once_and_change_no_weight_gradient_or_random_state(models):
    policy, passes = policy_of(models("llama"), "bf16"), []
    weights, state = {name: each.clone() for name, each in policy.state_dict().items()}, torch.get_rng_state()
    reference = policy.reference()
    samples = sample(policy, prompts_of(2, 9), generator(0))
    assert None not in vars(reference.fast_paths).values()
    assert torch.equal(torch.get_rng_state(), state) and all(each.grad is None for each in policy.parameters())
    torch.testing.assert_close(policy.state_dict(), weights, atol=0, rtol=0)

    policy.backbone.register_forward_hook(lambda *_: passes.append(1))
    policy(samples)
    assert len(passes) == 1

    # Autocast caches the weights that it casts. Those from a check without gradients must not be used for training.
    fresh = policy_of(models("llama"), "bf16")
    fresh(samples).logp.sum().backward()
    assert all(each.grad is not None for each in fresh.lm.parameters())


def test_a_fault_on_another_rank_decides_for_a_model_in_training_but_not_for_a_scorer(models, monkeypatch):
    trained, scorer = (RewardModel.new(models("llama"), "{prompt}", "fp32", 0) for _ in range(2))
    answers = iter([None, "differs", None])  # on being finite, on packing and on padding
    monkeypatch.setattr(ranks, "all_gather", lambda own: [own, next(answers)])
    torch.testing.assert_close(trained.read(BRANCHES), scorer.freeze().read(BRANCHES), atol=1e-5, rtol=0)
    assert scorer.packs and not trained.packs


def test_a_model_that_looks_ahead_is_refused(models):
    with pytest.raises(InputError, match="see the tokens after it"):
        sample(policy_of(models("bert", initializer_range=0.3)), prompts_of(2), generator(0))


def test_weights_that_are_not_finite_are_refused(models, tmp_path):
    file = shutil.copytree(models("llama"), tmp_path / "model") / "model.safetensors"
    save_file(load_file(file) | {"model.norm.weight": torch.full([32], torch.nan)}, file, {"format": "pt"})
    with pytest.raises(InputError, match="not finite"):
        sample(policy_of(file.parent), prompts_of(2), generator(0))
    with pytest.raises(InputError, match="not finite"):
        RewardModel.new(file.parent, "{prompt}", "fp32", 0).read(BRANCHES)


@pytest.mark.parametrize("seed", range(20))
def test_each_run_of_padded_rows_is_the_longest_that_fits(seed):
    rng = random.Random(seed)
    sizes = [Padded(rng.randint(1, 4), rng.choice([1, 3, 10, 90])) for _ in range(40)]

    def tokens(rows):
        return sum(row.sequences for row in rows) * max(row.longest for row in rows)

    runs = list(split_by_budget(sizes, 200))
    assert [row for run in runs for row in run] == list(range(40))
    assert all(len(run) == 1 or tokens(sizes[run.start : run.stop]) <= 200 for run in runs)
    assert all(tokens(sizes[run.start : run.stop + 1]) > 200 for run in runs[:-1])


def test_no_pass_of_a_model_that_cannot_pack_exceeds_the_budget(models):
    learner, tokens = build(models("gemma2"), replace(SETTINGS["reward"], micro_batch_tokens=200)), []
    rng = random.Random(0)
    batch = Comparisons([Comparison(random_ids(rng, size, size), [[5], [6]], [0]) for size in [90] + [1] * 30])
    assert sum(batch.lengths()) <= 200, "packed, it would be one pass"
    learner.model.backbone.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: tokens.append(ids[0].numel())
    )
    accumulate(learner, batch)
    assert max(tokens) == 2 * 91
