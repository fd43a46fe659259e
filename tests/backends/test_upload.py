"""A scorer's local imports are part of its key, and --upload takes them along."""

import json
import shutil

import pytest

from tests.project import ended, spawn
from trimtab.backends.cluster import cluster_parameter
from trimtab.config.reading import read_config
from trimtab.data.sources import temporary_sources
from trimtab.store.hashing import digest, file_digest

FILES = {
    "reward.py": "import json\nfrom rules import long\n\ndef score(_, texts):\n    import weight\n"
    "    return [weight.W * long.measure(text) for text in texts]\n",
    "weight.py": "import rules\nW = 2\n",
    "rules/__init__.py": "",
    "rules/long.py": "from .units.letters import count as measure\n",
    "rules/units/letters.py": "count = len\n",
    "unused.py": "",
}


@pytest.fixture
def scorer(tmp_path):
    for name, text in FILES.items():
        (path := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "code/reward.py"


def digest_of(source):
    with temporary_sources("") as sources:
        return sources.digest("code", f"{source}:score")


@pytest.mark.parametrize("name", FILES)
def test_only_an_edit_to_an_imported_file_changes_the_digest(scorer, name):
    before = digest_of(scorer)
    (scorer.parent / name).write_text(FILES[name] + "# edited\n")
    assert (digest_of(scorer) == before) == (name == "unused.py")


def test_a_scorer_without_local_imports_keeps_the_first_releases_digest(scorer):
    scorer.write_text("import json\n")
    assert digest_of(scorer) == digest(["score", file_digest(scorer)])


@pytest.mark.slow
def test_an_uploaded_scorer_has_the_same_digest_and_runs_without_its_folder(remote, scorer):
    remote.set(reward__scorer={"function": "code/reward.py:score"})
    parameter, before = cluster_parameter(read_config(remote.file), upload=True), digest_of(scorer)
    shutil.rmtree(scorer.parent)
    assert digest_of(json.loads(parameter)["reward"]["scorer"]["function"].removesuffix(":score")) == before
    remote.file.write_text(parameter)
    assert ended(spawn("run", remote.file, "--until", "normalize", "--json")).json["status"] == "FINISHED"
