"""The checkpoint's files. Several ranks are tested in tests/distributed."""

import errno
import json
from itertools import product

import pytest
import torch

from trimtab.distributed import ranks
from trimtab.errors import InputError
from trimtab.training import checkpoints
from trimtab.training.checkpoints import INDEX, needed_parts, read_state, write_state


def trained(steps=0):
    """Return a parameter and a buffer, and their optimiser after that many steps."""
    weight, count = torch.nn.Parameter(torch.arange(12.0).view(4, 3)), torch.tensor(steps)
    optimizer = torch.optim.Adam([weight], fused=True)
    for _ in range(steps):
        weight.grad = weight.detach().cos()
        optimizer.step()
    return {"weight": weight, "count": count}, optimizer


def test_a_state_that_spans_several_files_is_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "FILE_BYTES", 64)
    write_state(tmp_path, *(saved := trained(steps=2)))
    read_state(tmp_path, *(loaded := trained()))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    torch.testing.assert_close(loaded[0], saved[0], atol=0, rtol=0)
    torch.testing.assert_close(loaded[1].state_dict()["state"], saved[1].state_dict()["state"], atol=0, rtol=0)


def test_a_later_format_is_refused(tmp_path):
    write_state(tmp_path, *trained())
    (tmp_path / INDEX).write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="Upgrade trimtab"):
        read_state(tmp_path, *trained())


def test_a_full_disk_is_raised_as_itself(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("safetensors.torch.save", fail)
    with pytest.raises(OSError, match="No space left"):
        write_state(tmp_path, *trained())


def test_a_rank_needs_the_first_part_and_exactly_those_that_hold_its_rows(monkeypatch):
    monkeypatch.setattr(checkpoints, "is_sharded", lambda tensor: True)
    for length, before, now in product((1, 2, 7, 48), range(1, 7), range(1, 7)):
        rows = torch.arange(length)
        for rank, own in enumerate(rows.chunk(now)):
            monkeypatch.setattr(ranks, "world_size", now)
            monkeypatch.setattr(ranks, "rank", rank)
            holders = {part for part, saved in enumerate(rows.chunk(before)) if torch.isin(own, saved).any()}
            assert needed_parts({"matrix": rows}, before) == {0} | holders
