"""Every method trains, resumes and is saved on a GPU, or on a pretend one, and no tensors of two devices meet."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.devices import second_device
from tests.families import prompts_of
from tests.learners import Rows, planned
from tests.training.test_training import SETTINGS, Folders, build
from trimtab.config.core import Generation, SFTSettings
from trimtab.config.registry import METHODS
from trimtab.data.turns import Demonstration
from trimtab.methods.base import Task
from trimtab.methods.distill import DistillSettings
from trimtab.methods.dpo import DPOSettings
from trimtab.methods.kto import KTOSettings
from trimtab.methods.kto import learner as kto
from trimtab.methods.reward_modelling import Comparison
from trimtab.methods.sft import SFT
from trimtab.methods.teachers import LocalTeacher
from trimtab.models.policy_files import base_policy, load_policy, save_policy
from trimtab.sampling.sampler import sample
from trimtab.training.loop import train
from trimtab.training.randomness import generator

OFFLINE = {"sft": SFTSettings, "dpo": DPOSettings, "kto": KTOSettings}
TWO_STEPS = {False: {"steps": 2}, True: {"epochs": 1, "batch_size": 6}}
TEXTS = [prompt.ids for prompt in prompts_of(2, 5, 9, 3)]


def learner_for(name, folder, precision="fp32", **changes):
    changes |= {"checkpoint_every": 1}
    if name in SETTINGS:
        return build(folder, replace(SETTINGS[name], **changes, **TWO_STEPS[name == "reward"]), precision)
    if name == "distill":
        student, teacher = (base_policy(folder, "{prompt}", Generation(max_new_tokens=4), precision) for _ in range(2))
        task = Task(student, prompts_of(2, 5), None, 0, teacher=LocalTeacher(teacher.freeze()))
        return planned(DistillSettings(batch_size=2, steps=2, **changes)).build(task)
    settings = planned(OFFLINE[name](batch_size=2, epochs=1, **changes))
    policy = base_policy(folder, "{prompt}", Generation(max_new_tokens=4), precision, settings)
    if name == "sft":
        rows = [Demonstration([5, *ids], [False] + [True] * len(ids)) for ids in TEXTS]
        return SFT(policy, rows, rows, settings, 0)
    pairs = Rows(Comparison([5], [ids, [6]], [0]) for ids in TEXTS)
    rows = pairs if name == "dpo" else Rows(Comparison([5], [ids], [0] * (len(ids) > 3)) for ids in TEXTS)
    return settings.build(Task(policy, [], None, 0, rows=rows, held_out_rows=rows))


def train_twice(folder, *arguments, **changes):
    """The second run resumes from the first's checkpoint."""
    for resumed_from in (0, 1):
        learner = learner_for(*arguments, **changes)
        assert train(learner, 0, lambda event: None, Folders(folder)) == resumed_from
    return learner


@pytest.mark.parametrize("name", [*METHODS, "reward", "sft"])
def test_no_method_mixes_devices(models, name, tmp_path):
    with second_device() as device:
        learner = train_twice(tmp_path, name, models())
        if name in OFFLINE:
            learner.finish(learner.steps)
        assert {each.device.index for network in learner.networks() for each in network.parameters()} == {
            torch.empty(1, device=device).device.index
        }


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_nor_does_lora_in_bf16_from_training_to_the_saved_policy(models, family, tmp_path):
    with second_device():
        (tmp_path / "checkpoints").mkdir()
        policy = train_twice(tmp_path / "checkpoints", "ppo", models(family), "bf16", lora_rank=2).policy
        policy.make_plain()
        save_policy(policy, tmp_path / "policy")
        loaded = load_policy(tmp_path / "policy", generation=replace(policy.generation, static=True))
        assert not sample(loaded, prompts_of(2, 5), generator(0)).logp.is_cpu


def test_a_model_has_the_same_buffers_on_either_device(models):
    wanted = dict(AutoModelForCausalLM.from_pretrained(models("llama")).named_buffers())
    with second_device():
        lm = base_policy(models("llama"), "{prompt}", Generation(), "fp32").lm
        found = {name: buffer.cpu() for name, buffer in lm.named_buffers()}
    assert wanted
    torch.testing.assert_close(found, wanted)


def test_a_tensor_that_a_method_leaves_on_the_cpu_is_caught(models, monkeypatch):
    loss = kto.prospect_loss
    monkeypatch.setattr(kto, "prospect_loss", lambda ratio, good, kl, beta: loss(ratio, good, kl.cpu(), beta))
    with second_device(), pytest.raises(RuntimeError, match="same device"):
        train(learner_for("kto", models()), 0, lambda event: None)


@pytest.mark.parametrize(
    ("meeting", "is_allowed"),
    [
        (lambda gpu, cpu: gpu + cpu, False),
        (lambda gpu, cpu: gpu[1:].exp() * cpu[1:], False),
        (lambda gpu, cpu: torch.cat([gpu, cpu]), False),
        (lambda gpu, cpu: cpu[gpu.long()], False),
        (lambda gpu, cpu: cpu.sum().add_(gpu.sum()), False),
        (lambda gpu, cpu: gpu.new_ones(2) - cpu, False),
        (lambda gpu, cpu: torch.rand(2, device=gpu.device, generator=torch.Generator()), False),
        (lambda gpu, cpu: gpu.numpy(), False),
        (lambda gpu, cpu: gpu * cpu.sum(), True),
        (lambda gpu, cpu: gpu[cpu.long()], True),
        (lambda gpu, cpu: gpu.cpu() + cpu, True),
        (lambda gpu, cpu: (gpu + cpu.to(gpu), cpu + torch.ones(2)), True),
        (lambda gpu, cpu: cpu.copy_(gpu) + torch.ones(2), True),
    ],
)
def test_the_pretend_gpu_has_the_rules_of_a_real_one(meeting, is_allowed):
    with second_device() as device, nullcontext() if is_allowed else pytest.raises((RuntimeError, TypeError)):
        meeting(torch.ones(2, device=device), torch.ones(2))
