"""trimtab's side, with its default settings but for those that both sides share."""

from benchmarks.versus.workloads import DPO_BETA, KL_COEF, NEW_TOKENS, PAIRS, PROMPTS, SAMPLES, TEXTS
from tests.learners import planned
from trimtab.config.core import Generation, RewardSettings, SFTSettings
from trimtab.data.content import Prompt
from trimtab.data.turns import Demonstration
from trimtab.methods.base import Task
from trimtab.methods.dpo import DPOSettings
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.methods.rloo import RLOOSettings
from trimtab.methods.sft import SFT
from trimtab.models.policy_files import base_policy
from trimtab.models.reward import RewardModel
from trimtab.scorers.neural import CausalScorer
from trimtab.tracking.events import StepDone
from trimtab.training import loop

ONLINE = {"rloo": RLOOSettings, "grpo": GRPOSettings, "ppo": PPOSettings}


class Table(list):
    """Stands in for a table of rows that the pipeline would read from disk."""

    def map(self, _):
        return self


def comparisons(rows):
    return Table(Comparison(prompt, responses, [0]) for prompt, *responses in rows)


def demonstration(prompt, response):
    return Demonstration(prompt + response, [False] * len(prompt) + [True] * len(response))


def as_prompts(policy, rows):
    return [Prompt(policy.codec.tokenizer.decode(ids), ids) for ids in rows]


def new_policy(folder, precision):
    return base_policy(folder, "{prompt}", Generation(max_new_tokens=NEW_TOKENS), precision)


def learner_of(run, network, reward):
    name = run.workload.name
    shared = {"learning_rate": run.rate, "schedule": "constant", "warmup_steps": run.workload.warmup_steps}
    if name == "reward":
        return RewardModelling(network, comparisons(run.rows), RewardSettings(epochs=1, batch_size=PAIRS, **shared))
    # A learner also measures held-out rows, which is the referee's work here. So it gets only one.
    if name == "sft":
        rows = [demonstration(ids[:1], ids[1:]) for ids in run.rows]
        return SFT(network, rows, rows[:1], SFTSettings(batch_size=TEXTS, epochs=1, **shared), run.seed)
    if name == "dpo":
        settings = DPOSettings(batch_size=PAIRS, beta=DPO_BETA, epochs=run.steps * PAIRS / len(run.rows), **shared)
        rows, held_out = comparisons(run.rows), comparisons(run.rows[:1])
        return settings.build(Task(network, [], None, run.seed, rows=rows, held_out_rows=held_out))
    sizes = {"steps": run.steps, "batch_size": PROMPTS * SAMPLES, "samples_per_prompt": SAMPLES}
    settings = planned(ONLINE[name](kl_coef=KL_COEF, **sizes, **shared))
    return settings.build(Task(network, as_prompts(network, run.rows), CausalScorer(reward), run.seed))


def train(run, stopwatch):
    precision = "bf16" if run.bf16 else "fp32"
    if run.workload.name == "reward":
        network = RewardModel.new(run.model, "{prompt}", precision, run.seed)
    else:
        network = new_policy(run.model, precision)
    reward = run.reward_model and RewardModel.load(run.reward_model, precision)
    stopwatch.start(network.transformer)
    learner = learner_of(run, network, reward)
    loop.train(learner, run.seed, lambda event: isinstance(event, StepDone) and stopwatch.count_step())
