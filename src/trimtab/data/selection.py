"""Choose the rows to train on: by their source's weight and, with `start: champion`, by whether they are new."""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from trimtab.store.hashing import short_id

IDLE_REPLAY = 256  # old rows for a role with nothing new, so that its stage keeps up with the others


class Offer(NamedTuple):
    """A row on the training side."""

    id: int
    is_new: bool
    copies: int
    label: float | None  # of feedback


class Selection(NamedTuple):
    new: int
    replayed: int
    rows: int  # both, with their copies
    salt: str = ""
    last_rank: int = -1  # the old rows up to this rank are replayed
    extras: frozenset[int] = frozenset()  # and so are those of these ranks

    def replays(self, id_: int) -> bool:
        return (rank := short_id([self.salt, id_])) <= self.last_rank or rank in self.extras


def copies_of(conversation: int, weight: float) -> int:
    """A weight of 2.5 gives half of the conversations two copies, and the others three. They are always the same."""
    whole, rest = math.floor(weight), weight % 1
    return whole + bool(rest and short_id(["weight", conversation]) < rest * 2**63)


def select(offers: Iterable[Offer], replay: float, when_idle: int, salt: str) -> Selection:
    """Take every new row, and `replay` old ones for each. `salt` makes each champion replay others."""
    new, rows, labels, old = 0, 0, set(), []
    for id_, is_new, copies, label in offers:
        if is_new:
            new, rows = new + 1, rows + copies
            labels.add(label)
        else:
            old.append((short_id([salt, id_]), copies, label))
    replayed = heapq.nsmallest(math.ceil(replay * new) if new else when_idle, old)
    # Feedback teaches only if it has both labels.
    missing = {label for *_, label in old} - labels - {label for *_, label in replayed} - {None}
    extras = [min(each for each in old if each[2] == label) for label in missing]
    rows += sum(copies for _, copies, _ in replayed + extras)
    last_rank = replayed[-1][0] if replayed else -1
    return Selection(new, len(replayed + extras), rows, salt, last_rank, frozenset(rank for rank, *_ in extras))
