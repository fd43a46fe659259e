"""trimtab tunes a language model to a reward. The public Python API is named in docs/python.md."""

from typing import TYPE_CHECKING, Any

from trimtab.errors import InputError, TrimtabError
from trimtab.tracking.events import FreshSamples, Metrics, ProposalUpdated, StepDone
from trimtab.versions import __version__ as __version__

if TYPE_CHECKING:
    from trimtab.api import TunedModel, load, tune

__all__ = [
    "FreshSamples",
    "InputError",
    "Metrics",
    "ProposalUpdated",
    "StepDone",
    "TrimtabError",
    "TunedModel",
    "load",
    "tune",
]


def __getattr__(name: str) -> Any:
    # The API imports torch, which `trimtab --help` and cached stages must not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    from trimtab import api

    return getattr(api, name)
