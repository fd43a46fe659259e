"""Tell MLflow what the store knows of an execution. It can be told late, or twice."""

import time
from typing import Any

import yaml

from trimtab.data.sources import pin_name
from trimtab.runtime.execution import Execution, Record
from trimtab.stages.catalog import STAGES
from trimtab.store.artifacts import Artifact
from trimtab.tracking.history import HISTORY, History
from trimtab.tracking.run import Run
from trimtab.tracking.server import explained
from trimtab.tracking.traces import log_conversations


def announce(execution: Execution) -> Run:
    config, begun = execution.config, execution.begun
    with explained(config.tracking_uri):
        run = execution.open_run()
        run.log_config(execution.recorded_config)
        run.set_tags(
            {
                "mlflow.runName": f"{config.method_name}-{time.strftime('%m%d-%H%M%S', time.gmtime(begun['time']))}",
                "mlflow.source.name": "trimtab",
                "trimtab.forced": ", ".join(begun.get("force", ())),
                "trimtab.method": config.method_name,
                "trimtab.code_version": begun["code_version"],
                "trimtab.image": begun["image"],
                "trimtab.orchestrator_run": None if execution.is_local else execution.name,
            }
        )
    return run


def mirror(execution: Execution, outcome: Record, histories: dict[str, History], report: str) -> str:
    """Returns the run's id."""
    config, results, pins = execution.config, outcome["stages"], execution.read("plan").get("pins", {})
    run = announce(execution)
    with explained(config.tracking_uri):
        for role in config.data.roles:
            for source in config.data.sources_of(role):
                if pin := pins.get(pin_name(role, source)):
                    name = f"{role}/{source.name}" if source.name else role
                    run.log_dataset(name, source.path or f"traces:/{source.traces}", pin["digest"])
        curves: dict[str, list[Record]] = {}
        tables: dict[str, list[Record]] = {}
        for stage, history in histories.items():
            prefix = STAGES[stage].prefix
            points = history.points
            if stage == "promote" and results[stage]["cached"]:  # its stored results name the champion of that day
                points = [{"step": 0, "time": results[stage]["ended"], "values": results[stage]["metrics"]}]
            curves[prefix] = points
            tables |= {f"{prefix}/{name}.json": rows for name, rows in history.tables.items()}
        run.log_points(curves)
        if execution.is_local or not run.writes_artifacts_locally:  # a pod's disk is read-only, and soon gone
            run.client.log_text(run.id, yaml.safe_dump(execution.recorded_config, sort_keys=False), "config.yaml")
            run.client.log_dict(run.id, outcome.get("plan", {}), "plan.json")
            run.client.log_dict(run.id, pins, "inputs.json")
            run.log_tables(tables)
            run.client.log_text(run.id, report, "report.html")
            log_conversations(run, tables.get("evaluate/samples.json", []))
        run.set_tags(
            {f"trimtab.uri.{stage}": result["uri"] for stage, result in results.items()}
            | {
                "trimtab.cached": ", ".join(stage for stage, result in results.items() if result["cached"]),
                "trimtab.verdict": outcome["verdict"],
                "trimtab.learned": {True: "true", False: "false"}.get(outcome.get("learned", "")),
                "trimtab.alarm": " ".join(results.get("evaluate", {}).get("reasons", [])),
                "mlflow.note.content": f"{outcome['verdict']}. `report.html`, among the artifacts, says why.",
                "trimtab.reasons": " ".join(outcome["reasons"]),
            }
        )
        run.close(outcome["status"], outcome["ended"])
    if not execution.owes_webhook:
        execution.mark_logged()
    return run.id


def history_of(uri: str) -> History:
    artifact = Artifact.at(uri)
    return History(**artifact.read(HISTORY)) if artifact else History()


def final_point(history: History, metrics: dict[str, Any]) -> dict[str, Any]:
    """A stage's results, as the last point of its history."""
    return {"step": max((p["step"] for p in history.points), default=0), "time": time.time(), "values": metrics}
