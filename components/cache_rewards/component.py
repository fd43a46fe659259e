from kfp import dsl

from components import stage


@dsl.container_component
def cache_rewards(config: str, execution: str, uri: dsl.OutputPath(str), tokenize: str = "", normalize: str = ""):
    """Store per-token rewards for the corpus."""
    return stage("cache-rewards", config, execution, uri, tokenize=tokenize, normalize=normalize)
