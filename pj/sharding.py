"""Load a policy without ever holding it whole: build it empty, shard it, and let each rank read its own rows."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from transformers import GradientCheckpointingLayer

from pj import devices, lora, ranks
from pj.config import Config
from pj.model import Logprobs, Policy, empty_model
from pj.packing import Batch
from pj.weights import StoredWeights

Reference = Callable[[Batch], Logprobs]


def empty_policy(folder: Path, config: Config, trainable: bool = True, is_bf16: bool = False) -> Policy:
    """On the meta device. Trained weights are fp32, as bf16 would round small updates away; frozen ones needn't be."""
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
        if not parameter.requires_grad:  # on a CPU, FSDP widens it to fp32 a layer at a time
            parameter.data = parameter.to(torch.bfloat16 if is_bf16 else devices.compute_dtype())
    return policy.train(trainable)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """What FSDP gathers one at a time. The rest, the embedding and head above all, is gathered for the whole pass."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def shard(policy: Policy, offload: bool = False) -> None:
    mesh = init_device_mesh(devices.device().type, (ranks.world_size(),))
    precision = MixedPrecisionPolicy(devices.compute_dtype(), reduce_dtype=torch.float32, cast_forward_inputs=False)
    home = CPUOffloadPolicy(pin_memory=torch.cuda.is_available()) if offload else OffloadPolicy()
    for unit in [*layers_of(policy), policy]:
        fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=home, reshard_after_forward=True)
    register_fsdp_forward_method(policy, "see")


@torch.no_grad()
def load_policy(weights: StoredWeights, config: Config, trainable: bool = True) -> Policy:
    policy = empty_policy(weights.folder, config, trainable, weights.is_bf16)
    shard(policy, offload := config.offload_reference and not trainable)
    buffers = dict(policy.named_buffers(remove_duplicate=False))
    policy.to_empty(device="cpu" if offload else devices.device())
    for name, buffer in buffers.items():  # to_empty has wiped the rotary frequencies too
        owner, _, kind = name.rpartition(".")
        setattr(policy.get_submodule(owner), kind, buffer)

    for name, parameter in policy.model.named_parameters():
        per_rank = -(-len(parameter) // ranks.world_size())  # as FSDP deals them out: the last ranks may get fewer
        rows = slice(ranks.rank() * per_rank, (ranks.rank() + 1) * per_rank)
        if lora.is_adapter_weight(name):
            mine = lora.initial_weight(name, parameter.shape, config.seed)[rows]
        else:
            mine = weights.read(name.replace(".base_layer.", "."), parameter.shape, rows)
        parameter.to_local().copy_(mine)
    return policy


def load_reference(weights: StoredWeights, policy: Policy, config: Config) -> Reference | None:
    """The policy as it started, which the KL term holds it near."""
    if not config.kl_coef:
        return None
    return policy.without_adapter if config.lora_rank else load_policy(weights, config, trainable=False)
