"""The policy's weights under FSDP2: shard them over the ranks, step the optimizer, and gather them for the engine.

Each rank holds a slice of every weight's rows, with their gradients and Adam's moments. A pass gathers one layer at a
time, in bf16 on a GPU and fp32 on a CPU. Gradients are averaged over the ranks in fp32.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.optim import AdamW
from transformers import GradientCheckpointingLayer

from pj.config import Config
from pj.grpo import Size
from pj.models import lora
from pj.models.weights import StoredWeights
from pj.packing import Batch, Logprobs
from pj.policy import Policy, empty_policy
from pj.runtime import devices, ranks
from pj.runtime.errors import warn
from pj.runtime.offload import MOMENTS, OffloadedAdamW, placement
from pj.samples import Group

RefModel = Callable[[Batch], Logprobs]

MAX_GRAD_NORM = 1.0


@torch.no_grad()
def load_policy(weights: StoredWeights, config: Config, trainable: bool = True) -> Policy:
    """Build the policy empty, shard it, and have each rank read its own rows. No rank ever holds the whole model."""
    policy = empty_policy(weights.folder, config, trainable, weights.is_bf16)
    offload = config.offload_reference and not trainable  # to host memory
    apply_fsdp(policy, offload)
    buffers = dict(policy.named_buffers(remove_duplicate=False))
    policy.to_empty(device="cpu" if offload else devices.device())
    for name, buffer in buffers.items():  # to_empty has wiped the rotary frequencies too
        owner, _, attribute = name.rpartition(".")
        setattr(policy.get_submodule(owner), attribute, buffer)

    for name, parameter in policy.model.named_parameters():
        per_rank = math.ceil(len(parameter) / ranks.world_size())  # as FSDP splits them: the last ranks may get fewer
        rows = slice(ranks.rank() * per_rank, (ranks.rank() + 1) * per_rank)
        if lora.is_adapter_weight(name):
            shard = lora.initial_weight(name, parameter.shape, config.seed)[rows]
        else:
            shard = weights.read(name.replace(".base_layer.", "."), parameter.shape, rows)
        parameter.to_local().copy_(shard)
    return policy


def load_ref_model(weights: StoredWeights, policy: Policy, config: Config) -> RefModel:
    """The policy as the run began, frozen. The KL term keeps the policy near it."""
    return policy.without_adapter if config.lora_rank else load_policy(weights, config, trainable=False)


def apply_fsdp(policy: Policy, offload: bool = False) -> None:
    mesh = init_device_mesh(devices.device().type, (ranks.world_size(),))
    precision = MixedPrecisionPolicy(devices.compute_dtype(), reduce_dtype=torch.float32, cast_forward_inputs=False)
    for unit in [*layers_of(policy), policy]:
        fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=placement(offload), reshard_after_forward=True)
    register_fsdp_forward_method(policy, Policy.encode_images.__name__)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """What FSDP gathers one at a time. The rest, chiefly the embedding and the head, is gathered for the whole pass."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def make_optimizer(policy: nn.Module, lr: float, offload: bool = False) -> AdamW:
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    optimizer_class = OffloadedAdamW if offload else AdamW
    optimizer = optimizer_class(trained, lr=lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, fused=True)
    # Made now, not by the first step: a checkpoint loads into them, and too little memory shows before any sampling.
    for parameter in trained:
        moments = {key: torch.zeros_like(parameter).to("cpu" if offload else parameter.device) for key in MOMENTS}
        optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
    return optimizer


def size_per_rank(groups: list[Group]) -> Size:
    """Count a minibatch's samples and their tokens, as a mean over the ranks.

    FSDP averages gradients over ranks, so dividing each summed loss by one of these gives the mean over the whole
    minibatch, however it is split into ranks and micro-batches.
    """
    lengths = ranks.all_gather([len(sample.tokens) for group in groups for sample in group.samples])
    return Size(samples=len(lengths) / ranks.world_size(), tokens=sum(lengths) / ranks.world_size())


def clip_and_step(optimizer: AdamW) -> float:
    """Apply the accumulated gradient, and return its norm before clipping."""
    norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_GRAD_NORM, foreach=True)
    norm = norm.full_tensor()  # type: ignore[attr-defined]
    if torch.isfinite(norm):
        optimizer.step()
    else:
        warn(f"the gradient norm is {norm.item()}, so this update is skipped")
    optimizer.zero_grad()
    return norm.item()


def full_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Gather each weight in turn, frozen ones too, since a sleeping engine keeps nothing. Every rank must iterate."""
    return ((name, full_weight(policy, name)) for name in policy.weight_names)


def full_weight(policy: Policy, name: str) -> Tensor:
    """Gather one weight from all ranks, in the compute precision, with any adapter merged in."""
    owner, _, attribute = name.rpartition(".")
    module = policy.model.get_submodule(owner)
    weight = getattr(module, attribute).detach().to(devices.compute_dtype()).full_tensor()
    if attribute == "weight" and isinstance(module, lora.LoraLayer):
        # The adapter's change is often below bf16's resolution. Stochastic rounding keeps it on average.
        return lora.stochastic_round(lora.full_update(module).added_to(weight), name)
    return weight
