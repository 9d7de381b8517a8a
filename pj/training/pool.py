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
from typing import NamedTuple

from pj.case import Group, Sample
from pj.engines import Job
from pj.rollout import Rollout, RolloutOptions, Sampler, by_case, compute_rewards
from pj.runtime import ranks
from pj.runtime.devices import timed
from pj.runtime.errors import NoMixedGroups
from pj.runtime.ranks import permutation
from pj.runtime.user_functions import takes
from pj.runtime.watchdog import interruptible

MIN_BATCHES_TRIED = 10  # skip_equal_groups gives up after skipping so many steps' worth, and as many as there are cases


class Carried(NamedTuple):
    number: int
    first_step: int
    samples: list[Sample]


class Pool(NamedTuple):
    """What is left between two steps. Every rank holds all of it, and so does a checkpoint."""

    carried: Sequence[Carried] = ()  # oldest first
    skipped: int = 0  # groups, in the whole run


@dataclass
class PooledRollout(Rollout):
    pool: Pool  # what is left for the next step
    skipped_rewards: Sequence[float]  # one for each group that skip_equal_groups has dropped


def generate_from_pool(sampler: Sampler, step: int, pool: Pool, val_jobs: list[Job]) -> PooledRollout:
    """Sample until a step's groups are complete. Validation's jobs share the batch, and may be left unfinished."""
    options = sampler.options
    size = options.prompts_per_step
    first_steps = {old.number: old.first_step for old in pool.carried}  # by number, of all ranks' groups in flight
    groups = _carried_groups(sampler, step, pool)  # this rank's
    prompts = len(sampler.cases) * options.orders  # in all of the data
    passes = 0
    skipped: dict[int, float] = {}  # by number, the reward that all its samples got
    while True:
        # Spares get a head start on replacing skipped groups. If they aren't needed, the next step begins them afresh.
        spares = min(len(skipped), size)
        fresh = fresh_numbers(step, len(first_steps), pool.skipped + len(skipped), spares, prompts, options)
        groups += sampler.new_groups(step, fresh)
        first_steps |= dict.fromkeys(fresh, step)
        candidates = dict(islice(first_steps.items(), size + options.carry_over))
        with closing(sampler.engine.decode(sampler.jobs(groups) + val_jobs, pausable=True)) as decoding:
            while (chosen := groups_to_train(step, candidates, _complete(groups, options), options)) is None:
                with interruptible(), timed("generate"):
                    passes += len(list(islice(decoding, passes_between_checks(passes))))
        if not options.skip_equal_groups:
            break
        compute_rewards([group for group in groups if group.number in chosen], sampler.engine.encoder, options.reward)
        flat = [case for case in by_case(groups, options.orders) if _has_no_signal(case, options)]
        equal = dict(ranks.all_gather([(group.number, group.samples[0].reward) for group in chain(*flat)]))
        if not equal:
            break
        skipped |= equal
        if len(skipped) >= max(prompts, MIN_BATCHES_TRIED * size):
            raise NoMixedGroups(step, size - len(equal), list(skipped.values()))
        groups = [group for group in groups if group.number not in equal]
        first_steps = {number: first_step for number, first_step in first_steps.items() if number not in equal}

    if options.carry_over:  # shuffled, or the first minibatch would get the longest samples and weigh their tokens less
        cases = by_case(chosen, options.orders)
        chosen = [number for i in permutation(len(cases), options.seed, "minibatches", step) for number in cases[i]]
    trained = [replace(group, index=chosen.index(group.number)) for group in groups if group.number in chosen]
    waiting = candidates.keys() - chosen
    left = [Carried(group.number, group.first_step, group.samples) for group in groups if group.number in waiting]
    next_pool = Pool(sorted(ranks.all_gather(left)), pool.skipped + len(skipped))
    return PooledRollout(trained, passes, next_pool, list(skipped.values()))


def _carried_groups(sampler: Sampler, step: int, pool: Pool) -> list[Group]:
    """Rebuild this rank's share of the pool. The samples are copied, since a signal saves the pool as it was."""
    groups = sampler.new_groups(step, [carried.number for carried in pool.carried])
    for group in groups:
        carried = pool.carried[group.index]
        group.first_step = carried.first_step
        group.samples = [
            Sample([*sample.tokens], [*sample.logprobs], sample.finished, stale_tokens=len(sample.tokens))
            for sample in carried.samples
        ]
    return groups


def _complete(groups: list[Group], options: RolloutOptions) -> set[int]:
    cases = by_case(groups, options.orders)
    complete = [case for case in cases if all(sample.finished for group in case for sample in group.samples)]
    return set(ranks.all_gather([group.number for group in chain(*complete)]))


def _has_no_signal(case: Sequence[Group], options: RolloutOptions) -> bool:
    """Every order's rewards are equal. Advantages that compare the orders also learn where those differ."""
    if not all(group.is_mixed is False for group in case):
        return False
    return not takes(options.advantages, "case_rewards") or len({group.samples[0].reward for group in case}) == 1


def fresh_numbers(step: int, in_flight: int, skipped: int, spares: int, prompts: int, options: RolloutOptions) -> range:
    """The groups that fill the pool. Unless some are skipped, none is from the next epoch: each trains on its own."""
    size = options.prompts_per_step
    trained = (step - 1) * size
    stop = trained + skipped + size + options.carry_over + spares
    epoch_end = math.ceil(step / (prompts // size)) * (prompts // size) * size
    return range(trained + skipped + in_flight, stop if options.skip_equal_groups else min(stop, epoch_end))


def groups_to_train(
    step: int, first_steps: dict[int, int], complete: set[int], options: RolloutOptions
) -> list[int] | None:
    """The numbers of the oldest complete groups; or None, if decoding must go on.

    The step also waits for any group that would otherwise exceed max_staleness, so long answers are never left out.
    """
    size = options.prompts_per_step
    ready = [number for number in first_steps if number in complete]
    # The oldest `due` groups can't wait. If 70 must be trained on by the next step, which takes 64, then 6 are due.
    slacks = [first_step + options.max_staleness - step for first_step in first_steps.values()]
    due = max(0, *(i + 1 - slack * size for i, slack in enumerate(slacks)))
    return ready[:size] if len(ready) >= size and complete.issuperset(islice(first_steps, due)) else None


def passes_between_checks(passes: int) -> int:
    """Ranks compare notes by passes and not by the clock, so that a run repeats. A step overshoots by 3% at most."""
    return 1 + passes // 32
