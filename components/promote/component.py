from kfp import dsl

from components import stage


@dsl.container_component
def promote(
    config: str,
    execution: str,
    uri: dsl.OutputPath(str),
    tokenize: str = "",
    train_reward: str = "",
    normalize: str = "",
    tune_policy: str = "",
    evaluate: str = "",
):
    """Register the policy, and make it the champion if it passes the gate."""
    return stage(
        "promote",
        config,
        execution,
        uri,
        tokenize=tokenize,
        train_reward=train_reward,
        normalize=normalize,
        tune_policy=tune_policy,
        evaluate=evaluate,
    )
