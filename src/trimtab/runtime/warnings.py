"""Collect the warnings that are logged, to store them or to put them in a result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.redaction import redacted


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Collect those about the work, which a cached stage repeats. Those about servers pass."""
    warnings: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not record.name.startswith(("trimtab.tracking", "trimtab.store")):
                warnings.append(redacted(record.getMessage()))

    collector, logger = Collector(logging.WARNING), logging.getLogger("trimtab")
    logger.addHandler(collector)
    try:
        yield warnings
    finally:
        logger.removeHandler(collector)


@contextmanager
def without_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
