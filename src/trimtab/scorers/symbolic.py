"""Compare two expressions with math-verify. A worker imports this before a call's time limit starts."""

import cmath
import logging
from dataclasses import replace
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

RELATIVE_ERROR = 1e-4


def are_equivalent(given: str, right: str) -> bool:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    ours, theirs = _parsed(given), _parsed(right)
    is_equal = verify(theirs, ours, allow_set_relation_comp=True, timeout_seconds=None)
    return is_equal and not _differ_in_size(ours[0], theirs[0])


def _parsed(latex: str) -> list[Any]:
    """Its removal of units is off, since that reads 4t as 4."""
    config = LatexExtractionConfig(boxed_match_priority=0)
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    boxed = "\\boxed{" + latex.replace("%", r"\%") + "}"
    return parse(boxed, [config], extraction_mode="first_match", parsing_timeout=None)


def _differ_in_size(first: Any, second: Any) -> bool:
    """math-verify rounds to six decimal places, which makes all small numbers equal."""
    if not all(getattr(each, "is_number", False) for each in (first, second)):
        return False
    return not cmath.isclose(complex(first), complex(second), rel_tol=RELATIVE_ERROR)
