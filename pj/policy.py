"""A packed row -> the log-prob of each sampled token. The model is transformers' own, run with packing's attention."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from pj.config import Config
from pj.models import lora
from pj.models.delta_net import Recur
from pj.models.families import concat_pixels, family_of
from pj.models.features import FeatureCache
from pj.models.layers import Attend, empty_model
from pj.packing import Batch, Logprobs
from pj.runtime import devices
from pj.samples import Pixels, Prompt

HEAD_CHUNK = 1024  # tokens whose logits exist at once: 0.6 GB with a vocabulary of 150,000


class Policy(nn.Module):
    """FSDP gathers weights around `forward`, so the embedding and the head must both be used inside this one."""

    def __init__(self, model: PreTrainedModel, temperature: float, frozen_tower: bool) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        self.frozen_tower = frozen_tower
        self.weight_names = [name for name, _ in model.named_parameters()]  # taken before any adapter is added
        self.feature_cache = FeatureCache()

    def forward(self, batch: Batch) -> Logprobs:
        if self.frozen_tower and not batch.pixels:
            features = batch.features
        else:  # a trained tower runs even without images, since under FSDP all ranks must go through the same layers
            features = encode_images(self.model, batch.pixels)
        hidden = hidden_states(self.model, batch, features, batch.segments.attend, batch.segments.recur)  # [T, D]
        hidden = hidden.index_select(0, batch.logit_index)  # [N, D]
        chunks = zip(hidden.split(HEAD_CHUNK), batch.targets.split(HEAD_CHUNK), strict=True)
        # Each chunk's logits are dropped at once, and computed again in the backward pass.
        results = [checkpoint(self._head, *chunk, use_reentrant=False) for chunk in chunks]
        return Logprobs(*map(torch.cat, zip(*results, strict=True)))

    def _head(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.model.lm_head(hidden).float()  # [chunk, vocabulary]
        logprobs = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)
        tempered = -F.nll_loss(logprobs, targets, reduction="none")
        with torch.no_grad():
            raw = tempered.detach() if self.temperature == 1 else -F.cross_entropy(logits, targets, reduction="none")
            entropy = -logprobs.exp().mul_(logprobs).sum(-1)
        return tempered, raw, entropy

    def without_adapter(self, batch: Batch) -> Logprobs:
        with lora.disabled(self.model):
            return self(batch)

    def encode_images(self, pixels: Pixels) -> list[Tensor]:
        """Run the vision tower. This is a method so that FSDP can gather the weights around it too."""
        return encode_images(self.model, pixels)

    @devices.timed("vision")
    def cache_image_features(self, prompts: Sequence[Prompt]) -> None:
        """Replace the prompts' pixels by features, if the tower is frozen. Each image is then encoded once in a run."""
        if self.frozen_tower:
            self.feature_cache.attach(prompts, self.encode_images)


def encode_images(model: PreTrainedModel, pixels: Pixels) -> list[Tensor]:
    """Compute [image tokens, D] features. The first replace the images' embeddings, and any others feed early layers.

    Without images it runs on a dummy image, and returns none of its tokens.
    """
    family = family_of(model.config)  # all that differs between models
    features = family.encode_images(model, pixels or concat_pixels([family.dummy_image()]))
    return features if pixels else [level[:0] for level in features]


def hidden_states(model: PreTrainedModel, batch: Batch, features: list[Tensor], attend: Attend, recur: Recur) -> Tensor:
    """[T, D] from the language model's last layer."""
    family = family_of(model.config)
    text_model = model.get_decoder()
    embeddings = text_model.embed_tokens(batch.tokens)
    if features:  # they go to the prompt's slots, not wherever the image token occurs: a sampled one is just a token
        embeddings = embeddings.index_copy(0, batch.image_slots, features[0])
    is_image = torch.zeros_like(batch.tokens, dtype=torch.bool).index_fill(0, batch.image_slots, True)
    return text_model(
        inputs_embeds=embeddings[None],
        position_ids=family.position_ids(batch.positions[:, None]),
        use_cache=False,
        attend=attend,
        recur=recur,
        **family.layer_inputs(features[1:], is_image[None]),
    ).last_hidden_state.squeeze(0)


def empty_policy(folder: Path, config: Config, trainable: bool = True, is_bf16: bool = False) -> Policy:
    """Build the policy without weights. Trained ones will be fp32, as bf16 would round small updates away."""
    model = empty_model(folder)
    policy = Policy(model, config.temperature, frozen_tower=config.freeze_vision or config.lora_rank > 0)
    model.requires_grad_(trainable and not config.freeze_vision)
    for module in (model.get_decoder(), model.lm_head):
        module.requires_grad_(trainable)
    if trainable and config.lora_rank:
        lora.add_adapter(model, config.lora_rank, config.lora_alpha or config.lora_rank)
    if trainable and config.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # only reentrant checkpointing needs it; it would backprop a frozen tower
    for parameter in model.parameters():
        if not parameter.requires_grad:  # a frozen weight needs no fp32 copy
            parameter.data = parameter.to(torch.bfloat16 if is_bf16 else devices.compute_dtype())
    return policy.train(trainable)  # activation checkpointing needs train mode; these models use no dropout
