"""A run's whole state as one safetensors file. Where that file is kept is up to the caller."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

STATE = "state.safetensors"


class Checkpoints(Protocol):
    def latest(self) -> tuple[int, Path] | None:
        """The step and folder of the newest whole checkpoint."""

    def save(self, step: int, write: Callable[[Path], None]) -> None: ...

    def wait(self) -> None:
        """Return once the last one saved is safely stored."""


def write_state(folder: Path, method: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tensors = {f"method/{name}": tensor.detach().contiguous() for name, tensor in _tensors(method).items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
    save_file(tensors, folder / STATE)


@torch.no_grad()
def read_state(folder: Path, method: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    stored = load_file(folder / STATE)
    for name, tensor in _tensors(method).items():
        tensor.copy_(stored.pop(f"method/{name}"))
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in stored.items():
        _, index, name = key.split("/")
        state[int(index)][name] = tensor.clone()
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _tensors(method: nn.Module) -> dict[str, Tensor]:
    return {**dict(method.named_parameters()), **dict(method.named_buffers())}
