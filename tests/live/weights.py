"""Compare the weights that pods made with those of `trimtab run`."""

import json

from trimtab.backends.cluster import cluster_parameter
from trimtab.config.reading import read_config
from trimtab.store.storage import storage_for

RUN = """
cd $(mktemp -d) && cat > config.yaml
export OMP_NUM_THREADS=1 AWS_ENDPOINT_URL=http://s3:9000 AWS_ACCESS_KEY_ID=development AWS_SECRET_ACCESS_KEY=development
trimtab run config.yaml --until tune-policy >&2 && sha256sum store/tune-policy/*/*/model.safetensors
"""


def weights_of(outcome):
    uri = f"{outcome['stages']['tune-policy']['uri']}/model.safetensors"
    return storage_for(uri).digest(uri)


def undisturbed_weights(project):
    """It runs in MLflow's pod, which has the same image and kind of CPU. This computer may have neither."""
    config = json.loads(cluster_parameter(read_config(project.file), upload=True))
    config |= {"store": "store", "name": f"{config['name']}-undisturbed", "platform": None}
    command = ("exec", "--stdin", "deployment/mlflow", "--", "sh", "-c", RUN)
    return project.namespace.kubectl(*command, given=json.dumps(config)).split()[0]
