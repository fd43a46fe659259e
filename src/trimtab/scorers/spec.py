"""How a kind of scorer is declared."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from trimtab.config.section import Section
from trimtab.scorers.base import Completions, Scorer, Scores

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class Spec(Section):
    """A scorer as a config describes it. Reading a config must stay quick, so `load` imports torch only when called."""

    is_log_odds: ClassVar[bool] = False  # if true, a score above 0 means "yes"
    is_learned: ClassVar[bool] = False  # if true it is a model, which a policy can game, and not a checker
    unhashed: ClassVar[tuple[str, ...]] = ()  # settings that only bound time, and so are in no stage's key

    def load(self, context: "Scorers") -> Scorer:
        raise NotImplementedError

    def check(self, context: "Scorers") -> None:
        """Raise an InputError for any fault that can be found without loading weights."""

    def part_names(self) -> list[str]:
        """Return the names in its `Scores.parts`. Each becomes the metric `reward/NAME`."""
        return []

    def needed_columns(self, context: "Scorers") -> set[str]:
        """Return the columns that the prompts must have."""
        return set()

    def needs_tokens(self, context: "Scorers") -> bool:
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

    def try_on(self, context: "Scorers", batch: Completions) -> Scores | None:
        """Score a few responses for `validate`, if that can show a fault and needs no weights."""
        return None

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler, info: SerializationInfo) -> dict[str, Any]:
        left_out = self.unhashed if info.context and info.context.for_key else ()
        return {name: value for name, value in serialize(self).items() if name not in left_out}
