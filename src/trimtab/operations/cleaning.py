"""Find the artifacts and checkpoints that nothing needs any more."""

import time
from collections.abc import Iterable, Iterator

from trimtab.config.schema import Config
from trimtab.runtime.execution import Execution, Record
from trimtab.stages.catalog import STAGES
from trimtab.stages.origin import ORIGIN
from trimtab.store.artifacts import Artifact, Store
from trimtab.tracking.registry import registered_tags


def garbage(config: Config, days: float) -> list[str]:
    """Folders that no running job, no run of the last `days` and no registered model uses."""
    store = Store(config.store)
    # Listed first, so that whatever a run stores in the meantime is not in the list.
    stored = {_entry(store, uri) for name in (*STAGES, "checkpoints") for uri in _files(store, name)}
    needed = set(_behind(uri for tags in registered_tags(config.tracking_uri) for uri in tags.values()))
    for name in {uri.split("/")[-2] for uri in _files(store, "runs")}:
        execution = Execution(config, name)
        if not execution.read("begun"):
            continue
        ended = execution.read("outcome").get("ended") or (execution.was_killed() and execution.begun["time"])
        if not ended or time.time() - ended < days * 86400:
            plan = execution.read("plan")
            needed |= set(plan.get("keys", {}).values())
            needed |= set(_behind(_pinned(plan)))
    return sorted(folder for folder in stored if folder.rpartition("/")[2] not in needed)


def delete(config: Config, folders: Iterable[str]) -> None:
    storage = Store(config.store).storage
    for folder in folders:
        storage.delete(f"{folder}/manifest.json")  # first, so that the artifact is whole or absent
        storage.delete(folder)


def _files(store: Store, name: str) -> list[str]:
    return store.storage.files(f"{store.root}/{name}")


def _entry(store: Store, uri: str) -> str:
    """STORE/STAGE/KEY."""
    return "/".join([store.root, *uri.removeprefix(f"{store.root}/").split("/")[:2]])


def _behind(texts: Iterable[str]) -> Iterator[str]:
    """The keys of the artifacts that these name, and of all that those were made from."""
    waiting, seen = set(texts), set()
    while waiting:
        seen.add(uri := waiting.pop())
        if len(parts := uri.rstrip("/").split("/")) > 3 and parts[-3] in STAGES:
            yield parts[-2]
            if artifact := Artifact.at(uri):
                waiting |= {
                    *artifact.manifest.inputs.values(),
                    *_pinned(artifact.read(ORIGIN).get("scorers", {})),
                } - seen


def _pinned(record: Record) -> list[str]:
    return [pin.partition(" ")[2] for pin in record.get("pins", {})]
