import io
import os
import subprocess
import tarfile
from contextlib import closing
from functools import cache

import pytest

from tests.compatibility.cases import CASES, write_case
from tests.compatibility.releases import RELEASES, ReleaseProcess
from tests.project import ROOT, Project


@pytest.fixture(scope="package", params=RELEASES, ids=lambda release: release.commit)
def release(request):
    return request.param


@pytest.fixture(scope="package")
def old(release, tmp_path_factory):
    """The release, unpacked from git and running on this environment's libraries. Each xdist worker has its own."""
    archive = subprocess.run(["git", "archive", release.commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        give_up = pytest.fail if os.environ.get("TRIMTAB_REQUIRE_SERVERS") else pytest.skip
        give_up(f"commit {release.commit} is not in the git history: {archive.stderr.decode().strip()}")
    tree = tmp_path_factory.mktemp(release.commit)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tree, filter="data")
    with closing(ReleaseProcess(tree)) as process:
        yield process


@pytest.fixture(scope="package")
def old_run(release, old, tmp_path_factory, models, database):
    """`old_run("ppo")` is that case's project, and the stages of the release's run of it."""

    @cache
    def run(case):
        if case in release.lacks:
            pytest.skip(f"{release.commit} could not run this case")
        project = Project(tmp_path_factory.mktemp(case), models(), database).set(version=release.config_version)
        write_case(project, CASES[case], models)
        return project, old.trimtab("run", project.file, "--json").json["stages"]

    return run
