"""Say whether a run learned anything and, if it did not, the likely cause and the key to change."""

from collections.abc import Mapping
from statistics import fmean

from trimtab.config.schema import Config
from trimtab.models.lineage import tuned_by
from trimtab.runtime.execution import Record
from trimtab.runtime.mirror import history_of
from trimtab.stages.catalog import SECTIONS

LOWEST_RATE = 1e-8  # a tenth of the lowest in any published recipe
BARELY_MOVED = 0.01  # nats
MOSTLY_TIED = 0.9


def has_learned(results: Mapping[str, Record]) -> bool | None:
    """Return whether any stage found the model better than its start. None means that no stage could tell."""
    metrics = [result["metrics"] for result in results.values()]
    gate = results.get("promote", {}).get("metrics", {})
    lead = "lead_low" if gate.get("start_version") else "base/lead_low"
    if any(each.get("learned") for each in metrics) or gate.get(lead, 0) > 0:  # the gate samples more
        return True
    return False if any("learned" in each for each in metrics) or (lead == "lead_low" and lead in gate) else None


def why_nothing(config: Config, results: Mapping[str, Record]) -> list[str]:
    """Explain each training stage that learned nothing. One may, although the run as a whole did learn."""
    stages, has_gained = [stage for stage in ("sft", "tune-policy") if stage in results], has_learned(results)
    if has_gained and len(stages) < 2:
        return []
    subjects = {stage: f"The stage {stage}" if len(stages) > 1 else "The run" for stage in stages}
    return [
        f"{subjects[stage]} learned nothing that held-out rows can show. {_cause(config, results, stage)}"
        for stage in stages
        if _measured(results, stage).get("learned") is False
    ]


def _measured(results: Mapping[str, Record], stage: str) -> Record:
    """A method that samples has no held-out rows of its own, so `evaluate` measures it."""
    own = results[stage]["metrics"]
    return own if "learned" in own or stage != tuned_by(results) else results.get("evaluate", {}).get("metrics", {})


def _cause(config: Config, results: Mapping[str, Record], stage: str) -> str:
    section = SECTIONS[stage]
    settings = getattr(config, section)
    rate = f"{section}.learning_rate, which is {settings.learning_rate:g}"
    if settings.learning_rate < LOWEST_RATE:
        return f"No model learns at so low a rate. Raise {rate}, or remove it to get the plan's."

    measured = _measured(results, stage)
    if measured["improvement_high"] < 0:
        return f"The model got worse, so the rate may be too high. Lower {rate}."
    evaluation = results.get("evaluate", {}).get("metrics", {})
    _, ties = history_of(results[stage]["uri"]).curve("tied_groups")
    if ties and fmean(ties) > MOSTLY_TIED:
        tied = f"In {fmean(ties):.0%} of the groups, all responses got the same reward"
        if (finished := evaluation.get("finished_base", 1)) < 0.5:
            limit = f"generation.max_new_tokens, which is {config.generation.max_new_tokens}"
            return f"{tied}, and {1 - finished:.0%} of responses were cut off. Raise {limit}."
        return f"{tied}. Check reward.scorer on the samples, or mix easier and harder prompts into data.prompts."
    if measured["moved"] < BARELY_MOVED:
        return f"The model barely moved. Raise {rate}."
    gain = "{improvement:+.3g} ({improvement_low:+.3g} to {improvement_high:+.3g})".format(**measured)
    length = "steps" if hasattr(settings, "steps") else "epochs"
    longer = f"{section}.{length}, which is {getattr(settings, length):g}"
    return f"Its gain of {gain} is within noise. Add data, or raise {longer}."
