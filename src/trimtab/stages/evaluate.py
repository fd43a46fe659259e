"""Compare the tuned policy with the base model, on prompts that tuning never saw and the gate will not use.

One model is in memory at a time: each policy samples in turn, and then each scorer scores all that was sampled.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.data.split import divide, prompt_id
from trimtab.errors import InputError
from trimtab.evaluation.alarm import alarm
from trimtab.evaluation.improvement import improvement
from trimtab.evaluation.intervals import Estimate, Resampling
from trimtab.evaluation.measurement import (
    Measured,
    closeness,
    estimate_mean,
    feature_column,
    measured,
    reward_columns,
    wins,
)
from trimtab.evaluation.scores import BASE, WORSE, worst_drops
from trimtab.evaluation.suites import answer, read_suites
from trimtab.models.lineage import Origin, tuned_by
from trimtab.models.policy import Policy
from trimtab.rollouts.source import Rollouts, draw_prompts, rewards_of, sample_table
from trimtab.sampling.cut_off import warn_if_cut_off
from trimtab.sampling.sampler import Samples, WeightedSamples, sample_for_ratios
from trimtab.scorers.scoring import Feature, above, raw_scores, repetition, score_in_detail
from trimtab.stages.job import Job, Results
from trimtab.tracking.events import FreshSamples
from trimtab.training.randomness import generator

log = logging.getLogger(__name__)

Columns = dict[str, Tensor]


class Sampled(NamedTuple):
    """All that one model was asked."""

    samples: WeightedSamples
    suites: dict[str, Samples]
    variants: dict[str, Samples]  # from the other ways that its method can sample it

    def tokens(self) -> int:
        return sum(int(each.mask.sum()) for each in (self.samples, *self.suites.values(), *self.variants.values()))


def run(job: Job) -> Results:
    config, sides = job.config, divide(job.prompts.evaluation)
    prompts = draw_prompts(sides.evaluation, config.evaluate.samples, config.seed)
    if not job.prompts.held_out:
        log.warning("No prompts were held out, so these figures are from fresh samples on the tuning prompts.")
    suites = {
        name: draw_prompts(each, max(len(each), config.evaluate.samples), config.seed)
        for name, each in read_suites(job.whole_config, job.sources).items()
    }

    tuned = _sample_tuned(job, prompts, suites)
    base, base_logp, vocabulary = _sample_base(job, prompts, suites, tuned.samples)
    has_sft_reference = {"sft", "tune-policy"} <= job.inputs.keys()
    reference_logp = job.models.reference().read(tuned.samples).logp if has_sft_reference else base_logp
    original_logp = _original_logp(job, tuned.samples, base_logp, vocabulary)

    before, after, variants = _score(job, base.samples, tuned.samples, reference_logp, tuned.variants)
    _keep_samples(job, before, after)
    warn_if_cut_off(tuned.samples, config.generation, bool(config.data.as_chat))

    resampling = Resampling(prompts)
    estimates = _compared(before, after, resampling) | dict(_score_suites(job, base.suites, tuned.suites))
    if original_logp is not None:
        estimates["kl_original"] = resampling.mean((tuned.samples.logp - original_logp).sum(1))
    results = Results()
    for name, estimate in estimates.items():
        results |= estimate.as_metrics(name)
    results |= {f"{name}_target": spec.wanted for name, spec in config.policy.named_constraints().items()}
    if (gains := _gains(job, before, after)) is not None:
        moved = max(results["kl"], results.get("kl_original", 0) if "sft" in job.inputs else 0)
        results |= improvement(gains, prompts, moved)
    for name, samples in tuned.variants.items():
        job.emit(FreshSamples(0, sample_table(samples, **variants[name]), table=name))
        results |= {f"{name}/{column}": values.nanmean().item() for column, values in variants[name].items()}
        results[f"{name}/repetition"] = fmean(map(repetition, samples.texts))

    if reason := alarm(before.columns, after.columns, prompts):
        log.warning("Alarm. %s", reason)
    job.reasons += [reason] if reason else job.inputs[tuned_by(job.inputs)].manifest.reasons
    return results | {
        "alarm": bool(job.reasons),
        "held_out": job.prompts.held_out,
        "shares_prompts": sides.shared,
        "samples": len(prompts),
        "prompts": len({prompt_id(prompt.content) for prompt in prompts}),
        "tokens": base.tokens() + tuned.tokens(),
    }


def _sample_tuned(job: Job, prompts: Sequence[Prompt], suites: Mapping[str, Sequence[Prompt]]) -> Sampled:
    policy, seed = job.models.tuned_policy(), job.config.seed
    samples = sample_for_ratios(policy, prompts, generator("evaluate", seed))
    return Sampled(
        samples, _answer_suites(job, policy, suites), job.config.policy.sample_variants(policy, prompts, seed)
    )


def _sample_base(
    job: Job, prompts: Sequence[Prompt], suites: Mapping[str, Sequence[Prompt]], tuned: Samples
) -> tuple[Sampled, Tensor, int]:
    """Also return its log-probabilities of the tuned model's responses, and the size of its vocabulary."""
    base = job.models.load_plain(job.models.original())
    samples = sample_for_ratios(base, prompts, generator("evaluate base", job.config.seed))
    return Sampled(samples, _answer_suites(job, base, suites), {}), base.read(tuned).logp, base.vocabulary


def _answer_suites(job: Job, policy: Policy, suites: Mapping[str, Sequence[Prompt]]) -> dict[str, Samples]:
    max_length, seed = job.whole_config.data.max_length, job.config.seed
    return {name: answer(policy, prompts, max_length, (seed, name)) for name, prompts in suites.items()}


def _original_logp(job: Job, tuned: Samples, base_logp: Tensor, vocabulary: int) -> Tensor | None:
    """For a model that was tuned from a tuned model, read its responses with the first model of that line."""
    if not (parent := Origin.read(job.sources.model(job.config.model))):
        return base_logp if "sft" in job.inputs else None
    model = parent.original["model"]
    try:
        folder = replace(job.sources, pins={f"model {model}": parent.original["pin"]}).model(model)
        original = job.models.load_plain(folder)
        if original.vocabulary != vocabulary:
            raise InputError("it has another vocabulary.")
    except InputError as error:
        log.warning("kl_original is left out, since the original base model cannot be used: %s", error)
        return None
    return original.read(tuned).logp


def _score(
    job: Job, base: WeightedSamples, tuned: WeightedSamples, reference_logp: Tensor, variants: Mapping[str, Samples]
) -> tuple[Measured, Measured, dict[str, Columns]]:
    config = job.config
    pair = [_unrewarded(base, base.logp), _unrewarded(tuned, reference_logp)]
    of_variants: list[Columns] = [{} for _ in variants]
    if "normalize" in job.inputs:
        pair, of_variants = _rewarded(job, pair, list(variants.values()))
    columns = [reward_columns(each) if "normalize" in job.inputs else {} for each in pair] + of_variants

    if judge := config.evaluate.judge:
        judged = _columns(Feature("judge", job.scorers.load(judge)), base, tuned, *variants.values())
        for each, scores in zip(columns, judged, strict=True):
            each |= {"judge": scores} | ({"judge_positive": above(scores, 0)} if judge.is_log_odds else {})
    for name, spec in config.policy.named_constraints().items():
        columns[0][name], columns[1][name] = _columns(job.scorers.feature(name, spec), *pair)
    return measured(pair[0], columns[0]), measured(pair[1], columns[1]), dict(zip(variants, columns[2:], strict=True))


def _columns(feature: Feature, *batches: Samples) -> list[Tensor]:
    return [feature_column(feature, samples) for samples in batches]


def _unrewarded(samples: WeightedSamples, reference_logp: Tensor) -> Rollouts:
    rewards, details = samples.logp.new_zeros(len(samples.texts)), [dict[str, float]()] * len(samples.texts)
    return Rollouts(**vars(samples), reference_logp=reference_logp, rewards=rewards, reward_details=details)


def _rewarded(job: Job, pair: Sequence[Rollouts], variants: Sequence[Samples]) -> tuple[list[Rollouts], list[Columns]]:
    reward = job.scorers.normalized(job.inputs["normalize"], job.config.reward.scorer)
    rewarded, columns = [], []
    for rollouts in pair:
        rewards, details = rewards_of(reward, rollouts, job.config.generation)
        rewarded.append(replace(rollouts, rewards=rewards.to(rollouts.logp), reward_details=details))
    for rewards, details in (score_in_detail(reward, samples) for samples in variants):
        columns.append({"reward": rewards, "reward_raw": raw_scores(details).to(rewards)})
    return rewarded, columns


def _score_suites(
    job: Job, base: Mapping[str, Samples], tuned: Mapping[str, Samples]
) -> Iterator[tuple[str, Estimate]]:
    for name, suite in job.config.evaluate.suites.items():
        before, after = _columns(Feature(name, job.scorers.load(suite.scorer)), base[name], tuned[name])
        prompts = tuned[name].prompts
        worst = worst_drops(f"suite/{name}", BASE, prompts, (tuned[name].texts, after), (base[name].texts, before))
        job.emit(FreshSamples(0, worst, WORSE))
        resampling = Resampling(range(len(prompts)))  # the suite is a fixed set, so only the responses vary
        yield f"suite/{name}", estimate_mean(after, resampling)
        yield f"suite/{name}_base", estimate_mean(before, resampling)


def _compared(before: Measured, after: Measured, resampling: Resampling) -> dict[str, Estimate]:
    estimates = after.estimates(resampling)
    estimates |= {f"{name}_base": value for name, value in before.estimates(resampling).items() if name != "kl"}
    for name, score in (("win_rate", "reward"), ("judge_win_rate", "judge")):
        if score in after.columns and not (won := wins(after.columns[score], before.columns[score])).isnan().all():
            estimates[name] = resampling.share(won)
    return estimates


def _gains(job: Job, before: Measured, after: Measured) -> Tensor | None:
    """Return each response's gain over the base model's, in what the policy was tuned to or else by the judge."""
    if "reward" not in after.columns and (constraints := job.config.policy.named_constraints()):
        targets = torch.tensor([spec.wanted for spec in constraints.values()], dtype=torch.float64)
        features = (torch.stack([each.columns[name] for name in constraints], 1) for each in (after, before))
        ours, theirs = (closeness(each, targets) for each in features)
        return ours - theirs
    name = next((name for name in ("reward", "judge") if name in after.columns), None)
    return after.columns[name] - before.columns[name] if name else None


def _keep_samples(job: Job, before: Measured, after: Measured) -> None:
    scores = [name for name in ("reward", "reward_raw", "judge", "length") if name in after.columns]
    columns = {name: after.columns[name] for name in (*scores, "kl")}
    columns |= {f"{name}_base": before.columns[name] for name in scores if name in before.columns}
    rows = [
        {"prompt": row["prompt"], "response_base": text} | row
        for row, text in zip(sample_table(after.rollouts, **columns), before.rollouts.texts, strict=True)
    ]
    job.emit(FreshSamples(0, rows))
    lines = (json.dumps(row | {"prompt_id": prompt_id(row["prompt"])}) + "\n" for row in rows)
    (job.folder / "samples.jsonl").write_text("".join(lines))
    if name := next((name for name in ("judge", "reward") if name in after.columns), None):
        pair = ((each.rollouts.texts, each.columns[name]) for each in (after, before))
        job.emit(FreshSamples(0, worst_drops(name, BASE, after.rollouts.prompts, *pair), WORSE))
