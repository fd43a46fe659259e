"""What a stage reads is what its key names, whatever happens to the files meanwhile."""

import os
import shutil
from pathlib import Path

import pytest

from tests.project import pairs
from trimtab.data.records import Reader
from trimtab.data.sources import Sources
from trimtab.errors import InputError
from trimtab.training import loop


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "scratch").mkdir()
    return Sources(tmp_path / "scratch", "")


def change_and_restore(path):
    """As `cp -p` of a backup does, this leaves the content, the size and the mtime as they were."""
    before, content = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(content[: len(content) // 2])
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_file_that_is_cut_while_it_is_read_still_gives_all_its_rows(project, monkeypatch):
    file, rows = project.folder / "pairs.jsonl", Reader.rows

    def cutting(*arguments, **keywords):
        project.write(file.name, pairs(60))
        return rows(*arguments, **keywords)

    project.run("--until", "tokenize")  # after which the plan need not read the file
    monkeypatch.setattr(Reader, "rows", cutting)
    assert project.stages("--until=tokenize", "--force=tokenize")["tokenize"]["metrics"]["preferences/rows"] == 120
    assert len(file.read_text().splitlines()) == 60


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("other")])
def test_a_file_that_changed_before_it_was_read_is_refused(sources, tmp_path, change):
    (file := tmp_path / "rows.txt").write_text("one")
    sources.pin("data", str(file))
    change(file)
    with pytest.raises(InputError, match=r"rows\.txt has changed since the run pinned it"):
        sources.data(str(file))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "chat_template.jinja"])
def test_a_change_to_a_models_folder_is_noticed_even_if_it_is_undone(sources, tmp_path, models, name):
    folder = sources.model(str(shutil.copytree(models(), tmp_path / "model")))
    (folder / "README.md").write_text("transformers does not read this.")
    sources.require_unchanged()
    change_and_restore(folder / name) if (folder / name).exists() else (folder / name).write_text("{{ messages }}")
    with pytest.raises(InputError, match=f"{name} was changed while the run was using it"):
        sources.require_unchanged()


def test_a_file_that_joins_a_model_after_the_pin_is_refused(sources, tmp_path, models):
    sources.pin("model", str(folder := shutil.copytree(models(), tmp_path / "model")))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(InputError, match=r"chat_template\.jinja has appeared"):
        sources.model(str(folder))


def test_nothing_is_stored_from_a_model_that_changed_during_training(project, models, monkeypatch):
    folder = shutil.copytree(models(), project.folder / "model")

    def changing(*arguments, update=loop.update):
        change_and_restore(folder / "model.safetensors")
        return update(*arguments)

    monkeypatch.setattr(loop, "update", changing)
    project.set(model="model", reward__checkpoint_every=1)("run").refused("model.safetensors was changed")
    assert not {"train-reward", "checkpoints"} & {path.name for path in (project.folder / "trimtab-store").iterdir()}
