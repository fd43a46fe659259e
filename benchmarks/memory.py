"""Each stage's peak memory with a random bf16 model: beside the model's own bytes, and beside `validate`'s estimate.

The model has the shape of Llama 3.2 1B. It is the policy, the reward model's backbone and, as a classifier, the scorer
of `label`. Samples are few and short, so the weights are nearly all of each peak. It needs about 15 GB of disk.
"""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.timing import peak_bytes
from benchmarks.training_memory import alone
from tests.project import trimtab
from trimtab.cli import TORCH_ENVIRONMENT
from trimtab.config.core import Generation, MemorySettings
from trimtab.models.policy_files import base_policy, save_policy
from trimtab.stages.catalog import STAGES

MOST_COPIES, MOST_ERROR = 1.5, 0.25
LORA = {"lora_rank": 8, "batch_size": 2}
CONFIG = {
    "name": "memory",
    "model": "./model",
    "tracking_uri": "sqlite:///mlflow.db",
    "data": {"prompts": "prompts.txt", "validation_share": 0.5},
    "generation": {"max_new_tokens": 2},
    "label": {"scorer": {"reward_model": "./scorer"}, "comparisons": 6, "samples": 2},
    "reward": LORA | {"warmup_steps": 0},
    "normalize": {"samples": 4},
    "policy": LORA | {"method": "rloo", "steps": 1, "samples_per_prompt": 2},
    "evaluate": {"samples": 4},
    "promote": {"samples": 8, "max_samples": 8},
}


def write_project(folder, vocabulary, width, layers):
    """Return the bytes of the model's weights."""
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    shape = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 4 * width}
    shape |= {"num_hidden_layers": layers, "num_attention_heads": width // 64, "num_key_value_heads": width // 256}
    config = LlamaConfig(**shape, tie_word_embeddings=True, num_labels=1, eos_token_id=0, pad_token_id=0)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    AutoModelForSequenceClassification.from_pretrained(folder / "model").save_pretrained(folder / "scorer")
    for name in ("model", "scorer"):
        tokenizer.save_pretrained(folder / name)
    (folder / "prompts.txt").write_text("".join(f"w{number} w{number + 1}\n" for number in range(2, 200)))
    (folder / "trimtab.yaml").write_text(yaml.safe_dump(CONFIG))
    return sum(path.stat().st_size for path in (folder / "model").glob("*.safetensors"))


def command(*words):
    return trimtab(*words, "--json").json


def run_stage(stage, config, flags):
    """Return the process's size once the stage's code is imported, and its peak. Earlier stages are in the store."""
    for module in ("mlflow", f"trimtab.stages.{stage.replace('-', '_')}"):
        importlib.import_module(module)
    own = peak_bytes()
    assert not command("run", config, "--until", stage, *flags)["stages"][stage]["cached"]
    return own, peak_bytes()


def merge(folder):
    """Load the model with adapters, merge them and save it, as a training stage does around its training."""
    own = peak_bytes()
    policy = base_policy(
        folder / "model", "{prompt}", Generation(max_new_tokens=2), "auto", MemorySettings(lora_rank=8)
    )
    policy.make_plain()
    save_policy(policy, folder / "merged")
    return own, peak_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[128_256, 2048, 16], help="vocabulary, width and layers")
    parser.add_argument("--set", action="append", default=[], help="as for trimtab, such as policy.publish=adapter")
    options = parser.parse_args()
    os.environ.update(TORCH_ENVIRONMENT)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    with tempfile.TemporaryDirectory() as name:
        config, flags, missed = Path(name) / "trimtab.yaml", [f"--set={each}" for each in options.set], []
        model = alone(write_project, Path(name), *options.shape)
        estimates = alone(command, "validate", config, *flags)["memory_gb"]
        print(f"The model takes {model / 1e9:.2f} GB.\n")
        print("| Stage | Peak, GB | Over the interpreter, in models | Estimate, GB |\n| --- | --- | --- | --- |")
        for stage in (stage for stage in estimates if STAGES[stage].gpus != "none"):
            own, peak = alone(run_stage, stage, config, flags)
            copies, error = (peak - own) / model, estimates[stage] * 1e9 / peak - 1
            print(f"| `{stage}` | {peak / 1e9:.2f} | {copies:.2f} | {estimates[stage]} ({error:+.0%}) |", flush=True)
            if abs(error) > MOST_ERROR or (copies > MOST_COPIES and STAGES[stage].gpus == "one"):
                missed.append(stage)
        own, peak = alone(merge, Path(name))
        print(f"| The LoRA merge, alone | {peak / 1e9:.2f} | {(peak - own) / model:.2f} | |")
        missed += ["the merge"] * (peak - own > MOST_COPIES * model)
    sys.exit(f"Out of bounds: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
