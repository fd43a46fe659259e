"""Count the floating-point operations of matrix products, and measure how many a second this computer can do."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import seconds
from trimtab.models.hardware import best_device

SIZE = 2048
# The place of each product's first operand. Attention's own kernels are left out.
FIRST_OPERAND = {"mm": 0, "bmm": 0, "_linear_pointwise": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}


class Products(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if (place := FIRST_OPERAND.get(operation.overloadpacket.__name__)) is not None:
            self.operations += 2 * result.numel() * arguments[place].shape[-1]
        return result


def ceiling(bf16: bool) -> float:
    """Return the operations a second of the fastest of several large products."""
    matrix = torch.randn(SIZE, SIZE, dtype=torch.bfloat16 if bf16 else torch.float32, device=best_device())
    return 2 * SIZE**3 / min(seconds(lambda: matrix @ matrix.T) for _ in range(10))
