"""Validation: one greedy completion for each case, with its reward. Every rank must make the same calls."""

import math
from collections.abc import Sequence

from pj.case import Case
from pj.rollout import Sampler, compute_rewards
from pj.runtime import ranks
from pj.samples import Group
from pj.training.metrics import gathered
from pj.training.run import Run
from pj.training.sync_check import check_first_tokens

BATCH_SIZE = 256  # prompts that a rank validates at once, since their pixels take memory


def validate_if_due(run: Run, sampler: Sampler) -> None:
    if run.needs_validation():
        run.log_validation(validate(sampler, run.data.validation))
        sampler.engine.clear_caches()  # a resumed run doesn't repeat this validation, and must round alike


def validate(sampler: Sampler, cases: Sequence[Case]) -> list[Group]:
    """Return every case as a group of one rewarded sample."""
    config = sampler.config
    size = math.ceil(BATCH_SIZE / config.orders) * config.orders * ranks.world_size()
    validated = []
    for start in range(0, len(cases), size):
        groups = sampler.empty_groups(cases[start : start + size], range(start, start + size), size=1)
        sampler.decode(sampler.jobs(groups, greedy=True))
        check_first_tokens(groups, sampler.policy, config)  # or a broken engine's figures could choose best/
        compute_rewards(groups, sampler.engine.encoder, config.reward)
        validated += gathered(groups)
    return validated
