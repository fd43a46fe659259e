"""What training tells its subscribers. MLflow and the progress bar are two of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StepDone:
    step: int  # counted from 1
    total: int


@dataclass(frozen=True)
class Metrics:
    step: int
    values: dict[str, float]


@dataclass(frozen=True)
class FreshSamples:
    step: int
    rows: list[dict[str, Any]]  # each has `prompt` and `response`, and what was measured on it
    table: str = "samples"


@dataclass(frozen=True)
class ProposalUpdated:
    step: int


Event = StepDone | Metrics | FreshSamples | ProposalUpdated
Subscriber = Callable[[Event], None]


def broadcast(*subscribers: Subscriber) -> Subscriber:
    def emit(event: Event) -> None:
        for subscriber in subscribers:
            subscriber(event)

    return emit
