"""Run a function on several ranks over loopback. By default they are forks of one process, to import torch once."""

import multiprocessing
import os
import sys

import torch

from tests.servers import free_port
from trimtab.distributed import ranks

PRELOADED = ["peft", "pytest", "torch.distributed.checkpoint", "transformers.models.gpt2.modeling_gpt2"]


def on_ranks(count, function, *arguments, forked=True):
    multiprocessing.set_forkserver_preload(PRELOADED)
    method = "forkserver" if forked and not torch.cuda.is_available() else "spawn"  # CUDA cannot be used in a fork
    torch.multiprocessing.start_processes(_rank, (count, free_port(), function, arguments), count, start_method=method)


def _rank(rank, count, port, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with ranks.process_group():
        function(*arguments)
