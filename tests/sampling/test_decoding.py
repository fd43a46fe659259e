"""Static decoding gives the same samples, with fewer waits for the device."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models.test_memory_settings import PROMPTS
from tests.models.test_models import policy_of
from trimtab.models.packing import PACKABLE
from trimtab.sampling import decoding
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator


def replayed_trace(step, device):
    """As a CUDA graph does, it records the kernels of one step and never runs its Python again."""
    return make_fx(lambda: step())()


@pytest.mark.parametrize("architecture", [*PACKABLE, "bloom"])
def test_static_decoding_gives_the_same_samples(models, architecture, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(decoding, "run_and_capture", replayed_trace)
    policies = (policy_of(models(architecture), static=static, stop=("e", "a")) for static in (True, False))
    static, plain = (sample(policy, PROMPTS, generator(0)) for policy in policies)
    assert static.texts == plain.texts and 0 < plain.finished.sum() < len(PROMPTS)
    for column in ("tokens", "mask", "finished", "logp"):
        torch.testing.assert_close(getattr(static, column), getattr(plain, column), atol=2e-5, rtol=0)


def test_static_decoding_does_not_wait_for_the_device_at_each_token(models):
    def waits(**generation):
        policy, names = policy_of(models(), **generation), []

        class Noting(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
                names.append(operation.overloadpacket.__name__)
                return operation(*arguments, **keywords or {})

        with Noting():
            sample(policy, PROMPTS, generator(0))
        return sum(name in ("_local_scalar_dense", "nonzero", "masked_select", "equal") for name in names)

    assert waits(static=True, max_new_tokens=30) == waits(static=True, max_new_tokens=3)
    assert waits(refill=False, max_new_tokens=30) > waits(refill=False, max_new_tokens=3) + 27
