"""What a person reads when a run ends."""

import shlex

from trimtab.cli.output import Result, cell, say, show_table
from trimtab.config.schema import Config
from trimtab.evaluation.report import health_checks
from trimtab.models.lineage import tuned_by
from trimtab.redaction import without_login
from trimtab.runtime.mirror import history_of
from trimtab.runtime.outcome import in_words
from trimtab.stages.catalog import STAGES

SAMPLES = 5
COMPARED = {
    "reward_raw": "Raw reward",
    "reward": "Normalised reward",
    "judge": "Judge's score",
    "judge_positive": "Share of positive samples",
    "teacher_kl": "KL to the teacher",
    "tool_calls": "Tool calls",
    "tool_errors": "Calls that failed",
}


def show_summary(config: Config, outcome: Result) -> None:
    stages, rows = outcome["stages"], []
    for stage, result in stages.items():
        metrics = [
            f"{name} {cell(result['metrics'][name])}" for name in STAGES[stage].headline if name in result["metrics"]
        ]
        rows.append((stage, "cached" if result["cached"] else f"{result['seconds']:.0f} s", ", ".join(metrics)))
    if rows:
        show_table(("Stage", "Time", "Result"), rows)
    for warning in (warning for result in stages.values() if result["cached"] for warning in result["warnings"]):
        say(f"Warning: {warning}")
    if evaluation := stages.get("evaluate"):
        _show_evaluation(evaluation)
    if promote := stages.get("promote"):
        _show_gate(promote)

    say("")
    if tuned := stages.get(tuned_by(stages)):
        say(f"Model:  {tuned['uri']}")
    say(f"Report: {outcome['report']}")
    uri = without_login(config.tracking_uri)
    place = uri if uri.startswith("http") else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
    say(f"MLflow: {place}  (run {outcome['run_id'] or 'not logged yet'})")
    say("\n" + in_words(outcome))


def _show_evaluation(evaluation: Result) -> None:
    samples, metrics = history_of(evaluation["uri"]).tables.get("samples", []), evaluation["metrics"]
    _show_responses(("Before", "After"), samples, "response_base")
    constraints = [name.removesuffix("_target") for name in metrics if name.endswith("_target")]
    titles = COMPARED | {name: f"{name} (target {metrics[f'{name}_target']:g})" for name in constraints}
    suites = [name for name in metrics if name.startswith("suite/") and f"{name}_base" in metrics]
    titles |= {name: f"Suite {name.removeprefix('suite/')}" for name in suites}
    for name, title in titles.items():
        if {name, f"{name}_base"} <= metrics.keys():
            say(f"{title}: {metrics[f'{name}_base']:.2f} before, {metrics[name]:.2f} after")


def _show_gate(promote: Result) -> None:
    metrics, rows = promote["metrics"], []
    if metrics.get("champion_version"):  # against the base model, `evaluate` has shown some
        _show_responses(
            ("Champion", "Challenger"), history_of(promote["uri"]).tables.get("side_by_side", []), "response_rival"
        )
    for name in health_checks(metrics):
        value, others, passed = (metrics[f"health/{name}{end}"] for end in ("", "_others", "_passed"))
        rows.append((name, f"{value:.2f}", f"{others:.2f}", "passed" if passed else "FAILED"))
    if rows:
        say("")
        show_table(("Health check", "Challenger", "Best other model", "Result"), rows)


def _show_responses(titles: tuple[str, str], samples: list[Result], other: str) -> None:
    rows = [
        (row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][-1]["content"], row[other], row["response"])
        for row in samples[:: max(1, len(samples) // SAMPLES)][:SAMPLES]
    ]
    if rows:
        say("")
        show_table(("Prompt", *titles), ([" ".join(text.split())[:300] for text in row] for row in rows), True)
