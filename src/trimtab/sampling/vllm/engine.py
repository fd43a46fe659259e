"""The one vLLM engine of this process. It holds no weights of its own, and sleeps whenever it is not sampling.

Any policy of the same architecture can wake it with its weights, so a base model, a tuned one and a champion share it.
"""

import atexit
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trimtab.config.core import Generation
from trimtab.distributed import ranks
from trimtab.errors import InputError, explaining_exhaustion
from trimtab.models.policy import Policy

PROMPT_TOKENS = 512  # the cache's room for each row's prompt; with longer ones, fewer rows run at once
MIN_CACHE_TOKENS = 8192
DISCARD_WEIGHTS = 2  # vLLM's deepest level of sleep

FIXED_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # in this process, so that weights pass by reference
DEFAULT_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # stdout is for results
    "VLLM_NO_USAGE_STATS": "1",
}


class Blueprint(NamedTuple):
    """All that is fixed when an engine starts."""

    config: str  # the text of the model's config.json
    dtype: torch.dtype
    rows: int
    cache_bytes: int
    cuda_graphs: bool

    @classmethod
    def of(cls, policy: Policy, settings: Generation) -> "Blueprint":
        config, dtype = deepcopy(policy.lm.config), torch.bfloat16 if policy.bf16 else torch.float32
        config.architectures, config.dtype = [type(policy.lm).__name__], dtype
        text = config.get_text_config()
        heads = getattr(text, "num_attention_heads", 1)
        head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
        key_width = head_width * (getattr(text, "num_key_value_heads", None) or heads)
        tokens = max(MIN_CACHE_TOKENS, settings.rows_at_once * (PROMPT_TOKENS + settings.max_new_tokens))
        cache_bytes = tokens * text.num_hidden_layers * 2 * key_width * dtype.itemsize
        return cls(config.to_json_string(), dtype, settings.rows_at_once, cache_bytes, policy.is_static(settings))


@dataclass
class Response:
    ids: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)


class Engine:
    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.verified = blueprint, False
        self.folder = TemporaryDirectory()
        (Path(self.folder.name) / "config.json").write_text(blueprint.config)
        torch.cuda.empty_cache()
        with _containing_vllm():
            from vllm import LLM

            self.llm = LLM(
                self.folder.name,
                load_format="dummy",
                dtype=blueprint.dtype,
                skip_tokenizer_init=True,
                generation_config="vllm",  # the plain softmax, whatever the model's own defaults
                logprobs_mode="processed_logprobs",  # after the temperature
                # Under torchrun, each rank has a whole engine on its own device.
                distributed_executor_backend="external_launcher" if ranks.world_size > 1 else "uni",
                enable_sleep_mode=torch.cuda.is_available(),
                enforce_eager=not blueprint.cuda_graphs,
                async_scheduling=False,  # each token is looked at before the next is drawn
                max_num_seqs=blueprint.rows,
                max_model_len=-1,  # as long as the model and the cache allow
                kv_cache_memory_bytes=blueprint.cache_bytes,
                gpu_memory_utilization=0.01,  # with the cache's size given, it is only the share that must be free
            ).llm_engine
        if ranks.world_size > 1:  # at exit, it would destroy its process groups, which have gone with ours by then
            self.llm.engine_core._finalizer.detach()
        atexit.register(self.wake_for_good)  # it runs before vLLM's own finalizer, which was registered earlier
        self.llm.sleep(DISCARD_WEIGHTS)

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its response may have."""
        return self.llm.model_config.max_model_len

    @contextmanager
    def awake(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
        """Hold these weights and a key-value cache. Sleep frees both, and forgets the prompts that were cached."""
        torch.cuda.empty_cache()  # vLLM has its own allocator, which cannot use what training's has set aside
        try:
            self.llm.wake_up(["weights"])
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
            if not torch.cuda.is_available():
                self.llm.apply_model(_repack_tied_head)
            torch.cuda.empty_cache()
            self.llm.wake_up(["kv_cache"])
            yield
        except BaseException:
            shut_down()  # it may hold half of the weights, or unfinished requests
            raise
        self.llm.sleep(DISCARD_WEIGHTS)

    def generate(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        settings: Generation,
        has_ended: Callable[[list[int]], bool],
    ) -> list[Response]:
        """Extend each prompt until `has_ended` holds for its response, or the response is at its longest."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        for row, (ids, seed) in enumerate(zip(prompts, seeds, strict=True)):
            parameters = SamplingParams(
                temperature=settings.temperature,
                max_tokens=settings.max_new_tokens,
                seed=seed,
                logprobs=0,  # of the sampled token alone
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            self.llm.add_request(str(row), {"prompt_token_ids": ids}, parameters)

        responses = [Response() for _ in prompts]
        while self.llm.has_unfinished_requests():
            for request in self.llm.step():
                response, [new] = responses[int(request.request_id)], request.outputs
                for token, logprobs in zip(new.token_ids, new.logprobs, strict=True):
                    response.ids.append(token)
                    response.logp.append(logprobs[token].logprob)
                    if has_ended(response.ids):
                        self.llm.abort_request([request.request_id])
                        break
        return responses

    def wake_for_good(self) -> None:
        """Asleep, its tensors have no memory behind them, and freeing them would release that a second time."""
        with suppress(RuntimeError):  # it may be shut down for the very reason that it cannot wake
            if self.llm.is_sleeping():
                torch.cuda.empty_cache()
                self.llm.wake_up()

    def shut_down(self) -> None:
        atexit.unregister(self.wake_for_good)
        self.wake_for_good()
        self.llm.engine_core.shutdown()
        self.folder.cleanup()


_engines: dict[Blueprint, Engine] = {}  # at most one


def engine_for(policy: Policy, settings: Generation) -> Engine:
    """Return the running engine if it fits the policy, or else replace it."""
    blueprint = Blueprint.of(policy, settings)
    if blueprint not in _engines:
        shut_down()
        try:
            with explaining_exhaustion():
                _engines[blueprint] = Engine(blueprint)
        except (ValueError, NotImplementedError) as error:
            raise InputError(
                f"vLLM cannot run this {type(policy.lm).__name__}, so set generation.engine: builtin. It says: {error}"
            ) from error
    return _engines[blueprint]


def shut_down() -> None:
    while _engines:
        _engines.popitem()[1].shut_down()
        gc.collect()


def _repack_tied_head(model: nn.Module) -> None:
    """vLLM's CPU backend multiplies by a packed copy of each weight, and renews only those that it was given."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for head in (layer for layer in model.modules() if isinstance(layer, ParallelLMHead)):
        head.quant_method.process_weights_after_loading(head)


@contextmanager
def _containing_vllm() -> Iterator[None]:
    """As it starts, vLLM reads and changes the environment, seeds torch, and hides all objects from the collector."""
    environment = dict(os.environ)
    os.environ.update(DEFAULT_ENVIRONMENT | environment | FIXED_ENVIRONMENT)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        gc.unfreeze()
        os.environ.clear()
        os.environ.update(environment)
