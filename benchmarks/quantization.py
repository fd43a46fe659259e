"""QLoRA beside LoRA: the held-out loss after the same SFT, and the size of the quantized matrices.

python -m benchmarks.quantization FILE [MODEL]

FILE has `prompt` and `chosen`, which serve as demonstrations.
"""

import json
import sys
from pathlib import Path

import trimtab
from trimtab.config.core import Generation, MemorySettings
from trimtab.data.turns import Demonstration
from trimtab.methods.sft import row_losses
from trimtab.models.policy_files import base_policy
from trimtab.models.quantization import Quantized

ROWS, TESTED = 256, 96


def published_loss(tuned, rows):
    codec, examples = tuned.policy.codec, []
    for row in rows:
        prompt, whole = codec.encode(row["prompt"]), codec.encode(row["prompt"], row["completion"])
        examples.append(Demonstration(whole, [place >= len(prompt) for place in range(len(whole))]))
    return row_losses(tuned.policy, examples).mean().item()


def main(file, model="HuggingFaceTB/SmolLM2-135M"):
    pairs = map(json.loads, Path(file).read_text().splitlines())
    by_prompt = {row["prompt"]: {"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs}
    rows, losses = list(by_prompt.values()), []
    for quantize in (None, "4bit"):
        tuned = trimtab.tune(model, demonstrations=rows[:ROWS], lora_rank=16, quantize=quantize, epochs=1)
        losses.append(published_loss(tuned, rows[-TESTED:]))
        print(f"{quantize=}: {losses[-1]:.3f} nats a token once it is merged. Before that:", tuned.metrics, flush=True)

    settings = MemorySettings(lora_rank=16, quantize="4bit")
    policy = base_policy(model, "{prompt}", Generation(max_new_tokens=1), "fp32", settings)
    layers = [each for each in policy.modules() if isinstance(each, Quantized)]
    held = sum(part.nbytes for each in layers for part in (each.packed, each.state.absmax, each.state.state2.absmax))
    share = held / sum(2 * each.original.weight.numel() for each in layers)
    print(
        f"The loss is {losses[1] / losses[0]:.3f} of LoRA's, and the matrices take {share:.3f} of their size in bf16."
    )
    sys.exit(losses[1] > 1.05 * losses[0] or share >= 0.3)


if __name__ == "__main__":
    main(*sys.argv[1:])
