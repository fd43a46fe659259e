"""ILQL: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trimtab.config.methods import Method
from trimtab.config.setting import Planned, planned, setting
from trimtab.config.sizing import Choices, Workload, steps_for


@dataclass(frozen=True, kw_only=True)
class ILQLSettings(Method):
    learner = "trimtab.methods.ilql.learner:ILQL"
    learns_from = "texts"
    policy_class = "trimtab.methods.ilql.steering:SteeredPolicy"
    curves: ClassVar = {"q_loss": "Q loss", "lm_loss": "Language-model loss"}
    smallest_batch = 16

    method: Literal["ilql"] = "ilql"
    steps: Planned[int] = planned("Steps of tuning.", ge=1, le=10**7)
    batch_size: Planned[int] = planned("Texts a step.", ge=1, le=65_536)
    head_learning_rate: float = setting(1e-3, "The rate of the Q and V heads.", gt=0)
    head_width: int = setting(256, "The hidden width of those heads.", ge=1, le=65_536)
    gamma: float = setting(0.99, "The discount.", gt=0, le=1)
    tau: float = setting(0.7, "The expectile of Q that V learns.", gt=0, lt=1)
    cql_coef: float = setting(0.1, "The weight of the conservative term.", ge=0)
    lm_coef: float = setting(1.0, "The weight of the language-model term.", ge=0)
    awac_beta: float = setting(0.0, "Weights that term by exp(this * advantage).", ge=0)
    alpha: float = setting(0.3, "How far the target heads move toward the Q heads.", gt=0, le=1)
    target_every: int = setting(5, "Steps between those moves.", ge=1)
    top_k: int = setting(20, "Sampling keeps this many tokens, after steering.", ge=1)
    betas: tuple[float, ...] = setting((0.0, 1.0, 2.0, 4.0), "Steering strengths to sweep.", min_length=1)
    beta: float | None = setting(None, "The strength to save. Default: the sweep's best.", ge=0)
    max_repetition: float = setting(0.1, "A beta that repeats more than this cannot be best.", ge=0, le=1)
    sweep_every: int = setting(60, "Steps between sweeps. The last step has one too.", ge=1)
    sweep_samples: int = setting(64, "Responses for each beta in those sweeps.", ge=1, le=10**6)

    def choices(self, workload: Workload) -> Choices:
        choices = super().choices(workload)
        steps = steps_for(workload.rows, self.batch_size or choices["batch_size"].value, fewest=128, most=16_384)
        return choices | {"steps": steps}
