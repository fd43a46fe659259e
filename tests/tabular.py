"""A language model small enough to enumerate: tokens 0..4, three to a response, one row of logits a prefix."""

import itertools
from types import SimpleNamespace

import torch
from torch import nn

from trimtab.config.core import Generation
from trimtab.data.content import Prompt
from trimtab.models.policy import Policy, Trajectories

PROMPT = Prompt("", [0])
SEQUENCES = torch.tensor(list(itertools.product(range(5), repeat=3)))
TEXTS = ["".join(map(str, row)) for row in SEQUENCES.tolist()]
BETA = 0.5
TRAINING = {"learning_rate": 0.05, "steps": 400, "batch_size": 256, "max_grad_norm": None}


class Table(nn.Module):
    """Its hidden state is the one-hot row of the prefix: 0, then 1 + y1, then 6 + 5 * y1 + y2."""

    device, dtype = torch.device("cpu"), torch.float64
    generation_config = SimpleNamespace(eos_token_id=None)

    def __init__(self, rows=31, tokens=5):
        super().__init__()
        self.config = SimpleNamespace(model_type="table", get_text_config=SimpleNamespace)
        self.head = nn.Linear(rows, tokens, bias=False, dtype=self.dtype)
        row, token = torch.arange(rows).double(), torch.arange(tokens).double()
        self.head.weight.data = 0.8 * torch.sin(1 + 1.7 * row + 2.3 * token[:, None])

    @property
    def base_model(self):
        return self

    def get_output_embeddings(self):
        return self.head

    def rows(self, ids):
        y = nn.functional.pad(ids, (0, 2))
        return torch.stack([0 * y[:, 0], 1 + y[:, 1], 6 + 5 * y[:, 1] + y[:, 2]], 1)[:, : ids.shape[1]]

    def forward(self, input_ids, **_):
        states = nn.functional.one_hot(self.rows(input_ids), self.head.in_features).double()
        return SimpleNamespace(last_hidden_state=states, logits=self.head(states))


class Digits:
    """Stands in for a codec."""

    def __init__(self, end=None):
        self.tokenizer = SimpleNamespace(eos_token_id=end)

    def decode(self, prompt, ids):
        return "".join(map(str, ids))

    def is_chat(self, prompt):
        return False

    def keep_end(self, ids, limit):
        return ids

    def room_for_prompt(self, max_new_tokens):
        return 1


def new_policy(end=None):
    return Policy(Table(), Digits(end), Generation(max_new_tokens=3, batch_size=20_000), "fp32")


def reward(prompts, responses):
    return [0.5 * y.count("0") + (y[0] == y[2]) - 0.5 * (y[1] == "4") for y in responses]


def has_zero(prompts, responses):
    return [float("0" in y) for y in responses]


def everything():
    return Trajectories([PROMPT] * len(SEQUENCES), SEQUENCES, torch.ones_like(SEQUENCES, dtype=torch.bool))


def exact(scorer):
    return torch.tensor(scorer([], TEXTS), dtype=torch.float64)


def log_probs(policy):
    """By the table itself, not by the code under test."""
    table = policy.lm.head.weight.T.log_softmax(1)
    y1, y2, y3 = SEQUENCES.T
    return table[0, y1] + table[1 + y1, y2] + table[6 + 5 * y1 + y2, y3]


def total_variation(log_u, log_v):
    return ((log_u.exp() - log_v.exp()).abs().sum() / 2).item()


def frequencies(texts):
    return torch.bincount(torch.tensor([int(text, 5) for text in texts]), minlength=125) / len(texts)


LOG_BASE = log_probs(new_policy()).detach()
LOG_TARGET = (LOG_BASE + exact(reward) / BETA).log_softmax(0)
