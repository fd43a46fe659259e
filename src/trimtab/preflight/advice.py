"""Warn of settings with which a run would work, and still waste a night."""

import logging
import math
from typing import Any

from trimtab.config.schema import Config
from trimtab.data.tally import Report
from trimtab.preflight.plan import Facts
from trimtab.stages.catalog import SECTIONS, stages_of
from trimtab.training.optimizer import warn_of_long_warmup

log = logging.getLogger(__name__)


def advise(config: Config, facts: Facts, report: Report) -> None:
    """`report` is that of `check_data`, or empty. Training by epochs is covered only where it has the rows."""
    for role, data in facts.data.items():
        if role != "texts" or config.learns_from_texts:
            tokens, length = config.generation.max_new_tokens, config.data.max_length
            responses = f"responses in data.{role}"
            if tokens < min(data.median_response, facts.context):
                _warn("generation.max_new_tokens", tokens, responses, data.median_response, data.response_tokens)
            if length < min(data.median_row, facts.context):
                _warn("data.max_length", length, f"rows of data.{role}", data.median_row, data.row_tokens)
    for stage in filter(SECTIONS.__contains__, stages_of(config)):
        settings: Any = getattr(config, SECTIONS[stage])
        if rows := _training_rows(config, report, config.role_of(stage)) or hasattr(settings, "steps"):
            steps = getattr(settings, "steps", None) or math.ceil(settings.epochs * rows / settings.batch_size)
            warn_of_long_warmup(settings, steps, f"{SECTIONS[stage]}.warmup_steps")
        if settings.fsdp and config.platform and config.platform.nodes_for(stage) > 1:
            log.warning(
                "%s is sharded over several nodes, so each micro-batch sends its weights and gradients between them. "
                "trimtab cannot request RDMA devices, and over TCP that may take longer than the step. "
                "Use one node, with lora_rank if need be, unless your pods get a fast network by themselves.",
                stage,
            )


def _training_rows(config: Config, report: Report, role: str) -> int:
    if role == "preferences" and config.label:
        return config.label.comparisons
    return report[role]["rows"] - report[role]["held_out"] if role in report else 0


def _warn(key: str, limit: int, what: str, median: int, enough: int) -> None:
    log.warning(
        "%s is %d, but most %s are longer: the median is %d tokens. Raise it, or most text is cut off. "
        "%d would fit nearly all.",
        *(key, limit, what, median, enough),
    )
