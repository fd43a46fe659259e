"""How a kind of scorer is declared."""

from typing import TYPE_CHECKING, ClassVar

from trimtab.config.section import Section
from trimtab.scorers.base import Scorer

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class Spec(Section):
    """A scorer as a config describes it. Reading a config must stay quick, so `load` imports torch only when called."""

    is_log_odds: ClassVar[bool] = False  # if true, a score above 0 means "yes"

    def load(self, context: "Scorers") -> Scorer:
        raise NotImplementedError

    def check(self, context: "Scorers") -> None:
        """Raise an InputError for any fault that can be found without loading weights."""
