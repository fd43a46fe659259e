"""Another team's pipeline, which borrows trimtab's components to train and normalise a reward model."""

from pathlib import Path

from kfp import components, dsl

IMAGE = "registry.example/trimtab:0.2.0"
FOLDER = Path(__file__).parent.parent / "components"
tokenize, train_reward, normalize = (
    components.load_component_from_file(str(FOLDER / name / "component.yaml"))
    for name in ("tokenize", "train_reward", "normalize")
)


@dsl.pipeline(name="reward-only")
def reward_only(config: str) -> str:
    """Returns the URI of the normalised reward. `config` is the text of a trimtab config."""

    def task(component, **inputs):
        inputs |= {"config": config, "execution": dsl.PIPELINE_JOB_ID_PLACEHOLDER}
        # KFP's driver fails on an input that is left out, so the stages that are not used give an empty URI.
        made = component(**dict.fromkeys(component.component_spec.inputs, "") | inputs)
        return made.set_container_image(IMAGE).set_caching_options(False).output

    tokens = task(tokenize)
    return task(normalize, tokenize=tokens, train_reward=task(train_reward, tokenize=tokens))
