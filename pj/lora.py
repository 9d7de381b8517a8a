"""The LoRA adapter that a run trains: peft's layers, on every linear layer of the language model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from pj.adapters import LowRank
from pj.seeds import seed_for

ADAPTER = "default"


def add_adapter(model: PreTrainedModel, rank: int, alpha: float) -> None:
    """Everything but the adapter is frozen."""
    language_model = set(model.get_decoder().modules())
    targets = [name for name, m in model.named_modules() if m in language_model and isinstance(m, nn.Linear)]
    settings = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    inject_adapter_in_model(settings, model, ADAPTER, low_cpu_mem_usage=True)


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def initial_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """As peft draws them, but seeded by name, so that any number of ranks starts alike. B is 0: no change yet."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed_for(seed, name)))


def layers(model: nn.Module) -> dict[str, LoraLayer]:
    """By the name of the weight that each adapts."""
    return {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def full_update(layer: LoraLayer) -> LowRank:
    """Gathered from all ranks, in fp32."""
    a, b = (factor[ADAPTER].weight.detach().full_tensor() for factor in (layer.lora_A, layer.lora_B))
    return LowRank(a, b, layer.scaling[ADAPTER])


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    adapted = layers(model).values()
    for layer in adapted:
        layer.enable_adapters(False)
        # peft has just frozen them too, and FSDP decides in its first pass, for good, which weights have gradients.
        for factor in (layer.lora_A, layer.lora_B):
            factor.requires_grad_(True)
    try:
        yield
    finally:
        for layer in adapted:
            layer.enable_adapters(True)
