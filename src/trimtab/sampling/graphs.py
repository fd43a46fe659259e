"""Decoding steps of fixed shapes and addresses, which a GPU replays as a CUDA graph with a single launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from trimtab.models.agreement import disagreement, warn_of_fallback
from trimtab.sampling.slots import SlotModel

COLUMNS_AT_ONCE = 256  # a graph reads all its columns of the cache, so a wider one is captured as the rows grow

Step = Callable[[], Tensor]


class StaticSteps:
    """Runs every slot at each step. One that is not in use repeats its last step, which does no harm."""

    def __init__(self, model: SlotModel, cache: Tensor) -> None:
        self.model, self.cache, self.width = model, cache, 0
        self.lengths, self.tokens = (cache.new_zeros(cache.shape[1], dtype=torch.long) for _ in range(2))
        self.replay: Step = self._step

    def append(self, lengths: list[int], tokens: Tensor) -> Tensor:
        """Append a token to the first slots, which have these lengths, and return their states."""
        self.lengths[: len(lengths)], self.tokens[: len(lengths)] = tokens.new_tensor(lengths), tokens
        if max(lengths) >= self.width:
            self.width = (max(lengths) // COLUMNS_AT_ONCE + 1) * COLUMNS_AT_ONCE
            self.replay = self._step  # which frees the last graph's memory
            self._capture()
        return self.replay()[: len(lengths)].clone()

    def _step(self) -> Tensor:
        return self.model.extend(self.cache[:, :, :, : self.width], self.lengths, self.tokens[:, None])[:, 0]

    def _capture(self) -> None:
        """A step can run twice, since it only writes the same keys and values again."""

        def replayed() -> Tensor:
            self.replay = capture(self._step, self.cache.device)
            return self.replay()

        if fault := disagreement(replayed, self._step(), self.model.policy.tolerance):
            warn_of_fallback("The CUDA graph", fault, "a launch for each operation")
            self.replay, self.model.policy.fast_paths.graph = self._step, False


def capture(step: Step, device: torch.device) -> Step:
    """Return a function that does what `step` does. On a GPU, it replays a CUDA graph."""
    if device.type != "cuda":
        return step
    # CUDA graphs need a warm-up run on a side stream. The capture itself does not execute the step.
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    # Other threads may use the GPU meanwhile, such as the one that watches NCCL.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
