"""Say before a run how many rows its gate will have, and how large a lead they can show."""

import logging
from itertools import chain
from math import sqrt
from statistics import NormalDist
from typing import Any

from trimtab.config.schema import Config
from trimtab.data.examples import good_examples
from trimtab.data.roles import Roles
from trimtab.data.split import is_for_gate
from trimtab.evaluation.intervals import PROMPTS_FOR_A_LEAD, student
from trimtab.gate.sequential import ERROR

log = logging.getLogger(__name__)

POWER = 0.8  # the chance of showing that lead


def forecast(config: Config, roles: Roles) -> dict[str, Any]:
    """`lead` is in standard deviations of the lead on one conversation. A champion may have seen some of the rows."""
    assert config.promote
    limit = config.promote.sample_limit
    if config.tunes_policy or config.evaluate.judge:
        if not any(each.prompt for each, _ in roles.prompts()):
            return {"rows": limit, "unit": "responses to the empty prompt", "lead": _lead(limit)}
        prompts = chain(roles.prompts(), roles.validation_prompts())
        keys = {key for each, held in prompts if held and is_for_gate(key := roles.key(each))}
    else:
        examples = good_examples(roles, "demonstrations", lambda key, held: held and is_for_gate(key), limit)
        keys = {each.key for each in examples}
    if (rows := min(len(keys), limit)) < PROMPTS_FOR_A_LEAD and not config.promote.allow_seen_prompts:
        log.warning(
            "The gate will have %d held-out conversations, and needs at least %d, so it can promote nothing. "
            "Add data, raise data.validation_share, or set data.validation.",
            *(rows, PROMPTS_FOR_A_LEAD),
        )
    return {"rows": rows, "unit": "held-out conversations", "lead": _lead(rows)}


def _lead(rows: int) -> float | None:
    if rows < PROMPTS_FOR_A_LEAD:
        return None
    return round(sum(student(NormalDist().inv_cdf(chance), rows - 1) for chance in (1 - ERROR, POWER)) / sqrt(rows), 2)
