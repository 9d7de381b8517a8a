"""Keeping Adam's moments and the reference model in host memory, for models that wouldn't otherwise fit."""

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy
from torch.optim import AdamW

MOMENTS = ("exp_avg", "exp_avg_sq")


def placement(offload: bool) -> OffloadPolicy:
    """Where FSDP keeps a model's shards."""
    return CPUOffloadPolicy(pin_memory=torch.cuda.is_available()) if offload else OffloadPolicy()


class OffloadedAdamW(AdamW):
    """The same maths, with the moments in host memory. They move to the GPU one weight at a time."""

    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        parameters = group["params"]
        for parameter in parameters:
            group["params"] = [parameter]
            state = self.state[parameter]
            state.update({key: state[key].to(parameter.device) for key in MOMENTS})
            super().step()
            state.update({key: state[key].to("cpu") for key in MOMENTS})
        group["params"] = parameters
