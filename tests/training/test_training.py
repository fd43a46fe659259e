"""The common loop, with every method on a tiny transformer."""

import os
import random
import signal
from dataclasses import replace
from pkgutil import resolve_name

import pytest
import torch

from tests.learners import ilql_on, learner_of, planned
from tests.tiny import share_of_vowels
from trimtab.config.core import Generation, RewardSettings
from trimtab.distributed.ranks import micro_batches
from trimtab.errors import Stopped, TrimtabError
from trimtab.methods.dpg import DPGSettings
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.ilql import ILQLSettings
from trimtab.methods.ilql.learner import Episode
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.policy_files import base_policy
from trimtab.models.reward import RewardModel
from trimtab.signals import deferring_signals, stop_requested
from trimtab.tracking.events import Metrics, StepDone
from trimtab.training.loop import Step, accumulate, train
from trimtab.training.randomness import shuffled

SMALL = {"steps": 6, "batch_size": 8, "learning_rate": 3e-3, "checkpoint_every": 2}
SETTINGS = {
    "reward": RewardSettings(batch_size=4, epochs=2, checkpoint_every=2),
    "ppo": PPOSettings(kl_target=0.01, kl_horizon=8, epochs=2, minibatches=2, **SMALL),
    "rloo": RLOOSettings(**SMALL),
    "grpo": GRPOSettings(**SMALL),
    "dpg": DPGSettings(
        offline=True, proposal_every=2, calibration_samples=1, samples_per_prompt=4, max_prompts=2, **SMALL
    ),
    "ilql": ILQLSettings(target_every=2, head_width=8, **SMALL),
}
every_method = pytest.mark.parametrize("name", SETTINGS)


def build(folder, settings, precision="fp32"):
    settings, rng = planned(settings), random.Random(0)
    rows = [[rng.randrange(2, 300) for _ in range(size)] for size in (1, 2, 20, 40) * 3]
    if isinstance(settings, RewardSettings):
        data = [Comparison([7, 8], [ids, ids[::-1] + [9]], [0]) for ids in rows]  # noqa: RUF005
        return RewardModelling(RewardModel.new(folder, "{prompt}", precision, 0, settings), data, settings)
    generation = Generation(max_new_tokens=10, stop=("e", "t", "d", "s"))
    policy = base_policy(folder, "{prompt}", generation, precision, settings, 0, resolve_name(settings.policy_class))
    if isinstance(settings, ILQLSettings):
        return ilql_on(policy, [Episode([5], ids, [token / 300 for token in ids]) for ids in rows], settings)
    prompts = [policy.codec.prompt(text) for text in ("the food", "we", "it was very")]
    return learner_of(policy, prompts, share_of_vowels, settings)


class Folders:
    def __init__(self, root):
        self.root = root

    def latest(self, needed):
        return max(((int(path.name), path) for path in self.root.iterdir()), default=None)

    def save(self, step, write):
        (self.root / str(step)).mkdir(exist_ok=True)
        write(self.root / str(step))

    def wait(self):
        pass


def logged(method):
    events = []
    train(method, 0, events.append)
    return [event.values for event in events if isinstance(event, Metrics)]


@every_method
@pytest.mark.parametrize("budget", [1, 12])
def test_a_split_batch_gives_the_same_gradient(models, name, budget):
    def gradient(tokens):
        method = build(models(), replace(SETTINGS[name], micro_batch_tokens=tokens))
        batch = next(method.batches(Step(1, 0, lambda event: None)))
        assert (len(micro_batches(batch.lengths(), tokens)) == 1) == (tokens > 1000)
        return accumulate(method, batch)["loss"], [p.grad for p in method.parameters() if p.grad is not None]

    torch.testing.assert_close(gradient(budget), gradient(10_000), atol=1e-5, rtol=1e-4)


@every_method
def test_a_stopped_run_resumes_to_the_same_state(models, name, tmp_path):
    def stop_in_step_three(event):
        if event == StepDone(3, 6):
            os.kill(os.getpid(), signal.SIGTERM)

    whole, resumed = build(models(), SETTINGS[name]), build(models(), SETTINGS[name])
    assert train(whole, 0, lambda event: None) == 0
    with pytest.raises(Stopped, match="after step 3"):
        train(build(models(), SETTINGS[name]), 0, stop_in_step_three, Folders(tmp_path))
    assert train(resumed, 0, lambda event: None, Folders(tmp_path)) == 3
    tolerance = 1e-3 if torch.cuda.is_available() else 0
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"max_token_kl": 0.5, "learning_rate": 1.0}, "run away"), ({"learning_rate": 1e30}, "not finite")],
)
def test_a_run_that_blows_up_says_why(models, changes, message):
    with pytest.raises(TrimtabError, match=f"{message}.*learning_rate"):
        logged(build(models(), replace(SETTINGS["rloo"], **changes)))


@pytest.mark.parametrize("count", [1, 5, 32])
def test_each_epoch_visits_every_row_once(count):
    order = [row for start in range(0, 3 * count, 3) for row in shuffled(count, 7, start, start + 3)]
    assert [sorted(order[n * count : (n + 1) * count]) for n in range(3)] == [list(range(count))] * 3


def test_a_second_ctrl_c_does_not_wait_for_the_step():
    with pytest.raises(Stopped, match="in the middle of a step"), deferring_signals():
        signal.raise_signal(signal.SIGINT)
        assert stop_requested.is_set()
        signal.raise_signal(signal.SIGINT)
