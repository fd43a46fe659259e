from kfp import dsl

from components import stage


@dsl.container_component
def train_reward(config: str, execution: str, uri: dsl.OutputPath(str), tokenize: str = ""):
    """Fit a scalar reward model to the comparisons."""
    return stage("train-reward", config, execution, uri, tokenize=tokenize)
