"""TRL's side, with its fastest settings. It runs in an environment of its own."""

import torch
import trl
from accelerate.utils import convert_outputs_to_fp32
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationMixin,
    TrainerCallback,
)

from benchmarks.versus.stopwatch import Stopwatch
from benchmarks.versus.task import KL_COEF, LEARNING_RATE, NEW_TOKENS, PAIRS, PROMPTS, SAMPLES, Task


def classifier(folder, dtype=torch.float32):
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, dtype=dtype)


def language_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def frozen_dtype(task):
    return torch.bfloat16 if task.bf16 else torch.float32


def reward_trainer(task, model, tokenizer, **settings):
    rows = [{"chosen_ids": prompt + good, "rejected_ids": prompt + bad} for prompt, good, bad in task.rows]
    config = trl.RewardConfig(per_device_train_batch_size=PAIRS, max_steps=task.steps, **settings)
    return trl.RewardTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def group_trainer(task, model, tokenizer, **settings):
    name = task.workload.upper()
    config = getattr(trl, f"{name}Config")(
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        max_steps=task.steps,
        beta=KL_COEF,
        disable_dropout=True,
        model_init_kwargs={"dtype": frozen_dtype(task)},  # for its reference model
        **settings,
    )
    prompts = Dataset.from_dict({"prompt": task.rows})
    return getattr(trl, f"{name}Trainer")(
        model, classifier(task.reward_model, frozen_dtype(task)), config, prompts, processing_class=tokenizer
    )


def ppo_trainer(task, model, tokenizer, **settings):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    size = PROMPTS * SAMPLES
    config = PPOConfig(
        per_device_train_batch_size=size,
        total_episodes=size * task.steps,
        num_ppo_epochs=1,
        response_length=NEW_TOKENS,
        stop_token="eos",
        temperature=1.0,
        kl_coef=KL_COEF,
        num_sample_generations=0,
        **settings,
    )
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(len(tokenizer) - 2)  # it must differ from the end token
    prompts = Dataset.from_dict({"input_ids": [tokenizer.encode(text) for text in task.rows] * SAMPLES})
    reference, reward = (
        language_model(task.model, frozen_dtype(task)),
        classifier(task.reward_model, frozen_dtype(task)),
    )
    value = classifier(task.reward_model)
    if task.bf16:  # by itself, it would run only the update in bf16
        for module in (model, value.base_model):
            module.forward = convert_outputs_to_fp32(torch.autocast(config.device.type, torch.bfloat16)(module.forward))
    return PPOTrainer(config, tokenizer, model, reference, reward, prompts, value, eval_dataset=prompts)


def main():
    task, stopwatch = Task.given(), Stopwatch()

    class Laps(TrainerCallback):
        def on_train_begin(self, *_, **__):
            stopwatch.start()

        def on_step_end(self, *_, **__):
            stopwatch.lap()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(task.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = (classifier if task.workload == "reward" else language_model)(task.model)
    trainer = {"reward": reward_trainer, "ppo": ppo_trainer}.get(task.workload, group_trainer)(
        task,
        model,
        tokenizer,
        output_dir=task.output,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=task.bf16,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer.add_callback(Laps())
    stopwatch.watch(model, GenerationMixin, "generate")
    trainer.train()
    model.save_pretrained(task.output)
    AutoTokenizer.from_pretrained(task.model).save_pretrained(task.output)


if __name__ == "__main__":
    main()
