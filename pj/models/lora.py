"""LoRA: adapters on disk in peft's layout, the adapter that a run trains, and rounding a merged weight to bf16.

The layers are peft's. We merge adapters ourselves, a tensor at a time, which peft's own loader can't.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from pj.runtime import devices
from pj.runtime.errors import UserError, first_line
from pj.runtime.ranks import seed_for

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
OTHER_WEIGHTS = "non_lora_*"  # where some trainers put the vision tower or its projection
PREFIX = "base_model.model."
ADAPTER = "default"
# With any of these, the adapted weight is not simply W + scale * B @ A.
VARIANTS = (
    *("use_dora", "lora_bias", "fan_in_fan_out", "layer_replication", "target_parameters", "trainable_token_indices"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # init_lora_weights that leave the base weights unchanged
BF16_STEP = 2**16  # between neighbouring bf16 numbers, in an fp32's bits: bf16 drops the lower 16


class LowRank(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float

    def added_to(self, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        """Merge into a new fp32 tensor. Merging in place and undoing it later would accumulate bf16 rounding error."""
        b, a = (factor.flatten(1).to(weight.device, torch.float32) for factor in (self.b[rows], self.a))
        return torch.addmm(weight.flatten(1).float(), b, a, alpha=self.scale).view(weight.shape)


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).exists()


class Adapter:
    def __init__(self, folder: Path, name: str, name_of: Callable[[str], str] = str) -> None:
        """`name_of` gives the parameter that a stored key stands for."""
        self.folder = folder
        self.name = name
        self._name_of = name_of
        self.updates: dict[str, LowRank] = {}  # by the name of the weight that each adapts
        self.replaced: dict[str, Tensor] = {}  # full replacement weights, as with peft's modules_to_save
        if others := sorted(file.name for file in folder.glob(OTHER_WEIGHTS)):
            raise UserError(
                f"{name} also has trained weights in {others[0]}, a pickle, which is never loaded. "
                "Merge the adapter with the tool that trained it, and use that as the model"
            )
        try:
            settings = json.loads((folder / CONFIG).read_bytes())
            self._refuse_variants(settings)
            self.base: str | None = settings.get("base_model_name_or_path")
            self._parse_tensors(load_file(folder / WEIGHTS), settings)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, re.error, SafetensorError) as error:
            raise UserError(
                f"{name} is not a LoRA adapter that can be read ({type(error).__name__}: {first_line(error)}). "
                f"It needs peft's {CONFIG} and {WEIGHTS}; a .bin is a pickle, and is never loaded"
            ) from None

    def applied_to(self, weight: Tensor, name: str, rows: slice) -> Tensor:
        """Apply the adapter to `weight`, which is the slice `rows` of the base weight `name`."""
        if name in self.replaced:
            weight = self.replaced[name][rows].to(weight.device)
        return self.updates[name].added_to(weight, rows) if name in self.updates else weight

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights that the adapter changes."""
        whole = {name: tuple(weight.shape) for name, weight in self.replaced.items()}
        return whole | {name: (len(b), *a.shape[1:]) for name, (a, b, _) in self.updates.items()}

    def _refuse_variants(self, settings: dict[str, Any]) -> None:
        found = [key for key in VARIANTS if settings.get(key)]
        if settings["peft_type"] != "LORA":
            found.append(f"peft_type {settings['peft_type']}")
        if settings.get("init_lora_weights", True) not in PLAIN_INITS:
            found.append(f"init_lora_weights {settings['init_lora_weights']}")
        if found:
            raise UserError(
                f"{self.name} is not plain LoRA ({found[0]}): merge it with peft, and use that as the model"
            )

    def _parse_tensors(self, tensors: dict[str, Tensor], settings: dict[str, Any]) -> None:
        if not tensors:
            raise ValueError("it holds no weights")
        for key, tensor in tensors.items():
            if not key.endswith((".lora_A.weight", ".lora_B.weight")):
                self.replaced[self._name_of(key.removeprefix(PREFIX).replace(".base_layer.", "."))] = tensor
                continue
            stem = key.rpartition(".lora_")[0]
            module = stem.removeprefix(PREFIX)
            a = tensors[f"{stem}.lora_A.weight"]
            b = tensors[f"{stem}.lora_B.weight"]
            alphas = (settings.get("alpha_pattern") or {}).items()
            alpha = next((n for p, n in alphas if re.fullmatch(rf"(.*\.)?({p})", module)), settings["lora_alpha"])
            if not alpha:
                raise UserError(
                    f"{self.name}: its lora_alpha is {alpha}, so it would change nothing. Some exporters write that "
                    f"by mistake: put the value that it was trained with in its {CONFIG}"
                )
            scale = alpha / (len(a) ** 0.5 if settings.get("use_rslora") else len(a))
            self.updates[self._name_of(f"{module}.weight")] = LowRank(a, b, scale)


def write_adapter(folder: Path, base: str, earlier: Sequence[Adapter], trained: dict[str, LowRank]) -> None:
    """Save an adapter equivalent to the `earlier` ones followed by `trained`, which applies directly to `base`.

    B1 @ A1 + B2 @ A2 is one product of wider factors: [B1 B2] @ [A1; A2].
    """
    replaced: dict[str, Tensor] = {}
    stacks: dict[str, list[LowRank]] = {}
    for adapter in earlier:
        replaced |= adapter.replaced
        stacks = {name: stack for name, stack in stacks.items() if name not in adapter.replaced}
        for name, update in adapter.updates.items():
            stacks.setdefault(name, []).append(update)
    for name, update in trained.items():
        stacks.setdefault(name, []).append(update)

    rank = max(sum(len(update.a) for update in stack) for stack in stacks.values())
    scale = next(iter(trained.values())).scale
    tensors = {}
    for name, stack in stacks.items():
        a = torch.cat([update.a.float().cpu() for update in stack])
        b = torch.cat([update.b.float().cpu() * (update.scale / scale) for update in stack], dim=1)
        stem = PREFIX + name.removesuffix(".weight")
        padding = rank - len(a)  # zeros give all layers the same rank
        tensors[f"{stem}.lora_A.weight"] = torch.cat([a, a.new_zeros(padding, *a.shape[1:])])
        tensors[f"{stem}.lora_B.weight"] = torch.cat([b, b.new_zeros(len(b), padding, *b.shape[2:])], dim=1)
    for name, weight in replaced.items():
        module, _, kind = name.rpartition(".")
        tensors[f"{PREFIX}{module}{'.base_layer' if f'{module}.weight' in stacks else ''}.{kind}"] = weight

    targets = [name.removesuffix(".weight") for name in stacks]
    settings = LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=targets, base_model_name_or_path=base)
    settings.save_pretrained(str(folder))
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


def add_adapter(model: PreTrainedModel, rank: int, alpha: float) -> None:
    """Add an adapter to each linear layer of the language model, and freeze everything else."""
    language_model = set(model.get_decoder().modules())
    targets = [name for name, m in model.named_modules() if m in language_model and isinstance(m, nn.Linear)]
    settings = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    inject_adapter_in_model(settings, model, ADAPTER, low_cpu_mem_usage=True)


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def initial_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's initialization (uniform A, zero B), but seeded by name, so that it is the same for any world size."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed_for(seed, name)))


def layers(model: nn.Module) -> dict[str, LoraLayer]:
    """The LoRA layers, by the name of the weight that each adapts."""
    return {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def full_update(layer: LoraLayer) -> LowRank:
    """Gather a layer's two factors from all ranks, in fp32."""
    a, b = (factor[ADAPTER].weight.detach().full_tensor() for factor in (layer.lora_A, layer.lora_B))
    return LowRank(a, b, layer.scaling[ADAPTER])


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    adapted = layers(model).values()
    for layer in adapted:
        layer.enable_adapters(False)
        # peft also freezes a disabled adapter, and FSDP records only once, in its first pass, which weights train.
        for factor in (layer.lora_A, layer.lora_B):
            factor.requires_grad_(True)
    try:
        yield
    finally:
        for layer in adapted:
            layer.enable_adapters(True)


def stochastic_round(weight: Tensor, name: str) -> Tensor:
    """fp32 -> the compute precision, rounding up with a probability that keeps the mean. A bf16 number is unchanged.

    The base weight is a bf16 number, and the paper's LoRA moves it less than halfway to the next one, so rounding to
    the nearest would undo most of the training. The noise is seeded by name, so every rank and sync agrees.
    """
    if weight.dtype != torch.float32 or devices.compute_dtype() == torch.float32:
        return weight.to(devices.compute_dtype())
    generator = torch.Generator(weight.device).manual_seed(seed_for("rounding", name))
    bits = torch.randint(BF16_STEP, weight.shape, generator=generator, dtype=torch.int32, device=weight.device)
    return bits.add_(weight.view(torch.int32)).bitwise_and_(-BF16_STEP).view(torch.float32).bfloat16()
