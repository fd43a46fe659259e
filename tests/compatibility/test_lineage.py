"""The gate uses no conversation that a release's champion was tuned on, whatever form it recorded them in."""

import json
import random
from pathlib import Path

import pytest

from tests.gate.mixes import in_table, mix, named
from trimtab.data.codec import Codec

SPY = """
import json

def score(prompts, responses):
    with open(__file__ + ".calls", "a") as calls:
        print(json.dumps(prompts), file=calls)
    return [len(text) for text in responses]
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_mix_leaks_from_a_stored_champion(project, models, release, old, seed):
    if "chat" in release.lacks:
        pytest.skip(f"{release.commit} had only one role")
    rng, model = random.Random(seed), models("llama", "chat", max_position_embeddings=256)
    project.set(model=str(model), generation__max_new_tokens=2, promote={"samples": 64, "max_samples": 64})

    def briefly(method):
        project.set(policy=({"steps": 1} if method == "rloo" else {"epochs": 0.05}) | {"method": method})
        return project.set(sft={"epochs": 0.05} if "demonstrations" in project.config["data"] else {})

    method = mix(rng, project, can_validate=False)
    stages, codec = old.trimtab("run", briefly(method).file, "--json").json["stages"], Codec.load(model)
    tuned_on = "prompts" if method == "rloo" else "train"
    trained = in_table(Path(stages["tokenize"]["uri"]) / f"{tuned_on}.parquet", codec)
    project.mlflow.set_registered_model_alias(project.config["name"], "champion", "1")

    briefly(mix(rng, project)).set(evaluate__judge={"function": f"{project.write('spy.py', SPY)}:score"})
    project.set(data__validation_share=0.7).run("--until", "evaluate")
    (calls := project.folder / "spy.py.calls").unlink()
    assert project.stages()["promote"]["metrics"]["champion_version"] == 1
    gated = named([json.loads(line) for line in calls.read_text().splitlines()])
    assert len(trained) > 40 and len(gated) > 5 and not gated & trained
