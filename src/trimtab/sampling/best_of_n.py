"""Best-of-n sampling."""

from collections.abc import Callable, Sequence

from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.sampling.sampler import Samples


def best_of_n(
    draw: Callable[[Sequence[Prompt]], Samples], prompts: Sequence[Prompt], reward: Callable[[Samples], Tensor], n: int
) -> list[str]:
    """For each prompt, return the first of n samples that has the top reward."""
    samples = draw([prompt for prompt in prompts for _ in range(n)])
    best = reward(samples).view(-1, n).argmax(1).tolist()
    return [samples.texts[row * n + index] for row, index in enumerate(best)]
