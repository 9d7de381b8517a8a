"""A rough estimate of one rank's peak memory, from the model's config alone. All sizes are in bytes."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import nn

from pj.config import Config
from pj.engines import CPU_CACHE_BYTES
from pj.families import family_of
from pj.model import HEAD_CHUNK
from pj.sharding import empty_policy, layers_of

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

    model = empty_policy(folder, Config(freeze_vision=freeze_vision, lora_rank=lora_rank)).model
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
