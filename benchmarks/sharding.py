"""Each rank's peak memory under FSDP, from loading a random bf16 model to saving it, beside the estimate."""

import argparse
import os
import tempfile
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.timing import peak_bytes
from benchmarks.training_memory import alone, noise, save_llama
from tests.distributed.group import on_ranks
from tests.learners import learner_of, planned
from trimtab.cli import TORCH_ENVIRONMENT
from trimtab.config.core import Generation, SFTSettings
from trimtab.data.content import Prompt
from trimtab.data.turns import Demonstration
from trimtab.distributed import ranks
from trimtab.methods.rloo import RLOOSettings
from trimtab.methods.sft import SFT
from trimtab.models.hardware import best_device, uses_bf16
from trimtab.models.memory import TRAINED_BYTES, Hardware, Size
from trimtab.models.policy_files import base_policy, save_policy
from trimtab.preflight.memory_peaks import policy_peak, sft_peak
from trimtab.runtime.checkpoints import StoredCheckpoints
from trimtab.store.artifacts import Store
from trimtab.tracking.events import StepDone
from trimtab.tracking.history import History
from trimtab.training.loop import train

ROWS, ROW_TOKENS, GENERATION, VOCABULARY = 8, 16, Generation(max_new_tokens=4), 8000
SHARDED = {"batch_size": ROWS, "fsdp": True, "checkpoint_every": 1}
CASES = {
    "sft": SFTSettings(epochs=1, **SHARDED),
    "sft-lora": SFTSettings(epochs=1, lora_rank=16, **SHARDED),
    "rloo": RLOOSettings(steps=2, samples_per_prompt=2, **SHARDED),
}


class Peaks(dict):
    def end(self, phase):
        """Note the peak since the last phase ended, and start a new one."""
        self[phase] = max(self.get(phase, 0), peak_bytes())
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")


class MeasuredCheckpoints(StoredCheckpoints):
    def __init__(self, peaks, folder, scratch):
        super().__init__(Store(str(folder / "store")), "key", scratch, History())
        self.peaks = peaks

    def latest(self, needed):
        self.peaks.end("load")  # the loop asks once the model is sharded
        return super().latest(needed)

    def save(self, step, write):
        super().save(step, write)
        self.wait()
        self.peaks.end("checkpoint")


def two_steps(model, settings, folder):
    peaks, settings = Peaks(), planned(settings)
    peaks.end("libraries")
    rows = torch.randint(2, 300, (2 * ROWS, ROW_TOKENS), generator=torch.Generator().manual_seed(0)).tolist()
    policy = base_policy(model, "{prompt}", GENERATION, "auto", settings)
    if isinstance(settings, SFTSettings):
        demonstrations = [Demonstration(ids, [False] + [True] * (ROW_TOKENS - 1)) for ids in rows]
        learner = SFT(policy, demonstrations, demonstrations[:ROWS], settings, 0)
    else:
        prompts = [Prompt("", ids[: -GENERATION.max_new_tokens]) for ids in rows]
        learner = learner_of(policy, prompts, noise, settings)
    with tempfile.TemporaryDirectory() as scratch, closing(MeasuredCheckpoints(peaks, folder, Path(scratch))) as stored:
        train(learner, 0, lambda event: isinstance(event, StepDone) and peaks.end("step"), stored)
    policy.make_plain()
    if ranks.is_rank_zero():
        save_policy(policy, folder / "tuned")
    peaks.end("publish")
    by_rank = ranks.all_gather(peaks)
    for phase in peaks if ranks.is_rank_zero() else ():
        print(f"  {phase:11}", *(f"{each[phase] / 1e9:5.2f}" for each in by_rank), "GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=24)
    given = parser.parse_args()
    os.environ.update(TORCH_ENVIRONMENT)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    hardware = Hardware(bf16=uses_bf16("auto", best_device()), ranks=given.ranks)
    with tempfile.TemporaryDirectory() as model:
        alone(save_llama, model, VOCABULARY, given.width, given.layers)
        size = Size.of(model)
        print(
            f"{size.parameters / 1e6:.0f} M parameters: {TRAINED_BYTES * size.parameters / 1e9:.1f} GB to train in full"
        )
        for name in given.cases:
            if isinstance(settings := CASES[name], SFTSettings):
                estimate = sft_peak(size, settings, ROW_TOKENS, hardware)
            else:
                estimate = policy_peak(size, settings, GENERATION, ROW_TOKENS, hardware)
            print(f"{name}: estimated {estimate / 1e9:.2f} GB for each rank", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                on_ranks(given.ranks, two_steps, model, settings, Path(folder), forked=False)


if __name__ == "__main__":
    main()
