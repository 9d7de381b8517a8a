"""The pool of groups in flight, for carry_over and skip_equal_groups. The paper uses neither.

A step would wait for its longest sample. So carry_over more groups are kept in flight than it needs, and it ends as
soon as enough are complete. The others keep their tokens, and continue in the next step, under the new weights.
With skip_equal_groups, a group whose rewards are all equal leaves the pool, and the run's next case takes its place.
A case's orders enter, wait and leave together.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple

from pj.config import Config
from pj.rollout import Rollout, Sampler, by_case, compute_rewards
from pj.runtime import ranks
from pj.runtime.devices import timed
from pj.runtime.errors import StopAndSave
from pj.runtime.ranks import permutation
from pj.runtime.user_functions import parameters_of
from pj.runtime.watchdog import interruptible
from pj.samples import Group, Sample

MIN_BATCHES_TRIED = 10  # skip_equal_groups gives up after skipping so many steps' worth, and as many as there are cases


class Carried(NamedTuple):
    number: int
    first_step: int
    samples: list[Sample]


class Pool(NamedTuple):
    """What is left between two steps. Every rank holds all of it, and so does a checkpoint."""

    carried: Sequence[Carried] = ()  # oldest first
    skipped: int = 0  # groups, in the whole run


def uses_pool(config: Config) -> bool:
    return bool(config.carry_over or config.skip_equal_groups)


@dataclass
class PoolSampler(Sampler):
    # The pool after each step. The previous step's is kept too, for a run that stops and saves before its update.
    pools: dict[int, Pool]

    def generate(self, step: int) -> Rollout:
        """Sample until a step's groups are complete."""
        config = self.config
        size = config.prompts_per_step
        pool = self.pools[step - 1]
        first_steps = {old.number: old.first_step for old in pool.carried}  # by number, of all ranks' groups in flight
        groups = self._carried_groups(step, pool)  # this rank's
        prompts = len(self.cases) * config.orders  # in all of the data
        passes = 0
        skipped: dict[int, float] = {}  # by number, the reward that all its samples got
        while True:
            # Start extra groups, in case more are skipped. If they aren't needed, the next step begins them afresh.
            extra = min(len(skipped), size)
            fresh = fresh_numbers(step, len(first_steps), pool.skipped + len(skipped), extra, prompts, config)
            groups += self.new_groups(step, fresh)
            first_steps |= dict.fromkeys(fresh, step)
            candidates = dict(islice(first_steps.items(), size + config.carry_over))
            with closing(self.engine.decode(self.jobs(groups), pausable=True)) as decoding:
                while (chosen := groups_to_train(step, candidates, _complete(groups, config), config)) is None:
                    with interruptible(), timed("generate"):
                        passes += len(list(islice(decoding, passes_between_checks(passes))))
            equal = self._equal_rewards([group for group in groups if group.number in chosen])
            if not equal:
                break
            skipped |= equal
            if len(skipped) >= max(prompts, MIN_BATCHES_TRIED * size):
                remedy = f"finish the run with --max_steps={step - 1}" if step > 1 else "check the reward"
                raise StopAndSave(
                    f"skip_equal_groups can't fill step {step}: {len(skipped)} groups had equal rewards, with a mean "
                    f"of {fmean(skipped.values()):.3g}. There is nothing to learn from those: {remedy}"
                )
            groups = [group for group in groups if group.number not in equal]
            first_steps = {number: first_step for number, first_step in first_steps.items() if number not in equal}

        if config.carry_over:  # shuffle, or the first minibatch would get the longest samples
            cases = by_case(chosen, config.orders)
            order = permutation(len(cases), config.seed, "minibatches", step)
            chosen = [number for index in order for number in cases[index]]
        trained = [replace(group, index=chosen.index(group.number)) for group in groups if group.number in chosen]
        waiting = candidates.keys() - chosen
        left = [Carried(group.number, group.first_step, group.samples) for group in groups if group.number in waiting]
        self.pools[step] = Pool(sorted(ranks.all_gather(left)), pool.skipped + len(skipped))
        self.pools.pop(step - 2, None)
        return Rollout(trained, passes, list(skipped.values()))

    def _carried_groups(self, step: int, pool: Pool) -> list[Group]:
        """Rebuild this rank's share of the pool. The samples are copied, so that the pool stays as it was."""
        groups = self.new_groups(step, [carried.number for carried in pool.carried])
        for group in groups:
            carried = pool.carried[group.index]
            group.first_step = carried.first_step
            group.samples = [
                Sample([*sample.tokens], [*sample.logprobs], sample.finished, stale_tokens=len(sample.tokens))
                for sample in carried.samples
            ]
        return groups

    def _equal_rewards(self, groups: list[Group]) -> dict[int, float]:
        """Find the groups that skip_equal_groups drops, on all ranks. Return their rewards by their numbers."""
        if not self.config.skip_equal_groups:
            return {}
        compute_rewards(groups, self.engine.encoder, self.config.reward)
        dropped = [case for case in by_case(groups, self.config.orders) if _has_no_signal(case, self.config)]
        return dict(ranks.all_gather([(group.number, group.samples[0].reward) for group in chain(*dropped)]))


def _complete(groups: list[Group], config: Config) -> set[int]:
    cases = by_case(groups, config.orders)
    complete = [case for case in cases if all(sample.finished for group in case for sample in group.samples)]
    return set(ranks.all_gather([group.number for group in chain(*complete)]))


def _has_no_signal(case: Sequence[Group], config: Config) -> bool:
    """Every order's rewards are equal. Advantages that compare the orders also learn where those differ."""
    if not all(group.is_mixed is False for group in case):
        return False
    return (
        "case_rewards" not in parameters_of(config.advantages) or len({group.samples[0].reward for group in case}) == 1
    )


def fresh_numbers(step: int, in_flight: int, skipped: int, extra: int, prompts: int, config: Config) -> range:
    """The groups that fill the pool. Unless some are skipped, none is from the next epoch: each trains on its own."""
    size = config.prompts_per_step
    trained = (step - 1) * size
    stop = trained + skipped + size + config.carry_over + extra
    epoch_end = math.ceil(step / (prompts // size)) * (prompts // size) * size
    return range(trained + skipped + in_flight, stop if config.skip_equal_groups else min(stop, epoch_end))


def groups_to_train(step: int, first_steps: dict[int, int], complete: set[int], config: Config) -> list[int] | None:
    """The numbers of the oldest complete groups; or None, if decoding must go on.

    The step also waits for any group that would otherwise exceed max_staleness, so long answers are never left out.
    """
    size = config.prompts_per_step
    ready = [number for number in first_steps if number in complete]
    # The oldest `due` groups can't wait. If 70 must be trained on by the next step, which takes 64, then 6 are due.
    slacks = [first_step + config.max_staleness - step for first_step in first_steps.values()]
    due = max(0, *(i + 1 - slack * size for i, slack in enumerate(slacks)))
    return ready[:size] if len(ready) >= size and complete.issuperset(islice(first_steps, due)) else None


def passes_between_checks(passes: int) -> int:
    """Sync by passes, not on a timer, so that runs are deterministic. A step then overshoots by 3% at most."""
    return 1 + passes // 32
