"""A policy as an MLflow model. It carries trimtab's code, so that it samples exactly as it was evaluated."""

import json
import secrets
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.tuned import TunedModel

REQUIREMENTS = ("mlflow", "torch", "transformers", "safetensors", "jinja2")
UNSET = -1  # MLflow gives every parameter a default, and none may be null


class _Served:
    def __init__(self, folder: Path) -> None:
        self.model = TunedModel.load(folder)

    def predict(self, prompts: Any, params: dict[str, Any] | None = None) -> list[str]:
        """One response a prompt. MLflow hands any input over as a data frame of one column."""
        options = {name: value for name, value in (params or {}).items() if value != UNSET}
        if options.pop("chat", False):
            return self._respond([json.loads(messages) for messages in prompts.iloc[:, 0]], options)
        return self._respond(list(prompts.iloc[:, 0]), options)

    def _respond(self, prompts: list[Any], options: dict[str, Any]) -> list[str]:
        return self.model.generate(prompts, **{"seed": secrets.randbits(63), **options})

    def get_raw_model(self) -> TunedModel:
        return self.model


def _load_pyfunc(path: str) -> _Served:
    """MLflow calls this by name."""
    return _Served(Path(path))


def package(policy: Path, destination: Path) -> None:
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    named = destination.with_name("policy")  # MLflow keeps the folder's name
    named.symlink_to(policy, target_is_directory=True)
    kinds = {"seed": "long", "max_new_tokens": "long", "temperature": "double", "beta": "double"}
    params = [ParamSpec(name, kind, UNSET if kind == "long" else float(UNSET)) for name, kind in kinds.items()]
    text = Schema([ColSpec("string")])
    warnings.filterwarnings("ignore", ".*input example")  # MLflow would load the model once more to try it
    try:
        save_model(
            str(destination),
            loader_module=__name__,
            data_path=str(named),
            code_paths=[str(Path(__file__).parent)],
            signature=ModelSignature(text, text, ParamSchema([*params, ParamSpec("chat", "boolean", False)])),
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS],
        )
    finally:
        named.unlink()
