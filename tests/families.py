"""A tiny random model of any family in transformers, and trimtab's results on it beside those of plain transformers."""

import random
from functools import cache

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from tests.tiny import make_tokenizer
from trimtab.config.core import Generation
from trimtab.data.content import Prompt
from trimtab.models.families import lm_class
from trimtab.models.policy_files import base_policy
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator

_tokenizer = cache(make_tokenizer)

LAYERS = 2
# Windows and chunks are shorter than the test's sequences, and every multiplier is far from 1, so that they matter.
SMALL = {
    LAYERS: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth num_key_value_heads "
    "num_experts_per_tok top_k_experts moe_topk moe_k num_experts_per_token linear_num_key_heads",
    1: "n_group num_expert_group n_shared_experts topk_group n_groups mamba_n_groups "
    "first_k_dense_replace num_dense_layers",
    0: "bos_token_id eos_token_id pad_token_id num_kv_shared_layers",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "linear_num_heads index_n_heads rotary_dim",
    8: "head_dim global_head_dim sliding_window attention_chunk_size chunk_size mamba_chunk_size qk_rope_head_dim "
    "qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank state_size mamba_d_state ssm_state_size mamba_n_heads "
    "mamba_d_head linear_head_dim index_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    32: "hidden_size n_embd d_model embed_dim embedding_size word_embed_proj_dim lru_width",
    64: "intermediate_size intermediate_size_mlp ffn_dim decoder_ffn_dim encoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size mamba_d_ssm dff",
    96: "max_position_embeddings n_positions",
    320: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    0.08: "initializer_range",
    0.5: "logit_scale logits_scaling lm_head_multiplier final_logit_softcapping",
}
SIZES = {name: value for value, names in SMALL.items() for name in names.split()}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 10_000.0, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 1, 1]}
OWN = {
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 10, "sliding_window": None},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "gemma3_text": {"final_logit_softcapping": None},
    "mpt": {"logit_scale": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "mamba2": {"num_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen2_5_vl_text": {"rope_parameters": MULTIMODAL_ROPE},
    "qwen3_vl_text": {"rope_parameters": MULTIMODAL_ROPE},
}


def small_settings(config):
    """Return the arguments that shrink a family's default config, and the configs inside it."""
    settings = {name: SIZES[name] for name in vars(config) if name in SIZES}
    if kinds := vars(config).get("layer_types"):
        settings["layer_types"] = (list(dict.fromkeys(kinds)) * LAYERS)[:LAYERS]
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
    for name, inner in vars(config).items():
        if isinstance(inner, PreTrainedConfig):
            settings[name] = small_settings(inner) | {"model_type": inner.model_type}
    return settings | OWN.get(config.model_type, {})


def save_family(folder, family, **changes):
    kind = CONFIG_MAPPING[family]
    config = kind(**small_settings(kind()) | changes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        assert lm_class(folder).from_config(config).num_parameters() < 2e7, "the config did not shrink"
    torch.manual_seed(0)
    lm_class(folder).from_config(config).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def prompts_of(*sizes):
    rng = random.Random(0)
    return [Prompt("", [rng.randrange(2, 300) for _ in range(size)]) for size in sizes]


@torch.no_grad()
def plain_logprobs(lm, prompt, response):
    """Each token's log-probability, from a pass of its own over the tokens before it."""
    starts = (torch.tensor([prompt + response[:count]], device=lm.device) for count in range(len(response)))
    logits = torch.stack([lm(input_ids=ids, use_cache=False).logits[0, -1] for ids in starts])
    return logits.log_softmax(-1)[range(len(response)), response]


def gaps_from_plain(folder):
    """Return the largest error in a token's log-probability, in nats: from the sampler, and from the training pass."""
    policy = base_policy(folder, "{prompt}", Generation(max_new_tokens=4), "fp32")
    policy.end_tokens = []
    short, middle, long = prompts_of(2, 9, 21)
    samples = sample(policy, [short, middle, middle, long], generator(0))
    trained = policy(samples).logp
    trained.sum().backward()
    assert all(each.grad.isfinite().all() for each in policy.parameters() if each.grad is not None)
    plain = lm_class(folder).from_pretrained(folder).to(policy.device)
    pairs = zip(samples.prompts, samples.ids(), strict=True)
    wanted = torch.stack([plain_logprobs(plain, prompt.ids, ids) for prompt, ids in pairs])
    return [float((logp - wanted).abs().max()) for logp in (samples.logp, trained.detach())]
