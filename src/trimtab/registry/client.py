"""One registered model in MLflow: its versions, their files, and the `champion` alias."""

import re
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from trimtab.errors import InputError
from trimtab.registry.versions import (
    CHANGE,
    DIGEST,
    EXPIRED,
    FILES_DIGEST,
    PREVIOUS,
    ROLLED_BACK,
    VERDICT,
    Change,
    Verdict,
    Version,
)
from trimtab.store.artifacts import OWN_MANIFEST, Artifact, Manifest
from trimtab.store.hashing import file_digest
from trimtab.tracking.run import Run
from trimtab.tracking.server import (
    artifacts_at,
    connect,
    delete_artifacts,
    explained,
    has_code,
    is_absent,
    long_transfer,
)
from trimtab.versions import from_json, to_json

CHAMPION = "champion"
MODEL = "model"  # the folder among the run's artifacts
POLICY = "data/policy"  # the policy's folder inside that

_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


class Registry:
    def __init__(self, uri: str, name: str) -> None:
        self.uri, self.name = uri, name

    @classmethod
    def of(cls, source: str, uri: str) -> tuple[Self, str]:
        """Return the registry and the reference that a `models:/` URI names."""
        if not (match := re.fullmatch(r"models:/([^/@]+)(@[\w-]+|/\d+)", source)):
            raise InputError(f"{source}: write it as models:/NAME@champion or models:/NAME/VERSION.")
        return cls(uri, match[1]), match[2]

    @cached_property
    def client(self) -> Any:
        with explained(self.uri):
            return connect(self.uri)

    def resolve(self, reference: str) -> Version:
        if version := self._get(reference):
            return version
        raise InputError(
            f"models:/{self.name}{reference} is not in the registry. "
            "Check the name, and that the tracking URI is the one that it was promoted in."
        )

    def version(self, number: int) -> Version:
        return self.resolve(f"/{number}")

    def champion(self) -> Version | None:
        return self._get(f"@{CHAMPION}")

    def versions(self) -> list[Version]:
        """Return those that trimtab registered, oldest first."""
        return [version for version in search_versions(self.uri, f"name = '{self.name}'") if DIGEST in version.tags]

    def holding(self, digest: str) -> Version | None:
        """Return the first version with these weights. One that has expired counts only if there is no other."""
        found = search_versions(self.uri, f"name = '{self.name}' AND tags.`{DIGEST}` = '{digest}'")
        return next((version for version in found if not version.is_expired), found[-1] if found else None)

    def aliased(self) -> set[int]:
        """Return the versions that hold any alias."""
        model = self._found(lambda: self.client.get_registered_model(self.name))
        return {int(number) for number in model.aliases.values()} if model else set()

    def created(self) -> int | None:
        """Return when the model was first registered, which tells it from a namesake on another server."""
        model = self._found(lambda: self.client.get_registered_model(self.name))
        return model.creation_timestamp if model else None

    def register(self, model: Path, run: Run, digest: str, tags: Mapping[str, str]) -> Version:
        with explained(self.uri):
            run.require_shared_artifacts(same_disk_will_do=True)
            try:
                self.client.create_registered_model(self.name)
            except Exception as error:
                if not has_code(error, "RESOURCE_ALREADY_EXISTS"):
                    raise
            source = f"{run.info.artifact_uri}/{MODEL}"
            with long_transfer():
                self.client.log_artifacts(run.id, str(model), MODEL)
            new = self.client.create_model_version(self.name, source, run.id, {**tags, DIGEST: digest})
            first = self.holding(digest)
            assert first
            if first.number != int(new.version):  # a racing run registered it too
                self.client.delete_model_version(self.name, new.version)
                if first.source != source:
                    delete_artifacts(source, self.uri)
        return first

    def download(self, number: int | str, destination: Path) -> Path:
        """Return the policy's folder, with each file checked against its hash."""
        version = self.version(int(number))
        if version.is_expired:
            raise InputError(f"{version.uri} has expired, so `retention` deleted its files. Use another version.")
        destination.mkdir(parents=True, exist_ok=True)
        with explained(self.uri), long_transfer():
            files = artifacts_at(version.source, self.uri)
            if not files.list_artifacts(POLICY) or "MLmodel" not in [entry.path for entry in files.list_artifacts()]:
                raise _damaged(version, "its files are missing")
            folder = Path(files.download_artifacts(POLICY, str(destination)))
        if damage := damage_in(folder, version.tags.get(FILES_DIGEST, version.digest)):
            raise _damaged(version, damage)
        return folder

    def read(self, version: Version, name: str) -> dict[str, Any]:
        """Return one JSON file of the policy, or nothing if it has none of that name."""
        with explained(self.uri), long_transfer(), tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
            files, path = artifacts_at(version.source, self.uri), f"{POLICY}/{name}"
            if not (listed := [entry.path for entry in files.list_artifacts(POLICY)]):
                raise _damaged(version, "its files are missing")
            stored = Path(files.download_artifacts(path, scratch)).read_bytes() if path in listed else None
        return from_json(stored, f"{name} of {version.uri}") if stored else {}

    def verify(self, version: Version) -> None:
        """Fail unless the version's files are all there, and unchanged."""
        with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
            self.download(version.number, Path(scratch))

    def size(self, version: Version) -> int:
        """Return the bytes in the version's policy."""
        with explained(self.uri):
            return sum(entry.file_size or 0 for entry in artifacts_at(version.source, self.uri).list_artifacts(POLICY))

    def mark_expired(self, version: Version) -> None:
        """From now on nothing can use the version, so its files may be deleted. Its record stays, as history."""
        self.tag(version.number, {EXPIRED: time.strftime("%Y-%m-%d", time.gmtime())})

    def unmark_expired(self, version: Version) -> None:
        with explained(self.uri):
            self.client.delete_model_version_tag(self.name, str(version.number), EXPIRED)

    def record_verdict(self, version: Version, verdict: Verdict) -> None:
        record = {name: value for name, value in asdict(verdict).items() if name != "name"}
        self.tag(version.number, {VERDICT + verdict.name: to_json(record).decode()})

    def apply(self, change: Change) -> None:
        """Record the change, and move the alias. Only `ChampionLog` may, since MLflow cannot move it conditionally."""
        record = {f"{CHANGE}{change.time:.3f}": to_json(asdict(change)).decode()}
        if change.kind == "rolled back":
            self.tag(change.previous, record | {ROLLED_BACK: str(change.champion or "none")})
        else:
            record[PREVIOUS] = str(change.previous or "none")
        with explained(self.uri):
            if change.champion:
                self.tag(change.champion, record)
                self.client.set_registered_model_alias(self.name, CHAMPION, str(change.champion))
            else:
                self.client.delete_registered_model_alias(self.name, CHAMPION)

    def tag(self, number: int, tags: Mapping[str, str]) -> None:
        with explained(self.uri):
            for name, value in tags.items():
                self.client.set_model_version_tag(self.name, str(number), name, value)

    def _get(self, reference: str) -> Version | None:
        method = "get_model_version_by_alias" if reference[0] == "@" else "get_model_version"
        if not (found := self._found(lambda: getattr(self.client, method)(self.name, reference[1:]))):
            return None
        if DIGEST not in found.tags:
            raise InputError(f"models:/{self.name}{reference} was not registered by trimtab. Use another name.")
        return _as_version(found)

    def _found(self, get: Callable[[], Any]) -> Any:
        """Return what MLflow finds, or None. Looking creates no database."""
        if is_absent(self.uri):
            return None
        with explained(self.uri):
            try:
                return get()
            except Exception as error:
                if has_code(error, *_ABSENT):
                    return None
                # With basic auth, MLflow also denies access to a model that does not exist.
                if has_code(error, "PERMISSION_DENIED") and not self._is_listed():
                    return None
                raise

    def _is_listed(self) -> bool:
        return bool(self.client.search_registered_models(f"name = '{self.name}'"))


def search_versions(uri: str, condition: str = "") -> list[Version]:
    """Return the versions that meet an MLflow filter, of any model and whoever registered them."""
    if is_absent(uri):
        return []
    with explained(uri):
        client = connect(uri)
        pages = [client.search_model_versions(condition)]
        while pages[-1].token:
            pages.append(client.search_model_versions(condition, page_token=pages[-1].token))
    return sorted((_as_version(found) for page in pages for found in page), key=lambda version: version.number)


def _as_version(found: Any) -> Version:
    created = found.creation_timestamp / 1000
    return Version(found.name, int(found.version), found.run_id, found.source, created, dict(found.tags))


def _damaged(version: Version, damage: str) -> InputError:
    return InputError(
        f"{version.uri} is damaged: {damage}. Restore {version.source} from a backup. Or stop using it: if it is the "
        "champion, run `trimtab rollback`; then delete the version in MLflow, so that its config can register it anew."
    )


def write_manifest(folder: Path, original: Manifest) -> str:
    """Give a copy of an artifact a manifest of the files that it has now, and return their digest."""
    manifest = replace(original, files=_hashes(folder))
    (folder / OWN_MANIFEST).write_bytes(to_json(asdict(manifest)))
    return Artifact(str(folder), manifest).digest


def damage_in(folder: Path, digest: str | None = None) -> str | None:
    """Say how the files differ from the folder's manifest, or from their digest.

    The earliest versions from a store on S3 have no manifest. The digest still shows any damage, though not where.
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
