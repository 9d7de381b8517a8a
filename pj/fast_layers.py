"""Two of transformers' layers, replaced by faster ones with the same weights and the same maths."""

import torch.nn.functional as F
from torch import Tensor, nn


class PatchProjection(nn.Conv3d):
    """Qwen convolves each patch with a kernel of the patch's own size, which is a matrix product."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.flatten(1), self.weight.flatten(1), self.bias)


def use_fast_layers(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if name.endswith("patch_embed.proj"):
            module.__class__ = PatchProjection
        elif type(module).__name__.endswith("RMSNorm"):  # on a GPU torch's is one kernel, not seven
            norm = nn.RMSNorm(len(module.weight), module.variance_epsilon, device="meta")
            model.set_submodule(name, norm)
