"""Attention over a packed batch, in which a group's samples share one copy of their prompt.

    tokens     prompt | sample 1 | sample 2 | prompt | sample 1 ...
    attends    itself | prompt + itself | prompt + itself ...

Each stretch is a segment. Its keys are gathered from the packed row, and it is causal from the bottom right: its
last query sees all of them. The result equals running every prompt + sample alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from pj import devices

# (layer, queries [B, heads, T, d], keys and values [B, kv heads, T, d], scale) -> [B, T, heads, d]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

DELEGATED = "pj_delegated"
MAX_MASK_SIZE = 2**22


def _delegate(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **kwargs: Any) -> tuple[Tensor, None]:
    """The text model's attention is whatever its caller passes as `attend`: Segments.attend, or an engine's cache."""
    return kwargs["attend"](module.layer_idx, q, k, v, kwargs["scaling"]), None


AttentionInterface.register(DELEGATED, _delegate)


flash_attn = devices.load_flash_attn()


@dataclass
class Segments:
    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor  # [sum(key_lengths)] where each segment's keys lie in the packed row

    def __post_init__(self) -> None:
        self._bounds = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.key_index.device)
            for lengths in (self.query_lengths, self.key_lengths)
        ]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))  # [T, heads, d]
        k, v = k.index_select(0, self.key_index), v.index_select(0, self.key_index)
        if q.is_cuda and q.dtype != torch.float32:
            return self._flash(q, k, v, scale)[None]
        segments = zip(q.split(self.query_lengths), k.split(self.key_lengths), v.split(self.key_lengths), strict=True)
        return torch.cat([_causal_from_bottom_right(*segment, scale) for segment in segments], dim=1)

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        layout = (*self._bounds, max(self.query_lengths), max(self.key_lengths))
        return flash(q, k, v, layout, scale, causal=True)


def flash(q: Tensor, k: Tensor, v: Tensor, layout: tuple[Any, ...], scale: float, causal: bool) -> Tensor:
    """All segments in one kernel. `layout` is their bounds among the queries and the keys, then the longest of each."""
    if flash_attn is not None:
        return flash_attn(q, k, v, *layout, softmax_scale=scale, causal=causal)
    # The kernel behind torch.nn.attention.varlen, whose wrapper takes grouped keys only in recent versions.
    return torch.ops.aten._flash_attention_forward(
        q, k, v, *layout, dropout_p=0.0, is_causal=causal, return_debug_mask=False, scale=scale
    )[0]


def _causal_from_bottom_right(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """One segment: [queries, heads, d] and [keys, kv heads, d] -> [1, queries, heads, d]."""
    queries, keys = len(q), len(k)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    if queries < keys and queries * keys <= MAX_MASK_SIZE:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)
    # A mask would grow with the square of the length. Dummy queries for the prompt make it plain causal attention.
    q = F.pad(q, (0, 0, keys - queries, 0))
    output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return output[:, :, keys - queries :].transpose(1, 2)
