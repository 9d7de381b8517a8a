"""Three of transformers' layers, replaced by faster ones with the same weights and the same maths."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pj.attention import flash


class PatchProjection(nn.Conv3d):
    """Qwen convolves each patch with a kernel of the patch's own size, which is a matrix product."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.flatten(1), self.weight.flatten(1), self.bias)


class TowerAttention(nn.Module):
    """Qwen's towers attend within each image or window. Without flash-attn, transformers makes a call for each."""

    qkv: nn.Linear
    proj: nn.Linear
    num_heads: int
    scaling: float

    def forward(
        self, hidden: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        q, k, v = self.qkv(hidden).unflatten(1, (3, self.num_heads, -1)).unbind(1)  # [patches, heads, d]
        q, k = (_rotated(x, *position_embeddings) for x in (q, k))
        return self.proj(attend_within_windows(q, k, v, cu_seqlens, self.scaling).flatten(1))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions, in fp32. A head's two halves are the two coordinates of its pairs."""
    first, second = (wide := x.float()).chunk(2, dim=-1)
    return (wide * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(x.dtype)


def attend_within_windows(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """[patches, heads, d] each, and the [windows + 1] bounds. One flash call, or else one for each size of window."""
    sizes = bounds.diff()
    if q.is_cuda and q.dtype != torch.float32:
        longest = int(sizes.max())
        return flash(q, k, v, (bounds, bounds, longest, longest), scale, causal=False)
    output = torch.empty_like(q)
    for size in sizes.unique().tolist():
        patches = bounds[:-1][sizes == size, None] + torch.arange(size, device=q.device)  # [windows, size]
        query, key, value = (x[patches].transpose(1, 2) for x in (q, k, v))
        output[patches] = F.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2)
    return output


def use_fast_layers(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if name.endswith("patch_embed.proj"):
            module.__class__ = PatchProjection
        elif type(module).__name__.endswith("VLVisionAttention"):
            module.__class__ = TowerAttention
        elif type(module).__name__.endswith("RMSNorm"):  # on a GPU torch's is one kernel, not seven
            norm = nn.RMSNorm(len(module.weight), module.variance_epsilon, device="meta")
            model.set_submodule(name, norm)
