"""The model as training needs it: giving the log-probs of a packed batch, and its weights to the engines."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForImageTextToText, PreTrainedModel

from pj import devices, lora
from pj.attention import DELEGATED, Attend
from pj.families import Pixels, family_of
from pj.fast_layers import use_fast_layers
from pj.packing import Batch, joined
from pj.rounding import in_compute_precision
from pj.weights import read_model_config

HEAD_CHUNK = 1024  # tokens whose logits exist at once: 0.6 GB with Qwen's vocabulary


def empty_model(folder: Path) -> PreTrainedModel:
    """The architecture without weights. Its buffers are real, since no file holds the rotary frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = AutoModelForImageTextToText.from_config(
            read_model_config(folder),
            dtype=torch.float32,
            attn_implementation={"": "sdpa", "vision_config": "sdpa", "text_config": DELEGATED},
        )
    use_fast_layers(model)
    for buffer in model.buffers():
        buffer.data = buffer.to(devices.device())
    return model


def see(model: PreTrainedModel, pixels: Pixels) -> list[Tensor]:
    """The tower's [image tokens, D] features. Without images it runs on a speck, and gives none of its tokens."""
    family = family_of(model.config)
    features = family.see(model, pixels or joined([family.smallest_image()]))
    return features if pixels else [kind[:0] for kind in features]


def hidden_states(model: PreTrainedModel, batch: Batch, attend: Attend, must_see: bool = False) -> Tensor:
    """[T, D] for a packed batch. `must_see` runs the tower even without images, as other ranks need its shards."""
    family, text_model = family_of(model.config), model.get_decoder()
    features = see(model, batch.pixels) if batch.pixels or must_see else batch.features
    embeddings = text_model.embed_tokens(batch.tokens)
    if features:  # they go to the prompt's slots, not wherever the image token occurs: a sampled one is just a token
        embeddings = embeddings.index_copy(0, batch.image_slots, features[0])
    is_image = torch.zeros_like(batch.tokens, dtype=torch.bool).index_fill(0, batch.image_slots, True)
    return text_model(
        inputs_embeds=embeddings[None],
        position_ids=family.position_ids(batch.positions[:, None]),
        use_cache=False,
        attend=attend,
        **family.layer_inputs(features[1:], is_image[None]),
    ).last_hidden_state.squeeze(0)


class Logprobs(NamedTuple):
    tempered: Tensor  # [N] at the sampling temperature: what is trained
    raw: Tensor  # [N] at temperature 1 and without a gradient: what the engines report

    def detach(self) -> "Logprobs":
        return Logprobs(self.tempered.detach(), self.raw)


class Policy(nn.Module):
    """FSDP gathers weights around `forward`, so the embedding and the head must both be used inside this one."""

    def __init__(self, model: PreTrainedModel, temperature: float, frozen_tower: bool) -> None:
        super().__init__()
        self.model, self.temperature, self.frozen_tower = model, temperature, frozen_tower
        self.weight_names = [name for name, _ in model.named_parameters()]  # taken before any adapter is added

    def forward(self, batch: Batch) -> Logprobs:
        devices.trim_heap()
        hidden = hidden_states(self.model, batch, batch.segments.attend, must_see=not self.frozen_tower)
        hidden = hidden.index_select(0, batch.predictors)
        chunks = zip(hidden.split(HEAD_CHUNK), batch.targets.split(HEAD_CHUNK), strict=True)
        # Each chunk's logits are dropped at once, and computed again in the backward pass.
        tempered, raw = zip(*(checkpoint(self._head, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
        return Logprobs(torch.cat(tempered), torch.cat(raw))

    def _head(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.lm_head(hidden).float()  # [chunk, vocabulary]
        raw = -nn.functional.cross_entropy(logits, targets, reduction="none")
        if self.temperature == 1:
            return raw, raw.detach()
        return -nn.functional.cross_entropy(logits / self.temperature, targets, reduction="none"), raw.detach()

    def see(self, pixels: Pixels) -> list[Tensor]:
        return see(self.model, pixels)

    def without_adapter(self, batch: Batch) -> Logprobs:
        with lora.switched_off(self.model):
            return self(batch)

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        """One at a time, frozen ones too: a sleeping engine keeps nothing. Every rank must iterate."""
        return ((name, self.full_weight(name)) for name in self.weight_names)

    def full_weight(self, name: str) -> Tensor:
        """Gathered from all ranks, in the compute precision, with the adapter merged in."""
        owner, _, kind = name.rpartition(".")
        module = self.model.get_submodule(owner)
        weight = getattr(module, kind).detach().to(devices.compute_dtype()).full_tensor()
        if kind == "weight" and isinstance(module, lora.LoraLayer):
            return in_compute_precision(lora.full_update(module).added_to(weight), name)
        return weight
