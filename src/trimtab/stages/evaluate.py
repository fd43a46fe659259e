"""Compare the tuned policy with the base model, on prompts that tuning never saw and the gate will not use.

One model is in memory at a time: each policy samples in turn, and then each scorer scores all that was sampled.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.data.examples import good_examples
from trimtab.data.split import is_for_gate, prompt_id
from trimtab.errors import InputError
from trimtab.evaluation.alarm import gaming
from trimtab.evaluation.health import REMEDY, Health, Readings, faults_in
from trimtab.evaluation.intervals import Estimate, Resampling
from trimtab.evaluation.measurement import (
    Columns,
    by_source,
    closeness,
    comparable,
    estimate_mean,
    estimates,
    improvement,
    measured,
    measurements,
    wins,
)
from trimtab.evaluation.scores import BASE, WORSE, worst_drops
from trimtab.evaluation.suites import encoded_for, read_suites, suite_scorer
from trimtab.methods.base import learner_class
from trimtab.methods.teachers import kl_to
from trimtab.models.lineage import Origin, tuned_by
from trimtab.models.policy import Policy
from trimtab.models.roles import original_codec
from trimtab.rollouts.source import Rollouts, RolloutSource, beside, draw_prompts, sample_table, transcript
from trimtab.sampling.sampler import warn_if_cut_off
from trimtab.scorers.scoring import above
from trimtab.stages.job import Job, Results
from trimtab.tracking.events import FreshSamples
from trimtab.training.randomness import generator

log = logging.getLogger(__name__)

VARIANT_SCORES = ("reward", "reward_raw", "judge", "judge_positive")
SOURCE_SCORES = ("reward_raw", "judge", "teacher_kl")


class Answers(NamedTuple):
    """All that one model was asked."""

    main: Rollouts
    health: Readings
    suites: dict[str, Rollouts]
    variants: dict[str, Rollouts]  # from the other ways that its method can sample it

    def tokens(self) -> int:
        return sum(int(each.sampled.sum()) for each in (self.main, *self.suites.values(), *self.variants.values()))


def run(job: Job) -> Results:
    config = job.config
    prompts = draw_prompts(job.prompts.evaluation, config.evaluate.samples, config.seed)
    if not job.prompts.held_out:
        log.warning("No prompts were held out, so these figures are from fresh samples on the tuning prompts.")
    source = RolloutSource(config.generation, job.measures, environment=job.environment, task_seed=config.seed)
    health = _health(job, prompts)
    tuned, base, original_logp = _ask_both(job, source, health)
    warn_if_cut_off(tuned.main, config.generation, bool(config.data.as_chat))

    scored = source.score(base.main, tuned.main, *tuned.variants.values())
    before, after, *variants = (_columns_of(job, rollouts) for rollouts in scored)
    teachers = _consult_teacher(job, source, (base.main, before), (tuned.main, after))
    _keep_samples(job, base.main, tuned.main, before, after)

    resampling = Resampling(prompts)
    figures = estimates(after, tuned.main.texts, resampling) | {"kl": resampling.mean(after["kl"])}
    figures |= {f"{name}_base": each for name, each in estimates(before, base.main.texts, resampling).items()}
    for name, score in (("win_rate", "reward"), ("judge_win_rate", "judge")):
        if score in after and not (won := wins(after[score], before[score])).isnan().all():
            figures[name] = resampling.share(won)
    if original_logp is not None:
        figures["kl_original"] = resampling.mean((tuned.main.logp - original_logp).sum(1))
    figures |= _score_suites(job, base.suites, tuned.suites)

    results: Results = {key: value for name, each in figures.items() for key, value in each.as_metrics(name).items()}
    results |= teachers | _by_source(prompts, before, after)
    results |= {f"{name}_target": spec.wanted for name, spec in config.policy.named_constraints().items()}
    # These gains are over the original model. Only the gate can tell a gain over the champion.
    if not job.models.champion and (gains := _gains(job, before, after)) is not None:
        moved = max(results["kl"], results.get("kl_original", 0) if "sft" in job.inputs else 0)
        results |= improvement(gains, prompts, moved)
    for (name, rollouts), columns in zip(tuned.variants.items(), variants, strict=True):
        scores = {score: columns[score] for score in VARIANT_SCORES if score in columns}
        job.emit(FreshSamples(0, sample_table(rollouts, **scores), table=name))
        shown = measured(scores | {"repetition": columns["repetition"]})
        results |= {f"{name}/{column}": values.nanmean().item() for column, values in shown.items()}

    gamed, faults = gaming(before, after, prompts), faults_in(health.signs(tuned.health, {BASE: base.health}))
    for reason in filter(None, [gamed, *faults]):
        log.warning("Alarm. %s", reason)
    job.reasons += [gamed] if gamed else job.inputs[tuned_by(job.inputs)].manifest.reasons
    job.reasons += faults and [*faults, REMEDY]
    return results | {
        "alarm": bool(job.reasons),
        "held_out": job.prompts.held_out,
        "shares_prompts": not job.prompts.gate,
        "samples": len(prompts),
        "prompts": len({prompt_id(prompt.content) for prompt in prompts}),
        "tokens": base.tokens() + tuned.tokens(),
    }


def _health(job: Job, prompts: Sequence[Prompt]) -> Health:
    config = job.config
    examples = good_examples(job.roles, config.data.role_of_examples, lambda key, held: held and not is_for_gate(key))
    return Health.of(job.whole_config, original_codec(job.whole_config, job.sources), prompts, examples)


def _ask_both(job: Job, source: RolloutSource, health: Health) -> tuple[Answers, Answers, Tensor | None]:
    """Return the tuned and the base model's answers, and the log-probabilities that `kl_original` is measured from."""
    config, seed, max_length = job.config, job.config.seed, job.whole_config.data.max_length
    prompts, suites = health.prompts, read_suites(job.whole_config, job.sources)

    def answer_suite(policy: Policy, name: str) -> Rollouts:
        drawn = encoded_for(policy, _drawn(job, suites[name]), max_length)
        return source.sample(policy, drawn, generator("answer", (seed, name)))

    def ask_tuned(policy: Policy) -> Answers:
        main, variants = source.sample(policy, prompts, generator("evaluate", seed)).reread(policy), {}
        for name, variant in learner_class(config.policy).variants(config.policy, policy).items():
            with variant:
                variants[name] = source.sample(policy, prompts, generator("sweep", seed))
        return Answers(
            main, health.readings(policy, main), {name: answer_suite(policy, name) for name in suites}, variants
        )

    tuned = ask_tuned(job.models.tuned_policy())
    policy = job.models.load_plain(job.models.original())
    main = source.sample(policy, prompts, generator("evaluate base", seed))
    base = Answers(main, health.readings(policy, main), {name: answer_suite(policy, name) for name in suites}, {})
    against_base, vocabulary = tuned.main.with_reference(policy), policy.vocabulary
    del policy
    start = job.models.start if "tune-policy" in job.inputs else job.models.inherited
    if job.models.champion or {"sft", "tune-policy"} <= job.inputs.keys():
        tuned = tuned._replace(main=tuned.main.with_reference(job.models.load_plain(start())))
    else:
        tuned = tuned._replace(main=against_base)
    return tuned, base, _original_logp(job, tuned.main, against_base.reference_logp, vocabulary)


def _original_logp(job: Job, tuned: Rollouts, base_logp: Tensor, vocabulary: int) -> Tensor | None:
    """For a model that was tuned from a tuned model, read its responses with the first model of that line."""
    if not (parent := Origin.read(job.sources.model(job.config.model))):
        return base_logp if "sft" in job.inputs or job.sources.start else None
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


def _columns_of(job: Job, rollouts: Rollouts) -> Columns:
    columns, judge = measurements(rollouts), job.config.evaluate.judge
    return columns | ({"judge_positive": above(columns["judge"], 0)} if judge and judge.is_log_odds else {})


def _by_source(prompts: Sequence[Prompt], before: Columns, after: Columns) -> Results:
    results: Results = {}
    for source, rows in by_source([prompt.source for prompt in prompts]).items():
        for suffix, columns in (("_base", before), ("", after)):
            own = measured({name: columns[name][rows] for name in SOURCE_SCORES if name in columns})
            results |= {f"{source}/{name}{suffix}": values.nanmean().item() for name, values in own.items()}
        results[f"{source}/samples"] = len(rows)
    return results


def _consult_teacher(job: Job, source: RolloutSource, *models: tuple[Rollouts, Columns]) -> Results:
    """Add `teacher_kl` to each model's columns, and return the teacher's own results on the same prompts."""
    config = job.config
    if not config.policy.named_teacher():
        return {}
    teacher, rng = job.teacher(), generator("evaluate teacher", config.seed)
    for rollouts, columns in models:  # over the mean length, so that the mean is in nats a token
        columns["teacher_kl"] = kl_to(teacher, rollouts) / columns["length"].mean()
    if not (main := teacher.sample(source, models[0][0].prompts, rng)):
        return {}
    suites = read_suites(job.whole_config, job.sources)
    answers = {name: teacher.sample(source, _drawn(job, prompts), rng) for name, prompts in suites.items()}
    del teacher
    columns = _columns_of(job, source.score(main)[0])
    for name, own in answers.items():
        scoring = RolloutSource(config.generation, suite_scorer(config, job.scorers, name))
        columns |= {f"suite/{name}": scoring.score(own)[0].scores["score"]} if own else {}
    job.emit(FreshSamples(0, sample_table(main), table="teacher"))
    return {f"teacher/{name}": values.nanmean().item() for name, values in measured(columns).items() if name != "kl"}


def _drawn(job: Job, suite: Sequence[Prompt]) -> list[Prompt]:
    return draw_prompts(suite, max(len(suite), job.config.evaluate.samples), job.config.seed)


def _score_suites(job: Job, base: Mapping[str, Rollouts], tuned: Mapping[str, Rollouts]) -> dict[str, Estimate]:
    figures: dict[str, Estimate] = {}
    for name in job.config.evaluate.suites:
        source = RolloutSource(job.config.generation, suite_scorer(job.config, job.scorers, name))
        scored = source.score(base[name], tuned[name])
        before, after = (measurements(rollouts)["score"] for rollouts in scored)
        prompts = tuned[name].prompts
        worst = worst_drops(f"suite/{name}", BASE, prompts, (tuned[name].texts, after), (base[name].texts, before))
        job.emit(FreshSamples(0, worst, WORSE))
        resampling = Resampling(range(len(prompts)))  # the suite is a fixed set, so only the responses vary
        columns = measured({f"suite/{name}": after, f"suite/{name}_base": before})
        figures |= {key: estimate_mean(values, resampling) for key, values in columns.items()}
    return figures


def _gains(job: Job, before: Columns, after: Columns) -> Tensor | None:
    """Return each response's gain over the base model's, in what the policy was tuned to or else by the judge."""
    if "reward" not in after and (constraints := job.config.policy.named_constraints()):
        targets = torch.tensor([spec.wanted for spec in constraints.values()], dtype=torch.float64)
        ours, theirs = (torch.stack([each[name] for name in constraints], 1) for each in (after, before))
        return closeness(ours, targets) - closeness(theirs, targets)
    if "teacher_kl" in after:
        return before["teacher_kl"] - after["teacher_kl"]
    name = next((name for name in ("reward", "judge") if name in after), None)
    return torch.sub(*comparable(after[name], before[name])) if name else None


def _keep_samples(job: Job, base: Rollouts, tuned: Rollouts, before: Columns, after: Columns) -> None:
    scores = [name for name in ("reward", "reward_raw", "judge", "length") if name in after]
    columns = {name: after[name] for name in (*scores, "kl")}
    columns |= {f"{name}_base": before[name] for name in scores if name in before}
    rows = [
        {"prompt": row["prompt"], **beside(transcript(base, number), "_base")} | row
        for number, row in enumerate(sample_table(tuned, **columns))
    ]
    job.emit(FreshSamples(0, rows))
    lines = (json.dumps(row | {"prompt_id": prompt_id(row["prompt"])}) + "\n" for row in rows)
    (job.folder / "samples.jsonl").write_text("".join(lines))
    if name := next((name for name in ("judge", "reward") if name in after), None):
        worst = worst_drops(name, BASE, tuned.prompts, (tuned.texts, after[name]), (base.texts, before[name]))
        job.emit(FreshSamples(0, worst, WORSE))
