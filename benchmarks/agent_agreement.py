"""An agent's tokens and masks, and the policy-gradient losses, beside TRL's. `make bench-agreement` runs it.

Both sides get the same tool file and environment class, and samplers that say the same turns. It fails if a token, a
mask or a reward differs, or a loss by more than 1e-4.
"""

import sys
import tempfile
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.learners import learner_of
from tests.rollouts import world
from tests.rollouts.agents import END, Scripted, save_agent, script
from tests.tiny import share_of_vowels
from trimtab.config.core import Generation
from trimtab.config.environment import EnvironmentSettings
from trimtab.config.registry import SAMPLERS
from trimtab.data.batching import pad
from trimtab.data.content import Prompt
from trimtab.data.sources import Sources
from trimtab.methods.grpo import GRPOSettings
from trimtab.models.policy_files import base_policy
from trimtab.rollouts.environment import Environment
from trimtab.rollouts.source import RolloutSource
from trimtab.training.loop import Step
from trimtab.training.randomness import generator

TOLERANCE = 1e-4
TEMPLATES = ("qwen2_5", "qwen3", "qwen3_5_nothink")  # of those that TRL's package holds
CALLS = [
    [("add", {"a": 2, "b": 3}), ("increase", {"step": 5})],
    [("echo", {"text": "déjà vu"})],
    [("act", {"how": "raise"}), ("nothing", {"a": 1}), ("increase", {"step": 4})],
    [],
]
LOSSES = {
    "clip": {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.28},  # TRL's is the cap itself
}


def trainer_for(folder, rows, arguments, **options):
    config = trl.GRPOConfig(
        folder, report_to=[], use_cpu=True, bf16=False, num_generations=2, max_completion_length=2048, **arguments
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    trainer = trl.GRPOTrainer(
        model, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **options
    )
    trainer.model.eval()
    return trainer


def same_conversations(folder, name):
    """Return whether the prompts, tokens, masks and rewards are all equal."""
    tokenizer = AutoTokenizer.from_pretrained(save_agent(folder))
    tokenizer.chat_template = Path(trl.__file__).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    SAMPLERS["scripted"] = "tests.rollouts.agents:Scripted"
    policy = base_policy(folder, "{prompt}", Generation(max_new_tokens=512, engine="scripted"), "fp32")

    def spelled(tool, arguments):
        turn = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": tool, "arguments": arguments}}],
        }
        return policy.codec.chat.written([{"role": "user", "content": ""}], turn)[1].rstrip().removesuffix(END)

    scripts = [script(*(spelled(*each) for each in calls)) for calls in CALLS]
    rows = [{"prompt": [{"role": "user", "content": each}], "goal": 5} for each in scripts]
    tools = [f"{world.__file__}:{tool}" for tool in ("add", "echo", "act")]
    settings = EnvironmentSettings(tools=tools, factory=f"{world.__file__}:Counter")
    source = RolloutSource(policy.generation, {}, environment=Environment.of(settings, Sources(folder, "")))
    ours = source.sample(policy, [Prompt(row["prompt"], [], {"goal": 5}) for row in rows], generator(0))

    def say(prompt_ids, *_, **__):
        texts = [tokenizer.decode(ids) for ids in prompt_ids]
        asked = [
            Prompt([{"content": next(s for s in scripts if f"user\n{s} " in t)}], i)
            for t, i in zip(texts, prompt_ids, strict=True)
        ]
        return sampler.sample(asked, None, None).ids(), None, None

    sampler = Scripted()
    sampler.load(policy)
    trainer = trainer_for(folder, rows, {}, tools=[world.add, world.echo, world.act], environment_factory=world.Counter)
    trainer._generate_single_turn = say
    theirs = trainer._generate_and_score_completions(rows)
    pairs = [
        ([each.ids for each in ours.prompts], _unpadded(theirs["prompt_ids"], theirs["prompt_mask"])),
        (ours.ids(), _unpadded(theirs["completion_ids"], theirs["completion_mask"])),
        (_unpadded(ours.sampled.long(), ours.mask), _unpadded(theirs["tool_mask"], theirs["completion_mask"])),
        ([each.reward for each in ours.episodes], [each.get_reward() for each in trainer.environments]),
    ]
    print(f"{name}: {int(ours.mask.sum())} tokens, {int(ours.sampled.sum())} of them sampled.", end=" ")
    print("Equal prompts, tokens, masks and rewards:", *(one == other for one, other in pairs))
    return all(one == other for one, other in pairs)


def loss_gap(folder, loss):
    """Return the largest difference in the loss or its gradient, over eight updates from one batch."""
    policy = base_policy(save_agent(folder), "{prompt}", Generation(max_new_tokens=12), "fp32")
    policy.add_end_tokens(list(range(230, 258)))  # for uneven lengths
    high = {} if loss == "gspo" else {"clip_high": 0.28}
    settings = GRPOSettings(loss=loss, kl_coef=0.05, batch_size=32, epochs=2, minibatches=4, cut_off="keep", **high)
    learner = learner_of(policy, [policy.codec.prompt(word) for word in ("a", "bc", "def")], share_of_vowels, settings)
    arguments = LOSSES[loss] | {"beta": 0.05, "use_bias_correction_kl": False}
    trainer = trainer_for(folder, [{"prompt": "a"}] * 8, arguments, reward_funcs=lambda **_: None)
    optimizer, worst, furthest = torch.optim.SGD(policy.lm.parameters(), 0.3), 0.0, 0.0
    for batch in learner.batches(Step(1, 0, lambda event: None)):
        trainer.model.load_state_dict(policy.lm.state_dict())
        prompts, prompt_mask = pad([each.ids for each in batch.prompts], policy.device, left=True)
        inputs = {
            "prompt_ids": prompts,
            "prompt_mask": prompt_mask.long(),
            "completion_ids": batch.tokens,
            "completion_mask": batch.mask.long(),
            "advantages": batch.advantages,
            "old_per_token_logps": batch.logp,
            "ref_per_token_logps": batch.reference_logp,
            "num_items_in_batch": batch.mask.sum(),
        }
        ours, theirs = learner.means(batch)["loss"], trainer.compute_loss(trainer.model, inputs)
        (ours + theirs).backward()
        gradients = zip(policy.lm.parameters(), trainer.model.parameters(), strict=True)
        worst = max(worst, abs(ours - theirs).item(), *((a.grad - b.grad).abs().max().item() for a, b in gradients))
        furthest = max(furthest, (policy.read(batch).logp - batch.logp).exp().max().item())
        optimizer.step()
        optimizer.zero_grad()
        trainer.model.zero_grad()
    print(f"{loss}: the loss and its gradient differ by at most {worst:.1e}, with ratios up to {furthest:.2f}.")
    return worst


def _unpadded(values, mask):
    return [row[real.bool()].tolist() for row, real in zip(values, mask, strict=True)]


def main():
    with tempfile.TemporaryDirectory() as root:
        are_same = [same_conversations(Path(root, name), name) for name in TEMPLATES]
        gaps = [loss_gap(Path(root, loss), loss) for loss in LOSSES]
    sys.exit(not all(are_same) or max(gaps) > TOLERANCE)


if __name__ == "__main__":
    main()
