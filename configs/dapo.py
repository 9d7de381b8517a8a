"""DAPO (Yu et al., 2025, arXiv 2503.14476) on the demo. For a real model, add --base=qwen3_4b."""

import math
from functools import partial

from pj import grpo
from pj.reward import Parser, parse_scores, ranking_reward

base = "tiny"
out_dir = "runs/dapo"

kl_coef = 0  # section 2.3
policy_loss = partial(grpo.policy_loss, clip_high=0.28, dual_clip=math.inf)  # 3.1: clip-higher
skip_equal_groups = True  # 3.2: dynamic sampling
loss_mean = "tokens"  # 3.3: the token-level loss


def reward(completion: str, target: str, tokens: list[int], parse_verdict: Parser = parse_scores) -> dict[str, float]:
    overlong = min(max(len(tokens) - 16384, 0) / 4096, 1)  # 3.4: the soft overlong punishment
    return {"ranking": ranking_reward(completion, target, parse_verdict), "overlong": -overlong}


def lr_schedule(step: int, steps: int) -> float:
    return min(step / 20, 1)  # 4.1: a linear warm-up
