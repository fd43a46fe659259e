"""Read many traces from a real MLflow server, and read them again after a day's changes.

python -m benchmarks.traces [COUNT ...]

One trace is logged through OpenAI's client. The others are copies of its rows in the server's database, 1,000 a day.
"""

import multiprocessing
import random
import re
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import mlflow

from tests import servers
from tests.tracking.application import application

A_DAY, DAY = 1000, 86_400_000
LATE = 100  # thumbs that change, in traces of the last week


def copy_trace(database, original, numbers, now):
    """Trace 0 is from now, and each other one from a little earlier or, with a negative number, later."""
    with sqlite3.connect(database) as db:
        for table in ("trace_info", "trace_tags", "trace_request_metadata", "spans", "assessments"):
            names = [column[1] for column in db.execute(f"PRAGMA table_info({table})")]
            key, listed = "trace_id" if "trace_id" in names else "request_id", ", ".join(f'"{n}"' for n in names)
            for row in db.execute(f"SELECT {listed} FROM {table} WHERE {key} = ?", [original]).fetchall():
                copies = ([*copied(dict(zip(names, row, strict=True)), original, n, now)] for n in numbers)
                db.executemany(f"INSERT INTO {table} ({listed}) VALUES ({', '.join('?' * len(names))})", copies)


def copied(row, original, number, now):
    for name, cell in row.items():
        if name in ("timestamp_ms", "trace_timestamp_ms"):
            yield now - number * DAY // A_DAY
        elif name == "assessment_id":
            yield f"a-{number}"
        elif isinstance(cell, str):
            yield cell.replace(original, id_of(number)).replace("NUMBER", str(number))
        else:
            yield cell


def id_of(number):
    return f"tr-{number % 2**64:032x}"


def peak_megabytes():
    """`getrusage` would give the peak of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def snapshot(uri, folder):
    """Return the rows, the seconds, the megabytes received, and how far the peak memory rose, in megabytes."""
    import requests

    from trimtab.config.sources import Source
    from trimtab.data.sources import temporary_sources
    from trimtab.store.artifacts import Store
    from trimtab.tracking.server import connect

    received, send = [0], requests.Session.send

    def counted(session, request, **options):
        response = send(session, request, **options)
        received[0] += len(response.content)
        return response

    requests.Session.send = counted
    connect(uri).search_experiments()
    started, before = time.monotonic(), peak_megabytes()
    with temporary_sources(uri) as sources:
        sources.store = Store(str(folder / "store"))
        [file] = sources.pin_traces("feedback", Source(traces="bot", assessment="thumbs")).files
    rise = peak_megabytes() - before
    with Path(file).open() as lines:
        rows = sum(1 for line in lines if re.search(r"question -?\d+", line))
    return rows, time.monotonic() - started, received[0] / 1e6, rise


def measure(count, folder):
    def night(title):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            figures = pool.apply(snapshot, (server.url, folder))
        print(f"{title}: " + "{:,} rows in {:.0f} s; {:.1f} MB received; memory rose by {:.0f} MB".format(*figures))
        sys.stdout.flush()

    with servers.mlflow(folder) as server, application(server.url, "bot") as app:
        original, now = app.traced("question NUMBER " + "word " * 30, "answer " * 60), int(time.time() * 1000) - DAY
        mlflow.log_feedback(trace_id=original, name="thumbs", value=True)
        copy_trace(folder / "mlflow.db", original, range(count), now)
        night(f"{count:,} traces")
        copy_trace(folder / "mlflow.db", original, range(-A_DAY, 0), now)
        for number in random.Random(0).sample(range(min(count, 7 * A_DAY)), LATE):
            mlflow.override_feedback(trace_id=id_of(number), assessment_id=f"a-{number}", value=False)
        night(f"  with {A_DAY:,} more, and {LATE} overridden")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or ["5000", "100000"]):
        with tempfile.TemporaryDirectory() as folder:
            measure(count, Path(folder))
