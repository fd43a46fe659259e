"""Measure a challenger's lead over its rival, on data that neither was tuned on.

The referee is the first that the config has of: constraints alone, a judge, a reward, held-out preferences or
feedback, and held-out demonstrations.
"""

from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.gate import Promote
from trimtab.data.content import Prompt
from trimtab.data.split import prompt_id
from trimtab.data.token_tables import Records, Split
from trimtab.evaluation.gate import lead_in_distance, lead_in_score
from trimtab.evaluation.intervals import Estimate
from trimtab.methods.rollouts import draw_prompts, rewards_of
from trimtab.methods.sft import as_demonstration, row_losses
from trimtab.methods.target import Target
from trimtab.models.policy import Policy
from trimtab.sampling.sampler import sample
from trimtab.scorers.scoring import score
from trimtab.stages.catalog import tuned_by
from trimtab.stages.job import Job
from trimtab.stages.origin import Origin
from trimtab.stages.sft import demonstrations
from trimtab.training.randomness import generator

Policies = tuple[Policy, Policy]  # the challenger, then its rival


class Lead(NamedTuple):
    measure: str
    estimate: Estimate


def lead_of(job: Job, gate: Promote, rival: Path | None) -> Lead | str:
    """Return the lead, or why the two cannot be compared. Without `rival`, the rival is the original model."""
    folders = [job.input(tuned_by(job.inputs)), rival] if not gate.allow_seen_prompts else []
    origins = [Origin.read(folder) for folder in folders if folder]
    # An empty prompt holds nothing to memorise.
    seen = {id_ for origin in origins if origin for id_ in origin.trained_prompts} - {prompt_id("")}
    policies = job.tuned_policy(), job.load_policy(rival) if rival else job.base_policy(folder=job.original_model())
    config, none_new = job.config, "No prompt is new to both. Add prompts, or set promote.allow_seen_prompts."

    if job.reward or config.evaluate.judge or config.policy.named_constraints():
        unseen = [prompt for prompt in job.prompts.evaluation if prompt_id(prompt.content) not in seen]
        return _lead_in_samples(job, policies, draw_prompts(unseen, gate.samples, config.seed)) if unseen else none_new
    if policies[0].codec.tokenizer.get_vocab() != policies[1].codec.tokenizer.get_vocab():
        return "They have different tokenizers. Set evaluate.judge, which reads text."
    split = Split.read(job.input("tokenize")) if "tune-policy" in job.inputs else demonstrations(job, policies[0].codec)
    rows = split.validation.take([n for n, id_ in enumerate(split.validation.column("prompt_id")) if id_ not in seen])
    return _lead_in_likelihood(job, policies, rows) if rows else none_new


def _lead_in_samples(job: Job, policies: Policies, prompts: list[Prompt]) -> Lead:
    """Sample both models with the same random numbers, and measure both with the same scorer."""
    config = job.config
    ours, theirs = (
        sample(
            policy,
            [policy.codec.prompt(p.content, config.data.max_length, p.columns) for p in prompts],
            generator("promote", config.seed),
        )
        for policy in policies
    )
    if (constraints := config.policy.named_constraints()) and not job.reward:
        target = Target(job.scorers.constraints(constraints))
        lead = lead_in_distance(target.features(ours), target.features(theirs), target.moments, prompts)
        return Lead("closeness to the constraints' targets", lead)
    if config.evaluate.judge:
        judge = job.scorers.load(config.evaluate.judge)
        return Lead("the judge's score", lead_in_score(score(judge, ours), score(judge, theirs), prompts))
    assert job.reward
    earned, theirs_earned = (rewards_of(job.reward, samples, config.generation)[0] for samples in (ours, theirs))
    return Lead("reward", lead_in_score(earned, theirs_earned, prompts))


def _lead_in_likelihood(job: Job, policies: Policies, rows: Records[Any]) -> Lead:
    if "tune-policy" in job.inputs:
        method, reference = job.config.policy, job.base_policy()
        measure = f"accuracy on held-out {method.learns_from}"
        ours, theirs = (method.held_out_accuracy(policy, reference, rows) for policy in policies)
    else:
        measure = "log-likelihood of held-out demonstrations"
        ours, theirs = (-row_losses(policy, rows.map(as_demonstration)) for policy in policies)
    return Lead(f"{measure} (there is no judge or reward)", lead_in_score(ours, theirs, rows.column("prompt_id")))
