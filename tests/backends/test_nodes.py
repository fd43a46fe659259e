"""What a compiled pipeline tells node 0."""

import json

from trimtab.runtime import pod_environment


def test_both_engines_hand_the_same_job_to_training_steps_alone(nightly):
    sets = ("platform.nodes=3", "platform.env={A: $(B)}")
    templates = {each["name"]: each for each in nightly("argo", *sets)[0]["spec"]["templates"]}
    ir, platform = nightly("kfp", *sets)

    def jobs(step):
        containers = templates[f"comp-{step}"], ir["deploymentSpec"]["executors"][f"exec-{step}"]
        env = [each for container in containers for each in container["container"]["env"]]
        return [each["value"] for each in env if each["name"] == pod_environment.NODE_JOB]

    argo, kfp = jobs("tune-policy")
    job = json.loads(argo.replace("$$", "$"))["spec"]  # as the kubelet passes it on
    assert argo == kfp and job["completions"] == 2 and not jobs("evaluate")
    assert {"name": "A", "value": "$$(B)"} in job["template"]["spec"]["containers"][0]["env"]
    fields = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-tune-policy"]["fieldPathAsEnv"]
    assert {each["name"]: each["fieldPath"] for each in fields}.items() >= pod_environment.POD_FIELDS.items()
