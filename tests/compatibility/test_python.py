"""Python programs that were written for a release still run, and what they saved still loads."""

import pytest

from tests.compatibility import programs
from tests.compatibility.comparing import assert_keeps_keys
from tests.tiny import share_of_vowels

pytestmark = pytest.mark.slow

COMMON = {"steps": 4, "batch_size": 8, "learning_rate": 0.003, "generation": {"max_new_tokens": 6}}
CALLS = {
    "ppo": {"reward": share_of_vowels, "normalize_samples": 16, "prompt_template": "{prompt} was", "seed": 3},
    "rloo": {"method": "rloo", "reward": {"contains": ["e"]}, "normalize_samples": 0, "micro_batch_tokens": 48},
    "dpg": {
        "method": "dpg",
        "constraints": [{"scorer": {"contains": ["e"]}}, {"scorer": share_of_vowels, "moment": 0.25}],
        "features": {"vowels": share_of_vowels},
        "offline": True,
        "proposal_every": 1,
        "samples_per_prompt": 4,
        "calibration_samples": 128,
    },
}


def test_every_public_name_and_parameter_is_kept(old):
    old_names = old.call(programs.public_names)
    assert ("tune", "model", 0, True) in old_names and ("InputError", "TrimtabError") in old_names
    assert old_names - programs.public_names() == set()


@pytest.mark.parametrize("call", CALLS)
def test_tune_gives_the_same_events(old, models, tmp_path, call):
    settings = COMMON | CALLS[call]
    old_responses, old_events = old.call(programs.tune, models(), tmp_path / "old", settings)
    responses, events = programs.tune(models(), tmp_path / "new", settings)
    assert len(responses) == len(old_responses)
    assert programs.generate(tmp_path / "old", [{}]) == old.call(programs.generate, tmp_path / "old", [{}])

    kinds = {kind for kind, _ in old_events}
    assert kinds >= {"StepDone", "Metrics", "FreshSamples"} and ("ProposalUpdated" in kinds) == (call == "dpg")
    assert {kind for kind, _ in events} >= kinds
    # When a proposal is replaced depends on the numbers, which may change.
    new, old = ([event for event in each if event[0] in kinds - {"ProposalUpdated"}] for each in (events, old_events))
    for (kind, fields), (old_kind, old_fields) in zip(new, old, strict=True):
        assert (kind, fields["step"]) == (old_kind, old_fields["step"])
        assert_keeps_keys(fields, old_fields)
