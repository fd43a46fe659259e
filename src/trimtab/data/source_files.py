"""The files that hold a source's rows, ready to be read. A transform runs once in each stage."""

from collections.abc import Callable, Iterable, Iterator

from trimtab.config.sources import Source
from trimtab.data.formats.sheets import ANY_NAME
from trimtab.data.prepared import as_line, prepared_rows
from trimtab.data.records import Reader
from trimtab.data.rows import Row
from trimtab.data.sources import DataFile, Sources, pin_name
from trimtab.data.tables import read_rows
from trimtab.errors import InputError
from trimtab.store.hashing import digest

UNREADABLE = "being a trace whose assessment or messages cannot be read, or do not suit the chat template"


def files_of(role: str, source: Source, sources: Sources, reader: Reader) -> list[DataFile]:
    def prepared(file: DataFile, rows: Callable[[DataFile], Iterable[Row]]) -> DataFile:
        path = sources.scratch / f"prepared-{digest([pin_name(role, source), source.model_dump(), file.name])[:16]}"
        if not path.exists():
            with (draft := path.with_suffix(".draft")).open("w") as lines:
                lines.writelines(map(as_line, rows(file)))
            draft.rename(path)
        return DataFile(file.name, path, is_prepared=True)

    if source.traces:
        files = [prepared(sources.snapshot(role, source), lambda file: _checked(role, file, reader))]
    else:
        files = sources.data(str(source.path))
        if transform := sources.transform(source):
            files = [prepared(file, lambda file: transform(_data_rows(file, reader))) for file in files]
    return [file._replace(source=source) for file in files]


def _data_rows(file: DataFile, reader: Reader) -> Iterator[Row]:
    for row in read_rows([file], {*reader.known, ANY_NAME}):  # only the transform need know the columns
        row.left_out = reader.not_data(row)
        yield row


def _checked(role: str, file: DataFile, reader: Reader) -> Iterator[Row]:
    """Nobody can mend a trace, so one that cannot be read is counted, where a file's row would end the run."""
    assert file.path
    for row in prepared_rows(file.path):
        try:
            if not (row.left_out or row.unreadable):
                reader.try_reading(role, row)
            yield row
        except InputError:
            yield Row(row.where, {}, unreadable=UNREADABLE)
