"""One policy-gradient step on a random model, beside `generate` and a plain backward pass; then long rows."""

from dataclasses import replace
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from benchmarks.timing import side_by_side
from tests.learners import learner_of
from tests.tiny import make_config, make_tokenizer
from trimtab.config.core import Generation
from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.methods.rloo import RLOOSettings
from trimtab.models import attention
from trimtab.models.hardware import autocast, best_device
from trimtab.models.packing import Branch
from trimtab.models.policy import Policy
from trimtab.training.loop import Step, accumulate

PROMPTS, SAMPLES = 8, 4
# Vocabulary, width, layers, prompt tokens and new tokens. The GPU's model has about 0.5 billion parameters.
SIZES = {"cuda": (50_000, 1024, 24, 128, 128), "cpu": (16_000, 256, 4, 24, 24)}


def main() -> None:
    device = best_device()
    vocabulary, width, layers, prompt_tokens, new_tokens = SIZES[device.type]
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 64, "max_position_embeddings": 512}
    model = AutoModelForCausalLM.from_config(make_config("llama", vocabulary, initializer_range=0.02, **shape))
    policy = Policy(model.to(device), Codec(make_tokenizer(), 512), Generation(max_new_tokens=new_tokens))
    policy.end_tokens = []  # both sides then sample the same number of tokens
    ids = torch.randint(vocabulary, (PROMPTS, prompt_tokens), device=device)
    settings = RLOOSettings(batch_size=PROMPTS * SAMPLES, micro_batch_tokens=2**14)
    prompts = [Prompt("", row) for row in ids.tolist()]
    method = learner_of(policy, prompts, lambda _, texts: torch.rand(len(texts)).tolist(), settings)

    def ours() -> None:
        for batch in method.batches(Step(1, 0, lambda _: None)):
            accumulate(method, batch)

    def plain() -> None:
        def logp(lm: torch.nn.Module) -> torch.Tensor:
            logits = lm(whole[:, :-1], logits_to_keep=new_tokens).logits.float()
            return logits.log_softmax(-1).gather(2, whole[:, prompt_tokens:, None]).sum((1, 2))

        with autocast(device, policy.bf16):
            rows, lengths = ids.repeat_interleave(SAMPLES, 0), {"max_new_tokens": new_tokens, "eos_token_id": None}
            whole = model.generate(rows, attention_mask=torch.ones_like(rows), do_sample=True, top_k=0, **lengths)
        with autocast(device, policy.bf16):
            own = logp(model)
            returns = torch.rand_like(own) - 0.1 * (own.detach() - logp(method.source.reference.lm))
        (-returns * own).mean().backward()

    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, {model.num_parameters() / 1e6:.0f} M parameters")
    tokens = PROMPTS * SAMPLES * new_tokens
    for title, static in (("One step", False), ("With static decoding", True)):
        policy.generation = replace(policy.generation, static=static)
        side_by_side(title, ours, plain, rounds=2, tokens=tokens)
    if attention.has_flex_kernel(policy.backbone):
        for tokens in (2048, 8192):
            compare_masks(policy, tokens)


def compare_masks(policy: Policy, tokens: int) -> None:
    """Time a forward and backward pass over one packed row: a prompt, and responses as long as it."""
    prompt, *responses = torch.randint(policy.vocabulary, (1 + SAMPLES, tokens // (1 + SAMPLES))).tolist()
    branches = [Branch(prompt + response, len(response)) for response in responses]

    def under(dense_tokens: int) -> None:
        with patch.object(attention, "DENSE_TOKENS", dense_tokens):
            policy.final_states(branches).square().mean().backward()

    side_by_side(f"{tokens} tokens, a block mask beside a dense one", lambda: under(0), lambda: under(tokens))


if __name__ == "__main__":
    main()
