"""Compare what the current code gives with what a release gave. The current code may add, but not change or remove."""

from pathlib import Path

from safetensors import deserialize

WEIGHT_FILES = ("model.safetensors", "heads.safetensors")


def tensors_in(folder):
    """Return the type, shape and bytes of each tensor in a model's folder."""
    paths = [path for name in WEIGHT_FILES if (path := Path(folder) / name).exists()]
    found = {(path.name, name): tensor for path in paths for name, tensor in deserialize(path.read_bytes())}
    assert found, f"{folder} holds no weights"
    return found


def assert_same_weights(folder, old_folder):
    tensors, old_tensors = tensors_in(folder), tensors_in(old_folder)
    assert [name for name in sorted(tensors | old_tensors) if tensors.get(name) != old_tensors.get(name)] == []


def assert_same_metrics(stage, old_stage):
    wanted = {name: value for name, value in old_stage["metrics"].items() if not name.endswith("seconds")}
    assert {name: stage["metrics"].get(name) for name in wanted} == wanted


def assert_keeps_keys(result, old_result):
    assert keys_of(old_result) - keys_of(result) == set()


def keys_of(value, path=""):
    """Return the path and type of everything in a JSON value."""
    inner = []
    if isinstance(value, dict):
        inner = [keys_of(each, f"{path}.{key}") for key, each in value.items()]
    elif isinstance(value, list):
        inner = [keys_of(each, f"{path}[]") for each in value]
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}.union(*inner)
