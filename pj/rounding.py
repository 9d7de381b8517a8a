"""fp32 -> bf16 for a weight with an adapter merged in.

The base weight is a bf16 number, and the paper's LoRA moves it by less than half the way to the next one. Rounding to
the nearest would undo most of the training. Rounding up by chance, in proportion, keeps it on average.
"""

import torch
from torch import Tensor

from pj import devices
from pj.seeds import seed_for

DROPPED = 2**16  # bf16 is the upper half of an fp32's bits


def in_compute_precision(weight: Tensor, name: str) -> Tensor:
    """The draws depend on the name alone, so every rank and sync gets the same. A bf16 number stays as it is."""
    if weight.dtype != torch.float32 or devices.compute_dtype() == torch.float32:
        return weight.to(devices.compute_dtype())
    generator = torch.Generator(weight.device).manual_seed(seed_for("rounding", name))
    bits = torch.randint(DROPPED, weight.shape, generator=generator, dtype=torch.int32, device=weight.device)
    return bits.add_(weight.view(torch.int32)).bitwise_and_(-DROPPED).view(torch.float32).bfloat16()
