"""Render a run's report as one self-contained HTML page."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from pkgutil import resolve_name
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from trimtab.config.registry import METHODS
from trimtab.tracking.history import History

Drawn = dict[str, list[dict[str, str]]]  # each section's charts, with their `title` and `source`

SAMPLES = 12
FEW_PROMPTS = 30
MEASURES = {
    "reward_raw": "Reward, raw",
    "reward": "Reward, normalised",
    "win_rate": "Win rate over the base, by reward",
    "judge": "Judge's score",
    "judge_positive": "Share that the judge calls positive",
    "judge_win_rate": "Win rate over the base, by judge",
    "teacher_kl": "KL to the teacher (nats a token)",
    "kl": "KL from the model that it started from (nats)",
    "kl_original": "KL from the original base (nats)",
    "turns": "Turns of the model",
    "tool_calls": "Tool calls",
    "tool_errors": "Calls that failed",
    "length": "Length (tokens)",
    "finished": "Share that finished",
    "distinct_2": "Distinct word pairs",
    "repetition": "Repeated word pairs in a response",
}


def render(
    outcome: dict[str, Any], stored: Mapping[str, History], config: dict[str, Any], drawn: Drawn | None = None
) -> str:
    """`drawn` is what `draw` returned for the same stages, if that was kept."""
    histories = defaultdict(History, stored)
    metrics = {stage: result["metrics"] for stage, result in outcome["stages"].items()}
    evaluation, samples = metrics.get("evaluate", {}), histories["evaluate"].tables.get("samples", [])
    measures = _targets(evaluation) | MEASURES | _parts(evaluation)
    prompts = len({repr(row["prompt"]) for row in samples})
    warnings = [warning for record in (outcome, *outcome["stages"].values()) for warning in record.get("warnings", [])]

    pages = Environment(loader=PackageLoader("trimtab.evaluation", "."), autoescape=True, undefined=StrictUndefined)
    pages.filters["number"] = number
    return pages.get_template("report.html").render(
        outcome=outcome,
        tone=_tone(outcome, metrics),
        warnings=warnings,
        charts=drawn or draw(outcome, stored, config),
        config=config,
        config_text=yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        evaluation=evaluation,
        prompts=prompts,
        has_few_prompts=prompts < FEW_PROMPTS and any(row["prompt"] for row in samples),
        measures={name: title for name, title in measures.items() if name in evaluation},
        gate=metrics.get("promote", {}),
        health=health_checks(metrics.get("promote", {})),
        side_by_side=histories["promote"].tables.get("side_by_side", []),
        suites=config["evaluate"].get("suites", {}),
        worse=[row for stage in ("promote", "evaluate") for row in histories[stage].tables.get("worse", [])],
        variants=_variants(evaluation, [name for name in histories["evaluate"].tables if name != "teacher"]),
        teachers=_spaced(histories["evaluate"].tables.get("teacher", [])),
        sources={stage: rows for stage, each in metrics.items() if (rows := _sources(each))},
        reward=metrics.get("train-reward"),
        normalize=metrics.get("normalize"),
        sft=metrics.get("sft"),
        accuracy=metrics.get("tune-policy", {}).get("accuracy"),
        samples=_spaced(samples),
        seconds=sum(result["seconds"] for result in outcome["stages"].values() if not result["cached"]),
        tokens=_sampled_tokens(metrics, histories["tune-policy"], config["policy"]["batch_size"] or 0),
    )


def draw(outcome: dict[str, Any], stored: Mapping[str, History], config: dict[str, Any]) -> Drawn:
    from trimtab.evaluation import charts  # importing matplotlib takes longer than a run with nothing to do

    histories = defaultdict(History, stored)
    policy, reward = histories["tune-policy"], histories["train-reward"]
    evaluation = outcome["stages"].get("evaluate", {}).get("metrics", {})
    own_curves = resolve_name(METHODS[config["policy"]["method"]]).curves
    sections = {
        "against_kl": charts.against_kl(policy),
        "curves": charts.curves(policy, _targets(evaluation) | charts.CURVES | own_curves | _parts(evaluation)),
        "sft": charts.curves(histories["sft"], {"loss": "Training loss", "check/loss": charts.CURVES["check/loss"]}),
        "reward": chain(
            charts.curves(reward, {"loss": "Training loss"}),
            charts.calibration(reward.tables.get("calibration", [])),
            charts.histograms(histories["normalize"].tables.get("samples", [])),
        ),
    }
    return {name: [chart._asdict() for chart in section] for name, section in sections.items()}


def health_checks(gate: Mapping[str, Any]) -> list[str]:
    """Return the names of the checks among the gate's metrics."""
    return [name.removeprefix("health/") for name in gate if f"{name}_passed" in gate]


def number(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 100 else f"{value:,.0f}"


def _spaced(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return samples[:: max(1, len(samples) // SAMPLES)][:SAMPLES]


def _sources(metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return each source's held-out results, from the metrics that are named source/NAME/MEASURE."""
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for key in filter(lambda key: key.startswith("source/"), metrics):
        _, name, measure = key.split("/")
        table[name][measure] = metrics[key]
    return table


def _tone(outcome: dict[str, Any], metrics: dict[str, Any]) -> str:
    if outcome["status"] != "FINISHED":
        return "bad"
    wary = metrics.get("evaluate", {}).get("alarm") or not metrics.get("promote", {}).get("promoted", True)
    wary = wary or outcome.get("learned") is False
    return "wary" if wary else "good"


def _targets(evaluation: dict[str, Any]) -> dict[str, str]:
    targets = {name.removesuffix("_target"): value for name, value in evaluation.items() if name.endswith("_target")}
    return {name: f"{name} (target {value:g})" for name, value in targets.items()}


def _parts(evaluation: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"Reward part {name.removeprefix('reward/')}, raw"
        for name in evaluation
        if name.startswith("reward/") and f"{name}_low" in evaluation and not name.endswith("_base")
    }


def _sampled_tokens(metrics: dict[str, Any], policy: History, batch_size: int) -> dict[str, float]:
    """Return how many response tokens each stage sampled, where that is known. Steps before a resume do not count."""
    first = metrics.get("tune-policy", {}).get("resumed_from", 0)
    tuning = batch_size * sum(length for step, length in zip(*policy.curve("length"), strict=True) if step > first)
    return {"tune-policy": tuning} | {stage: each["tokens"] for stage, each in metrics.items() if "tokens" in each}


def _variants(evaluation: dict[str, Any], names: Iterable[str]) -> dict[str, dict[str, float]]:
    """Return the figures of each other way in which `evaluate` sampled the model. Each has a table of its name."""
    table = {
        name: {key.removeprefix(f"{name}/"): value for key, value in evaluation.items() if key.startswith(f"{name}/")}
        for name in names
    }
    return {name: row for name, row in table.items() if row}
