"""Several processes over gloo, beside one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import devices
from tests.distributed.group import on_ranks
from tests.distributed.worker import CASES, load_and_sample, train_all, train_and_export
from trimtab.distributed import ranks

ROUNDING = {"atol": devices.ROUNDING, "rtol": 5 * devices.ROUNDING}


def weights(folder, resumed_from=0):
    return load_file(folder / f"from-{resumed_from}")


def metrics(folder):
    return json.loads((folder / "metrics-from-0").read_bytes())["metrics"]


def several(count):
    too_few = 0 < torch.cuda.device_count() < count
    return lambda test: pytest.mark.slow(pytest.mark.skipif(too_few, reason="each process needs a GPU")(test))


@pytest.fixture(scope="module")
def half_model(models, tmp_path_factory):
    """A model that is stored in bf16."""
    folder = shutil.copytree(models("llama"), tmp_path_factory.mktemp("half") / "model")
    AutoModelForCausalLM.from_pretrained(models("llama"), dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def two(models, half_model, tmp_path_factory):
    """The folder with every case's results on two ranks."""
    on_ranks(2, train_all, models(), half_model, root := tmp_path_factory.mktemp("two"))
    return root


@pytest.fixture
def resumable(two, tmp_path):
    """A store with the checkpoints of steps 2 and 4, from two ranks."""
    shutil.copytree(two / "fsdp-adam/checkpoints", tmp_path / "checkpoints")
    return tmp_path


@several(2)
def test_two_processes_train_as_one_does_also_sharded(models, half_model, two, tmp_path, subtests):
    runs = [(models(), case, case) for case in CASES]
    for model, case, name in runs + [(half_model, case, f"half-{case}") for case in ("fsdp-rloo", "fsdp-lora")]:
        with subtests.test(name):
            train_and_export(model, case, tmp_path / name)
            torch.testing.assert_close(weights(two / name), weights(tmp_path / name), **ROUNDING)
            torch.testing.assert_close(metrics(two / name), metrics(tmp_path / name), atol=1e-3, rtol=1e-3)
    assert metrics(two / "bf16")[0]["kl"] == 0


@several(2)
def test_a_rank_loads_only_its_shard_and_sampling_gathers_each_block_once(half_model):
    on_ranks(2, load_and_sample, half_model)


@several(2)
def test_two_ranks_each_store_a_part_and_resume_exactly(two):
    folder = two / "fsdp-adam"
    torch.testing.assert_close(weights(folder, 4), weights(folder), atol=1e-5 * torch.cuda.is_available(), rtol=0)
    [second] = map(load_file, folder.glob("checkpoints/key/4/*-parts/1/*/*.safetensors"))
    name = "lm.transformer.h.0.mlp.c_fc.weight"
    assert 2 * second[f"exp_avg/policy.{name}"].numel() == weights(folder)[name].numel()


@pytest.mark.parametrize("count", [1, 3, 4])  # three do not divide the matrices evenly
@several(4)
def test_a_checkpoint_from_two_ranks_resumes_on_any_number(models, two, resumable, count):
    on_ranks(count, train_and_export, models(), "fsdp-adam", resumable)
    torch.testing.assert_close(weights(resumable, 4), weights(two / "fsdp-adam"), **ROUNDING)


@several(2)
def test_a_part_that_only_one_rank_finds_damaged_sends_all_to_the_checkpoint_before(models, two, resumable):
    [file] = resumable.glob("checkpoints/key/4/*-parts/1/*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"junk")
    on_ranks(2, train_and_export, models(), "fsdp-adam", resumable)
    torch.testing.assert_close(weights(resumable, 2), weights(two / "fsdp-adam"), **ROUNDING)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("rows", [1, 2, 7, 30])
def test_every_row_counts_once_and_all_take_as_many_turns(monkeypatch, count, rows):
    lengths, taken = torch.randint(1, 30, (rows,), generator=torch.Generator().manual_seed(rows)).tolist(), []
    monkeypatch.setattr(ranks, "world_size", count)
    for rank in range(count):
        monkeypatch.setattr(ranks, "rank", rank)
        taken.append(ranks.micro_batches(lengths, 25))
    assert [row for turns in taken for turn in turns if turn.is_real for row in turn.rows] == list(range(rows))
    assert len(set(map(len, taken))) == 1
    assert all(len(rows) == 1 or sum(lengths[row] for row in rows) <= 25 for turns in taken for rows, _ in turns)
