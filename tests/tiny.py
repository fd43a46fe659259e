"""Tiny random models and tokenizers, made without a download."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

GOOD, BAD = ["good", "great", "fine"], ["bad", "awful", "poor"]
PLAIN = ["the", "food", "was", "and", "very", "service", "place", "we", "it", "soup", "room", "staff"]
END, START = "<|end|>", "<|start|>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def sentence(rng, words, length=5):
    return " ".join(rng.choice(words) for _ in range(length))


def make_tokenizer(kind="plain"):
    """plain: like GPT-2's. chat: adds a start token. pieces: like SentencePiece. other: plain with other ids."""
    rng = random.Random(0)
    corpus = [sentence(rng, GOOD + BAD + PLAIN, 9) + "." for _ in range(200)]
    core, special = Tokenizer(models.BPE()), [END, START]
    if kind == "pieces":
        core.pre_tokenizer, core.decoder, alphabet = pre_tokenizers.Metaspace(), decoders.Metaspace(), []
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    corpus = [text[::-1] for text in corpus] if kind == "other" else corpus
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    if kind != "chat":
        return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, bos_token=END)
    core.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=[(START, 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, bos_token=START, chat_template=CHAT_TEMPLATE)


def make_config(architecture, vocabulary, **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 96}
    if architecture not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 4 if architecture == "gpt_neox" else 2}
    if architecture in ("qwen3", "gemma2"):
        sizes |= {"head_dim": 8}
    if architecture == "mistral":
        sizes |= {"sliding_window": None}
    tokens = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    return AutoConfig.for_model(architecture, **sizes | tokens | {"initializer_range": 0.08} | changes)


def save_model(folder, architecture="gpt2", tokenizer="plain", seed=0, labels=None, **changes):
    words = make_tokenizer(tokenizer)
    if labels:
        changes |= {"id2label": dict(enumerate(labels.split("+"))), "pad_token_id": 0}
        words.pad_token = END
    torch.manual_seed(seed)
    kind = AutoModelForSequenceClassification if labels else AutoModelForCausalLM
    vocabulary = len(words) + (architecture == "qwen2")  # its tokenizer class adds a token
    kind.from_config(make_config(architecture, vocabulary, **changes)).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def share_of_vowels(prompts, responses):
    """A reward that a random model can learn in a few steps."""
    return [sum(letter in "aeiou" for letter in text) / (1 + len(text)) for text in responses]
