"""Estimate the peak memory of one rank, for training a reward model or a policy."""

from trimtab.config.core import Generation, RewardSettings, SFTSettings, Training
from trimtab.methods.base import Method
from trimtab.models.memory import LIBRARIES, Memory, Size


def reward_peak(size: Size, settings: RewardSettings, row_tokens: int, bf16: bool) -> float:
    memory = Memory(size, settings, bf16)
    return (
        LIBRARIES + memory.trained() + memory.activations(_tokens_per_pass(settings, settings.batch_size, row_tokens))
    )


def sft_peak(size: Size, settings: SFTSettings, row_tokens: int, bf16: bool) -> float:
    memory, tokens = Memory(size, settings, bf16), _tokens_per_pass(settings, settings.batch_size, row_tokens)
    return LIBRARIES + memory.trained() + memory.activations(tokens) + memory.logits(tokens)


def policy_peak(
    size: Size, settings: Method, generation: Generation, row_tokens: int, bf16: bool, scorer: Size | None
) -> float:
    memory, tokens = Memory(size, settings, bf16), _tokens_per_pass(settings, settings.batch_size, row_tokens)
    held = LIBRARIES + memory.trained() + (Memory(scorer, settings, bf16).frozen() if scorer else 0)
    held += settings.extra_bytes(memory)
    sampled = settings.batch_size * generation.max_new_tokens
    predicted = min(tokens, sampled) if settings.learns_from == "prompts" else tokens
    sampling = memory.cache(min(settings.batch_size, generation.batch_size) * row_tokens)
    return held + max(sampling, memory.activations(tokens) + memory.logits(predicted))


def _tokens_per_pass(settings: Training, rows: int, row_tokens: int) -> int:
    return max(row_tokens, min(settings.micro_batch_tokens, rows * row_tokens))
