"""The pipeline's container components. Each is one command line of `trimtab step`."""

from kfp import dsl

from trimtab import __version__

IMAGE = f"trimtab:{__version__}"  # `trimtab compile` puts platform.image in its place


def step(words, config, execution, *arguments):
    return dsl.ContainerSpec(
        image=IMAGE,
        command=["trimtab", "step", *words],
        args=["--config", config, "--execution", execution, *arguments],
    )


def stage(name, config, execution, uri, **upstream):
    pairs = [word for stage, value in upstream.items() for word in (stage.replace("_", "-"), value)]
    return step(["stage", name], config, execution, "--uri", uri, *pairs)
