"""Read `--grid KEY=[VALUES]` into the combinations of a sweep."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from trimtab.config.reading import parse_yaml
from trimtab.errors import InputError

MAX_RUNS = 256
SHARED = ("name", "store", "tracking_uri")

Combination = dict[str, Any]  # values by dotted key


def combinations(grid: Sequence[str]) -> list[Combination]:
    """Return every combination of the keys' values. The last key changes fastest."""
    axes: dict[str, list[Any]] = {}
    for written in grid:
        key, _, text = (part.strip() for part in written.partition("="))
        values = parse_yaml(text, f"--grid {key}")
        if not isinstance(values, list) or not values:
            raise InputError(f"--grid {written}: write a key and a list, such as 'policy.kl_coef=[0.05, 0.1]'.")
        if key in axes:
            raise InputError(f"--grid {key} is given twice. Put all its values in one list.")
        if len(set(map(repr, values))) < len(values):
            raise InputError(f"--grid {key} holds a value twice. To repeat a run, add a grid over `seed`.")
        if key in SHARED:
            raise InputError(f"--grid {key}: the runs of a sweep share it. Start a sweep for each value.")
        axes[key] = values
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"The grid has {count:,} combinations, and the limit is {MAX_RUNS}. Give fewer values.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def describe(combination: Combination) -> str:
    return ", ".join(f"{key}={value}" for key, value in combination.items())


def as_overrides(combination: Combination) -> list[str]:
    """Return the combination as `--set` takes it."""
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in combination.items()]
