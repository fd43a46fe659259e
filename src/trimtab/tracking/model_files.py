"""Check a registered policy's files against their hashes."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.store.artifacts import OWN_MANIFEST, Artifact, Manifest
from trimtab.store.hashing import file_digest
from trimtab.versions import to_json


def write_manifest(folder: Path, original: Manifest) -> str:
    """Give a copy of an artifact a manifest of the files that it has now, and return their digest."""
    manifest = replace(original, files=_hashes(folder))
    (folder / OWN_MANIFEST).write_bytes(to_json(asdict(manifest)))
    return Artifact(str(folder), manifest).digest


def damage_in(folder: Path, digest: str | None = None) -> str | None:
    """Say how the files differ from the folder's manifest, or from their digest.

    Release 0.1.0 registered no manifest from a store on S3. The digest still shows any damage, though not where.
    """
    try:
        recorded = Artifact.at(str(folder))
    except InputError:
        return f"{OWN_MANIFEST} cannot be read"
    found = _hashes(folder)
    for name, entry in recorded.manifest.files.items() if recorded else ():
        if name not in found:
            return f"{name} is missing"
        if found[name] != entry:
            return f"{name} is not the file that was registered"
    if digest and Artifact(str(folder), Manifest("", "", files=found)).digest != digest:
        return "its files are not those that were registered"
    return None


def _hashes(folder: Path) -> dict[str, dict[str, Any]]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != OWN_MANIFEST)
    return {
        path.relative_to(folder).as_posix(): {"size": path.stat().st_size, "sha256": file_digest(path)}
        for path in paths
    }
