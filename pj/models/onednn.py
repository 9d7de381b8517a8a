"""A faster linear layer for AMD's processors with AVX-512, on which torch's usual library, MKL, runs at half speed."""

from typing import Any

import torch
from torch import Tensor, nn

MIN_WEIGHTS = 100_000  # oneDNN compiles a kernel for each new shape, which a smaller layer doesn't repay


def is_faster(layer: nn.Module) -> bool:
    if torch.cuda.is_available() or type(layer) is not nn.Linear or layer.weight.numel() < MIN_WEIGHTS:
        return False
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu["cpu_name"] and cpu["avx512_f"]


class OneDnnLinear(nn.Linear):
    """The same function in the same precision, with its sums in another order."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.float32 or not input.numel():
            return super().forward(input)
        return _Linear.apply(input, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input if weight.requires_grad else None, weight)
        return _linear(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        for_input, for_weight, for_bias = context.needs_input_grad
        rows = gradient.reshape(-1, len(weight))  # [tokens, outputs]
        return (
            _linear(gradient, weight.T) if for_input else None,
            _linear(rows.T, input.reshape(len(rows), -1).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
