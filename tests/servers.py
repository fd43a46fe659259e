"""Real servers on loopback ports."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest


def needed(program):
    """The program's path. Without it the test skips, or fails if TRIMTAB_REQUIRE_SERVERS is set."""
    if not (path := shutil.which(program)):
        (pytest.fail if os.environ.get("TRIMTAB_REQUIRE_SERVERS") else pytest.skip)(f"{program} is not on the PATH")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (met := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return met


class Server:
    def __init__(self, folder, port, command, health, **environment):
        self.url, self.log = f"http://127.0.0.1:{port}", folder / f"server-{port}.log"
        self.command, self.health, self.environment = [str(word) for word in command], health, environment

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=os.environ | self.environment, stdout=log, stderr=log, start_new_session=True
            )
        wait_until(self.is_ready)
        return self

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.health() if callable(self.health) else urllib.request.urlopen(self.url + self.health, timeout=5)
        except OSError:
            return False

    def stop(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
            self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def minio(folder):
    port = free_port()
    command = [
        needed("minio"),
        "server",
        folder / "s3",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        folder / "certs",
    ]
    login = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    return Server(folder, port, command, "/minio/health/cluster", MINIO_UPDATE="off", MINIO_BROWSER="off", **login)


def mlflow(folder, *flags, **environment):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", folder / "artifacts"]
    command += ["--allowed-hosts", f"127.0.0.1:{port}", *flags]
    return Server(folder, port, command, "/health", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", **environment)
