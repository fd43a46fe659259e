"""DPG's settings that name scorers. They are kept apart so that the method itself runs without pydantic."""

from dataclasses import dataclass, field

from pydantic import field_serializer

from trimtab.config.scorers import ConstraintSpec, FeatureSpec, Name
from trimtab.config.setting import setting
from trimtab.methods.dpg import DPGSettings

_TAKEN_NAMES = {"kl", "reward", "judge", "length", "finished", "repetition", "entropy", "loss", "z", "alarm"}


@dataclass(frozen=True, kw_only=True)
class DPGConfig(DPGSettings):
    constraints: tuple[ConstraintSpec, ...] = setting((), "What the target distribution must satisfy.")
    features: dict[Name, FeatureSpec] = field(
        default_factory=dict, metadata={"description": "More to measure, by name."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.divergence == "reverse_kl" and any(c.moment is None for c in self.constraints):
            raise ValueError("reverse_kl is infinite under a pointwise constraint; choose another divergence")
        names = [*self.named_constraints(), *self.features]
        if len(set(names) - _TAKEN_NAMES) < len(self.constraints) + len(self.features):
            raise ValueError("each constraint and feature needs a name of its own, which no metric has")

    @field_serializer("divergence")
    def _divergence_in_use(self, _: object) -> str:
        """Keys and MLflow hold the divergence that is minimised, also when it was left to the default."""
        return self.divergence_for([constraint.moment for constraint in self.constraints])

    def named_constraints(self) -> dict[str, ConstraintSpec]:
        return {c.name or f"constraint_{number}": c for number, c in enumerate(self.constraints, start=1)}

    def named_features(self) -> dict[str, FeatureSpec]:
        return self.features
