"""How a kind of scorer is declared, and the features and constraints built on one."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from trimtab.config.registry import SCORERS
from trimtab.config.section import Section, one_of


class Spec(Section):
    """A scorer as a config describes it. Each kind is a subclass in `scorers/`, and `context` is a `Scorers`."""

    is_log_odds: ClassVar[bool] = False  # if true, a score above 0 means "yes"
    is_learned: ClassVar[bool] = False  # if true it is a model, which a policy can game, and not a checker
    reads_conversations: ClassVar[bool] = False  # if true, a made-up answer with no calls is no fair trial of it
    unhashed: ClassVar[tuple[str, ...]] = ()  # settings that only bound time, and so are in no stage's key

    def load(self, context: Any) -> Any:
        """Return the `Scorer`. Reading a config must stay quick, so import torch only in here."""
        raise NotImplementedError

    def check(self, context: Any) -> None:
        """Raise an InputError for any fault that can be found without loading weights."""

    def part_names(self) -> list[str]:
        """Return the names in its `Scores.parts`. Each becomes the metric `reward/NAME`."""
        return []

    def needed_columns(self, context: Any) -> set[str]:
        """Return the columns that the prompts must have."""
        return set()

    def needs_tokens(self, context: Any) -> bool:
        """Return whether it reads the sampled tokens, which text from a file does not have."""
        return False

    @property
    def checks_answers(self) -> bool:
        """Whether it rewards right answers, and so has no taste for length."""
        return False

    def key_variables(self) -> set[str]:
        """Return the environment variables that it names as holding keys."""
        return set()

    def leaves(self, key: str) -> dict[str, "Spec"]:
        """Return the single scorers that it is made of, by their keys in the config. `key` is its own."""
        return {key: self}

    def try_on(self, context: Any, batch: Any) -> Any:
        """Score a few responses for `validate`, if that can show a fault and needs no weights."""
        return None

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler, info: SerializationInfo) -> dict[str, Any]:
        left_out = self.unhashed if info.context and info.context.for_key else ()
        return {name: value for name, value in serialize(self).items() if name not in left_out}


def _kind(value: Any) -> str | None:
    keys = dict(value) if isinstance(value, dict | Section) else {}
    return next((kind for kind in SCORERS if kind in keys), None)


if TYPE_CHECKING:
    ScorerSpec = Spec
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
