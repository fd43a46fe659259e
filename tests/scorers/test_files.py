"""The files that a scorer imports or declares."""

import shutil

import pytest

from tests.data.test_sources import change_and_restore
from tests.stages.test_keys import keys_of
from trimtab.backends.upload import uploaded
from trimtab.config.reading import checked, read_config
from trimtab.config.schema import Config
from trimtab.data.sources import temporary_sources
from trimtab.errors import InputError
from trimtab.scorers.base import Completions
from trimtab.scorers.loading import Scorers

BATCH = Completions([""], ["a"])
FILES = {
    "code/tables.py": """
from pathlib import Path
from units import scale
HERE = Path(__file__).parent
BASE = int((HERE / "../base.txt").read_text())

def score(prompts, responses):
    return [scale.FACTOR * (BASE + sum(int(path.read_text()) for path in (HERE / "terms").iterdir()))]
""",
    "code/units/scale.py": "FACTOR = 1",
    "code/terms/_a": "20",
    "base.txt": "1",
}
SCORER = {"function": "code/tables.py:score", "files": ["base.txt", "code/terms"]}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def score_of(config):
    with temporary_sources("") as sources:
        return Scorers(sources).load(config.reward.scorer)(BATCH).values[0]


@pytest.mark.parametrize(
    ("edit", "score"),
    [({"base.txt": "2"}, 22), ({"code/terms/b": "300"}, 321), ({"code/units/scale.py": "FACTOR = 2"}, 42)],
)
def test_an_edit_changes_the_keys_and_the_scores_even_in_one_process(project, edit, score):
    write(project.folder, FILES)
    config = read_config(project.scored_by(SCORER).file)
    before = keys_of(config)
    assert score_of(config) == 21
    write(project.folder, edit)
    assert [stage for stage, key in keys_of(config).items() if key == before[stage]] == ["tokenize"]
    assert score_of(config) == score


@pytest.mark.parametrize("name", ["base.txt", "code/terms/_a", "code/units/scale.py"])
def test_no_score_comes_from_a_file_that_was_changed_meanwhile(tmp_path, load, name):
    write(tmp_path, FILES)
    scorer = load(**SCORER)
    change_and_restore(tmp_path / "code/tables.py")  # it has been read, and is not read again
    assert scorer(BATCH).values == [21]
    change_and_restore(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} was changed while"):
        scorer(BATCH)


def test_a_declared_file_that_is_missing_is_named(project):
    write(project.folder, FILES)
    project.scored_by(SCORER | {"files": ["bass.txt"]})("validate").refused("bass.txt", "`files`")


def test_uploaded_files_keep_the_keys_and_their_places_beside_the_scorer(remote):
    write(remote.folder, FILES | {"rows/train.txt": "a\nb", "rows/test.txt": "c"})
    config = read_config(remote.set(reward__scorer=SCORER, data__prompts="rows/*.txt").file)
    before, moved = keys_of(config), checked(Config, uploaded(config), "test")
    shutil.rmtree(remote.folder)
    assert keys_of(moved) == before and score_of(moved) == 21
