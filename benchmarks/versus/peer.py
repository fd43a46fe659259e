"""TRL's side, with the fastest settings that it has on this hardware."""

from statistics import fmean

import torch
import trl
from accelerate.utils import convert_outputs_to_fp32
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.trainer.utils import disable_dropout_in_model

from benchmarks.versus.workloads import DPO_BETA, KL_COEF, NEW_TOKENS, PAIRS, PROMPTS, SAMPLES, TEXTS

ATTENTION = "sdpa" if torch.cuda.is_available() else "eager"
BY_LENGTH = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}


def classifier(folder, dtype=torch.float32):
    return AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, dtype=dtype, attn_implementation=ATTENTION
    )


def language_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=ATTENTION)


def count_positions_past_padding(model, arguments, keywords):
    """TRL's RLOO and GRPO pad on the left and pass no positions. GPT-2's are absolute, so it would learn worse."""
    if "position_ids" not in keywords:
        keywords["position_ids"] = (keywords["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return arguments, keywords


def frozen_dtype(run):
    return torch.bfloat16 if run.bf16 else torch.float32


def reward_trainer(run, model, tokenizer, **settings):
    rows = [
        {"chosen_ids": prompt + good, "rejected_ids": prompt + bad, "length": len(prompt) + max(len(good), len(bad))}
        for prompt, good, bad in run.rows
    ]
    config = trl.RewardConfig(per_device_train_batch_size=PAIRS, max_steps=run.steps, **BY_LENGTH, **settings)
    return trl.RewardTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def sft_trainer(run, model, tokenizer, **settings):
    step_tokens = round(TEXTS * fmean(map(len, run.rows)))  # as many as in the other side's step
    config = trl.SFTConfig(
        per_device_train_batch_size=1,
        packing=True,
        max_length=step_tokens,
        loss_type="nll",
        max_steps=run.steps,
        **settings,
    )
    return trl.SFTTrainer(
        model, config, train_dataset=Dataset.from_dict({"input_ids": run.rows}), processing_class=tokenizer
    )


def dpo_trainer(run, model, tokenizer, **settings):
    rows = [dict(zip(("prompt", "chosen", "rejected"), map(tokenizer.decode, row), strict=True)) for row in run.rows]
    for row, (prompt, *responses) in zip(rows, run.rows, strict=True):
        row["length"] = len(prompt) + max(map(len, responses))
    config = trl.DPOConfig(
        per_device_train_batch_size=PAIRS, beta=DPO_BETA, max_steps=run.steps, **BY_LENGTH, **settings
    )
    reference = language_model(run.model, frozen_dtype(run))
    return trl.DPOTrainer(model, reference, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def group_trainer(run, model, tokenizer, **settings):
    name = run.workload.name.upper()
    config = getattr(trl, f"{name}Config")(
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        max_steps=run.steps,
        beta=KL_COEF,
        model_init_kwargs={"dtype": frozen_dtype(run), "attn_implementation": ATTENTION},  # for its reference model
        **settings,
    )
    prompts = Dataset.from_dict({"prompt": [tokenizer.decode(ids) for ids in run.rows]})
    reward = classifier(run.reward_model, frozen_dtype(run))
    trainer = getattr(trl, f"{name}Trainer")(model, reward, config, prompts, processing_class=tokenizer)
    for each in (model, trainer.ref_model):
        each.register_forward_pre_hook(count_positions_past_padding, with_kwargs=True)
    return trainer


def ppo_trainer(run, model, tokenizer, **settings):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    size = PROMPTS * SAMPLES
    config = PPOConfig(
        per_device_train_batch_size=size,
        total_episodes=size * run.steps,
        num_ppo_epochs=1,
        response_length=NEW_TOKENS,
        stop_token="eos",
        temperature=1.0,
        kl_coef=KL_COEF,
        num_sample_generations=0,
        **settings,
    )
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(len(tokenizer) - 2)  # it must differ from the end token
    prompts = Dataset.from_dict({"input_ids": run.rows})
    reference, reward = language_model(run.model, frozen_dtype(run)), classifier(run.reward_model, frozen_dtype(run))
    value = classifier(run.reward_model)
    if run.bf16:  # by itself, it would run only the update in bf16
        for module in (model, value.base_model):
            module.forward = convert_outputs_to_fp32(torch.autocast(config.device.type, torch.bfloat16)(module.forward))
    return PPOTrainer(config, tokenizer, model, reference, reward, prompts, value, eval_dataset=prompts)


TRAINERS = {
    "reward": reward_trainer,
    "sft": sft_trainer,
    "dpo": dpo_trainer,
    "rloo": group_trainer,
    "grpo": group_trainer,
    "ppo": ppo_trainer,
}


def train(run, stopwatch):
    class Steps(TrainerCallback):
        def on_step_end(self, *_, **__):
            stopwatch.count_step()

    torch.manual_seed(run.seed)
    tokenizer = AutoTokenizer.from_pretrained(run.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = (classifier if run.workload.name == "reward" else language_model)(run.model)
    disable_dropout_in_model(model)
    trainer = TRAINERS[run.workload.name](
        run,
        model,
        tokenizer,
        output_dir=run.weights.parent,
        seed=run.seed,
        learning_rate=run.rate,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=run.workload.warmup_steps,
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
