"""Build transformers' model without weights, with a pluggable attention and recurrence, and some faster layers."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AttentionInterface, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from pj.models import onednn
from pj.models.delta_net import DeltaNet
from pj.models.families import why_unsupported
from pj.models.folders import has_tower, read_model_config
from pj.models.weights import StoredWeights
from pj.runtime import devices
from pj.runtime.errors import UserError

# (layer, queries [B, heads, T, d], keys and values [B, kv heads, T, d], scale) -> [B, T, heads, d]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

DELEGATED = "pj_delegated"
flash_attn = devices.load_flash_attn()


def empty_model(folder: Path) -> PreTrainedModel:
    """The architecture without weights. Its buffers are real, since no file holds the rotary frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    config = read_model_config(folder)
    if reason := why_unsupported(config):
        raise UserError(
            f"{folder} can't be trained, merged with an adapter or run by the torch engine, as {reason}. "
            "It can judge through vLLM. docs/models.md lists the families, and shows how to add one"
        )
    kind = AutoModelForImageTextToText if has_tower(config) else AutoModelForCausalLM
    attention = {"": "sdpa", "vision_config": "sdpa", "text_config": DELEGATED} if has_tower(config) else DELEGATED
    with register_module_parameter_registration_hook(to_meta), no_init_weights():  # type: ignore[arg-type]
        model = kind.from_config(config, dtype=torch.float32, attn_implementation=attention)
    model.tie_weights()  # which no_init_weights skips too
    for module in model.modules():
        if type(module) is DeltaNet.__base__:
            module.__class__ = DeltaNet
    use_fast_layers(model)
    for buffer in model.buffers():
        buffer.data = buffer.to(devices.device())
    return model


def engine_weights(weights: StoredWeights) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight that the model needs. One that the files lack is an error, as vLLM would leave it random."""
    expected = empty_model(weights.folder).named_parameters()
    return ((name, weights.for_engine(name, empty.shape)) for name, empty in expected)


def attention_layers(model: PreTrainedModel) -> list[Any]:
    """The language model's attention layers. Its other layers, if any, are `recurrent_layers`."""
    return [layer.self_attn for layer in model.get_decoder().layers if hasattr(layer, "self_attn")]


def recurrent_layers(model: PreTrainedModel) -> list[DeltaNet]:
    return [module for module in model.modules() if isinstance(module, DeltaNet)]


def _delegate(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **kwargs: Any) -> tuple[Tensor, None]:
    """The text model's attention is whatever its caller passes as `attend`: Segments.attend, or an engine's cache."""
    return kwargs["attend"](module.layer_idx, q, k, v, kwargs["scaling"]), None


AttentionInterface.register(DELEGATED, _delegate)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, layout: tuple[Any, ...], scale: float, causal: bool) -> Tensor:
    """All segments in one kernel. `layout` is the queries' and the keys' cu_seqlens, then the longest of each."""
    if flash_attn is not None:
        return flash_attn(q, k, v, *layout, softmax_scale=scale, causal=causal)
    # The kernel behind torch.nn.attention.varlen, whose wrapper supports GQA only in recent versions.
    return torch.ops.aten._flash_attention_forward(
        q, k, v, *layout, dropout_p=0.0, is_causal=causal, return_debug_mask=False, scale=scale
    )[0]


def use_fast_layers(model: nn.Module) -> None:
    """Swap in faster layers that have the same weights and compute the same function."""
    for name, module in list(model.named_modules()):
        kind = type(module).__name__
        if name.endswith("patch_embed.proj"):
            module.__class__ = PatchProjection
        elif re.fullmatch(r"Qwen.*VisionAttention", kind):
            module.__class__ = TowerAttention
        elif onednn.is_faster(module):
            module.__class__ = onednn.OneDnnLinear
        elif kind.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):  # the others add 1 to their weight
            # On a GPU torch's is one kernel, not seven.
            model.set_submodule(name, nn.RMSNorm(len(module.weight), module.variance_epsilon, device="meta"))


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
        qkv = rearrange(self.qkv(hidden), "patches (qkv heads d) -> patches qkv heads d", qkv=3, heads=self.num_heads)
        q, k, v = qkv.unbind(1)
        q, k = apply_rotary_pos_emb_vision(q, k, *position_embeddings)
        output = attend_within_windows(q, k, v, cu_seqlens, self.scaling)
        return self.proj(rearrange(output, "patches heads d -> patches (heads d)"))


def attend_within_windows(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """[patches, heads, d] each, and the [windows + 1] bounds. One flash call, or else one for each size of window."""
    sizes = bounds.diff()
    if q.is_cuda and q.dtype != torch.float32:
        longest = int(sizes.max())
        return flash_attention(q, k, v, (bounds, bounds, longest, longest), scale, causal=False)
    output = torch.empty_like(q)
    for size in sizes.unique().tolist():
        patches = bounds[:-1][sizes == size, None] + torch.arange(size, device=q.device)  # [windows, size]
        query, key, value = (rearrange(x[patches], "windows size heads d -> windows heads size d") for x in (q, k, v))
        attended = F.scaled_dot_product_attention(query, key, value, scale=scale)
        output[patches] = rearrange(attended, "windows heads size d -> windows size heads d")
    return output
