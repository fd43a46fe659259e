"""Runs that cannot succeed. They run side by side, since they mostly wait."""

import json

import pytest

from tests.live.cluster import wait_for
from trimtab.backends.argo.submit import outcome_of
from trimtab.config.reading import read_config

ABSENT_IMAGE = "localhost/trimtab-absent:none"
WAIT = "45s"  # a busy node needs a while to come to the image
EVERY_IMAGE = "every-image"
AWKWARD = "{prompt} $(AWS_SECRET_ACCESS_KEY) $$ é"
BROKEN_FILE = "$(HOME) {{workflow.uid}}.jsonl"  # its name comes back in the failure's message


def tokenize_pod(**settings):
    return {"platform__stages": {"tokenize": settings}, "data__max_length": 50}  # a new key, so that it has to run


# What to set, the pod that fails, and the words that Argo and MLflow must have for it.
FAILURES = {
    "memory": (tokenize_pod(memory="64Mi"), "tokenize(0)", "OOMKilled", "ran out of memory"),
    "data": ({"data__prompts": BROKEN_FILE}, "start(0)", f"{BROKEN_FILE}, line 1", f"{BROKEN_FILE}, line 1"),
    "image": (tokenize_pod(image=ABSENT_IMAGE, pending_timeout=WAIT), "pull-tokenize-pod", "Image", ABSENT_IMAGE),
    "room": (
        tokenize_pod(memory="900Ti", pending_timeout=WAIT),
        "schedule-tokenize-pod",
        "Unschedulable",
        "be scheduled",
    ),
}


@pytest.fixture(scope="module")
def failing(request, first_runs, new_project):
    """Start the cases of all the tests that were selected."""
    selected = {item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")}
    settings, started = {EVERY_IMAGE: {"platform__image": ABSENT_IMAGE, "platform__pending_timeout": WAIT}}, {}
    settings |= {case: row[0] for case, row in FAILURES.items()}
    for case in selected & settings.keys():
        project = new_project()
        project.write(BROKEN_FILE, '{"prompt": \n')
        good = project.file.read_text()
        started[case] = project, project.set(**settings[case]).start(), good
    return started


def assert_nothing_is_left_in_the_way(project, workflow, good_config):
    project.file.write_text(good_config)
    assert project.submit("--wait").json["status"] == "FINISHED"
    wait_for(lambda: not workflow.pods("--field-selector=status.phase=Pending"), seconds=400)


@pytest.mark.parametrize("case", FAILURES)
def test_a_failure_is_named_and_not_retried(failing, case):
    (project, workflow, good_config), (_, pod, in_argo, in_mlflow) = failing[case], FAILURES[case]
    assert workflow.wait()["phase"] == "Failed"
    step = "start" if case == "data" else "tokenize"  # the plan reads the data before any stage does
    assert in_argo in workflow.nodes()[pod]["message"] and f"{step}(1)" not in workflow.nodes()
    assert workflow.output("verdict").startswith(f"Failed in {step}") and in_mlflow in workflow.output("verdict")
    run = project.run_of(workflow)
    assert run.info.status == "FAILED" and in_mlflow in run.data.tags["trimtab.reasons"]
    assert_nothing_is_left_in_the_way(project, workflow, good_config)


@pytest.mark.parametrize("case", [EVERY_IMAGE])
def test_when_no_step_can_start_argo_names_the_cause(failing, case):
    project, workflow, good_config = failing[case]
    assert workflow.wait()["phase"] == "Failed" and not workflow.attempts()
    outcome = outcome_of(read_config(project.file), project.namespace.get("workflow", workflow.name))
    assert outcome["status"] == "FAILED" and ABSENT_IMAGE in outcome["reasons"][0]
    assert_nothing_is_left_in_the_way(project, workflow, good_config)


def test_overrides_that_are_given_to_argo_itself_stay_text(first_runs):
    project, _ = first_runs
    overrides = json.dumps({"data.prompt_template": AWKWARD, "data.prompts": "s3://trimtab/data/absent.jsonl"})
    spec = {
        "workflowTemplateRef": {"name": project.config["name"]},
        "arguments": {"parameters": [{"name": "overrides", "value": overrides}]},
    }
    workflow = project.namespace.start(spec)
    assert workflow.outcome["verdict"] == "Failed in start"  # the missing data spares the stages
    assert project.run_of(workflow).data.params["data.prompt_template"] == AWKWARD
