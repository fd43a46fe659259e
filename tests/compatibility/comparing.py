"""Compare what the current code gives with what a release gave. The current code may add, but not remove."""

import hashlib


def files_in(folder):
    """Return the hash of each file below a folder."""
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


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
