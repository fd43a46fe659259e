"""Notice a change to local files that are read where they lie, even one that is undone again."""

from collections.abc import Callable, Iterable
from pathlib import Path

from trimtab.errors import InputError


class Watch:
    def __init__(self, listing: Callable[[], Iterable[str]]) -> None:
        self.listing = listing
        self.stamps = self._stamps()

    def require_unchanged(self) -> None:
        if changed := self.stamps.items() ^ self._stamps().items():
            raise InputError(
                f"{min(path for path, _ in changed)} was changed while the run was using it, so the work since then "
                "is not stored. Run again, and leave it alone until the run ends."
            )

    def _stamps(self) -> dict[str, tuple[int, ...]]:
        return {path: _stamp(path) for path in self.listing()}


def _stamp(path: str) -> tuple[int, ...]:
    """A program can set a file's mtime back, as `cp -p` does, but not its ctime."""
    try:
        status = Path(path).stat()
    except FileNotFoundError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
