"""Under LoRA, train the rows of the embedding and the head for tokens that the base model never learned.

Many base models reserve chat tokens that pretraining never saw. Their rows are all alike, so no change to the layers
between can make the model write one and not the others. peft's `trainable_token_indices` is the saved form. Its layer
is not used in training, since it copies the whole table in each pass, and keeps the rows in the table's precision.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trimtab.data.codec import Codec
from trimtab.data.content import PROBE, as_message
from trimtab.errors import InputError
from trimtab.models.half_precision import HALF, round_into, row_chunks
from trimtab.models.pretrained import pretrained

# As a share of a typical row's distance from the mean. In SmolLM2, a chat token is 0.03 or less from another token
# before chat tuning, and 0.14 or more after it. Ordinary tokens are about 0.9 apart.
ALIKE = 0.08


class TokenRows(nn.Module):
    """What is added to some rows of a table. It starts at zero."""

    tokens: Tensor

    def __init__(self, tokens: list[int], table: Tensor) -> None:
        super().__init__()
        self.register_buffer("tokens", torch.tensor(tokens, device=table.device), persistent=False)
        self.change = nn.Parameter(torch.zeros(len(tokens), table.shape[1], device=table.device))
        self.enabled = True

    def values(self, table: Tensor) -> Tensor:
        """Return the changed rows, in fp32."""
        return table.detach()[self.tokens.to(table.device)].float() + self.change.detach().to(table.device)


def never_learned(model: PreTrainedModel, codec: Codec, in_data: Collection[int] = ()) -> list[int]:
    """Return the added tokens that the run uses, and whose row in either table shows no sign of training."""
    tokenizer = codec.tokenizer
    added = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items()}
    text = f"{tokenizer.eos_token} {tokenizer.chat_template}"
    with suppress(InputError):  # a template may join a tag from parts, such as the role's name
        text += codec.render([*PROBE, as_message("Answer")], False) if tokenizer.chat_template else ""
    used = sorted(id_ for id_, token in added.items() if id_ in in_data or token in text)
    tables = {layer.weight for layer in _layers(model)} if used else ()
    found = {token for table in tables for token in _without_own_row(table, used)}
    return sorted(found.union(pretrained(model).new_tokens))


def add(model: PreTrainedModel, tokens: list[int]) -> None:
    by_table: dict[Tensor, TokenRows] = {}  # tied tables share their rows
    for layer in _layers(model):
        layer.lora_rows = by_table.setdefault(layer.weight, TokenRows(tokens, layer.weight))
        hook = _add_to_embeddings if layer is model.get_input_embeddings() else _add_to_logits
        layer.lora_hook = layer.register_forward_hook(hook)


def rows_of(layer: nn.Module) -> TokenRows | None:
    rows = getattr(layer, "lora_rows", None)
    return rows if rows and rows.enabled else None


def changed_tables(model: nn.Module) -> dict[Tensor, TokenRows]:
    return {layer.get_parameter("weight"): rows for layer in model.modules() if (rows := rows_of(layer))}


def switch_off(model: nn.Module) -> None:
    for rows in changed_tables(model).values():
        rows.enabled = False


@torch.no_grad()
def merge(model: PreTrainedModel) -> None:
    """Write the rows into their tables, and remove them."""
    for table, rows in changed_tables(model).items():
        values, rng = rows.values(table), torch.Generator(table.device).manual_seed(0)
        values = round_into(values.to(table.dtype), values, rng) if table.dtype in HALF else values.to(table.dtype)
        table[rows.tokens.to(table.device)] = values
    for layer in filter(rows_of, _layers(model)):
        layer.lora_hook.remove()
        del layer.lora_rows, layer.lora_hook


def with_rows(logits: Tensor, states: Tensor, rows: TokenRows) -> Tensor:
    """Add what the rows change to logits that the frozen head gave, in place."""
    return logits.index_add_(-1, rows.tokens, F.linear(states.float(), rows.change).to(logits.dtype))


def _add_to_logits(layer: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    return with_rows(logits, inputs[0], rows) if (rows := rows_of(layer)) else logits


def _add_to_embeddings(layer: nn.Module, inputs: tuple[Tensor], embeddings: Tensor) -> Tensor:
    if not (rows := rows_of(layer)):
        return embeddings
    change = (inputs[0][..., None] == rows.tokens).float() @ rows.change
    return embeddings + change * getattr(layer, "embed_scale", 1)  # Gemma's table scales its rows


def _layers(model: PreTrainedModel) -> list[Any]:
    """A classifier has no head."""
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


@torch.no_grad()
def _without_own_row(table: Tensor, tokens: list[int]) -> Iterator[int]:
    """Yield the tokens whose row is like another token's, like the mean of all, or like zero."""
    chunks = row_chunks(table, table.device)
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(table)
    rows = torch.cat([table[tokens].float() - mean, torch.zeros_like(mean)[None]])
    distances = torch.cat([torch.cdist(rows, chunk.float() - mean) for chunk in chunks], dim=1)
    near = ALIKE * distances[-1].median()
    for token, row, to_all in zip(tokens, rows, distances, strict=False):
        if (to_all < near).sum() > 1 or min(row.norm(), (row + mean).norm()) < near:
            yield token
