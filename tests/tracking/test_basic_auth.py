"""An MLflow server with basic auth, and a user who is not its admin."""

import pytest
import requests

from tests import servers
from tests.project import pairs

ADMIN, USER = ("admin", "the admin's password"), {"username": "team", "password": "the team's password"}
SETTINGS = """[mlflow]
default_permission = READ
database_uri = sqlite:///{}/auth.db
admin_username = {}
admin_password = {}
auth_cache_ttl_seconds = 600
"""


@pytest.mark.slow
def test_a_user_can_check_run_and_export(project, tmp_path_factory, monkeypatch):
    rows = [{"prompt": f"{n} {row['prompt']}", "completion": " good"} for n, row in enumerate(pairs(80))]
    project.set(data={"demonstrations": project.write("shown.jsonl", rows)}, policy={}, reward={})
    project.set(sft={"learning_rate": 0.01, "epochs": 5})
    folder = tmp_path_factory.mktemp("auth")
    (settings := folder / "auth.ini").write_text(SETTINGS.format(folder, *ADMIN))
    variables = {"MLFLOW_AUTH_CONFIG_PATH": str(settings), "MLFLOW_FLASK_SERVER_SECRET_KEY": "dummy"}
    with servers.mlflow(folder, "--app-name=basic-auth", **variables) as server:
        requests.post(f"{server.url}/api/2.0/mlflow/users/create", json=USER, auth=ADMIN).raise_for_status()
        project.set(tracking_uri=server.url, monitor__checks=0, promote={"samples": 16})
        project("status").refused("login")
        for name, value in USER.items():
            monkeypatch.setenv(f"MLFLOW_TRACKING_{name.upper()}", value)
        for command in ("doctor", "status"):
            assert (ended := project(command)).status == 0, ended.out + ended.err
        assert project.run()["champion"] == 1
        for words in (["doctor"], ["status"], ["export", project.folder / "served"]):
            assert (ended := project(*words)).status == 0, ended.out + ended.err
            assert USER["password"] not in ended.out + ended.err
