"""Let an adapter's folder stand for a model.

An adapter names its base model. The two become one folder of links: the base model's files, the adapter's tokenizer and
settings over those, and the adapter itself under `.adapters/`. Whatever reads a config or a tokenizer can take that
folder as it is, and `models/loading.py` merges the adapter into the weights.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from safetensors import SafetensorError, safe_open

from trimtab.errors import InputError
from trimtab.versions import from_json, to_json

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."  # as peft has them
ADAPTERS, BASE = ".adapters", "trimtab-base.json"

_TOKENIZER = ("tokenizer", "vocab", "merges", "added_tokens", "special_tokens_map", "chat_template")
_LABEL_SETTINGS = ("id2label", "label2id", "problem_type", "pad_token_id")
_CLASSIFIER_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


class Base(NamedTuple):
    """The model that an adapter was tuned from, named so that it stays the same model."""

    name: str
    revision: str | None  # a hub model's commit
    digest: str | None  # of any other model's content

    @classmethod
    def read(cls, adapter: Path) -> Self:
        config = json.loads((adapter / CONFIG).read_bytes())
        return cls(config["base_model_name_or_path"], config.get("revision"), recorded_base_digest(adapter))

    def save(self, folder: Path) -> None:
        (folder / BASE).write_bytes(to_json({"digest": self.digest}))


def is_adapter(folder: Path) -> bool:
    return holds_adapter([path.name for path in folder.glob("*")])


def holds_adapter(names: list[str]) -> bool:
    """Return whether these files are an adapter's. With a model's weights among them, they are that model's."""
    return CONFIG in names and not any(name.startswith(("model.", "model-", "pytorch_model")) for name in names)


def adapters_in(folder: Path) -> list[Path]:
    """Return the adapters of a folder that `link` made, in the order in which they apply."""
    return sorted(folder.glob(f"{ADAPTERS}/*"), key=lambda path: int(path.name))


def without_last_adapter(joined: Path) -> Path:
    """Return a folder like one that `link` made, with the same tokenizer, but the weights beneath its last adapter."""
    if not (folder := joined.with_name(f"{joined.name}-beneath")).exists():
        shutil.copytree(joined, folder, symlinks=True)
        adapters_in(folder)[-1].unlink()
    return folder


def trained_tokens(adapter: Path) -> list[int]:
    by_table = json.loads((adapter / CONFIG).read_bytes()).get("trainable_token_indices") or {}
    return sorted({token for tokens in by_table.values() for token in tokens})


def base_source(config: bytes, adapter: str) -> str:
    """peft records the name that the base model was loaded by, which may be a relative path."""
    try:
        settings = json.loads(config)
        name, revision = settings["base_model_name_or_path"].rstrip("/"), settings.get("revision")
    except (ValueError, KeyError, TypeError, AttributeError):
        name = revision = None
    if not name:
        raise InputError(f"{adapter}/{CONFIG} names no base model. Set base_model_name_or_path in that JSON file.")
    nearby = [root / name for root in (Path(adapter), Path(adapter).parent) if root.is_absolute()]
    found = next((path.resolve() for path in (*nearby, Path(name)) if path.is_dir()), None)
    if found == Path(adapter).resolve():
        raise InputError(f"{adapter}/{CONFIG} names its own folder as the base model. Mend base_model_name_or_path.")
    return str(found) if found else f"{name}@{revision}" if revision else name


def recorded_base_digest(adapter: Path) -> str | None:
    path = adapter / BASE
    return from_json(path.read_bytes(), path)["digest"] if path.exists() else None


@contextmanager
def naming_base(adapter: str | Path, base: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"The adapter {adapter} needs its base model, {base}. {error} "
            f"If that model has moved, set base_model_name_or_path in {CONFIG}."
        ) from error


def link(base: Path, adapter: Path, joined: Path) -> None:
    """Make the folder `joined`."""
    files, own = (
        {path.name: path for path in folder.iterdir() if not path.name.startswith(".")} for folder in (base, adapter)
    )
    if any(name.startswith(("tokenizer.", "vocab")) for name in own):  # two tokenizers must not mix
        files = {name: path for name, path in files.items() if not name.startswith(_TOKENIZER)}
    files |= {name: path for name, path in own.items() if name not in (CONFIG, WEIGHTS, BASE)}
    config = json.loads((base / "config.json").read_bytes()) | _labels(adapter)

    (joined / ADAPTERS).mkdir(parents=True)
    for name in files.keys() - {"config.json"}:
        (joined / name).symlink_to(files[name].resolve())
    for number, folder in enumerate([*adapters_in(base), adapter]):
        (joined / ADAPTERS / str(number)).symlink_to(folder.resolve())
    (joined / "config.json").write_text(json.dumps(config))


def _labels(adapter: Path) -> dict[str, Any]:
    """Return the config of a classifier's outputs. peft saves its head, but often no config."""
    try:
        with safe_open(adapter / WEIGHTS, "numpy") as file:
            heads = [PREFIX + name for name in _CLASSIFIER_HEADS if PREFIX + name in set(file.keys())]
            outputs = file.get_slice(heads[0]).get_shape()[0] if heads else 0
    except SafetensorError as error:
        raise InputError(f"{adapter / WEIGHTS} cannot be read: {error}. Copy it again.") from error
    if not outputs:
        return {}
    own = json.loads((adapter / "config.json").read_bytes()) if (adapter / "config.json").exists() else {}
    numbered = {"id2label": {str(n): f"LABEL_{n}" for n in range(outputs)}, "label2id": None}
    return numbered | {name: own[name] for name in _LABEL_SETTINGS if name in own}
