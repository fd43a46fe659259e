import os

import pytest

for inherited in [name for name in os.environ if name.startswith(("AWS_", "MLFLOW_", "TRIMTAB_WEBHOOK"))]:
    del os.environ[inherited]
os.environ.update(
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # nothing listens there; the `s3` fixture sets the real one
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",
    TRIMTAB_RETRY_SECONDS="0",
)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("llama")` is the folder of a tiny random model of that architecture."""
    from tests import tiny  # after the settings above, which libraries read when they are imported

    root = tmp_path_factory.mktemp("models")

    def folder(architecture="gpt2", tokenizer="plain", **config):
        path = root / "-".join([architecture, tokenizer, *(f"{k}{v}" for k, v in config.items())])
        return path if path.exists() else tiny.save_model(path, architecture, tokenizer, **config)

    return folder
