"""A second device for a machine that has only a CPU, so that tests find tensors which would meet across devices.

torch accepts "cpu:1" as a device, and treats it as the CPU. Here the memory that is put there gets a mark, and every
call to torch is held to CUDA's rules. The data is real, so a test can still check its results.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from trimtab.models import hardware

PRETEND_GPU = torch.device("cpu", 1)
# How far two ways to compute a log-probability in fp32 may differ. CUDA's kernels sum in an order that varies.
ROUNDING = 2e-4 if torch.cuda.is_available() else 2e-5
MOVES = ("to", "cpu", "type_as")
IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ior__", "__iand__")
MAY_MIX = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "backward", "grad")


@contextmanager
def second_device():
    """Make trimtab choose a GPU, and yield it. A real one is used if there is one."""
    if torch.cuda.is_available():
        yield hardware.best_device()
        return
    load = PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind, *arguments, device_map=None, **keywords):
        # transformers loads in threads of its own, which a torch mode does not reach. Only ours may step aside: without
        # the mode of the meta device, transformers leaves the rotary frequencies uninitialised.
        with _pop_mode_temporarily():
            loaded = load(kind, *arguments, **keywords)
        if device_map:
            (loaded[0] if isinstance(loaded, tuple) else loaded).to(device_map)
        return loaded

    users = [each for name, each in sys.modules.items() if name.startswith("trimtab") and "best_device" in vars(each)]
    with ExitStack() as stack:
        for module in users:
            stack.enter_context(patch.object(module, "best_device", lambda: PRETEND_GPU))
        stack.enter_context(patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)))
        stack.enter_context(patch.object(torch, "Generator", _Generator))
        stack.enter_context(CudaRules())
        yield PRETEND_GPU


class _Generator(torch.Generator):
    """Remembers the device that it was made for."""

    device = None

    def __init__(self, device="cpu"):
        self.device = torch.device(device)


class CudaRules(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if name == "__get__":
            return _attribute(function.__self__.__name__, arguments[0], function(*arguments))
        inputs = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
        if name in MOVES:
            return _move(function, arguments, keywords, inputs)
        if name == "_parse_to" and any(map(_is_on_gpu, inputs)):  # from `module.to(tensor)`
            return PRETEND_GPU, *function(*arguments, **keywords)[1:]
        if name in MAY_MIX:
            return function(*arguments, **keywords)

        on_gpu = any(map(_is_on_gpu, inputs))
        if on_gpu:
            _refuse_mixing(name, inputs)
        if keywords.get("device") is not None:
            on_gpu = torch.device(keywords["device"]) == PRETEND_GPU
        if on_gpu and keywords.get("generator") and keywords["generator"].device != PRETEND_GPU:
            raise RuntimeError(f"{name}: a generator must be on the same device as its numbers")
        result = function(*arguments, **keywords)
        if name == "as_tensor" and result is arguments[0] and _is_on_gpu(result) != on_gpu:
            result = result.clone()
        return _put_on_gpu(result) if on_gpu else result


def _refuse_mixing(name, inputs):
    """Only a single number may come from the CPU, or the indices into a tensor that is on the GPU."""
    if name in ("numpy", "__array__"):
        raise TypeError("A tensor on the GPU cannot become a NumPy array")
    first, *others = inputs
    is_indexed, is_changed = name in ("__getitem__", "__setitem__"), name.endswith("_") and not name.endswith("__")
    strays = [] if _is_on_gpu(first) or not (first.ndim or is_changed or name in IN_PLACE) else [first]
    for other in others:
        is_index = is_indexed and not other.is_floating_point()
        if not (_is_on_gpu(other) or is_index or (other.ndim == 0 and name not in ("stack", "cat"))):
            strays.append(other)
    if strays:
        raise RuntimeError(f"{name}: expected all tensors on the same device, but one of {strays[0].shape} is not")


def _attribute(name, tensor, value):
    if not _is_on_gpu(tensor):
        return value
    return {"device": PRETEND_GPU, "is_cpu": False}.get(name, _put_on_gpu(value))


def _move(function, arguments, keywords, inputs):
    source, *like = inputs
    named = [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.device | str)]
    if function.__name__ == "cpu" or named:
        to_gpu = bool(named) and torch.device(named[0]) == PRETEND_GPU
    else:
        to_gpu = _is_on_gpu(like[0] if like else source)
    moved = function(*arguments, **keywords)
    if to_gpu and _is_on_gpu(source) and moved.dtype == source.dtype and not keywords.get("copy"):
        return source  # torch would copy, since it sees two devices
    if _is_on_gpu(source) != to_gpu and moved.untyped_storage() is source.untyped_storage():
        moved = moved.clone()
    return _put_on_gpu(moved) if to_gpu else moved


def _is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def _put_on_gpu(result):
    """Mark the memory and not the tensor, so that views of it and parameters that take it over are marked too."""
    for tensor in (each for each in tree_leaves(result) if isinstance(each, Tensor)):
        tensor.untyped_storage().on_gpu = True
    return result
