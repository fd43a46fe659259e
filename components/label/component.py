from kfp import dsl

from components import stage


@dsl.container_component
def label(config: str, execution: str, uri: dsl.OutputPath(str)):
    """Make model-labelled comparisons: sample the base model, and let a scorer pick the best of k."""
    return stage("label", config, execution, uri)
