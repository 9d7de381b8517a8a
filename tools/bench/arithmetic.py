"""The floating-point operations that a job needs, and how fast the machine can do them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from pj.config import Config
from pj.fsdp import layers_of
from pj.models.families import family_of
from pj.models.layers import attention_layers, empty_model
from pj.models.prompt import Prompt
from pj.runtime import devices
from tools.bench.measure import seconds
from tools.bench.workloads import Workload

DENSE_BF16_PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


class Forward(NamedTuple):
    """One group's forward pass, with its prompt once and causal attention as a triangle."""

    tower_matrices: int
    tower_attention: int
    text_matrices: int
    text_attention: int


def forward(folder: Path, prompt: Prompt, lengths: Sequence[int]) -> Forward:
    """For a prompt with one image of one tile. A recurrent layer counts only for its projections."""
    model = empty_model(folder)
    text = model.get_decoder()
    vision = model.config.vision_config
    tower_layers = [layer for layer in layers_of(model) if layer not in layers_of(text)]
    image_tokens = len(prompt.image_slots)
    shared = len(prompt.tokens)
    patches = image_tokens * family_of(model.config).patches_per_token
    per_patch = sum(map(_weights, tower_layers)) + _weights(model, (nn.Conv2d, nn.Conv3d))
    projection = _weights(model) - sum(map(_weights, [*tower_layers, text, model.lm_head]))

    inputs = [length - 1 for length in lengths]  # nothing is predicted from a sample's last token
    pairs = shared * (shared + 1) // 2 + sum(n * shared + n * (n + 1) // 2 for n in inputs)
    return Forward(
        tower_matrices=2 * (patches * per_patch + image_tokens * projection),
        tower_attention=4 * patches**2 * vision.hidden_size * len(tower_layers),
        text_matrices=2 * ((shared + sum(inputs)) * _weights(text) + sum(lengths) * _weights(model.lm_head)),
        text_attention=4 * pairs * sum(layer.o_proj.in_features for layer in attention_layers(model)),
    )


def floor(workload: Workload, folder: Path) -> dict[str, float]:
    """A step is five forward passes' worth: sampling, the reference, the policy, and two for the gradient."""
    lengths = [workload.response_tokens] * Config.group_size
    group = forward(folder / workload.model, workload.load_prompts(folder)[0], lengths)
    tower = group.tower_matrices + group.tower_attention
    flops = workload.prompts * (5 * sum(group) - (4 * tower if workload.freeze_vision else 0))
    return {"flops": flops, "flops_per_second": (rate := matrix_rate()), "seconds": flops / rate}


def matrix_rate() -> float:
    side = 8192 if torch.cuda.is_available() else 2048
    square = torch.randn(side, side, dtype=devices.compute_dtype(), device=devices.device())
    return 2 * side**3 / seconds(lambda: square @ square, repeats=9)


def peak_rate() -> float:
    """NVIDIA's figure, against which MFU is usually given. For other hardware, that of a large matrix product."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return next((peak for model, peak in DENSE_BF16_PEAKS.items() if model in name), 0) or matrix_rate()


def _weights(module: nn.Module, kinds: tuple[type[nn.Module], ...] = (nn.Linear,)) -> int:
    return sum(part.get_parameter("weight").numel() for part in module.modules() if isinstance(part, kinds))
