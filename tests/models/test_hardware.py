from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from trimtab.config.core import MemorySettings
from trimtab.distributed import ranks
from trimtab.models.loading import load_frozen, load_to_train

LOADERS = [load_frozen, lambda *source: load_to_train(*source, MemorySettings())]


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_loads_its_model_on_its_own_gpu(models, monkeypatch, load, rank):
    """Two GPUs are pretended. As in transformers' loader, a device without an index is the first."""
    folder, current, loaded_on = models(), [0], []
    on_cpu = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)

    def from_pretrained(*_, device_map, **__):
        loaded_on.append((device_map.type, device_map.index or 0))
        return on_cpu

    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", from_pretrained)
    gpus = {"is_available": lambda: True, "set_device": current.append, "current_device": lambda: current[-1]}
    with patch.multiple(torch.cuda, **gpus), patch.object(ranks, "dist"), ranks.process_group():
        load(AutoModelForCausalLM, folder)
    assert loaded_on == [("cuda", rank)]
