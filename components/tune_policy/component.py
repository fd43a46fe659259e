from kfp import dsl

from components import stage


@dsl.container_component
def tune_policy(
    config: str,
    execution: str,
    uri: dsl.OutputPath(str),
    tokenize: str = "",
    normalize: str = "",
    cache_rewards: str = "",
):
    """Tune the policy by the config's method."""
    return stage(
        "tune-policy", config, execution, uri, tokenize=tokenize, normalize=normalize, cache_rewards=cache_rewards
    )
