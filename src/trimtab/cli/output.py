"""Results go to standard output, and all else to standard error. No text is ever read as markup."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from trimtab.errors import EXPLAINED, explaining_exhaustion
from trimtab.redaction import redacted
from trimtab.tracking.events import Event, Metrics, StepDone, Subscriber

SECONDS_BETWEEN_LINES = 20
SHOWN = ("reward", "reward_raw", "kl", "loss")

console = Console(stderr=True, markup=False, emoji=False, highlight=False)
results = Console(markup=False, emoji=False, highlight=False)

Result = dict[str, Any]


class LogPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("Warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        console.print(printable(redacted(prefix + record.getMessage())), style=style, soft_wrap=True)


@contextmanager
def answering(as_json: bool, show: Callable[[Result], None]) -> Iterator[Result]:
    """Fill in the result inside. Whatever libraries print there goes to standard error."""
    result: Result = {}
    try:
        with redirect_stdout(sys.stderr), explaining_exhaustion():
            yield result
    except EXPLAINED as error:
        if as_json:
            print(json.dumps(result | {"error": redacted(str(error)), "exit_status": error.exit_status}))
        raise
    if as_json:
        print(json.dumps(result))
    else:
        show(result)


def print_lines(rows: Iterable[Result]) -> None:
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):
        for row in rows:
            print(json.dumps(row, default=str), file=stdout)


def say(text: str) -> None:
    results.print(printable(text), soft_wrap=True)


def show_table(header: Iterable[str], rows: Iterable[Iterable[Any]], lines: bool = False) -> None:
    table = Table(box=None, pad_edge=False, padding=(0, 2, int(lines), 0))
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(printable(cell(value)) for value in row))
    results.print(table)


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    return "" if value is None else str(value)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def printable(text: str) -> str:
    """Control characters in a model's text must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


@contextmanager
def progress(stage: str) -> Iterator[Subscriber]:
    """A bar on a terminal, and a line now and then in a log."""
    columns: tuple[Any, ...] = (*Progress.get_default_columns(), MofNCompleteColumn(), "{task.fields[latest]}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, latest, printed = bar.add_task(stage, total=None, latest=""), "", time.monotonic()
        done: list[tuple[int, float]] = []  # when each step ended; the first is not timed, as it also warms up

        def subscriber(event: Event) -> None:
            nonlocal latest, printed
            if isinstance(event, Metrics):
                latest = "  ".join(f"{name} {event.values[name]:.3g}" for name in SHOWN if name in event.values)
            elif isinstance(event, StepDone):
                bar.update(task, completed=event.step, total=event.total, latest=latest)
                done.append((event.step, now := time.monotonic()))
                is_due = not console.is_terminal and now - printed > SECONDS_BETWEEN_LINES
                if len(done) == 2 or (is_due and len(done) > 2):
                    left = (event.total - event.step) * (now - done[0][1]) / max(1, event.step - done[0][0])
                    console.print(f"{stage}: {event.step}/{event.total}, about {duration(left)} to go  {latest}")
                    printed = now

        yield subscriber


@contextmanager
def watch_stage(execution: Any, stage: str) -> Iterator[Subscriber]:
    with progress(stage) as subscriber:
        yield subscriber
    result = execution.read(stage)
    console.print(f"{stage}: " + ("cached" if result["cached"] else f"done in {result['seconds']:.0f} s"))


def interval(estimate: Result | None) -> str:
    return with_bounds(estimate["value"], estimate["low"], estimate["high"]) if estimate else ""


def with_bounds(value: float | None, low: float | None, high: float | None) -> str:
    return cell(value) if low is None else f"{cell(value)} ({cell(low)} to {cell(high)})"
