"""What verl passes to a reward function, and what it accepts back."""

from copy import deepcopy
from typing import Any

from trimtab.errors import InputError
from trimtab.scorers.base import Completions, quoted

# verl's batch reward manager passes lists, under these names with an "s".
KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


def keywords_for_each(batch: Completions, scorer: str, needs_truth: bool) -> list[dict[str, Any]]:
    """Return the keywords for each response. The truth is `reward_model.ground_truth`, or a column of that name."""
    calls = []
    for response, row in zip(batch.responses, batch.columns or [{}] * len(batch.responses), strict=True):
        holder = row["reward_model"] if isinstance(row.get("reward_model"), dict) else row
        if needs_truth and "ground_truth" not in holder:
            raise InputError(
                f"The scorer {scorer} needs a ground_truth, but a prompt's other cells are {quoted(row)}. "
                'Give data.prompts the column ground_truth, or reward_model with {"ground_truth": ...} as in verl.'
            )
        values = (row.get("data_source"), response, holder.get("ground_truth"), row.get("extra_info") or {})
        calls.append(dict(zip(KEYWORDS, deepcopy(values), strict=True)))
    return calls
