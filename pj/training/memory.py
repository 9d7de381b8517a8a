"""Will this run fit? A rough estimate of one rank's peak memory, and the settings to change if it won't.

It needs only the model's config, so it comes before any weights are fetched. All sizes are in bytes.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from pj.config import Config
from pj.engines import CPU_CACHE_BYTES, choose_engine
from pj.fsdp import layers_of
from pj.models.families import family_of
from pj.models.weights import model_folder, tensor_parallel_sizes
from pj.policy import HEAD_CHUNK, PolicyOptions, empty_policy
from pj.runtime import devices
from pj.runtime.errors import UserError
from pj.runtime.storage import free_bytes

GIB = 2**30
ENGINE_WORKSPACE = 3 * GIB  # the engine's own activations and CUDA graphs
CUDA_OVERHEAD = 3 * GIB  # contexts, NCCL's buffers, and what a sleeping engine keeps
FRAGMENTATION = 1.1


@dataclass(frozen=True)
class Machine:
    ranks: int
    memory: float  # per rank
    is_gpu: bool = True

    @property
    def itemsize(self) -> int:
        return 2 if self.is_gpu else 4


PAPER_MACHINE = Machine(ranks=8, memory=79 * GIB)  # what an 80 GB GPU has


class Count(NamedTuple):
    """Of parameters."""

    total: int
    trained: int


@dataclass(frozen=True)
class Architecture:
    model: Count
    layer: Count  # the largest
    root: Count  # all that is in no layer
    layers: int
    width: int
    mlp_width: int
    query_width: int
    key_width: int
    vocabulary: int
    tower_layers: int
    tower_width: int
    tower_mlp_width: int
    patches_per_token: int
    tower_is_trained: bool

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.model.trained  # a weight and two moments, in fp32


def architecture(folder: Path, config: Config) -> Architecture:
    return _architecture(folder, config.freeze_vision, config.lora_rank)


@cache
def _architecture(folder: Path, freeze_vision: bool, lora_rank: int) -> Architecture:
    def count(module: nn.Module) -> Count:
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in module.parameters()]
        return Count(sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained))

    model = empty_policy(folder, Config(freeze_vision=freeze_vision, lora_rank=lora_rank).subset(PolicyOptions)).model
    whole, layers = count(model), [count(layer) for layer in layers_of(model)]
    text, vision = model.config.text_config, model.config.vision_config
    head_size = model.get_decoder().layers[0].self_attn.head_dim
    return Architecture(
        model=whole,
        layer=max(layers),
        root=Count(whole.total - sum(c.total for c in layers), whole.trained - sum(c.trained for c in layers)),
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        mlp_width=text.intermediate_size,
        query_width=text.num_attention_heads * head_size,
        key_width=text.num_key_value_heads * head_size,
        vocabulary=text.vocab_size,
        tower_layers=len(layers) - text.num_hidden_layers,
        tower_width=vision.hidden_size,
        tower_mlp_width=vision.intermediate_size,
        patches_per_token=family_of(model.config).patches_per_token,
        tower_is_trained=not (freeze_vision or lora_rank),
    )


def resident(shape: Architecture, config: Config, machine: Machine) -> float:
    """What the trainer holds all the time: its shards of the weights, Adam's moments and the reference."""
    total, trained = shape.model
    weights = 4 * trained + machine.itemsize * (total - trained)
    moments = 0 if config.offload_optimizer and machine.is_gpu else 8 * trained
    has_reference = config.kl_coef and not config.lora_rank and not (config.offload_reference and machine.is_gpu)
    return (weights + moments + (machine.itemsize * total if has_reference else 0)) / machine.ranks


def update_tensors(shape: Architecture, config: Config, machine: Machine, tokens: int) -> float:
    """At the peak of a backward pass over `tokens`, of which one prompt's worth stand for images."""
    size = machine.itemsize
    gradients = 4 * shape.model.trained / machine.ranks
    # Whole for a while: the root, the layer at work and the next, with the gradients that are not yet scattered.
    gathered = size * (shape.root.total + 3 * shape.layer.total + shape.root.trained) + (size + 8) * shape.layer.trained

    # Per token, a layer keeps its norms' inputs in fp32, attention's inputs and output, and four stages of its MLP.
    normed = 2 * shape.width + shape.query_width + shape.key_width
    layer = (4 + 2 * size) * normed + size * (2 * shape.query_width + 3 * shape.key_width + 4 * shape.mlp_width)
    tower_layer = size * (16 * shape.tower_width + 4 * shape.tower_mlp_width)
    patches = min(tokens, config.max_prompt_tokens) * shape.patches_per_token
    if config.activation_checkpointing:  # only each layer's input is kept, and one layer at a time is computed again
        kept, tower_kept = size * shape.width, size * shape.tower_width
        at_work = max(tokens * (layer + 2 * size * shape.mlp_width), patches * tower_layer)
    else:
        kept, tower_kept, at_work = layer, tower_layer, 2 * size * tokens * shape.mlp_width
    activations = tokens * shape.layers * kept + shape.tower_is_trained * patches * shape.tower_layers * tower_kept

    logits = 16 * min(tokens, HEAD_CHUNK) * shape.vocabulary + 16 * tokens * shape.width
    scattering_the_root = 8 * shape.root.trained  # in fp32, and by then the activations are gone
    passing = max(activations + max(at_work, logits), scattering_the_root)
    return resident(shape, config, machine) + gradients + gathered + passing


@dataclass(frozen=True)
class Estimate:
    rollout: float
    update: float  # on a full micro-batch
    longest_update: float  # on the longest prompt with the longest response
    engine: float  # what the engine may use
    engine_minimum: float  # its weights, and the keys and values of one longest sample

    def excess(self, machine: Machine) -> float:
        """0 if all fits."""
        overflows = (self.rollout - machine.memory, max(self.update, self.longest_update) - machine.memory)
        return sum(max(0, overflow) for overflow in (*overflows, self.engine_minimum - self.engine))


def estimate(shape: Architecture, config: Config, machine: Machine) -> Estimate:
    longest, size = config.max_prompt_tokens + config.max_response_tokens, machine.itemsize
    weights = size * shape.model.total / config.tensor_parallel
    engine_minimum = weights + 2 * size * shape.layers * shape.key_width * longest / config.tensor_parallel
    if machine.is_gpu:
        engine, engine_minimum = config.engine_memory * machine.memory, engine_minimum + ENGINE_WORKSPACE
    else:
        engine = engine_minimum = weights + CPU_CACHE_BYTES
    overhead = CUDA_OVERHEAD if machine.is_gpu else 0
    update, longest_update = (
        FRAGMENTATION * update_tensors(shape, config, machine, tokens) + overhead
        for tokens in (config.micro_batch_tokens, longest)
    )
    # A frozen tower runs while the engine is awake, and FSDP gathers the root for it: a buffer, and its copy.
    looking = 0 if shape.tower_is_trained else 2 * size * shape.root.total
    rollout = resident(shape, config, machine) + engine + looking + overhead
    return Estimate(rollout, update, longest_update, engine, engine_minimum)


def require_gpu(config: Config) -> None:
    """The recipes ask for vLLM so that they never fall back in silence. With a small model they may run on a CPU."""
    if (
        config.engine == "vllm"
        and not torch.cuda.is_available()
        and _parameters(config) >= devices.NEEDS_GPU_PARAMETERS
    ):
        raise UserError(
            f"{config.model} needs a GPU, and torch finds none: {devices.why_no_gpu()}. "
            "Without a GPU, --dry_run plans this run, and the config `tiny` trains a small judge"
        )


def _parameters(config: Config) -> float:
    """With no download: a folder's are counted, and a hub model's are read off its name, as in Qwen3-VL-4B."""
    if ((folder := Path(config.model).expanduser()) / "config.json").exists():
        return architecture(folder, config).model.total
    named = None if folder.exists() else re.search(r"(?<![\w.])(\d+(\.\d+)?)B\b", folder.name, re.IGNORECASE)
    return float(named[1]) * 1e9 if named else 0


def plan_for_run(config: Config, folder: Path, engine: str) -> str:
    ranks, local_ranks = _launched_ranks(default=1)
    if torch.cuda.is_available():
        machine = Machine(ranks, torch.cuda.get_device_properties().total_memory)
    else:
        machine = Machine(ranks, _host_memory() / local_ranks, is_gpu=False)
    return _plan(config, folder, engine, machine, local_ranks)


def plan_for_dry_run(config: Config) -> str:
    """For a rank on each GPU here, or without one, for the paper's machine. What would stop the run is only noted."""
    ranks, local_ranks = _launched_ranks(default=devices.gpu_count() or PAPER_MACHINE.ranks)
    memory = torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else PAPER_MACHINE.memory
    lines = []
    if not torch.cuda.is_available():
        lines.append(f"there is no GPU here, so this plan is for GPUs like the paper's ({devices.why_no_gpu()})")
    try:
        engine = choose_engine(config.engine)
    except UserError as error:
        engine, lines = config.engine, [*lines, f"warning: {error}"]
    try:
        folder = model_folder(config.model, ["config.json"])
        return "\n".join([*lines, _plan(config, folder, engine, Machine(ranks, memory), local_ranks)])
    except UserError as error:
        return f"no memory estimate: {error}"


def _launched_ranks(default: int) -> tuple[int, int]:
    """In all, and on this node."""
    ranks = int(os.environ.get("WORLD_SIZE", default))
    return ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks))


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _plan(config: Config, folder: Path, engine: str, machine: Machine, local_ranks: int) -> str:
    if engine == "vllm":
        widths = tensor_parallel_sizes(folder, local_ranks)
    else:  # the torch engine never spans ranks
        widths, config = [1], replace(config, tensor_parallel=1)
    if config.tensor_parallel not in widths:
        raise UserError(
            f"tensor_parallel = {config.tensor_parallel} must divide both the ranks on a node ({local_ranks}) and the "
            f"model's attention heads. Use {' or '.join(map(str, widths))}, or another --nproc_per_node"
        )
    shape = architecture(folder, config)
    peak, longest = estimate(shape, config, machine), config.max_prompt_tokens + config.max_response_tokens
    kind, (total, trained) = "GPU" if machine.is_gpu else "rank", shape.model
    lines = [
        f"estimated peak memory per {kind}, on {machine.ranks} x {_gib(machine.memory)}, "
        f"training {trained / 1e6:,.1f}M of {total / 1e6:,.1f}M parameters:",
        f"  rollout {_gib(peak.rollout):>10}  of which the engine has {_gib(peak.engine)}; it needs "
        f"{_gib(peak.engine_minimum)} or more",
        f"  update  {_gib(peak.update):>10}  for {config.micro_batch_tokens:,} tokens, and {_gib(peak.longest_update)} "
        f"for the longest sample of {longest:,}",
    ]
    if not machine.is_gpu and total >= devices.NEEDS_GPU_PARAMETERS:
        lines.append(devices.slow_cpu_warning(config.model))
    if peak.excess(machine):
        lines.append(f"warning: this is unlikely to fit. {advice(folder, config, machine, widths)}")
    return "\n".join([*lines, *_disk_warning(shape, config, machine), *_shutdown_warning(shape)])


def advice(folder: Path, config: Config, machine: Machine, widths: list[int]) -> str:
    """Take each remedy that helps, until it fits. Then give back those that the later ones have made needless."""

    def excess(changes: dict[str, Any]) -> float:
        changed = replace(config, **changes)
        return estimate(architecture(folder, changed), changed, machine).excess(machine)

    chosen: dict[str, Any] = {}
    for _ in range(2):  # a remedy may help only once a later one is in place
        for remedy in _remedies(config, widths):
            if excess(chosen | remedy) < excess(chosen):
                chosen |= remedy
    if excess(chosen):
        return "No setting is enough: it needs more GPUs, or larger ones"
    for key in list(chosen):
        if not excess(without := {other: value for other, value in chosen.items() if other != key}):
            chosen = without
    flags = " ".join(f"--{key}={value}" for key, value in chosen.items())
    changes_result = chosen.keys() & {"lora_rank", "max_response_tokens"}
    return f"It should with {flags}{', which changes the result' if changes_result else ''}"


def _remedies(config: Config, widths: list[int]) -> Iterator[dict[str, Any]]:
    """Those that cost least come first, and those that change the result last."""
    yield {"activation_checkpointing": True}
    yield from ({"micro_batch_tokens": tokens} for tokens in (16384, 8192, 4096))
    yield from ({"engine_memory": share} for share in (0.5, 0.4, 0.6, 0.3, 0.7))
    yield from ({"tensor_parallel": width} for width in widths)
    yield {"offload_optimizer": True}
    yield {"offload_reference": True}
    yield {"lora_rank": config.lora_rank or 32}
    yield from ({"max_response_tokens": tokens} for tokens in (16384, 8192, 4096))


def _disk_warning(shape: Architecture, config: Config, machine: Machine) -> list[str]:
    """A new checkpoint is written before an old one is deleted."""
    has_best = config.val_data is not None
    checkpoints = (config.keep_checkpoints + has_best + 1) * shape.checkpoint_bytes
    needed = checkpoints + (1 + has_best + bool(config.warmup_steps)) * machine.itemsize * shape.model.total
    folder = Path(config.out_dir).expanduser().resolve()
    used = sum(file.stat().st_size for file in folder.rglob("*") if file.suffix in (".distcp", ".safetensors"))
    free = free_bytes(folder)
    if needed <= used + free:
        return []
    return [
        f"warning: checkpoints and exports can take {_gib(needed)}, and {config.out_dir} has room for "
        f"{_gib(used + free)}. Choose another out_dir, or lower keep_checkpoints"
    ]


def _shutdown_warning(shape: Architecture) -> list[str]:
    launcher = Path(f"/proc/{os.getppid()}/cmdline")
    if "TORCHELASTIC_RUN_ID" not in os.environ or shape.checkpoint_bytes < GIB or not launcher.exists():
        return []
    if "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ or re.search(b"--shutdown.timeout", launcher.read_bytes()):
        return []
    return [
        "warning: torchrun kills its ranks 30 seconds after a SIGTERM or Ctrl-C, which may be too soon for this run "
        "to save. Give torchrun --shutdown-timeout 1800"
    ]


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
