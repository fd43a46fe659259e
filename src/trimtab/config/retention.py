"""The `retention` section. No stage reads it, so it is in no key."""

from pydantic import Field

from trimtab.config.section import Section


class Retention(Section):
    champions: int = Field(3, ge=0, description="Earlier champions to keep for `rollback`, beside the current one.")
    days: float = Field(7, ge=0, description="Runs, and versions that did not become champion, are kept this long.")
