"""The release's version, and that of stored records, by which a later release can recognise and migrate them."""

import json
from typing import Any

from trimtab.errors import InputError

__version__ = "0.2.0"
FORMAT = 1


def to_json(record: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **record}, indent=1).encode()


def from_json(stored: bytes, where: object) -> dict[str, Any]:
    try:
        record = json.loads(stored)
        version = record.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{where} is damaged. Delete it and run again to rebuild it.") from error
    if version != FORMAT:
        raise InputError(f"{where} has format {version}, and this trimtab reads {FORMAT}. Upgrade trimtab.")
    return record
