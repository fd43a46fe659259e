"""Long rows need no dense mask. Without a GPU, flex attention runs uncompiled and with no backward pass."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.overrides import TorchFunctionMode

from tests.models.test_families import fallbacks
from tests.models.test_models import policy_of, random_ids
from trimtab.config.core import MemorySettings
from trimtab.models import attention, packing
from trimtab.models.attention import BLOCK, Visibility
from trimtab.models.packing import PACKABLE, Branch, packed_states, plain_states, unpacked_states
from trimtab.models.reward import RewardModel

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="flex attention trains only on a GPU")
FLEX_FAMILIES = [name for name in PACKABLE if name != "gpt2"]
TABLES, CLOSE = ("num_blocks", "indices"), {"atol": 1e-5, "rtol": 1e-4}


def random_row(rng, blocks):
    """Return a row's visibility, and which columns each token's own sequence has."""
    row, length = packing._Row(), blocks * BLOCK
    wanted = torch.zeros(length, length, dtype=torch.bool)
    while len(row.ids) < length:
        shared = rng.choice([0, len(row.last), rng.randint(0, len(row.last))])
        own = min(rng.choice([0, 1, 7, BLOCK, 300]), length - len(row.ids))
        columns = torch.tensor(row.add([0] * (shared + own), shared), dtype=torch.long)
        wanted[columns[:, None], columns] = True
    return Visibility(torch.tensor([row.ends])), wanted.tril()


def long_branches(prefix_tokens, tail_tokens):
    rng = random.Random(0)
    prefixes = [random_ids(rng, size, size) for size in (prefix_tokens, 5, 0)]
    tails = [random_ids(rng, 1, tail_tokens) for _ in range(7)]
    return [Branch(prefixes[number % 3] + tail, len(tail)) for number, tail in enumerate(tails)]


@pytest.fixture
def short_rows_count_as_long(monkeypatch):
    monkeypatch.setattr(attention, "DENSE_TOKENS", 16)
    monkeypatch.setattr(attention, "has_flex_kernel", lambda backbone: True)
    monkeypatch.setattr(attention, "flex_works", attention.flex_works.__wrapped__)


def attend_by_tiles(query, key, value, block_mask, scale):
    """What the compiled kernel does: skip the tiles that are not listed, and test the pairs of partial ones only."""
    length = query.shape[2]

    def listed(counts, columns):
        marks = torch.arange(columns.shape[-1], device=counts.device) < counts[..., None]
        tiles = torch.zeros_like(marks).scatter(-1, columns.long(), marks)
        return tiles.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)

    visible = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    visible &= create_mask(block_mask.mask_mod, 1, 1, length, length, query.device)
    visible |= listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale)


class LargestTensor(TorchFunctionMode):
    values = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("seed", range(8))
def test_the_block_mask_equals_the_dense_one(seed):
    visibility, wanted = random_row(random.Random(seed), blocks=6)
    assert torch.equal(visibility.dense_mask(torch.float32)[0, 0] == 0, wanted)

    ours = visibility.block_mask()
    theirs = create_block_mask(lambda row, head, query, key: wanted[query, key], 1, 1, *wanted.shape, "cpu")
    assert torch.equal(create_mask(ours.mask_mod, 1, 1, *wanted.shape, "cpu")[0, 0], wanted)
    for table in (f"{kind}{side}_{part}" for kind in ("", "full_") for side in ("kv", "q") for part in TABLES):
        torch.testing.assert_close(getattr(ours, table), getattr(theirs, table))


def test_a_block_mask_is_built_without_a_length_by_length_tensor():
    visibility, _ = random_row(random.Random(0), blocks=64)
    with LargestTensor() as largest:
        visibility.block_mask()
    assert 0 < largest.values <= (64 * BLOCK) ** 2 / BLOCK


@pytest.mark.usefixtures("short_rows_count_as_long")
@pytest.mark.parametrize("family", FLEX_FAMILIES)
def test_under_a_block_mask_scores_and_gradients_equal_the_plain_ones(models, family, monkeypatch):
    monkeypatch.setattr(attention, "flex_kernel", lambda: attend_by_tiles)
    monkeypatch.setattr(Visibility, "dense_mask", None)
    monkeypatch.setattr(attention, "flex_works", lambda *_: True)
    model = RewardModel.new(models(family), "{prompt}", "fp32", 0, MemorySettings(gradient_checkpointing=True))

    def outcome(layout):
        scores = model.head(layout(model.backbone, long_branches(60, 30)))
        return scores, torch.autograd.grad(scores.sin().mean(), list(model.parameters()))

    torch.testing.assert_close(outcome(packed_states), outcome(plain_states), atol=1e-5, rtol=1e-4)


@pytest.mark.usefixtures("short_rows_count_as_long")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_uncompiled_flex_attention_gives_the_same_log_probabilities(models, monkeypatch):
    monkeypatch.setattr(attention, "flex_kernel", lambda: flex_attention)
    monkeypatch.setattr(attention, "flex_works", lambda *_: True)
    policy, branches = policy_of(models("llama")), long_branches(60, 30)
    flex, plain = (policy.head()(layout(policy.backbone, branches)) for layout in (packed_states, plain_states))
    assert policy.backbone.config._attn_implementation == attention.EITHER_MASK
    torch.testing.assert_close(flex.log_softmax(1), plain.log_softmax(1), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("short_rows_count_as_long")
@pytest.mark.parametrize(
    ("kernel", "works"),
    [(attend_by_tiles, True), (lambda *inputs, **_: F.scaled_dot_product_attention(*inputs), False), (None, False)],
    ids=["right", "ignores-the-mask", "crashes"],
)
def test_a_kernel_that_is_wrong_or_crashes_gives_way_to_dense_masks(models, kernel, works, monkeypatch, caplog):
    monkeypatch.setattr(attention, "flex_kernel", lambda: kernel)
    backbone, branches = policy_of(models("llama")).backbone, long_branches(60, 30)
    with torch.no_grad():
        torch.testing.assert_close(packed_states(backbone, branches), plain_states(backbone, branches), **CLOSE)
    assert len(fallbacks(caplog)) == (not works)


@torch.no_grad()
def test_long_padded_rows_need_no_mask(models, monkeypatch):
    monkeypatch.setattr(attention, "DENSE_TOKENS", 16)
    backbone, branches, masks = policy_of(models("granite")).backbone, long_branches(60, 30), []
    backbone.layers[0].register_forward_pre_hook(
        lambda *call: masks.append(call[2]["attention_mask"]), with_kwargs=True
    )
    torch.testing.assert_close(unpacked_states(backbone, branches), plain_states(backbone, branches), **CLOSE)
    assert masks[0] is None


def test_cudnn_attention_is_off(models):
    torch.backends.cuda.enable_cudnn_sdp(True)
    policy_of(models())
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def long_reward_model(models, precision):
    folder = models("llama", hidden_size=256, max_position_embeddings=2**16, initializer_range=0.02)
    return RewardModel.new(folder, "{prompt}", precision, 0, MemorySettings(gradient_checkpointing=True))


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_compiled_kernel_gives_the_plain_scores_and_gradients_at_any_length(models, precision, caplog):
    model = long_reward_model(models, precision)

    def outcome(branches, layout):
        model.fast_paths.layout = layout
        scores = model(branches)
        gradients = torch.autograd.grad(scores.sin().mean(), list(model.parameters()))
        return scores.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    for branches in (long_branches(tokens, 400) for tokens in (1100, 3000, 2000)):
        for flex, plain in zip(outcome(branches, packed_states), outcome(branches, plain_states), strict=True):
            assert (flex - plain).norm() <= model.tolerance * plain.norm()
    assert model.backbone.config._attn_implementation == attention.EITHER_MASK and not fallbacks(caplog)


@needs_gpu
def test_a_long_row_trains_in_less_memory_than_its_dense_mask_would_take(models):
    model, tokens = long_reward_model(models, "bf16"), 2**15
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(long_branches(tokens, 400)).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * tokens**2
