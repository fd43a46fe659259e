"""Render an execution's report, without drawing again what an earlier run drew."""

import html
import logging
from contextlib import suppress

from trimtab import __version__
from trimtab.errors import InputError, TransientError
from trimtab.evaluation.report import Drawn, draw, render
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.outcome import in_words
from trimtab.store.hashing import digest
from trimtab.store.storage import storage_for
from trimtab.tracking.history import History
from trimtab.versions import from_json, to_json

log = logging.getLogger(__name__)


def report_of(execution: Execution, outcome: Record, histories: dict[str, History]) -> str:
    """Return the report, or just the verdict if it cannot be made. The run must be closed either way."""
    config = execution.recorded_config
    try:
        return render(outcome, histories, config, _charts(outcome, histories, config))
    except TransientError:
        raise
    except Exception as error:
        log.warning("The report of %s holds only its verdict, since making it raised %r.", execution.name, error)
        return f'<!doctype html><meta charset="utf-8"><p>{html.escape(in_words(outcome))}</p>'


def _charts(outcome: Record, histories: dict[str, History], config: Record) -> Drawn:
    """Drawing takes longer than all else in a run with nothing to do, so charts are kept beside the last artifact."""
    if not (artifacts := [result["uri"] for result in outcome["stages"].values()]):
        return draw(outcome, histories, config)
    uri = f"{artifacts[-1].rpartition('/')[0]}/charts-{digest([__version__, artifacts])[:16]}.json"
    if stored := storage_for(uri).read(uri):
        with suppress(InputError):  # a damaged file is replaced
            return from_json(stored, uri)["charts"]
    charts = draw(outcome, histories, config)
    storage_for(uri).write(uri, to_json({"charts": charts}))
    return charts
