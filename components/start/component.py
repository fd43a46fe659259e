from kfp import dsl

from components import step


@dsl.container_component
def start(config: str, execution: str, pending: dsl.OutputPath(bool), overrides: str = "", until: str = ""):
    """Pin the inputs, open the MLflow run, and say whether a stage has work to do."""
    return step(["start"], config, execution, "--pending", pending, "--overrides", overrides, "--until", until)
