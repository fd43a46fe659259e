"""Fit a scalar reward model to comparisons or to feedback, and test it."""

import logging
import time
from dataclasses import replace

from trimtab.data.token_tables import Split
from trimtab.distributed import ranks
from trimtab.evaluation.diagnostics import diagnose
from trimtab.evaluation.measurement import by_source
from trimtab.methods.feedback_modelling import FeedbackModelling
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.models.reward import RewardModel
from trimtab.models.roles import backbone_model
from trimtab.stages.job import Job, Results
from trimtab.stages.tokenize import REFEREE
from trimtab.store.artifacts import Artifact
from trimtab.tracking.events import FreshSamples
from trimtab.training.loop import train

log = logging.getLogger(__name__)


def run(job: Job) -> Results:
    config, whole, tokens = job.config, job.whole_config, job.input("tokenize")
    rows = Split.read(tokens / REFEREE if whole.trains_referee else tokens)
    settings, model = config.reward_training, _model_to_train(job)
    method = (FeedbackModelling if whole.data.feedback else RewardModelling)(
        model, rows.train.map(Comparison), settings
    )

    started = time.monotonic()
    resumed_from = train(method, config.seed, job.emit, job.checkpoints)
    seconds = time.monotonic() - started

    metrics, calibration = diagnose(model, rows.validation.map(Comparison), rows.validation.column("prompt_id"))
    for name, own in by_source(rows.validation.column("source")).items():
        part = rows.validation.take(own)
        found = diagnose(model, part.map(Comparison), part.column("prompt_id")).metrics
        metrics |= {f"{name}/{key}": found[key] for key in ("accuracy", "validation_rows") if key in found}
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


def _model_to_train(job: Job) -> RewardModel:
    config, whole, start = job.config, job.whole_config, job.sources.start
    data, settings, as_chat = config.data, config.reward_training, bool(config.data.as_chat)
    if start and start.reward:
        earlier = job.sources.artifact(Artifact.open(start.reward))
        model = RewardModel.resume(earlier, config.precision, config.seed, settings)
    else:
        backbone = job.input("sft") if "sft" in job.inputs else backbone_model(whole, job.sources)
        model = RewardModel.new(backbone, data.prompt_template, config.precision, config.seed, settings, as_chat)
    closes_texts = whole.trains_referee
    model.codec = replace(model.codec, template=data.prompt_template, as_chat=as_chat, closes_texts=closes_texts)
    return model
