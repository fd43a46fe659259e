"""Small configs that, between them, use every stage and every kind of stored model."""

from copy import deepcopy

from tests.project import VOWELS, pairs, texts

CLASSIFIER = {"classifier": "classifier", "label": "POSITIVE"}
PROMPTS = {"prompts": "prompts.jsonl"}
MONITORED = {"evaluate.judge": VOWELS, "monitor": {"checks": 3, "samples": 8}}
TRAINING = {"steps": 6, "batch_size": 8, "learning_rate": 0.003}
ILQL = TRAINING | {"method": "ilql", "head_width": 8, "target_every": 2, "betas": [0, 4], "sweep_samples": 8}
DPG = TRAINING | {"method": "dpg", "samples_per_prompt": 4, "max_prompts": 2, "calibration_samples": 128}

LOW_MEMORY = {"micro_batch_tokens": 48, "gradient_checkpointing": True, "checkpoint_every": 2}
SMALL_BATCHES = {"generation.batch_size": 12}

# Each case changes the config of `Project` by these dotted keys.
CASES = {
    "ppo": {
        "data": PROMPTS,
        "label": {"scorer": CLASSIFIER, "comparisons": 32},
        "reward.batch_size": 4,
        "policy": TRAINING | {"kl_target": 0.01, "kl_horizon": 8, "epochs": 2, "minibatches": 2},
        "promote": {"samples": 16},
        **MONITORED,
    },
    "ppo-lora-low-memory": {
        "model": "llama",
        "reward": {"learning_rate": 0.003, "lora_rank": 2} | LOW_MEMORY,
        "policy": TRAINING | {"lora_rank": 2} | LOW_MEMORY,
        "promote": {"samples": 16},
        **SMALL_BATCHES,
    },
    "rloo": {
        "data": PROMPTS | {"prompt_template": "{prompt} and"},
        "reward": {"scorer": {"reward_model": "regressor"}},
        "generation": {"max_new_tokens": 6, "temperature": 0.8, "stop": ["e", "d"], "stop_after": 1},
        "policy": TRAINING | {"method": "rloo", "optimizer": "adamw", "weight_decay": 0.1},
    },
    "ilql": {"data.texts": "texts.jsonl", "policy": ILQL | {"sweep_every": 2, "beta": 4}, **MONITORED},
    "dpg": {
        "data": {},
        "reward": {},
        "policy": DPG | {"offline": True, "proposal_every": 2, "features": {"vowels": {"scorer": VOWELS}}},
        "policy.constraints": [{"scorer": {"contains": ["e", "o"]}}, {"scorer": VOWELS, "moment": 0.25}],
    },
    "chat": {
        "model": "llama",
        "data": {"demonstrations": "texts.jsonl", "preferences": "pairs.jsonl", "as_chat": True},
        "reward": {},
        "policy": {"method": "dpo", "learning_rate": 0.003},
        "promote": {},
    },
    "sft": {"data": {"demonstrations": "texts.jsonl"}, "reward": {}, "policy": {}},
    "adapter": {
        "model": "llama",
        "data": PROMPTS,
        "reward": {"scorer": VOWELS},
        "policy": TRAINING | {"method": "grpo", "lora_rank": 2, "publish": "adapter"},
        "promote": {"samples": 16},
    },
}


def write_case(project, case, models):
    """Write the case's config, and the files that the cases name."""
    project.write("prompts.jsonl", [{"prompt": row["prompt"]} for row in pairs(60)])
    project.write("texts.jsonl", texts(40))
    (project.folder / "llama").symlink_to(models("llama", "chat"))
    (project.folder / "classifier").symlink_to(models("bert", labels="NEGATIVE+POSITIVE"))
    (project.folder / "regressor").symlink_to(models(labels="score"))
    return project.set(**deepcopy(case))
