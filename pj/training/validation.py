"""Validation: one greedy completion for each case, with its reward. Every rank must make the same calls."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from pj.case import Case, Group
from pj.config import Config
from pj.models.prompt import Prompt
from pj.rollout import Sampler, compute_rewards
from pj.runtime import ranks
from pj.training.sync_check import check_first_tokens

BATCH_SIZE = 256  # prompts that a rank validates at once, since their pixels take memory


class Validation:
    """The first batch's `jobs` can be decoded with the next step's samples, so that both wait for one longest."""

    def __init__(self, sampler: Sampler, cases: Sequence[Case], config: Config) -> None:
        orders = sampler.options.orders
        self.sampler = sampler
        self.cases = cases
        self.config = config
        self.batch_size = math.ceil(BATCH_SIZE / orders) * orders * ranks.world_size()
        self.first_batch = self._batch(0) if cases else []
        self.jobs = sampler.jobs(self.first_batch, greedy=True)

    def finish(self) -> list[Group] | None:
        """Decode whatever is left, and return this rank's groups of one sample. None if there are no cases."""
        if not self.cases:
            return None
        finished = self._finish(self.first_batch)
        self.first_batch = []  # frees its pixels before the update
        self.jobs = []
        for start in range(self.batch_size, len(self.cases), self.batch_size):
            finished += self._finish(self._batch(start))
        return finished

    def _batch(self, start: int) -> list[Group]:
        stop = start + self.batch_size
        return self.sampler.empty_groups(self.cases[start:stop], range(start, stop), size=1)

    def _finish(self, groups: list[Group]) -> list[Group]:
        self.sampler.decode(self.sampler.jobs(groups, greedy=True))
        check_first_tokens(groups, self.sampler.policy, self.config)  # or a broken engine's figures could choose best/
        compute_rewards(groups, self.sampler.engine.encoder, self.sampler.options.reward)
        return [replace(group, prompt=Prompt([], torch.empty(0))) for group in groups]  # without their pixels
