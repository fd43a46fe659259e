"""Make model-labelled comparisons: sample the base model, and let a scorer pick the best of k."""

import json
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

from trimtab.config.schema import Label
from trimtab.data.records import Reader
from trimtab.data.roles import Roles
from trimtab.errors import InputError
from trimtab.sampling.sampler import Samples, sample, warn_if_cut_off
from trimtab.scorers.loading import models_of
from trimtab.scorers.scoring import examples, score_columns
from trimtab.stages.job import Job, Results
from trimtab.tracking.events import FreshSamples, StepDone
from trimtab.training.randomness import generator, shuffled

log = logging.getLogger(__name__)

COMPARISONS = "comparisons.jsonl"
COMPARISONS_PER_BATCH = 32


def run(job: Job) -> Results:
    settings = job.config.label
    assert settings
    batches: Iterable[Samples] = _sampled(job, settings)
    if models_of(settings.scorer):
        batches = list(batches)  # which frees the policy before the scorer's model is loaded
    scorer = job.scorers.load(settings.scorer)
    total, k, kept, unscored = settings.comparisons, settings.samples, 0, 0

    with (job.folder / COMPARISONS).open("w", encoding="utf-8") as file:
        for samples in batches:
            scores = score_columns(scorer, samples)["reward"].tolist()
            unscored += sum(map(math.isnan, scores))
            groups = (range(start, start + k) for start in range(0, len(scores), k))
            rows = [row for group in groups if (row := _comparison(samples, scores, group))]
            file.writelines(json.dumps(row | {"labelled_by": "model"}) + "\n" for row in rows)
            if rows and not kept:
                job.emit(FreshSamples(0, rows))
            kept += len(rows)

    if not kept:
        raise InputError(
            f"label.scorer gave all {k} responses the same score, or none, in each of {total} comparisons, so none "
            "has a best. Check the scorer. If what it looks for is rare, raise label.comparisons. "
            f"Some of them: {examples(samples)}"
        )
    if unscored:
        log.warning("label: left out %d of %d responses, which got no score.", unscored, total * k)
    if kept < total:
        log.warning("label: dropped %d of %d comparisons, whose responses all tied.", total - kept, total)
    return {"comparisons": kept, "ties": total - kept, "unscored": unscored}


def _comparison(samples: Samples, scores: list[float], group: range) -> dict[str, Any] | None:
    """A response with no score is left out, since nothing says that it is worse. None means that there is no best."""
    rows = [row for row in group if not math.isnan(scores[row])]
    own = [scores[row] for row in rows]
    if len(set(own)) < 2:
        return None
    return {
        "prompt": samples.prompts[rows[0]].content,
        "responses": [samples.texts[row] for row in rows],
        "finished": samples.finished[rows].tolist(),
        "best": [place for place, score in enumerate(own) if score == max(own)],
        "scores": own,
    }


def _sampled(job: Job, settings: Label) -> Iterator[Samples]:
    """Yield batches of comparisons, with the responses of each next to each other."""
    config, policy = job.config, job.models.reference()
    roles = Roles(data := job.whole_config.data, job.sources, Reader.of(data, policy.codec.tokenizer))
    given = [
        (each.prompt, roles.columns(each)) for each, _ in roles.prompts(old="replayed") for _ in range(each.copies)
    ]
    limit = policy.codec.room_for_prompt(config.generation.max_new_tokens, config.data.max_length)
    total, rng = settings.comparisons, generator("label", config.seed)
    for start in range(0, total, COMPARISONS_PER_BATCH):
        stop = min(start + COMPARISONS_PER_BATCH, total)
        chosen = shuffled(len(given), config.seed, start, stop)
        prompts = [policy.codec.prompt(given[row][0], limit, given[row][1]) for row in chosen]
        samples = sample(policy, [prompt for prompt in prompts for _ in range(settings.samples)], rng)
        if start == 0:
            warn_if_cut_off(samples, config.generation, bool(config.data.as_chat))
        yield samples
        job.emit(StepDone(stop, total))
