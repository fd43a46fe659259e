"""trimtab's side."""

from pathlib import Path

from benchmarks.versus.stopwatch import Stopwatch
from benchmarks.versus.task import KL_COEF, LEARNING_RATE, NEW_TOKENS, PAIRS, PROMPTS, SAMPLES, Task
from trimtab.config.core import Generation, RewardSettings
from trimtab.methods import base
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.policy_files import base_policy, save_policy
from trimtab.models.reward import RewardModel
from trimtab.sampling.builtin import BuiltinSampler
from trimtab.sampling.sampler import sample
from trimtab.scorers.neural import CausalScorer
from trimtab.scorers.scoring import Normalization, score
from trimtab.tracking.events import StepDone
from trimtab.training.loop import train
from trimtab.training.randomness import generator

COMMON = {"learning_rate": LEARNING_RATE, "schedule": "constant", "warmup_steps": 0}
METHODS = {"ppo": PPOSettings, "rloo": RLOOSettings, "grpo": GRPOSettings}


def main():
    task, stopwatch = Task.given(), Stopwatch()
    precision = "bf16" if task.bf16 else "fp32"
    if task.workload == "reward":
        network = RewardModel.new(task.model, "{prompt}", precision, seed=0)
        data = [Comparison(prompt, responses, [0]) for prompt, *responses in task.rows]
        method, save = RewardModelling(network, data, RewardSettings(batch_size=PAIRS, **COMMON)), RewardModel.save
    else:
        network = base_policy(task.model, "{prompt}", Generation(max_new_tokens=NEW_TOKENS), precision)
        prompts = [network.codec.prompt(text) for text in task.rows]
        reward = CausalScorer(RewardModel.load(Path(task.reward_model), precision))
        if task.workload == "ppo":  # TRL's value model starts as the reward model, so it knows the reward's mean
            reward = Normalization(bias=-score(reward, sample(network, prompts[:16], generator(0))).mean().item()).of(
                reward
            )
        settings = METHODS[task.workload](steps=task.steps, batch_size=PROMPTS * SAMPLES, kl_coef=KL_COEF, **COMMON)
        method, save = settings.build(base.Task(network, prompts, reward, seed=0)), save_policy
    stopwatch.watch(network.transformer, BuiltinSampler, "sample")
    stopwatch.start()
    train(method, 0, lambda event: isinstance(event, StepDone) and stopwatch.lap())
    save(network, Path(task.output))


if __name__ == "__main__":
    main()
