"""One small interface to files by URI, and its local form."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Protocol

from trimtab.errors import InputError, explaining_exhaustion
from trimtab.store.hashing import file_digest

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


class Storage(Protocol):
    """Every write is whole or absent."""

    def read(self, uri: str) -> bytes | None: ...

    def write(self, uri: str, content: bytes, *, only_if_new: bool = False) -> bool:
        """False if `only_if_new` and another writer came first."""

    def upload(self, path: Path, uri: str) -> None:
        """The local file is used up."""

    def fetch(self, uri: str, spare: Path) -> Path:
        """A local file to read. A remote one is downloaded to `spare`."""

    def copy(self, uri: str, path: Path) -> None:
        """Make a local copy, which later changes to the file do not reach."""

    def digest(self, uri: str) -> str: ...

    def files(self, folder: str) -> list[str]:
        """The URIs of all files below a folder, sorted."""

    def size(self, folder: str) -> int:
        """Return the bytes in all files below a folder."""

    def matching(self, pattern: str) -> list[str]:
        """The URIs of the files that a glob matches, sorted."""

    def delete(self, uri: str) -> None:
        """A file, or a folder with all below it."""


def storage_for(uri: str) -> Storage:
    return _s3() if uri.startswith("s3://") else LocalStorage()


@cache
def _s3() -> Storage:
    from trimtab.store.s3 import S3Storage

    return S3Storage()


class LocalStorage:
    def read(self, uri: str) -> bytes | None:
        return Path(uri).read_bytes() if Path(uri).is_file() else None

    def write(self, uri: str, content: bytes, *, only_if_new: bool = False) -> bool:
        return self._place(uri, lambda draft: draft.write_bytes(content), only_if_new)

    def upload(self, path: Path, uri: str) -> None:
        self._place(uri, lambda draft: shutil.move(path, draft), only_if_new=False)

    def fetch(self, uri: str, spare: Path) -> Path:
        return Path(uri)

    def copy(self, uri: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(uri, path)

    def digest(self, uri: str) -> str:
        return file_digest(Path(uri))

    def files(self, folder: str) -> list[str]:
        found = (path for path in Path(folder).rglob("*") if path.is_file())
        return sorted(str(path) for path in found if path.suffix != ".draft")

    def size(self, folder: str) -> int:
        total = 0
        for uri in self.files(folder):
            with suppress(FileNotFoundError):  # a run may delete it meanwhile
                total += Path(uri).stat().st_size
        return total

    def matching(self, pattern: str) -> list[str]:
        if Path(pattern).is_file():  # a plain name may hold brackets
            return [pattern]
        return sorted(str(path) for path in Path("/").glob(pattern.lstrip("/")) if path.is_file())

    def delete(self, uri: str) -> None:
        shutil.rmtree(uri, ignore_errors=True)
        Path(uri).unlink(missing_ok=True)

    def _place(self, uri: str, fill: Callable[[Path], object], only_if_new: bool) -> bool:
        draft = Path(uri).with_name(f".{uuid.uuid4().hex}.draft")
        with _explained(uri):
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                fill(draft)
                (os.link if only_if_new else os.replace)(draft, uri)
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
        return True


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        with explaining_exhaustion():
            yield
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise
        raise InputError(f"Cannot write {uri}: {error.strerror}. Set `store` to a writable folder.") from error
