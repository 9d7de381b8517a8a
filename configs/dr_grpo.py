"""Dr. GRPO (Liu et al., 2025, arXiv 2503.20783) on the demo. For a real model, add --base=qwen3_4b."""

import math
from functools import partial

from pj import grpo

base = "tiny"
out_dir = "runs/dr_grpo"

# Section 3.2 removes two of GRPO's divisions. That by the group's deviation overweights easy and hard cases.
advantages = partial(grpo.advantages, divide_by_std=False)
# That by a sample's length punishes a long wrong answer less than a short one.
loss_mean = "constant"

policy_loss = partial(grpo.policy_loss, dual_clip=math.inf)  # PPO's own clip
kl_coef = 0
