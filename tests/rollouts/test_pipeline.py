import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.project import trimtab
from tests.rollouts.tasks import with_doors
from trimtab.runtime.mirror import history_of

pytestmark = pytest.mark.slow


@pytest.mark.charts
def test_an_agent_learns_two_dependent_calls_and_is_promoted(project, mlflow_server):
    suite = {"prompts": "suite.jsonl", "scorer": {"function": "looks.py:looks"}}
    project.write("suite.jsonl", [{"prompt": f"the room {n}", "colour": "red"} for n in range(8)])
    project.write("looks.py", "def looks(completions, **_):\n    return [len(turns) > 1 for turns in completions]")
    with_doors(project, policy__steps=60, policy__learning_rate=0.003)
    project.set(evaluate={"samples": 96, "suites": {"looks": suite}}, promote={"samples": 64})
    result = project.set(tracking_uri=mlflow_server.url).run()
    stages = result["stages"]
    metrics = stages["evaluate"]["metrics"]
    _, checks = history_of(stages["tune-policy"]["uri"]).curve("check/reward_raw")
    assert metrics["reward_raw"] >= max(checks[0], 1 / 3) + 0.3
    assert stages["promote"]["metrics"]["promoted"], result["reasons"]
    assert (metrics["turns"], metrics["tool_calls"]) == pytest.approx((2, 2), abs=0.2)
    assert metrics["tool_errors"] < 0.2 and metrics["tool_calls_base"] < 0.2 and metrics["suite/looks"] > 0.8

    rows = list(map(json.loads, Path(stages["evaluate"]["uri"], "samples.jsonl").read_text().splitlines()))
    assert ["user", "assistant", "tool", "assistant", "tool"] in [[m["role"] for m in r["messages"]] for r in rows]
    assert "<code>enter({&#39;door&#39;" in Path(result["report"]).read_text()
    experiment = project.mlflow.get_experiment_by_name(project.config["name"]).experiment_id
    traces = project.mlflow.search_traces(locations=[experiment])
    assert len(traces) == 8
    assert ["conversation", "model", "look", "model", "enter"] in [[s.name for s in t.data.spans] for t in traces]

    flags = ("--environment", project.file, "--temperature", 0)
    [row, *_] = trimtab("generate", stages["tune-policy"]["uri"], project.folder / "suite.jsonl", *flags).lines
    assert row["ended"] == "done" and row["messages"][2]["content"] == "red"

    project.write("doors.py", (project.folder / "doors.py").read_text() + "\n")
    assert project.rerun("--until", "normalize") == ["normalize"]


@pytest.mark.parametrize("method", ["ppo", "rloo"])
def test_other_methods_train_an_agent(project, method):
    stages = with_doors(project, policy__method=method, monitor__checks=0).stages()
    assert min(history_of(stages["tune-policy"]["uri"]).curve("tool_calls")[1]) > 1
    before, after = (load_file(Path(stages[stage]["uri"], "model.safetensors")) for stage in ("sft", "tune-policy"))
    assert any(not after[name].equal(before[name]) for name in before)


def test_validate_shows_the_tools_and_calls_none(project):
    with_doors(project)
    acting = "\n    def __init__(self):\n        raise SystemExit\n"
    project.write("doors.py", (project.folder / "doors.py").read_text() + acting)
    assert [tool["function"]["name"] for tool in project("validate", "--json").json["tools"]] == ["enter", "look"]


def test_what_cannot_work_is_refused_before_training(project, models):
    with_doors(project, data__demonstrations=None, sft={})
    project("run", "--set", f"model={models('llama', 'chat')}").refused("has no tools", "data.chat_template")
    project.write("doors.py", (project.folder / "doors.py").read_text().replace("get_reward", "_reward"))
    project("run").refused("nothing to learn from", "get_reward")
    assert not (project.folder / "trimtab-store/normalize").exists()


def test_two_processes_train_the_agent_that_one_does(project):
    with_doors(project, monitor__checks=0, policy__optimizer="sgd", policy__learning_rate=0.1)
    one = project.stages("--until", "tune-policy")["tune-policy"]
    two = project.stages("--until", "tune-policy", "--force", "tune-policy", "--processes", 2)["tune-policy"]
    assert not two["cached"]
    for name in ("reward", "tool_calls"):
        assert history_of(two["uri"]).curve(name) == history_of(one["uri"]).curve(name)
    weights = (load_file(Path(each["uri"], "model.safetensors")) for each in (one, two))
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)
