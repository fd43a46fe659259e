"""trimtab's side, with its default settings but for the workload's sizes."""

from dataclasses import replace

from benchmarks.versus.rewards import CHECKERS, MOST_TURNS
from tests.learners import Rows, planned
from trimtab.config import sizing
from trimtab.config.core import Generation, RewardSettings, SFTSettings
from trimtab.config.environment import EnvironmentSettings
from trimtab.data.content import Prompt
from trimtab.data.sources import Sources
from trimtab.methods.base import Task
from trimtab.methods.distill import DistillSettings
from trimtab.methods.dpo import DPOSettings
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.methods.sft import SFT
from trimtab.methods.teachers import LocalTeacher
from trimtab.models.policy_files import base_policy, frozen_policy
from trimtab.models.reward import RewardModel
from trimtab.rollouts.environment import Environment
from trimtab.scorers.base import Scores
from trimtab.scorers.neural import CausalScorer
from trimtab.tracking.events import StepDone
from trimtab.training import loop


def comparisons(rows):
    return Rows(Comparison(prompt, responses, [0]) for prompt, *responses in (row["ids"] for row in rows))


def prompts_of(policy, rows):
    codec = policy.codec
    return [Prompt(row["prompt"], row.get("ids") or codec.encode(row["prompt"]), row) for row in rows]


def new_policy(folder, precision, new_tokens=32):
    return base_policy(folder, "{prompt}", Generation(max_new_tokens=new_tokens), precision)


def checker(name):
    return lambda batch: Scores(list(map(CHECKERS[name], batch.responses, batch.columns)))


def environment_of(tools):
    settings = EnvironmentSettings(tools=[f"{tools}:calculator"], max_turns=MOST_TURNS)
    return Environment.of(settings, Sources(tools.parent, ""))


def settings_of(given, model, rows):
    return planned(given, sizing.Workload(model.num_parameters(), len(rows), isinstance(given, PPOSettings)))


def settings_for(run, model):
    """TRL takes its rate, its schedule and its coefficients from these too."""
    workload, rows = run.workload, run.task.rows
    sizes = {"batch_size": workload.batch_size}
    if kind := {"sft": SFTSettings, "dpo": DPOSettings, "reward": RewardSettings}.get(workload.name):
        return settings_of(kind(epochs=1, **sizes), model, rows)
    sizes["steps"] = workload.steps
    if workload.name == "distill":
        return settings_of(DistillSettings(**sizes), model, rows)
    # TRL neither refills a batch nor caps a cut answer, and both sides must do the same work.
    kind, same_work = (PPOSettings, {}) if workload.name == "ppo" else (GRPOSettings, {"refills": 0, "cut_off": "keep"})
    return settings_of(kind(samples_per_prompt=workload.group, **sizes, **same_work), model, rows)


def parts_of(run, policy, precision):
    """Return the parts of the learner's task that its method needs."""
    name, (_, rows, _, helper) = run.workload.name, run.task
    if name == "dpo":
        return {"rows": comparisons(rows), "held_out_rows": comparisons(rows[:1])}
    parts = {"prompts": prompts_of(policy, rows)}
    if name == "distill":
        return parts | {"teacher": LocalTeacher(frozen_policy(helper, "{prompt}", policy.generation, precision))}
    if name == "ppo":
        return parts | {"reward": CausalScorer(RewardModel.load(helper, precision))}
    return parts | {"reward": checker(name), "environment": helper and environment_of(helper)}


def learner_of(run):
    """A learner also measures held-out rows, which is the referee's work here. So it gets only one."""
    precision, (model, rows, *_) = "bf16" if run.bf16 else "fp32", run.task
    if run.workload.name == "reward":
        network = RewardModel.new(model, "{prompt}", precision, run.seed)
        return RewardModelling(network, comparisons(rows), settings_for(run, network.transformer))
    policy = new_policy(model, precision, run.workload.new_tokens)
    settings = settings_for(run, policy.lm)
    if run.workload.name == "sft":
        return SFT(policy, rows, rows[:1], settings, run.seed)
    return settings.build(replace(Task(policy, [], None, run.seed), **parts_of(run, policy, precision)))


def train(run, stopwatch):
    learner = learner_of(run)
    stopwatch.start(learner.networks()[0].transformer)
    loop.train(learner, run.seed, lambda event: isinstance(event, StepDone) and stopwatch.count_step())
