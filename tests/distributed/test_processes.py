"""Two processes over gloo, beside one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.distributed.worker import CASES, train_and_export
from trimtab.distributed import ranks

ROOT = Path(__file__).parents[2]


def weights(folder, resumed_from=0):
    return load_file(folder / f"from-{resumed_from}")


def metrics(folder):
    return json.loads((folder / "metrics-from-0").read_bytes())["metrics"]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="each process needs a GPU of its own")
def test_two_processes_train_as_one_does_also_sharded_and_resumed(models, tmp_path, subtests):
    one, two = tmp_path / "one", tmp_path / "two"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    subprocess.run(
        [*torchrun, "-m", "tests.distributed.worker", models(), two], env=environment, check=True, timeout=600
    )

    for case in CASES:
        with subtests.test(case):
            train_and_export(models(), case, one / case)
            torch.testing.assert_close(weights(two / case), weights(one / case), atol=2e-5, rtol=1e-4)
            torch.testing.assert_close(metrics(two / case), metrics(one / case), atol=1e-3, rtol=1e-3)

    whole = weights(two / "fsdp-adam")
    torch.testing.assert_close(weights(two / "fsdp-adam", 4), whole, atol=1e-5 * torch.cuda.is_available(), rtol=0)
    shutil.copytree(two / "fsdp-adam/checkpoints", tmp_path / "alone/checkpoints")
    train_and_export(models(), "fsdp-adam", tmp_path / "alone")
    torch.testing.assert_close(weights(tmp_path / "alone", 4), whole, atol=2e-5, rtol=1e-4)
    assert metrics(two / "bf16")[0]["kl"] == 0


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("rows", [1, 2, 7, 30])
def test_every_row_counts_once_and_all_take_as_many_turns(monkeypatch, count, rows):
    lengths, taken = torch.randint(1, 30, (rows,), generator=torch.Generator().manual_seed(rows)).tolist(), []
    monkeypatch.setattr(ranks, "world_size", count)
    for rank in range(count):
        monkeypatch.setattr(ranks, "rank", rank)
        taken.append(ranks.micro_batches(lengths, 25))
    assert [row for turns in taken for turn in turns if turn.counts for row in turn.rows] == list(range(rows))
    assert len(set(map(len, taken))) == 1
    assert all(len(rows) == 1 or sum(lengths[row] for row in rows) <= 25 for turns in taken for rows, _ in turns)
