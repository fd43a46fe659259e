"""The SFT, DPO and KTO losses beside TRL's, from the same weights and rows of text, which each side tokenises.

It needs TRL, so `make bench-agreement` runs it. It fails if a loss differs by more than 1e-4.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.project import pairs
from tests.tiny import save_model
from trimtab.config.core import Generation, SFTSettings
from trimtab.config.data import Data
from trimtab.config.reading import checked
from trimtab.config.schema import PolicyConfig
from trimtab.data.batching import pad
from trimtab.data.comparisons import ComparisonWriter
from trimtab.data.demonstrations import write_demonstrations
from trimtab.data.records import Reader
from trimtab.data.sources import Sources
from trimtab.data.token_tables import Split
from trimtab.data.turns import Demonstration
from trimtab.methods.base import Task
from trimtab.methods.distill import DistillSettings
from trimtab.methods.sft import SFT
from trimtab.methods.teachers import LocalTeacher
from trimtab.models.policy_files import base_policy
from trimtab.training.loop import Step

TOLERANCE, ROWS, BETA = 1e-4, 8, 0.3
# Each is a method, our settings and TRL's.
CASES = [
    *((method, {}, {}) for method in ("sft", "dpo", "kto")),
    *(("dpo", {"loss": loss}, {"loss_type": [loss]}) for loss in ("sigmoid_norm", "apo_zero")),
    ("dpo", {"sft_weight": 0.2}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]}),
]


def rows_for(method, chat):
    def turn(role, text):
        return [{"role": role, "content": text.strip()}] if chat else text

    rows = [
        {
            "prompt": turn("user", row["prompt"]),
            "chosen": turn("assistant", " it was" * (n % 2) + row["chosen"] * (1 + n % 3)),
            "rejected": turn("assistant", " it was" * (n % 2) + row["rejected"]),
        }
        for n, row in enumerate(pairs(ROWS))
    ]
    if method == "dpo":
        return rows
    single = [
        {"prompt": row["prompt"], "completion": row["chosen" if n % 2 else "rejected"]} for n, row in enumerate(rows)
    ]
    return single if method == "sft" else [row | {"label": bool(n % 2)} for n, row in enumerate(single)]


def our_loss(method, options, rows, reference, tuned, folder):
    """Return the loss, and the order in which the batch held the rows."""
    role = {"sft": "demonstrations", "dpo": "preferences", "kto": "feedback"}[method]
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data, sources = Data(**{role: str(file)}, validation_share=1e-9, max_length=512), Sources(folder, "")
    policy = base_policy(reference, "{prompt}", Generation(max_new_tokens=1), "fp32")
    if method == "sft":
        write_demonstrations(data, sources, policy.codec, folder)
        table = Split.read(folder).train.map(Demonstration)
        learner = SFT(policy, table, table, SFTSettings(batch_size=ROWS, epochs=1), 0)
    else:
        ComparisonWriter(data, sources, Reader({}), policy.codec, role).write([], folder)
        table = Split.read(folder).train
        settings = checked(
            PolicyConfig, {"method": method, "beta": BETA, "batch_size": ROWS, "epochs": 2} | options, method
        )
        learner = settings.build(Task(policy, [], None, 0, rows=table, held_out_rows=table))
        learner.prepare(0)
    policy.lm.load_state_dict(tuned.state_dict())
    step = Step(1 if method == "sft" else 2, 0, lambda event: None)  # the first would read the reference again
    loss = learner.means(next(learner.batches(step)))["loss"].item()
    if method == "kto":
        print(f"  (its KL term is {step.logged['mismatched_kl'][0]:.3f})")
    return loss, learner.schedule.rows(step.number)


def trl_loss(method, options, rows, reference, tuned, folder):
    """The rows go in as evaluation data, since TRL shuffles training data before it makes KTO's mismatched pairs."""
    name, data = method.upper(), Dataset.from_list(rows)
    settings = {"per_device_train_batch_size": ROWS, "per_device_eval_batch_size": ROWS, "use_cpu": True, "bf16": False}
    config = getattr(trl, f"{name}Config")(
        folder, report_to=[], **settings, **options, **{} if method == "sft" else {"beta": BETA}
    )
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": AutoTokenizer.from_pretrained(reference)}
    given |= {} if method == "sft" else {"ref_model": AutoModelForCausalLM.from_pretrained(reference)}
    trainer = getattr(trl, f"{name}Trainer")(tuned, args=config, **given)
    return trainer.compute_loss(trainer.model.eval(), trainer.data_collator(list(trainer.eval_dataset))).item()


def moved(reference):
    """Return weights some way from the reference, under which all responses are likelier, so that KTO's KL counts."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(reference), AutoTokenizer.from_pretrained(reference)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for row in pairs(6, seed=1):
        ids = tokenizer(
            row["prompt"] + row["chosen"] + row["rejected"] + tokenizer.eos_token, return_tensors="pt"
        ).input_ids
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def distillation_gaps(folder, temperature):
    """Return how far the loss and its gradient are from those of TRL's trainer, on the same sampled tokens."""
    generation = Generation(max_new_tokens=12, temperature=temperature)
    student = base_policy(save_model(folder / "student", "llama"), "{prompt}", generation, "fp32")
    teacher = base_policy(
        save_model(folder / "teacher", "llama", seed=1, hidden_size=64), "{prompt}", generation, "fp32"
    )
    task = Task(student, [student.codec.prompt(row["prompt"]) for row in pairs(ROWS)], None, 0)
    learner = DistillSettings(batch_size=ROWS, steps=1).build(replace(task, teacher=LocalTeacher(teacher.freeze())))
    batch = next(learner.batches(Step(1, 0, lambda event: None)))
    ours = learner.means(batch)["loss"]

    config = trl.DistillationConfig(folder, report_to=[], use_cpu=True, bf16=False, temperature=temperature)
    model, data = AutoModelForCausalLM.from_pretrained(folder / "student"), Dataset.from_list(pairs(ROWS))
    trainer = trl.DistillationTrainer(model, teacher_model=str(folder / "teacher"), args=config, train_dataset=data)
    ids, mask = pad([prompt.ids for prompt in batch.prompts], student.device, left=True)
    inputs = {"prompt_ids": ids, "prompt_mask": mask.long()}
    inputs |= {"completion_ids": batch.tokens, "completion_mask": batch.mask.long()}
    theirs = trainer.compute_loss(model.eval(), inputs, num_items_in_batch=batch.mask.sum())
    print(f"distill, {temperature=}: {ours:.6f} beside TRL {trl.__version__}'s {theirs:.6f}")
    [own], [other] = (
        torch.autograd.grad(loss, lm.get_input_embeddings().weight)
        for loss, lm in ((ours, student.lm), (theirs, model))
    )
    return abs(ours - theirs).item(), (own - other).abs().max().item()


def main():
    worst = 0.0
    for temperature in (1.0, 0.7):
        with tempfile.TemporaryDirectory() as name:
            worst = max(worst, *distillation_gaps(Path(name), temperature))
    for chat in (False, True):
        for method, options, trl_options in CASES:
            with tempfile.TemporaryDirectory() as name:
                folder, rows = Path(name), rows_for(method, chat)
                reference = save_model(folder / "model", "llama", "chat" if chat else "plain")
                tuned = moved(reference)
                ours, order = our_loss(method, options, rows, reference, tuned, folder)
                # KTO pairs a prompt with the next row's response here, and with the previous one's in TRL.
                theirs = trl_loss(method, trl_options, [rows[row] for row in reversed(order)], reference, tuned, name)
            worst = max(worst, abs(ours - theirs))
            print(f"{method} {options}, {chat=}: {ours:.6f} beside TRL {trl.__version__}'s {theirs:.6f}")
    print(f"The largest difference is {worst:.1e}.")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
