"""Estimate the peak memory of one rank, in bytes: to train a model, to sample it, or to score with it."""

from collections.abc import Sequence

from trimtab.config.core import Generation, RewardSettings, SFTSettings, Training
from trimtab.config.methods import Method
from trimtab.data.batching import INFERENCE_TOKENS
from trimtab.methods.base import learner_class
from trimtab.models.memory import LIBRARIES, Hardware, Memory, Size

ROW_BYTES, TOKEN_BYTES = 1000, 50  # a row's Python objects; a token's id, mask, log-probabilities and text
VLLM_PROMPT_TOKENS, VLLM_LEAST_TOKENS = 512, 8192  # its key-value cache is sized by these


def reward_peak(size: Size, settings: RewardSettings, row_tokens: int, hardware: Hardware) -> float:
    memory, rows = Memory(size, hardware, settings), settings.batch_size
    tokens = _tokens_per_pass(settings, rows, row_tokens, hardware)
    training = rows_bytes(rows, row_tokens) + memory.trained() + memory.activations(tokens)
    return LIBRARIES + max(training, memory.publishing())


def sft_peak(
    size: Size, settings: SFTSettings, row_tokens: int, hardware: Hardware, is_monitored: bool = False
) -> float:
    memory, rows = Memory(size, hardware, settings), settings.batch_size
    tokens = _tokens_per_pass(settings, rows, row_tokens, hardware)
    update = memory.activations(tokens) + memory.logits(tokens, trains_head=not settings.lora_rank)
    held = rows_bytes(rows, row_tokens) + memory.trained() + is_monitored * _kept_weights(memory)
    return LIBRARIES + max(held + update, memory.publishing())


def policy_peak(
    size: Size,
    settings: Method,
    generation: Generation,
    row_tokens: int,
    hardware: Hardware,
    scorers: Sequence[Size] = (),
    is_monitored: bool = False,
) -> float:
    memory, rows = Memory(size, hardware, settings), settings.batch_size
    held = rows_bytes(rows, row_tokens) + memory.trained() + learner_class(settings).extra_bytes(settings, memory)
    held += sum(Memory(scorer, hardware).frozen() for scorer in scorers) + is_monitored * _kept_weights(memory)
    tokens, samples = _tokens_per_pass(settings, rows, row_tokens, hardware), settings.learns_from == "prompts"
    predicted = min(tokens, rows * generation.max_new_tokens) if samples else tokens
    update = memory.activations(tokens) + memory.logits(predicted, trains_head=not settings.lora_rank)
    training = held + update
    if samples:
        decoding = _decoding(memory, generation, -(-rows // hardware.ranks), row_tokens) - memory.gradients()
        training = held + _idle_engine(memory, generation) + max(decoding + memory.gathered(size.blocks), update)
    return LIBRARIES + max(training, memory.publishing())


def sampling_peak(
    size: Size, generation: Generation, rows: int, row_tokens: int, hardware: Hardware, reads: bool = False
) -> float:
    """The peak while a frozen model samples `rows` responses and, if it `reads`, takes their log-probabilities."""
    memory = Memory(size, hardware)
    tokens = max(row_tokens, min(INFERENCE_TOKENS, rows * row_tokens))
    reading = memory.forward_pass(tokens) + memory.logits(tokens * generation.max_new_tokens // row_tokens)
    working = max(_decoding(memory, generation, rows, row_tokens), reading if reads else 0)
    return LIBRARIES + memory.frozen() + _idle_engine(memory, generation) + working


def scoring_peak(sizes: Sequence[Size], rows: int, row_tokens: int, hardware: Hardware) -> float:
    """The peak while one scorer, which holds these models, scores `rows` texts."""
    memories, tokens = [Memory(size, hardware) for size in sizes], min(INFERENCE_TOKENS, rows * row_tokens)
    working = max((memory.forward_pass(tokens) for memory in memories), default=0)
    return LIBRARIES + sum(memory.frozen() for memory in memories) + working


def rows_bytes(rows: int, row_tokens: int) -> float:
    return rows * (ROW_BYTES + TOKEN_BYTES * row_tokens)


def _kept_weights(memory: Memory) -> float:
    """The monitor's copy of the trained weights is as large as their gradients."""
    return memory.gradients()


def _decoding(memory: Memory, generation: Generation, rows: int, row_tokens: int) -> float:
    if generation.engine == "vllm":
        return _vllm(memory, generation) if memory.hardware.gpu else 0
    rows, prompt_tokens = min(rows, generation.rows_at_once), max(1, row_tokens - generation.max_new_tokens)
    return memory.cache(rows * row_tokens) + memory.forward_pass(rows * prompt_tokens) + memory.logits(rows)


def _idle_engine(memory: Memory, generation: Generation) -> float:
    """On a GPU, vLLM frees its memory between batches. On a CPU it cannot."""
    return _vllm(memory, generation) if generation.engine == "vllm" and not memory.hardware.gpu else 0


def _vllm(memory: Memory, generation: Generation) -> float:
    tokens = max(VLLM_LEAST_TOKENS, generation.rows_at_once * (generation.max_new_tokens + VLLM_PROMPT_TOKENS))
    return memory.bytes_per_value * memory.size.parameters + memory.cache(tokens)


def _tokens_per_pass(settings: Training, rows: int, row_tokens: int, hardware: Hardware) -> int:
    return max(row_tokens, min(settings.tokens_a_pass, rows * row_tokens // hardware.ranks))
