"""The executions that a store remembers."""

from trimtab.config.schema import Config
from trimtab.runtime.execution import Execution
from trimtab.store.artifacts import Store


def executions(config: Config) -> list[Execution]:
    """Return those of every config that uses this one's store, newest first."""
    store = Store(config.store)
    names = [uri.split("/")[-2] for uri in store.storage.files(f"{store.root}/runs") if uri.endswith("/begun.json")]
    found = [Execution(config, name) for name in names]
    for execution in found:
        execution.begun = execution.read("begun")  # left to itself, it would begin a run anew that was just deleted
    return sorted((each for each in found if each.begun), key=lambda each: -each.begun["time"])
