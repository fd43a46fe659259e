"""Save and load the training state as one safetensors file. The caller decides where the file is stored."""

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
        """Return the step and the folder of the newest complete checkpoint."""

    def save(self, step: int, write: Callable[[Path], None]) -> None: ...

    def wait(self) -> None:
        """Block until the last checkpoint has been uploaded."""


def full_state(trained: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Gather weights and optimiser state, unsharded. Every rank must call this; only rank 0 gets the tensors."""
    tensors = {f"value/{name}": tensor for name, tensor in trained.items()}
    for name, tensor in trained.items():
        tensors |= {f"{kind}/{name}": moment for kind, moment in sorted(optimizer.state.get(tensor, {}).items())}
    gathered = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in gathered if ranks.is_rank_zero()}


def write_state(state: dict[str, Tensor], folder: Path) -> None:
    save_file(state, folder / STATE)


@torch.no_grad()
def read_state(folder: Path, trained: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    stored = load_file(folder / STATE)
    for name, tensor in trained.items():
        tensor.copy_(sharded_like(tensor, stored.pop(f"value/{name}")))
    for key, moment in stored.items():
        kind, name = key.split("/")
        tensor = trained[name]
        is_scalar = kind == "step"  # Adam's step count is never sharded
        restored = moment.to(tensor.device, copy=True) if is_scalar else sharded_like(tensor, moment)
        optimizer.state[tensor][kind] = restored
