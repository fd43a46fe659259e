"""Another team's pipeline, which borrows trimtab's components to train and normalise a reward model.

It needs `pip install kfp-kubernetes`, and the Secret of infra/base/secret.template.yaml.
"""

from pathlib import Path

from kfp import components, dsl, kubernetes

IMAGE, SECRET = "registry.example/trimtab:0.2.0", "trimtab"
# KFP's launcher reads AWS_* too, so trimtab also takes those under other names.
AWS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL")
OTHERS = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "HF_TOKEN")
VARIABLES = {key: f"TRIMTAB_{key}" for key in AWS} | {key: key for key in OTHERS}

FOLDER = Path(__file__).parent.parent / "components"
start, tokenize, train_reward, normalize, finish = (
    components.load_component_from_file(str(FOLDER / name / "component.yaml"))
    for name in ("start", "tokenize", "train_reward", "normalize", "finish")
)


@dsl.pipeline(name="reward-only")
def reward_only(config: str):
    """`config` is the text of a trimtab config. The normalised reward's URI is the output of `normalize`."""

    def task(component, **inputs):
        inputs |= {"config": config, "execution": dsl.PIPELINE_JOB_ID_PLACEHOLDER}
        # KFP's driver fails on an input that is left out, so the stages that are not used give an empty URI.
        made = component(**dict.fromkeys(component.component_spec.inputs, "") | inputs)
        made.set_container_image(IMAGE).set_caching_options(False)
        # With its workflow's name, a later run can close this one if it is terminated.
        kubernetes.use_field_path_as_env(made, "TRIMTAB_WORKFLOW", "metadata.labels['workflows.argoproj.io/workflow']")
        return kubernetes.use_secret_as_env(made, SECRET, VARIABLES, optional=True)

    with dsl.ExitHandler(task(finish)):
        opened = task(start, until="normalize")  # or `finish` would take the later stages for failed
        tokens = task(tokenize).after(opened).output
        task(normalize, tokenize=tokens, train_reward=task(train_reward, tokenize=tokens).output)
