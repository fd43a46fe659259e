"""Fetch the traces that an application has logged to an MLflow experiment, an hour at a time."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from packaging.version import Version

from trimtab.config.sources import Source
from trimtab.errors import InputError
from trimtab.store.hashing import digest
from trimtab.tracking.run import RUN_TAG
from trimtab.tracking.server import connect, explained, is_absent, server_version

HOUR = 3_600_000  # in milliseconds, as MLflow has its times
PAGE, MOST_COUNTS = 200, 1000
SESSION = "mlflow.trace.session"
COUNTS_BY_TRACE = Version("3.18")  # this server is known to count an assessment under the time of its trace


class Hour(NamedTuple):
    traces: int
    mark: str | None  # it changes with the counts of the hour's assessments, by value. None if those are not known


class Production:
    def __init__(self, uri: str, source: Source, may_be_absent: bool = False) -> None:
        """If the source names an assessment or an expectation, it has only the traces with one."""
        self.uri, self.name, experiment = uri, source.assessment or source.expectation, source.traces
        self.kind = "feedback" if source.assessment else "expectation"
        with explained(uri):
            found: Any = not is_absent(uri) and self.client.get_experiment_by_name(experiment)
        if not (found or may_be_absent) or (found and found.lifecycle_stage != "active"):
            raise InputError(f"traces: MLflow has no experiment {experiment!r}. Check that name, and tracking_uri.")
        self.id: str | None = found.experiment_id if found else None
        self.created: int | None = found.creation_time if found else None
        self.first_of = lru_cache(PAGE)(self._first_of)

    @cached_property
    def client(self) -> Any:
        return connect(self.uri)

    def hours(self) -> dict[int, Hour]:
        """Return the hours that have traces, by their start. MLflow cannot search by the time of a change."""
        if not self.id:
            return {}
        with explained(self.uri):
            if not self.name:
                return self._counted("TRACES", "trace_count", "trace_status")
            if Version(server_version(self.uri)) >= COUNTS_BY_TRACE:
                return self._counted("ASSESSMENTS", "assessment_count", "assessment_value")
            hours = self._counted("TRACES", "trace_count", "trace_status")
        return {start: Hour(hour.traces, None) for start, hour in hours.items()}

    def pages(self, hour: int) -> Iterator[list[Any]]:
        """Yield the `info` of the hour's traces, oldest first. It holds their assessments, but not their text."""
        condition, token = f"trace.timestamp_ms >= {hour} AND trace.timestamp_ms < {hour + HOUR}", None
        condition += f" AND {self.kind}.`{self.name}` IS NOT NULL" if self.name else ""
        while True:
            page = self._search(condition, PAGE, include_spans=False, page_token=token)
            yield [trace.info for trace in page if RUN_TAG not in trace.info.tags]  # those are trimtab's own samples
            if not (token := page.token):
                return

    def whole(self, ids: Sequence[str]) -> dict[str, Any]:
        """Return these traces with their spans. One that is still being written is missing."""
        found = self._search(f"trace.request_id IN ({', '.join(map(repr, ids))})", len(ids)) if ids else ()
        return {trace.info.trace_id: trace for trace in found}

    def _first_of(self, session: str) -> Any | None:
        quote = '"' if "'" in session else "'"
        if quote in session or "\\" in session:  # MLflow's filters have no escapes
            return None
        return next(iter(self._search(f"metadata.`{SESSION}` = {quote}{session}{quote}", 1)), None)

    def _search(self, condition: str, count: int, **options: Any) -> Any:
        with explained(self.uri):
            return self.client.search_traces(
                locations=[self.id],
                filter_string=condition,
                max_results=count,
                order_by=["timestamp_ms ASC"],
                **options,
            )

    def _counted(self, view: str, metric: str, by: str) -> dict[int, Hour]:
        from mlflow.entities.trace_metrics import AggregationType, MetricAggregation, MetricViewType

        hours: dict[int, Hour] = {}
        start, end = 0, int(time.time() * 1000) + 24 * HOUR
        filters = [f"assessment.name = '{self.name}'", f"assessment.type = '{self.kind}'"] * (view == "ASSESSMENTS")
        while True:
            points = self.client._tracing_client.store.query_trace_metrics(  # the client has no method for it
                *([self.id], MetricViewType[view], metric, [MetricAggregation(AggregationType.COUNT)], [by], filters),
                time_interval_seconds=HOUR // 1000,
                start_time_ms=start,
                end_time_ms=end,
                max_results=MOST_COUNTS,
            )
            for hour, own in groupby(points, _start_of):
                counts = sorted((str(point.dimensions.get(by)), int(point.values["COUNT"])) for point in own)
                hours[hour] = Hour(sum(count for _, count in counts), digest(counts)[:16])
            if len(points) < MOST_COUNTS:
                return hours
            # The last hour may be cut short, so it is asked for again, unless it fills a whole answer.
            hours[hour] = Hour(hours[hour].traces, None)
            start = hour + HOUR * (_start_of(points[0]) == hour)


def _start_of(point: Any) -> int:
    return int(datetime.fromisoformat(point.dimensions["time_bucket"]).timestamp() * 1000)
