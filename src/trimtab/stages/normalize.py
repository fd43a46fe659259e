"""Fit the gain and bias that give the base model's samples the wanted mean and standard deviation."""

from trimtab.config.locations import dump
from trimtab.evaluation.diagnostics import correlation
from trimtab.rollouts.source import RolloutSource, draw_prompts, sample_table
from trimtab.sampling.sampler import warn_if_cut_off
from trimtab.scorers.loading import NORMALIZATION
from trimtab.scorers.scoring import (
    fit_normalization,
    plus_environment,
    score_columns,
    warn_of_constant_parts,
    with_stand_ins,
)
from trimtab.stages.job import Job, Results
from trimtab.store.hashing import digest
from trimtab.tracking.events import FreshSamples
from trimtab.training.randomness import generator


def run(job: Job) -> Results:
    config, spec = job.config, job.config.reward.scorer
    prompts = draw_prompts(job.prompts.tuning, config.normalize.samples, config.seed)
    source = RolloutSource(config.generation, {}, environment=job.environment)
    samples = source.sample(job.models.reference(), prompts, generator("normalize", config.seed))
    warn_if_cut_off(samples, config.generation, bool(config.data.as_chat))
    # The policy is gone by now, so the stage never holds two models.
    scorer, identity = None, "environment"
    if spec:
        scorer, identity = job.scorers.load(spec), digest(dump(spec, job.sources.digest, for_key=True))
    elif "train-reward" in job.inputs:
        scorer, identity = job.scorers.trained(job.inputs["train-reward"]), job.inputs["train-reward"].digest
    columns = score_columns(plus_environment(scorer), samples)
    warn_of_constant_parts(columns, spec.part_names() if spec else [], samples)
    raw = with_stand_ins(columns["reward"], samples).to(samples.tokens.device)
    gain, bias = fit_normalization(raw, samples, config.normalize.mean, config.normalize.std, config.normalize.enabled)

    fitted = {"gain": gain, "bias": bias, "samples": len(raw)}
    described = {"scorer": spec and spec.model_dump(), "scorer_digest": identity}
    job.write(NORMALIZATION, fitted | described | job.scorers.record())
    job.emit(FreshSamples(0, sample_table(samples, raw=raw, reward=gain * raw + bias)))
    return fitted | {
        "raw_mean": raw.mean().item(),
        "raw_std": raw.std(correction=0).item(),
        "length_correlation": correlation(raw, samples.sampled.sum(1).double()),
    }
