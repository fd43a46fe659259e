"""Build the sampling method that some settings name."""

from collections.abc import Sequence

from trimtab.methods.dpg import DPG
from trimtab.methods.grpo import GRPO
from trimtab.methods.online import OnlineMethod
from trimtab.methods.ppo import PPO
from trimtab.methods.rloo import RLOO
from trimtab.methods.scoring import Scorer
from trimtab.methods.settings import DPGSettings, GRPOSettings, PPOSettings, RLOOSettings
from trimtab.methods.target import Constraint, Feature
from trimtab.models.policy import Policy
from trimtab.models.text import Prompt


def sampling_method(
    policy: Policy,
    prompts: Sequence[Prompt],
    reward: Scorer | None,
    settings: PPOSettings | RLOOSettings | GRPOSettings | DPGSettings,
    seed: int,
    constraints: Sequence[Constraint] = (),
    features: Sequence[Feature] = (),
) -> OnlineMethod | DPG:
    if isinstance(settings, DPGSettings):
        return DPG(policy, prompts, reward, settings, seed, constraints, features)
    assert reward
    return {"ppo": PPO, "rloo": RLOO, "grpo": GRPO}[settings.method](policy, prompts, reward, settings)
