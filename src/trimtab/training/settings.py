from dataclasses import dataclass
from typing import Literal

from trimtab.models.settings import Footprint
from trimtab.setting import setting


@dataclass(frozen=True, kw_only=True)
class Training(Footprint):
    """What the loop needs, for the reward model and for every method."""

    learning_rate: float = setting(5e-5, "The rate at the end of the warm-up.", gt=0)
    optimizer: Literal["adam", "adamw", "sgd"] = setting("adam", "PyTorch's, with its default moments.")
    schedule: Literal["constant", "linear", "cosine"] = setting("linear", "The last two fall to zero.")
    warmup_steps: int = setting(0, "Steps over which the rate rises to `learning_rate`.", ge=0)
    weight_decay: float = setting(0.0, "Decoupled with `adamw`, an L2 penalty otherwise.", ge=0)
    max_grad_norm: float | None = setting(1.0, "Longer gradients are scaled to this. `null` for none.", gt=0)
    micro_batch_tokens: int = setting(2048, "Tokens in one pass. It bounds memory, not results.", ge=1)
    checkpoint_every: int | None = setting(None, "Steps between checkpoints, besides the timed ones.", ge=1)
