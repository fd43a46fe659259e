"""Render a run's report as one self-contained HTML page."""

from collections import defaultdict
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from trimtab.config.registry import METHODS
from trimtab.evaluation import charts
from trimtab.tracking.history import History

SAMPLES = 12
MEASURES = {
    "reward_raw": "Reward, raw",
    "reward": "Reward",
    "win_rate": "Win rate over the base, by reward",
    "judge": "Judge's score",
    "judge_positive": "Share that the judge calls positive",
    "judge_win_rate": "Win rate over the base, by judge",
    "kl": "KL from the base model (nats)",
    "kl_original": "KL from the original base (nats)",
    "length": "Length (tokens)",
    "finished": "Share that finished",
    "distinct_2": "Distinct word pairs",
    "repetition": "Repeated word pairs in a response",
}


def render(outcome: dict[str, Any], stored: Mapping[str, History], config: dict[str, Any]) -> str:
    histories = defaultdict(History, stored)
    metrics = {stage: result["metrics"] for stage, result in outcome["stages"].items()}
    evaluation, reward = metrics.get("evaluate", {}), histories["train-reward"]
    targets = {name.removesuffix("_target"): value for name, value in evaluation.items() if name.endswith("_target")}
    measures = {name: f"{name} (target {value:g})" for name, value in targets.items()} | MEASURES
    parts = {
        name: f"Reward part {name.removeprefix('reward/')}, raw"
        for name in evaluation
        if name.startswith("reward/") and f"{name}_low" in evaluation and not name.endswith("_base")
    }
    own_curves = resolve_name(METHODS[config["policy"]["method"]]).curves
    samples = histories["evaluate"].tables.get("samples", [])

    pages = Environment(loader=PackageLoader("trimtab.evaluation", "."), autoescape=True, undefined=StrictUndefined)
    pages.filters["number"] = number
    return pages.get_template("report.html").render(
        outcome=outcome,
        tone=_tone(outcome, metrics),
        config=config,
        config_text=yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        evaluation=evaluation,
        measures={name: title for name, title in (measures | parts).items() if name in evaluation},
        betas=_betas(evaluation),
        reward=metrics.get("train-reward"),
        normalize=metrics.get("normalize"),
        against_kl=list(charts.against_kl(histories["tune-policy"])),
        curves=list(
            charts.curves(
                histories["tune-policy"], {n: measures[n] for n in targets} | charts.CURVES | own_curves | parts
            )
        ),
        sft=metrics.get("sft"),
        sft_curves=list(charts.curves(histories["sft"], {"loss": "Training loss"})),
        accuracy=metrics.get("tune-policy", {}).get("accuracy"),
        diagnostics=[
            *charts.curves(reward, {"loss": "Training loss"}),
            *charts.calibration(reward.tables.get("calibration", [])),
            *charts.histograms(histories["normalize"].tables.get("samples", [])),
        ],
        samples=samples[:: max(1, len(samples) // SAMPLES)][:SAMPLES],
        warnings=[warning for result in outcome["stages"].values() for warning in result["warnings"]],
    )


def number(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 100 else f"{value:,.0f}"


def _tone(outcome: dict[str, Any], metrics: dict[str, Any]) -> str:
    if outcome["status"] != "FINISHED":
        return "bad"
    wary = metrics.get("evaluate", {}).get("alarm") or not metrics.get("promote", {}).get("promoted", True)
    return "wary" if wary else "good"


def _betas(evaluation: dict[str, Any]) -> dict[str, dict[str, float]]:
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in evaluation.items():
        if name.startswith("beta_") and "/" in name:
            beta, column = name.removeprefix("beta_").split("/")
            table[beta][column] = value
    return table
