from kfp import dsl

from components import stage


@dsl.container_component
def tokenize(config: str, execution: str, uri: dsl.OutputPath(str), label: str = ""):
    """Read, check, split and tokenise the data into Parquet."""
    return stage("tokenize", config, execution, uri, label=label)
