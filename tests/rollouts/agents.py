"""A tiny model whose template has tools, and a sampler that says what a test tells it to."""

import json
from importlib.resources import files

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.tiny import make_config
from trimtab.data.batching import pad
from trimtab.models.policy import Trajectories
from trimtab.sampling.sampler import Samples

TEMPLATE = files("trimtab").joinpath("starter/agent/chatml-tools.jinja").read_text()
END = "<|im_end|>"


def save_agent(folder, corpus=(), **sizes):
    """Its tokens may span words, so that the few texts of a toy task are short."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder, special = decoders.ByteLevel(), [END, "<|im_start|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(corpus, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=TEMPLATE)
    torch.manual_seed(0)
    config = make_config("llama", len(tokenizer), **{"max_position_embeddings": 8192} | sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def call(name, /, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def script(*turns):
    """A prompt that tells `Scripted` what to say in each turn."""
    return json.dumps(turns).encode().hex()


class Scripted:
    """It says the turns that the prompt holds, and then "Done". One that ends in "..." is cut off."""

    def load(self, policy):
        self.policy = policy

    def sample(self, prompts, settings, rng):
        codec, said = self.policy.codec, []
        for prompt in prompts:
            turns = json.loads(bytes.fromhex(prompt.content[-1]["content"].split()[0]))
            text = [*turns, "Done"][min(len(turns), codec.spelled(prompt.ids).count("<|im_start|>assistant") - 1)]
            said.append(codec.ids(text if text.endswith("...") else text + END))
        tokens, mask = pad(said, self.policy.device)
        finished = torch.tensor([ids[-1] in self.policy.end_tokens for ids in said])
        return Samples.of(self.policy, Trajectories(list(prompts), tokens, mask), finished, 0.0 * mask, 0.0 * mask)
