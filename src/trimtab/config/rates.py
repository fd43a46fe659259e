"""Default learning rates, by the kind of training and the size of the model. docs/plan.md gives their sources."""

import math
from bisect import bisect_left
from typing import NamedTuple

# The first two sizes are distilgpt2's and SmolLM2-135M's. From 1 B up, the rates follow published recipes.
SIZES = (82e6, 135e6, 1e9, 3e9, 8e9, 32e9)


class Rates(NamedTuple):
    """Adam's rate at each of `SIZES`."""

    full: tuple[float, ...]
    lora: tuple[float, ...]

    def at(self, parameters: int, lora: bool) -> float:
        """Interpolate on a log-log scale, to one significant digit. Beyond either end, the rate stays level."""
        rates, size = self.lora if lora else self.full, min(max(parameters, SIZES[0]), SIZES[-1])
        above = max(1, bisect_left(SIZES, size))
        share = math.log(size / SIZES[above - 1]) / math.log(SIZES[above] / SIZES[above - 1])
        return float(f"{rates[above - 1] ** (1 - share) * rates[above] ** share:.0e}")


# A chat model on ordinary dialogues wants less than a model that meets a new kind of text, and forgets at more.
SUPERVISED = Rates(full=(1e-4, 7e-5, 3e-5, 2e-5, 1e-5, 2e-6), lora=(1e-3, 1e-3, 4e-4, 3e-4, 2e-4, 1e-4))
REWARD_MODEL = Rates(full=(1e-4, 1e-4, 2e-5, 5e-6, 3e-6, 2e-6), lora=(5e-4, 5e-4, 3e-4, 3e-4, 3e-4, 3e-4))
PREFERENCES = Rates(full=(4e-5, 3e-5, 2e-6, 1e-6, 5e-7, 2e-7), lora=(3e-4, 3e-4, 1e-5, 1e-5, 5e-6, 5e-6))
POLICY_GRADIENT = Rates(full=(1e-4, 2e-5, 3e-6, 1e-6, 1e-6, 5e-7), lora=(5e-4, 3e-4, 4e-5, 2e-5, 2e-5, 1e-5))
