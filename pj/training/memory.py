"""Will this run fit? A rough estimate of one rank's peak memory, and the settings to change if it won't.

It needs only the model's config, so it comes before any weights are fetched. All sizes are in bytes.
"""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from transformers import PretrainedConfig

from pj.config import Config
from pj.engines.base import CPU_CACHE_BYTES
from pj.fsdp import layers_of
from pj.models.families import family_of
from pj.models.folders import tensor_parallel_sizes
from pj.models.layers import attention_layers, recurrent_layers
from pj.policy import HEAD_CHUNK, empty_policy
from pj.runtime import devices, ranks
from pj.runtime.errors import UserError, warn

GIB = 2**30
ENGINE_WORKSPACE = 3 * GIB  # the engine's own activations and CUDA graphs
CUDA_OVERHEAD = 3 * GIB  # contexts, NCCL's buffers, and what a sleeping engine keeps
FRAGMENTATION = 1.1
MIN_STATES = 107  # vLLM wants a cache block for each of its 320 samples, and one sample's recurrent states fill three
DELTA_RULE_TENSORS = 23  # what a recurrent layer saves per token, in fp32 tensors of its values' size

REMEDIES = (
    "Try these with --dry_run, the cheapest first: activation_checkpointing, a lower micro_batch_tokens, another "
    "engine_memory, a higher tensor_parallel, offload_optimizer and offload_reference. "
    "Two more change the result: lora_rank, and a lower max_response_tokens"
)
SHUTDOWN = (
    "unless it was given --shutdown-timeout 1800 or the like, torchrun kills its ranks 30 seconds after a SIGTERM or "
    "Ctrl-C, which may be too soon for this run to save"
)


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
    """Numbers of parameters."""

    total: int
    trained: int


@dataclass(frozen=True)
class Architecture:
    model: Count
    layer: Count  # the largest
    root: Count  # everything outside the layers: FSDP's root unit
    text: PretrainedConfig
    vision: PretrainedConfig | None
    q_size: int  # heads * head_dim
    kv_size: int
    cached_values: int  # in the KV cache, for each token
    state_bytes: int  # of any recurrent layers, for one sequence
    tower_layers: int
    patches_per_token: int
    tower_is_trained: bool

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.model.trained  # a weight and two moments, in fp32


def architecture(folder: Path, config: Config) -> Architecture:
    def count(module: nn.Module) -> Count:
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in module.parameters()]
        return Count(sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained))

    model = empty_policy(folder, config).model
    whole = count(model)
    layers = [count(layer) for layer in layers_of(model)]
    text = model.config.get_text_config()
    attention = attention_layers(model)
    family = family_of(model.config)
    head_dim = attention[0].head_dim
    return Architecture(
        model=whole,
        layer=max(layers),
        root=Count(whole.total - sum(c.total for c in layers), whole.trained - sum(c.trained for c in layers)),
        text=text,
        vision=family.vision,
        q_size=text.num_attention_heads * head_dim,
        kv_size=text.num_key_value_heads * head_dim,
        cached_values=2 * len(attention) * text.num_key_value_heads * head_dim,
        state_bytes=sum(layer.state_bytes for layer in recurrent_layers(model)),
        tower_layers=len(layers) - text.num_hidden_layers,
        patches_per_token=family.patches_per_token,
        tower_is_trained=not (config.freeze_vision or config.lora_rank),
    )


def resident(arch: Architecture, config: Config, machine: Machine) -> float:
    """What the trainer holds all the time: its shards of the weights, Adam's moments and the reference."""
    total, trained = arch.model
    weights = 4 * trained + machine.itemsize * (total - trained)
    moments = 0 if config.offload_optimizer and machine.is_gpu else 8 * trained
    has_reference = config.kl_coef and not config.lora_rank and not (config.offload_reference and machine.is_gpu)
    return (weights + moments + (machine.itemsize * total if has_reference else 0)) / machine.ranks


def update_tensors(arch: Architecture, config: Config, machine: Machine, tokens: int) -> float:
    """Peak memory of a backward pass over `tokens`, of which up to one prompt's length are image tokens."""
    size = machine.itemsize
    text = arch.text
    vision = arch.vision
    gradients = 4 * arch.model.trained / machine.ranks
    # Unsharded at once: the root, the current layer and the next, and the gradients not yet reduce-scattered.
    gathered = size * (arch.root.total + 3 * arch.layer.total + arch.root.trained) + (size + 8) * arch.layer.trained

    # Per token, a layer saves its norms' inputs in fp32, attention's inputs and output, and four MLP activations.
    normed = 2 * text.hidden_size + arch.q_size + arch.kv_size
    layer = (4 + 2 * size) * normed + size * (2 * arch.q_size + 3 * arch.kv_size + 4 * text.intermediate_size)
    if arch.state_bytes:  # transformers' own delta rule saves far more, in fp32. The fast kernels need less
        layer += 4 * DELTA_RULE_TENSORS * text.linear_num_value_heads * text.linear_value_head_dim
    tower_width = vision.hidden_size if vision else 0
    tower_layer = size * (16 * tower_width + 4 * (vision.intermediate_size if vision else 0))
    patches = min(tokens, config.max_prompt_tokens) * arch.patches_per_token
    if config.activation_checkpointing:  # only each layer's input is saved, and one layer at a time is recomputed
        saved = size * text.hidden_size
        tower_saved = size * tower_width
        transient = max(tokens * (layer + 2 * size * text.intermediate_size), patches * tower_layer)
    else:
        saved = layer
        tower_saved = tower_layer
        transient = 2 * size * tokens * text.intermediate_size
    activations = tokens * text.num_hidden_layers * saved
    activations += arch.tower_is_trained * patches * arch.tower_layers * tower_saved

    logits = 16 * min(tokens, HEAD_CHUNK) * text.vocab_size + 16 * tokens * text.hidden_size
    root_reduce_scatter = 8 * arch.root.trained  # in fp32, after the activations are freed
    backward = max(activations + max(transient, logits), root_reduce_scatter)
    return resident(arch, config, machine) + gradients + gathered + backward


class Estimate(NamedTuple):
    rollout: float
    update: float  # on a full micro-batch
    longest_update: float  # on the longest prompt with the longest response
    engine: float  # what the engine may use
    engine_minimum: float  # its weights, and the KV cache of one longest sample


def estimate(arch: Architecture, config: Config, machine: Machine) -> Estimate:
    longest = config.max_prompt_tokens + config.max_response_tokens
    size = machine.itemsize
    weights = size * arch.model.total / config.tensor_parallel
    if machine.is_gpu:
        cache = (size * arch.cached_values * longest + MIN_STATES * arch.state_bytes) / config.tensor_parallel
        engine = config.engine_memory * machine.memory
        engine_minimum = weights + cache + ENGINE_WORKSPACE
    else:
        engine = engine_minimum = weights + CPU_CACHE_BYTES
    overhead = CUDA_OVERHEAD if machine.is_gpu else 0
    update, longest_update = (
        FRAGMENTATION * update_tensors(arch, config, machine, tokens) + overhead
        for tokens in (config.micro_batch_tokens, longest)
    )
    # A frozen tower and validation's check of the sync run while the engine is awake. FSDP gathers the root (a buffer
    # and its copy) and two layers for them, and one layer's activations exist at a time.
    forward = 2 * (arch.root.total + arch.layer.total) + 4 * config.max_prompt_tokens * arch.text.intermediate_size
    rollout = resident(arch, config, machine) + engine + size * forward + overhead
    return Estimate(rollout, update, longest_update, engine, engine_minimum)


def this_machine(default_ranks: int) -> Machine:
    world = int(os.environ.get("WORLD_SIZE", default_ranks))
    if torch.cuda.is_available():
        return Machine(world, torch.cuda.get_device_properties().total_memory)
    return Machine(world, devices.memory_per_rank(), is_gpu=False)


def print_plan(config: Config, folder: Path, engine: str, machine: Machine) -> None:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", machine.ranks))
    if engine != "vllm":  # the torch engine never spans ranks
        config = replace(config, tensor_parallel=1)
    elif config.tensor_parallel not in (sizes := tensor_parallel_sizes(folder, local_ranks)):
        raise UserError(
            f"tensor_parallel = {config.tensor_parallel} must divide both the ranks on a node ({local_ranks}) and the "
            f"model's attention heads. Use {' or '.join(map(str, sizes))}, or another --nproc_per_node"
        )
    arch = architecture(folder, config)
    peak = estimate(arch, config, machine)
    kind = "GPU" if machine.is_gpu else "rank"
    ranks.print0(
        f"estimated peak memory per {kind}, on {machine.ranks} x {_gib(machine.memory)}, "
        f"training {arch.model.trained / 1e6:,.1f}M of {arch.model.total / 1e6:,.1f}M parameters:\n"
        f"  rollout {_gib(peak.rollout):>10}  of which the engine has {_gib(peak.engine)}; it needs "
        f"{_gib(peak.engine_minimum)} or more\n"
        f"  update  {_gib(peak.update):>10}  for {config.micro_batch_tokens:,} tokens, and {_gib(peak.longest_update)} "
        f"for the longest sample of {config.max_prompt_tokens + config.max_response_tokens:,}"
    )
    _warn_if_disk_is_small(arch, config, machine)
    if not machine.is_gpu:
        devices.warn_if_too_large_for_cpu(config.model, arch.model.total)
    if max(peak.rollout, peak.update, peak.longest_update) > machine.memory or peak.engine_minimum > peak.engine:
        warn(f"this is unlikely to fit. {REMEDIES}")
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if is_torchrun and arch.checkpoint_bytes >= GIB and "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" not in os.environ:
        warn(SHUTDOWN)


def _warn_if_disk_is_small(arch: Architecture, config: Config, machine: Machine) -> None:
    has_best = config.val_data is not None
    checkpoints = config.keep_checkpoints + has_best + 1  # a new one is written before an old one is deleted
    exports = 1 + has_best + bool(config.sft_steps)
    needed = checkpoints * arch.checkpoint_bytes + exports * machine.itemsize * arch.model.total
    folder = Path(config.out_dir).expanduser().resolve()
    used = sum(file.stat().st_size for file in folder.rglob("*") if file.suffix in (".distcp", ".safetensors"))
    available = used + shutil.disk_usage(next(filter(Path.exists, [folder, *folder.parents]))).free
    if needed > available:
        warn(
            f"checkpoints and exports can take {_gib(needed)}, and {config.out_dir} has room for {_gib(available)}. "
            "Choose another out_dir, or lower keep_checkpoints"
        )


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
