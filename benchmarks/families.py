"""Try every causal family in transformers, or those named, as a policy and as a reward model, at a tiny size."""

import logging
import sys
import tempfile
from collections import Counter
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.families import gaps_from_plain, plain_logprobs, prompts_of, save_family
from trimtab.errors import InputError
from trimtab.models import agreement
from trimtab.models.families import WITH_VISION, check_policy, lm_class
from trimtab.models.packing import Branch
from trimtab.models.reward import RewardModel

LIMIT = 1e-4  # in nats, or in units of the reward


def reward_gap(folder: Path) -> float:
    """Return how far a reward model's scores are from those of its saved copy, which reads each text alone."""
    branches = [Branch([5, 6, *prompt.ids], 1) for prompt in prompts_of(2, 9, 21)]
    model = RewardModel.new(folder, "{prompt}", "fp32", 0)
    scores = model(branches)
    scores.sum().backward()
    model.save(folder / "reward")
    loaded = RewardModel.load(folder / "reward", "fp32")
    return float((scores.detach() - torch.cat([loaded.read([branch]) for branch in branches])).abs().max())


def try_family(family: str, folder: Path) -> tuple[str, str]:
    try:
        save_family(folder, family)
        plain_logprobs(lm_class(folder).from_pretrained(folder), prompts_of(21)[0].ids, [5])
    except Exception as error:
        return "no tiny model", repr(error)
    agreement.log.handlers = [fallbacks := BufferingHandler(100)]
    try:
        check_policy(folder, family)
        gap = max(*gaps_from_plain(folder), reward_gap(folder))
    except InputError as error:
        return "refused", str(error)
    except Exception as error:
        return "FAILS", repr(error)
    warnings = " ".join(record.getMessage() for record in fallbacks.buffer)
    return "WRONG" if not gap < LIMIT else "right, by a fallback" if warnings else "right", f"{gap:.0e} {warnings}"


def main() -> None:
    logging.getLogger("transformers").setLevel(logging.ERROR)
    outcomes = Counter[str]()
    for family in sys.argv[1:] or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_VISION}):
        with tempfile.TemporaryDirectory() as folder:
            outcome, detail = try_family(family, Path(folder))
        outcomes[outcome] += 1
        print(f"{family:28}{outcome:22}{detail[:200]}", flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["WRONG"] + outcomes["FAILS"]))


if __name__ == "__main__":
    main()
