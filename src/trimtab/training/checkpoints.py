"""Save and load the training state with torch.distributed.checkpoint. The caller decides where the files are stored.

Each rank writes a part: its own rows of every sharded tensor, as safetensors. Part 0 also holds the replicated tensors
and `checkpoint.json`, with the format's version and every tensor's whole shape.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Protocol, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from trimtab.distributed import ranks
from trimtab.distributed.sharding import is_sharded, local_tensor, own_rows, rows_per_rank
from trimtab.errors import InputError
from trimtab.versions import from_json, to_json

INDEX = "checkpoint.json"
FILE_BYTES = 2**27  # a file is put together in memory, so a part is split into files of about this size


class Checkpoints(Protocol):
    """Every rank must call each method."""

    def latest(self, needed: Callable[[int], Iterable[int]]) -> tuple[int, Path] | None:
        """Return the newest complete checkpoint's step, and a folder with the `needed` ones of that many parts."""

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        """Store what `write` puts in a folder as this rank's part."""

    def wait(self) -> None:
        """Block until all parts of the last checkpoint have been uploaded."""


def write_state(folder: Path, trained: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    """Write this rank's part. Every rank must call this."""
    state = {f"value/{name}": tensor.detach().contiguous() for name, tensor in trained.items()}
    for name, tensor in trained.items():
        state |= {f"{kind}/{name}": moment.contiguous() for kind, moment in optimizer.state.get(tensor, {}).items()}
    ends = accumulate(local_tensor(tensor).nbytes for tensor in state.values())
    files = {key: 1 + end // FILE_BYTES for key, end in zip(state, ends, strict=True)}
    with _own_errors():
        dcp.save(
            state,
            storage_writer=dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True),
            planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
            no_dist=ranks.world_size == 1,
        )
    if ranks.is_rank_zero():
        (folder / INDEX).write_bytes(to_json({"shapes": {key: tensor.shape for key, tensor in state.items()}}))


def needed_parts(trained: Mapping[str, Tensor], parts: int) -> set[int]:
    """Return which of a checkpoint's parts hold something that this rank does."""
    if not (lengths := {len(tensor) for tensor in trained.values() if is_sharded(tensor)}):
        return set(range(parts))
    return {0} | {row // rows_per_rank(length, parts) for length in lengths for row in own_rows(length)}


def read_state(folder: Path, trained: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    """Load this rank's share, whatever number of ranks saved it. A buffer that it lacks keeps its initial value."""
    reader = _PartsReader(str(folder))
    stored = reader.read_metadata().state_dict_metadata
    for name, tensor in trained.items():
        if isinstance(tensor, nn.Parameter) and f"value/{name}" not in stored:
            raise InputError(f"The checkpoint lacks {name}. Delete the store's folder `checkpoints` to start afresh.")
    state = {}
    for key in stored:
        kind, name = key.split("/")
        tensor = trained[name]
        if kind == "value":
            state[key] = tensor.detach()
        else:  # Adam's step count is one number, and its moments are sharded as their parameter is
            moment = torch.zeros((), device=tensor.device) if kind == "step" else torch.zeros_like(tensor)
            state[key] = optimizer.state[tensor][kind] = moment
    with _own_errors():
        dcp.load(state, storage_reader=reader, no_dist=True)


class _PartsReader(dcp.HuggingFaceStorageReader):
    """Its base class infers shapes from the rows that it finds, but a rank has only the parts that it needs."""

    def read_metadata(self) -> dcp.Metadata:
        shapes = from_json((Path(self.path) / INDEX).read_bytes(), "The checkpoint")["shapes"]
        metadata = super().read_metadata()
        for key, shape in shapes.items():
            cast(dcp.TensorStorageMetadata, metadata.state_dict_metadata[key]).size = torch.Size(shape)
        return metadata


@contextmanager
def _own_errors() -> Iterator[None]:
    """Raise what went wrong, such as a full disk. torch wraps it in a BaseException, which nothing would explain."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as wrapped:
            error, _ = next(iter(wrapped.failures.values()))
            raise error from None
