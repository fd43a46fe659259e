from kfp import dsl

from components import stage


@dsl.container_component
def evaluate(
    config: str,
    execution: str,
    uri: dsl.OutputPath(str),
    tokenize: str = "",
    normalize: str = "",
    tune_policy: str = "",
):
    """Compare the tuned policy with the base model on held-out prompts."""
    return stage("evaluate", config, execution, uri, tokenize=tokenize, normalize=normalize, tune_policy=tune_policy)
