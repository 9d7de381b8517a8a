"""AdamW and gradient clipping, with the paper's settings, for GRPO and the warm-up alike."""

import torch
from torch import nn
from torch.optim import AdamW

from pj import ranks
from pj.packing import Group

MAX_GRAD_NORM = 1.0
MOMENTS = ("exp_avg", "exp_avg_sq")


class OffloadedAdamW(AdamW):
    """Its moments live in host memory, and visit the GPU one weight at a time."""

    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        parameters = group["params"]
        for parameter in parameters:
            state, group["params"] = self.state[parameter], [parameter]
            state.update({key: state[key].to(parameter.device) for key in MOMENTS})
            super().step()
            state.update({key: state[key].to("cpu") for key in MOMENTS})
        group["params"] = parameters


def make_optimizer(policy: nn.Module, lr: float, offload: bool = False) -> AdamW:
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    kind = OffloadedAdamW if offload else AdamW
    optimizer = kind(trained, lr=lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, fused=True)
    # Made now, not by the first step: a checkpoint loads into them, and too little memory shows before any sampling.
    for parameter in trained:
        moments = {key: torch.zeros_like(parameter).to("cpu" if offload else parameter.device) for key in MOMENTS}
        optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
    return optimizer


def tokens_per_rank(groups: list[Group]) -> float:
    """An update's response tokens, averaged over ranks.

    FSDP averages gradients over ranks, so dividing each summed loss by this gives the mean over the whole update,
    however it is split.
    """
    tokens = sum(len(sample.tokens) for group in groups for sample in group.samples)
    return sum(ranks.gather([tokens])) / ranks.world_size()


def clip_and_step(optimizer: AdamW) -> float:
    """Apply the accumulated gradient, and return its norm before clipping."""
    norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_GRAD_NORM, foreach=True)
    norm = norm.full_tensor()  # type: ignore[attr-defined]
    if torch.isfinite(norm):
        optimizer.step()
    else:
        ranks.say(f"warning: the gradient norm is {norm.item()}, so this update is skipped")
    optimizer.zero_grad()
    return norm.item()
