"""The rules that size a run of training: its learning rate, its batch, and its steps or epochs.

docs/plan.md gives their sources.
"""

import math
from bisect import bisect_left
from typing import Any, NamedTuple

STEPS_A_PASS = 128  # a batch grows so that one pass over the data takes about this many steps
FEWEST_STEPS, MOST_EPOCHS = 32, 3
LARGEST_BATCH, LARGEST_LORA_BATCH = 128, 32  # LoRA loses more than full tuning does from a large batch

# The first two sizes are distilgpt2's and SmolLM2-135M's. From 1 B up, the rates follow published recipes.
SIZES = (82e6, 135e6, 1e9, 3e9, 8e9, 32e9)


class Workload(NamedTuple):
    """What the settings of one training stage are derived from."""

    parameters: int
    rows: int  # to train on, rounded by `nearest_power_of_two`
    reward_is_learned: bool = False


class Choice(NamedTuple):
    value: Any
    why: str


Choices = dict[str, Choice]  # by the setting's name


def nearest_power_of_two(count: float) -> int:
    """Round coarsely, so that a few more rows leave the plan as it was."""
    return 2 ** round(math.log2(max(1, count)))


def clamp(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


def batch_for(rows: int, smallest: int, lora: bool) -> Choice:
    largest = LARGEST_LORA_BATCH if lora else LARGEST_BATCH
    why = f"for about {rows:,} training rows; it grows with them, from {smallest} to {largest}"
    return Choice(clamp(rows // STEPS_A_PASS, smallest, largest), why)


def epochs_for(rows: int, batch_size: int) -> Choice:
    epochs = clamp(math.ceil(FEWEST_STEPS * batch_size / rows), 1, MOST_EPOCHS)
    enough = "enough for" if epochs == 1 else "too few for"
    return Choice(float(epochs), f"about {rows:,} training rows are {enough} {FEWEST_STEPS} steps in one pass")


def steps_for(rows: int, rows_a_step: int, fewest: int, most: int) -> Choice:
    why = f"one pass over about {rows:,} training rows, {rows_a_step} a step, within {fewest} to {most:,} steps"
    return Choice(clamp(rows // rows_a_step, fewest, most), why)


def in_words(parameters: int) -> str:
    return f"{parameters / 1e9:.3g} B" if parameters >= 1e9 else f"{parameters / 1e6:.3g} M"


class Rates(NamedTuple):
    """Adam's rate at each of `SIZES`."""

    full: tuple[float, ...]
    lora: tuple[float, ...]
    highest: float = 0.0  # below the first size the rate goes on rising, up to this, as a narrower model needs

    def at(self, parameters: int, lora: bool) -> float:
        """Interpolate on a log-log scale, to one significant digit. Past the last size, the rate stays level."""
        rates, size = self.lora if lora else self.full, min(max(parameters, SIZES[0]), SIZES[-1])
        above = max(1, bisect_left(SIZES, size))
        share = math.log(size / SIZES[above - 1]) / math.log(SIZES[above] / SIZES[above - 1])
        rate = rates[above - 1] ** (1 - share) * rates[above] ** share
        if parameters < SIZES[0]:
            rate = max(rate, min(rate * math.sqrt(SIZES[0] / parameters), self.highest))
        return float(f"{rate:.0e}")


# A chat model on ordinary dialogues wants less than a model that meets a new kind of text, and forgets at more.
SUPERVISED = Rates(full=(1e-4, 7e-5, 3e-5, 2e-5, 1e-5, 2e-6), lora=(1e-3, 1e-3, 4e-4, 3e-4, 2e-4, 1e-4))
REWARD_MODEL = Rates(full=(1e-4, 1e-4, 2e-5, 5e-6, 3e-6, 2e-6), lora=(5e-4, 5e-4, 3e-4, 3e-4, 3e-4, 3e-4), highest=3e-3)
PREFERENCES = Rates(full=(4e-5, 3e-5, 2e-6, 1e-6, 5e-7, 2e-7), lora=(3e-4, 3e-4, 1e-5, 1e-5, 5e-6, 5e-6))
POLICY_GRADIENT = Rates(full=(1e-4, 2e-5, 3e-6, 1e-6, 1e-6, 5e-7), lora=(5e-4, 3e-4, 4e-5, 2e-5, 2e-5, 1e-5))
