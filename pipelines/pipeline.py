"""The one graph. `make pipeline` compiles it, and each component, to the YAML files that are committed."""

from pathlib import Path

from kfp import compiler, dsl

from components.cache_rewards.component import cache_rewards
from components.evaluate.component import evaluate
from components.finish.component import finish
from components.label.component import label
from components.normalize.component import normalize
from components.promote.component import promote
from components.start.component import start
from components.tokenize.component import tokenize
from components.train_reward.component import train_reward
from components.tune_policy.component import tune_policy

COMPONENTS = (start, label, tokenize, train_reward, normalize, cache_rewards, tune_policy, evaluate, promote, finish)


def task(component, config, **inputs):
    made = component(config=config, execution=dsl.PIPELINE_JOB_ID_PLACEHOLDER, **inputs)
    return made.set_caching_options(False)  # KFP's cache cannot see new data behind an old URI


# A pipeline of its own, since KFP's local runner can branch on an input but not on a container's output.
@dsl.pipeline
def stages(config: str, pending: bool):
    with dsl.If(pending == True, name="something is new"):  # noqa: E712
        tokens = task(tokenize, config, label=task(label, config).output).output
        scorer = task(train_reward, config, tokenize=tokens).output
        reward = task(normalize, config, tokenize=tokens, train_reward=scorer).output
        both = {"tokenize": tokens, "normalize": reward}
        policy = task(tune_policy, config, **both, cache_rewards=task(cache_rewards, config, **both).output).output
        results = task(evaluate, config, **both, tune_policy=policy).output
        task(promote, config, **both, train_reward=scorer, tune_policy=policy, evaluate=results)


@dsl.pipeline(name="trimtab")
def pipeline(config: str, overrides: str = "", until: str = ""):
    """Tune a language model to a reward."""
    with dsl.ExitHandler(task(finish, config), name="run"):
        pending = task(start, config, overrides=overrides, until=until).output
        stages(config=config, pending=pending).set_caching_options(False)


def compile_all(root: Path) -> list[Path]:
    targets = {Path("src/trimtab/orchestration/pipeline.yaml"): pipeline}
    targets |= {Path("components", each.name.replace("-", "_"), "component.yaml"): each for each in COMPONENTS}
    for path, source in targets.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        compiler.Compiler().compile(source, str(root / path))
    return list(targets)


if __name__ == "__main__":
    compile_all(Path(__file__).parent.parent)
