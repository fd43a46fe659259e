"""The scores of single responses: read those that `evaluate` stored, compare two runs' and find the worst."""

from collections import defaultdict
from collections.abc import Sequence
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.data.split import prompt_id
from trimtab.evaluation.intervals import MIN_PROMPTS, Estimate, clustered_mean
from trimtab.store.artifacts import Artifact
from trimtab.tracking.history import HISTORY

Row = dict[str, Any]

SCORES = ("reward", "reward_raw", "judge", "kl", "length")
BASE = "the base model"  # as a rival, in verdicts and tables
SIDE_BY_SIDE = "side_by_side"  # the gate's table of a few responses of the challenger and its rival
WORSE = "worse"  # the table of the responses that got worse most
WORSE_ROWS = 3  # for each measure


def read_scores(uri: str) -> list[Row]:
    """Return a row for each response of the tuned model in an `evaluate` artifact: `prompt_id` and its scores."""
    samples = Artifact.open(uri).read(HISTORY)["tables"]["samples"]
    return [{"prompt_id": prompt_id(row["prompt"])} | {n: row[n] for n in SCORES if n in row} for row in samples]


def paired_difference(ours: Sequence[Row], theirs: Sequence[Row], name: str) -> Estimate | None:
    """Return our mean score less theirs on the prompts that both answered, with its 95 % interval."""
    first, second = _by_prompt(ours, name), _by_prompt(theirs, name)
    pairs = [(id_, one - other) for id_ in first for one, other in zip(first[id_], second[id_], strict=False)]
    if len(pairs) < 2:
        return None
    prompts, gains = zip(*pairs, strict=True)
    groups = torch.tensor(prompts) if len(set(prompts)) >= MIN_PROMPTS else torch.arange(len(gains))
    return clustered_mean(torch.tensor(gains, dtype=torch.float64), groups, error=0.025)


def worst_drops(
    measure: str,
    rival: str,
    prompts: Sequence[Prompt],
    ours: tuple[Sequence[str], Tensor],
    theirs: tuple[Sequence[str], Tensor],
) -> list[Row]:
    """Return rows for the `WORSE` table, one a prompt. Each model gives its responses and their scores."""
    (texts, scores), (rivals_texts, rivals_scores) = ours, theirs
    changes, worst = (scores - rivals_scores).tolist(), dict[int, int]()
    for row in sorted((row for row, change in enumerate(changes) if change < 0), key=changes.__getitem__):
        worst.setdefault(prompt_id(prompts[row].content), row)
    return [
        {"measure": measure, "rival": rival, "prompt": prompts[row].content}
        | {"response": texts[row], "score": scores[row].item()}
        | {"response_rival": rivals_texts[row], "score_rival": rivals_scores[row].item()}
        for row in list(worst.values())[:WORSE_ROWS]
    ]


def _by_prompt(rows: Sequence[Row], name: str) -> defaultdict[int, list[float]]:
    scores = defaultdict(list)
    for row in rows:
        if row.get(name) is not None and isfinite(row[name]):
            scores[row["prompt_id"]].append(row[name])
    return scores
