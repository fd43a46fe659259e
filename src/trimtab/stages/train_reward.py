"""Fit a scalar reward model to comparisons or to feedback, and test it."""

import logging
import time
from dataclasses import replace

from trimtab.data.token_tables import Split
from trimtab.distributed import ranks
from trimtab.evaluation.diagnostics import diagnose
from trimtab.methods.feedback_modelling import FeedbackModelling
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.models.reward import RewardModel
from trimtab.models.roles import backbone_model
from trimtab.stages.job import Job, Results
from trimtab.stages.tokenize import REFEREE
from trimtab.tracking.events import FreshSamples
from trimtab.training.loop import train

log = logging.getLogger(__name__)


def run(job: Job) -> Results:
    config, whole, tokens = job.config, job.whole_config, job.input("tokenize")
    rows = Split.read(tokens / REFEREE if whole.trains_referee else tokens)
    backbone = job.input("sft") if "sft" in job.inputs else backbone_model(whole, job.sources)
    data, settings = config.data, config.reward_training
    model = RewardModel.new(backbone, data.prompt_template, config.precision, config.seed, settings, bool(data.as_chat))
    model.codec = replace(model.codec, closes_texts=whole.trains_referee)
    method = (FeedbackModelling if whole.data.feedback else RewardModelling)(
        model, rows.train.map(Comparison), settings
    )

    started = time.monotonic()
    resumed_from = train(method, config.seed, job.emit, job.checkpoints)
    seconds = time.monotonic() - started

    metrics, calibration = diagnose(model, rows.validation.map(Comparison), rows.validation.column("prompt_id"))
    model.make_plain()
    if ranks.is_rank_zero():
        model.save(job.folder)
    job.emit(FreshSamples(0, calibration, table="calibration"))
    if "accuracy" in metrics and metrics["accuracy"] <= metrics["longer_wins_accuracy"]:
        log.warning(
            "The reward model's accuracy of %(accuracy).3f is no better than that of picking the longer "
            "response (%(longer_wins_accuracy).3f).",
            metrics,
        )
    return metrics | {
        "held_out": rows.held_out,
        "train_seconds": seconds,
        "steps": method.steps,
        "resumed_from": resumed_from,
    }
