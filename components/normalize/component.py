from kfp import dsl

from components import stage


@dsl.container_component
def normalize(config: str, execution: str, uri: dsl.OutputPath(str), tokenize: str = "", train_reward: str = ""):
    """Fit the reward's gain and bias on the base model's samples."""
    return stage("normalize", config, execution, uri, tokenize=tokenize, train_reward=train_reward)
