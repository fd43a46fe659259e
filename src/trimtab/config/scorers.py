"""How a config names a scorer, and the features and constraints built on one."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from trimtab.config.registry import SCORERS
from trimtab.config.section import Section, one_of


def _kind(value: Any) -> str | None:
    keys = dict(value) if isinstance(value, dict | Section) else {}
    return next((kind for kind in SCORERS if kind in keys), None)


if TYPE_CHECKING:
    from trimtab.scorers.spec import Spec as ScorerSpec
else:
    ScorerSpec = one_of(SCORERS, _kind, f"a scorer is a mapping with one of the keys {', '.join(SCORERS)}")
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]


class FeatureSpec(Section):
    scorer: ScorerSpec = Field(description="What is measured.")
    threshold: float | None = Field(
        None, description="Count a score above this as 1, others as 0. Default: 0 for a classifier, else none."
    )

    @property
    def cut(self) -> float | None:
        return 0.0 if self.threshold is None and self.scorer.is_log_odds else self.threshold


class ConstraintSpec(FeatureSpec):
    moment: float | None = Field(None, description="The wanted mean. Without it, every text must score above 0.")
    name: Name | None = Field(None, description="Its name in metrics. Default: `constraint_1`, and so on.")

    @property
    def cut(self) -> float | None:
        return 0.0 if self.threshold is None and self.moment is None else super().cut

    @property
    def wanted(self) -> float:
        return 1.0 if self.moment is None else self.moment
