"""TRL's side, with the fastest settings that it has on this hardware."""

import runpy

import torch
import trl
from accelerate.utils import convert_outputs_to_fp32
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.trainer.utils import disable_dropout_in_model

from benchmarks.versus.ours import settings_for
from benchmarks.versus.rewards import CHECKERS, MOST_TURNS

ATTENTION = "sdpa" if torch.cuda.is_available() else "eager"
BY_LENGTH = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}


def classifier(folder, dtype=torch.float32):
    return AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, dtype=dtype, attn_implementation=ATTENTION
    )


def language_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=ATTENTION)


def frozen_dtype(run):
    return torch.bfloat16 if run.bf16 else torch.float32


def few_rows(run, settings, rows=1):
    """On a CPU, a few rows at a time beat a padded batch."""
    few = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": run.workload.batch_size // rows}
    return settings if torch.cuda.is_available() else settings | few


def reward_trainer(run, model, tokenizer, ours, **settings):
    rows = [
        {"chosen_ids": prompt + good, "rejected_ids": prompt + bad, "length": len(prompt) + max(len(good), len(bad))}
        for prompt, good, bad in (row["ids"] for row in run.task.rows)
    ]
    config = trl.RewardConfig(**BY_LENGTH, **settings)
    return trl.RewardTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def sft_trainer(run, model, tokenizer, ours, **settings):
    rows = [{"input_ids": ids, "completion_mask": trained} for ids, trained in run.task.rows]
    config = trl.SFTConfig(completion_only_loss=True, loss_type="nll", **few_rows(run, settings))
    return trl.SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def dpo_trainer(run, model, tokenizer, ours, **settings):
    columns = ("prompt", "chosen", "rejected")
    rows = [{name: row[name] for name in columns} for row in run.task.rows]
    config = trl.DPOConfig(beta=ours.beta, **few_rows(run, settings))
    reference = language_model(run.task.model, frozen_dtype(run))
    return trl.DPOTrainer(model, reference, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def grpo_trainer(run, model, tokenizer, ours, **settings):
    workload, (_, rows, _, tools) = run.workload, run.task

    def reward(completions, result=None, **_):
        answers = [turns[-1].get("content") or "" if turns[-1]["role"] == "assistant" else "" for turns in completions]
        cells = result or [None] * len(answers)
        return [CHECKERS[workload.name](answer, {"result": cell}) for answer, cell in zip(answers, cells, strict=True)]

    settings |= {"num_generations": workload.group, "max_completion_length": workload.new_tokens, "beta": ours.kl_coef}
    if tools:  # its limit holds for the whole conversation
        settings |= {"max_completion_length": 2 * workload.new_tokens, "max_tool_calling_iterations": MOST_TURNS - 1}
        tools = [runpy.run_path(str(tools))["calculator"]]
    else:
        settings = few_rows(run, settings, 2)
    config = trl.GRPOConfig(**settings)
    return trl.GRPOTrainer(model, reward, config, Dataset.from_list(rows), processing_class=tokenizer, tools=tools)


def distill_trainer(run, model, tokenizer, ours, **settings):
    config = trl.DistillationConfig(max_completion_length=run.workload.new_tokens, **settings)
    teacher, prompts = language_model(run.task.helper, frozen_dtype(run)), Dataset.from_list(run.task.rows)
    return trl.DistillationTrainer(model, teacher, config, train_dataset=prompts, processing_class=tokenizer)


def ppo_trainer(run, model, tokenizer, ours, max_steps, **settings):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    config = PPOConfig(
        total_episodes=run.workload.batch_size * max_steps,
        num_ppo_epochs=1,
        response_length=run.workload.new_tokens,
        stop_token="eos",
        temperature=1.0,
        kl_coef=ours.kl_coef,
        num_sample_generations=0,
        **settings,
    )
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(len(tokenizer) - 2)  # it must differ from the end token
    start, rows, _, reward_model = run.task
    prompts = Dataset.from_dict({"input_ids": [row["ids"] for row in rows]})
    reference, reward = language_model(start, frozen_dtype(run)), classifier(reward_model, frozen_dtype(run))
    value = classifier(reward_model)
    if run.bf16:  # by itself, it would run only the update in bf16
        for module in (model, value.base_model):
            module.forward = convert_outputs_to_fp32(torch.autocast(config.device.type, torch.bfloat16)(module.forward))
    return PPOTrainer(config, tokenizer, model, reference, reward, prompts, value, eval_dataset=prompts)


TRAINERS = {
    "sft": sft_trainer,
    "dpo": dpo_trainer,
    "grpo": grpo_trainer,
    "agent": grpo_trainer,
    "distill": distill_trainer,
    "reward": reward_trainer,
    "ppo": ppo_trainer,
}


def train(run, stopwatch):
    class Steps(TrainerCallback):
        def on_step_end(self, *_, **__):
            stopwatch.count_step()

    torch.manual_seed(run.seed)
    workload, tokenizer = run.workload, AutoTokenizer.from_pretrained(run.task.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = (classifier if workload.name == "reward" else language_model)(run.task.model)
    disable_dropout_in_model(model)
    ours = settings_for(run, model)
    trainer = TRAINERS[workload.name](
        run,
        model,
        tokenizer,
        ours,
        output_dir=run.weights.parent,
        seed=run.seed,
        max_steps=workload.steps,
        per_device_train_batch_size=workload.batch_size,
        learning_rate=workload.peer_rate or ours.learning_rate,
        lr_scheduler_type=ours.schedule,
        warmup_steps=ours.warmup_steps,
        optim="adamw_torch_fused",
        bf16=run.bf16,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer.add_callback(Steps())
    stopwatch.start(model)  # only now, so that TRL's loading and tokenising cost it nothing
    trainer.train()
