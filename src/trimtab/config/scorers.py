"""How a config names a scorer, and the features and constraints built on one."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from trimtab.config.locations import FunctionSource, ModelSource, Text


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ClassifierSpec(Section):
    classifier: ModelSource
    label: Text | None = None


class RewardModelSpec(Section):
    reward_model: ModelSource


class SimilaritySpec(Section):
    similarity: ModelSource
    review: Text


class ContainsSpec(Section):
    contains: Annotated[
        list[Text],
        Field(min_length=1),
        BeforeValidator(lambda one: [one] if isinstance(one, str) else one, json_schema_input_type=list[str] | str),
    ]


class FunctionSpec(Section):
    function: FunctionSource


KINDS = ("classifier", "reward_model", "similarity", "contains", "function")


def _kind(value: Any) -> str | None:
    keys = dict(value) if isinstance(value, dict | Section) else {}
    return next((f"<{kind}>" for kind in KINDS if kind in keys), None)


ScorerSpec = Annotated[
    Annotated[ClassifierSpec, Tag("<classifier>")]
    | Annotated[RewardModelSpec, Tag("<reward_model>")]
    | Annotated[SimilaritySpec, Tag("<similarity>")]
    | Annotated[ContainsSpec, Tag("<contains>")]
    | Annotated[FunctionSpec, Tag("<function>")],
    Discriminator(
        _kind,
        custom_error_type="scorer",
        custom_error_message=f"a scorer is a mapping with one of the keys {', '.join(KINDS)}",
    ),
]
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]


class FeatureSpec(Section):
    scorer: ScorerSpec = Field(description="What is measured.")
    threshold: float | None = Field(
        None, description="Count a score above this as 1, others as 0. Default: 0 for a classifier, else none."
    )

    @property
    def cut(self) -> float | None:
        is_class = isinstance(self.scorer, ClassifierSpec)
        return 0.0 if self.threshold is None and is_class else self.threshold


class ConstraintSpec(FeatureSpec):
    moment: float | None = Field(None, description="The wanted mean. Without it, every text must score above 0.")
    name: Name | None = Field(None, description="Its name in metrics. Default: `constraint_1`, and so on.")

    @property
    def cut(self) -> float | None:
        return 0.0 if self.threshold is None and self.moment is None else super().cut

    @property
    def wanted(self) -> float:
        return 1.0 if self.moment is None else self.moment
