"""Show some of an agent's conversations as MLflow traces, with a span for each turn and each call."""

import os
from collections.abc import Sequence
from typing import Any

from trimtab.tracking.run import RUN_TAG, Run

SHOWN = 8
URI_VARIABLE = "MLFLOW_TRACKING_URI"


def log_conversations(run: Run, samples: Sequence[dict[str, Any]]) -> None:
    """Log them unless they are there already. `samples` are the rows of `evaluate`."""
    client, experiment = run.client, run.info.experiment_id
    rows = [row for row in samples if "messages" in row]
    if not rows or client.search_traces(
        locations=[experiment], filter_string=f"tags.`{RUN_TAG}` = '{run.id}'", max_results=1, include_spans=False
    ):
        return
    import mlflow

    # MLflow sends a trace to the process's own tracking URI, whichever client began it.
    earlier = os.environ.get(URI_VARIABLE)  # which `set_tracking_uri` sets too
    mlflow.set_tracking_uri(run.uri)
    try:
        for row in rows[:: max(1, len(rows) // SHOWN)][:SHOWN]:
            _log(run, row)
        mlflow.flush_trace_async_logging()
    finally:
        mlflow.set_tracking_uri(None)
        os.environ.update({URI_VARIABLE: earlier} if earlier else {})


def _log(run: Run, row: dict[str, Any]) -> None:
    client, messages = run.client, row["messages"]
    first = next(place for place, each in enumerate(messages) if each["role"] == "assistant")
    tags = {RUN_TAG: run.id} | {name: str(row[name]) for name in ("ended", "reward_raw") if name in row}
    root = client.start_trace(
        "conversation", "AGENT", {"messages": messages[:first]}, tags=tags, experiment_id=run.info.experiment_id
    )
    calls: Any = []
    for place, message in enumerate(messages[first:], start=first):
        if message["role"] == "assistant":
            calls = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            name, kind, inputs, outputs = "model", "CHAT_MODEL", {"messages": messages[:place]}, message
        elif message["role"] == "tool":
            name, kind, inputs, outputs = (
                message.get("name", "tool"),
                "TOOL",
                calls and calls.pop(0),
                message["content"],
            )
        else:
            continue
        span = client.start_span(name, root.trace_id, root.span_id, kind, inputs)
        client.end_span(root.trace_id, span.span_id, outputs)
    client.end_trace(root.trace_id, {"messages": messages[first:]})
