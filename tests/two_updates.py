"""Runs train.update_policy on fixed samples and records each update's weights and gradients. Also a torchrun script."""

import json
import random
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from plain import in_tower
from support import algorithm_of, small_config, update_on_made_up_samples

import train
from pj.data.rows import read_cases
from pj.fsdp import load_policy, load_ref_model, make_optimizer
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime import devices, ranks
from pj.samples import Group, Sample, share_start

TEMPERATURE, KL_COEF = 0.7, 0.3
REF_MODEL_SCALE = 1.03125  # so that the ref_model can't be mistaken for the old policy
# Cases by update. On two ranks: one rank with images and one without; then a single prompt, and a rank with none.
UPDATES = [[0, 1, 2, 3], [4]]
LENGTHS = {0: [9, 1, 4], 1: [2, 2, 3], 2: [30, 5, 12], 3: [1, 1, 1], 4: [7, 15, 3]}
ADVANTAGES = {0: [1.2, -0.5, -0.7], 1: [0.0, 0.0, 0.0], 2: [-1.0, 0.1, 0.9], 3: [0.5, 0.5, -1.0], 4: [1.0, -1.1, 0.1]}


def samples_of(row, order=0):
    rng = random.Random(row + 10 * order)
    return [
        Sample([rng.randrange(20, 250) for _ in range(length)], [0.0] * length, advantage=advantage)
        for length, advantage in zip(LENGTHS[row], ADVANTAGES[row], strict=True)
    ]


def groups_of(row, case, orders, encoder):
    prompts = [encoder.prompt(shown) for shown in case.in_orders(orders)]
    share_start(prompts)
    assert all(prompt.start for prompt in prompts) == (orders > 1)
    return [Group(prompt, samples_of(row, order)) for order, prompt in enumerate(prompts)]


def record(folder, data, example=None, orders=1, **changes):
    changes |= algorithm_of(example) if example else {}
    config = small_config(folder, data, "unused", **{"temperature": TEMPERATURE, "kl_coef": KL_COEF, **changes})
    encoder, (cases, _) = PromptEncoder(folder, {}), read_cases(str(data), "train")
    updates = [
        [group for row in ranks.shard(rows) for group in groups_of(row, cases[row], orders, encoder)]
        for rows in UPDATES
    ]
    policy = load_policy(StoredWeights(folder), config)
    ref_model = load_ref_model(StoredWeights(folder), policy, config)
    policy.cache_image_features([group.prompt for groups in updates for group in groups])
    for name, parameter in ref_model.named_parameters() if ref_model and not config.lora_rank else ():
        parameter.to_local().mul_(1 if config.freeze_vision and in_tower(name) else REF_MODEL_SCALE)
    optimizer, recorded, original = make_optimizer(policy, config.lr), [], train.clip_and_step

    def record_then_step(optimizer):
        tied = policy.model.lm_head.weight is policy.model.get_input_embeddings().weight
        assert tied == policy.model.config.tie_word_embeddings
        named = dict(policy.model.named_parameters())
        weights = {name: p.detach().full_tensor().clone() for name, p in named.items()}
        gradients = {name: p.grad.full_tensor().clone() for name, p in named.items() if p.grad is not None}
        recorded.append({"weights": weights, "gradients": gradients})
        return original(optimizer)

    with patch.object(train, "clip_and_step", record_then_step):
        return update_on_made_up_samples(policy, ref_model, optimizer, updates, config.with_checks()), recorded


if __name__ == "__main__":
    usual_dtype = devices.compute_dtype
    with devices.process_group():
        for folder, data, changes, out in json.loads(sys.argv[1]):
            devices.compute_dtype = (lambda: torch.bfloat16) if changes.pop("bf16", False) else usual_dtype
            result = record(Path(folder), data, **changes)
            if ranks.is_main():
                torch.save(result, out)
