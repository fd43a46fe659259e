"""One registered model in MLflow: its versions, their verdicts, and the `champion` alias."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from trimtab.errors import InputError
from trimtab.tracking.run import Run
from trimtab.tracking.server import connect, explained, has_code, long_transfer
from trimtab.versions import from_json, to_json

CHAMPION = "champion"
MODEL = "model"  # the folder among the run's artifacts
POLICY = "data/policy"  # the policy's folder inside that

_DIGEST, _PREVIOUS, _VERDICT = "trimtab.policy_digest", "trimtab.previous_champion", "trimtab.verdict."
_ROLLED_BACK = "trimtab.rolled_back_to"
_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


class Version(NamedTuple):
    number: str
    run_id: str
    tags: dict[str, str]

    @property
    def digest(self) -> str:
        return self.tags[_DIGEST]

    @property
    def was_rolled_back(self) -> bool:
        return _ROLLED_BACK in self.tags

    def verdict(self, gate: str) -> dict[str, Any] | None:
        stored = self.tags.get(_VERDICT + gate[:16])
        return from_json(stored.encode(), f"The verdict on version {self.number}") if stored else None


class Registry:
    def __init__(self, uri: str, name: str) -> None:
        self.uri, self.name = uri, name
        with explained(uri):
            self.client = connect(uri)

    @classmethod
    def of(cls, source: str, uri: str) -> tuple[Self, str]:
        """The registry and the reference that a `models:/` URI names."""
        if not (match := re.fullmatch(r"models:/([^/@]+)(@[\w-]+|/\d+)", source)):
            raise InputError(f"{source}: write it as models:/NAME@champion or models:/NAME/VERSION.")
        return cls(uri, match[1]), match[2]

    def resolve(self, reference: str) -> Version:
        if version := self._get(reference):
            return version
        raise InputError(
            f"models:/{self.name}{reference} is not in the registry. "
            "Check the name, and that the tracking URI is the one that it was promoted in."
        )

    def champion(self) -> Version | None:
        return self._get(f"@{CHAMPION}")

    def holding(self, digest: str) -> Version | None:
        """The first version with these weights."""
        with explained(self.uri):
            found = self.client.search_model_versions(f"name = '{self.name}' AND tags.`{_DIGEST}` = '{digest}'")
        return self._get(f"/{min(int(version.version) for version in found)}") if found else None

    def register(self, model: Path, run: Run, digest: str, tags: Mapping[str, str]) -> Version:
        with explained(self.uri):
            run.require_shared_artifacts(same_disk_will_do=True)
            try:
                self.client.create_registered_model(self.name)
            except Exception as error:
                if not has_code(error, "RESOURCE_ALREADY_EXISTS"):
                    raise
            with long_transfer():
                self.client.log_artifacts(run.id, str(model), MODEL)
            source = f"{run.info.artifact_uri}/{MODEL}"
            new = self.client.create_model_version(self.name, source, run.id, {**tags, _DIGEST: digest})
            first = self.holding(digest)
            assert first
            if first.number != str(new.version):  # a racing run registered it too
                self.client.delete_model_version(self.name, new.version)
        return first

    def download(self, number: str, destination: Path) -> Path:
        """The policy's folder."""
        destination.mkdir(parents=True, exist_ok=True)
        run_id = self.resolve(f"/{number}").run_id
        with explained(self.uri), long_transfer():
            return Path(self.client.download_artifacts(run_id, f"{MODEL}/{POLICY}", str(destination)))

    def record_verdict(self, version: Version, gate: str, verdict: dict[str, Any]) -> None:
        self._tag(version, _VERDICT + gate[:16], to_json(verdict).decode())

    def set_champion(self, version: Version, previous: Version | None) -> None:
        self._tag(version, _PREVIOUS, previous.number if previous else "none")
        self._move_alias(version)

    def roll_back(self) -> tuple[Version, Version]:
        """Give the alias back to the champion's predecessor. Returns the two, in that order."""
        champion = self.resolve(f"@{CHAMPION}")
        if not champion.tags.get(_PREVIOUS, "").isdigit():
            raise InputError(
                f"Version {champion.number} of {self.name} replaced no champion, so there is none to restore."
            )
        previous = self.resolve(f"/{champion.tags[_PREVIOUS]}")
        # First, so that the next scheduled run cannot promote the same model again.
        self._tag(champion, _ROLLED_BACK, previous.number)
        for gate in (tag.removeprefix(_VERDICT) for tag in champion.tags if tag.startswith(_VERDICT)):
            reasons = [f"It was rolled back to version {previous.number}."]
            self.record_verdict(champion, gate, {"promoted": False, "reasons": reasons, "figures": {}})
        self._move_alias(previous)
        return champion, previous

    def _move_alias(self, version: Version) -> None:
        with explained(self.uri):
            self.client.set_registered_model_alias(self.name, CHAMPION, version.number)

    def _tag(self, version: Version, name: str, value: str) -> None:
        with explained(self.uri):
            self.client.set_model_version_tag(self.name, version.number, name, value)

    def _get(self, reference: str) -> Version | None:
        get = self.client.get_model_version_by_alias if reference[0] == "@" else self.client.get_model_version
        with explained(self.uri):
            try:
                found = get(self.name, reference[1:])
            except Exception as error:
                if has_code(error, *_ABSENT):
                    return None
                raise
        if _DIGEST not in found.tags:
            raise InputError(f"models:/{self.name}{reference} was not registered by trimtab. Use another name.")
        return Version(str(found.version), found.run_id, dict(found.tags))


def registered_tags(uri: str) -> list[dict[str, str]]:
    """The tags of every version of every model."""
    with explained(uri):
        client = connect(uri)
        pages = [client.search_model_versions()]
        while pages[-1].token:
            pages.append(client.search_model_versions(page_token=pages[-1].token))
    return [dict(version.tags) for page in pages for version in page]
