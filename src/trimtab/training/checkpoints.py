"""A run's whole state as one safetensors file. Where that file is kept is up to the caller."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from trimtab.distributed import ranks
from trimtab.distributed.sharding import full_tensor, sharded_like

STATE = "state.safetensors"


class Checkpoints(Protocol):
    def latest(self) -> tuple[int, Path] | None:
        """The step and folder of the newest whole checkpoint."""

    def save(self, step: int, write: Callable[[Path], None]) -> None: ...

    def wait(self) -> None:
        """Return once the last one saved is safely stored."""


def full_state(changing: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The same for any number of processes, sharded or not. All must call it, and the leader gets it."""
    tensors = {f"value/{name}": tensor for name, tensor in changing.items()}
    for name, tensor in changing.items():
        tensors |= {f"{kind}/{name}": moment for kind, moment in sorted(optimizer.state.get(tensor, {}).items())}
    gathered = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in gathered if ranks.is_rank_zero()}


def write_state(state: dict[str, Tensor], folder: Path) -> None:
    save_file(state, folder / STATE)


@torch.no_grad()
def read_state(folder: Path, changing: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    stored = load_file(folder / STATE)
    for name, tensor in changing.items():
        tensor.copy_(sharded_like(tensor, stored.pop(f"value/{name}")))
    for key, moment in stored.items():
        kind, name = key.split("/")
        tensor = changing[name]
        is_count = kind == "step"
        optimizer.state[tensor][kind] = (
            moment.to(tensor.device, copy=True) if is_count else sharded_like(tensor, moment)
        )
