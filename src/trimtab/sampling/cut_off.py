"""Warn when most responses run into the length limit."""

import logging

from trimtab.config.core import Generation
from trimtab.sampling.sampler import Samples

log = logging.getLogger(__name__)


def warn_if_cut_off(samples: Samples, generation: Generation, as_chat: bool = False) -> None:
    """Only an answer has an end to miss. A model that merely continues a text is expected to reach the limit."""
    are_turns = as_chat or any(not isinstance(each.content, str) for each in samples.prompts)
    are_answers = are_turns or generation.stop or any(each.columns for each in samples.prompts)
    cut = ~samples.finished & (samples.mask.sum(1) >= generation.max_new_tokens)
    if are_answers and (share := cut.double().mean().item()) > 0.5:
        log.warning(
            "%.0f %% of %d responses were cut off at generation.max_new_tokens (%d), so they are scored unfinished. "
            "Raise it. One of them: %r",
            100 * share,
            len(cut),
            generation.max_new_tokens,
            samples.texts[cut.tolist().index(True)][-200:],
        )
