"""Cases -> groups of samples, and their rewards: for a training step, or for validation.

A Case is a question, its images, the responses to judge and their true `ranking`. Its prompt is the model's own chat
template around two messages, with the images at the size that the model's processor gives them:

    system   Check each claim against the image, reason in <think>, then give each answer a different score, 1 to 10.
    user     (the images) [Question] ... [Assistant 1's Answer] ... [Assistant 2's Answer] ...

That is the gist of the system message, which the config's `prompts` can replace. The prompt ends with an opened
<think>. A sample, or completion, is what the judge writes from there on: "response tokens" are a sample's tokens.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import torch

from pj import grpo
from pj.data.cases import Case
from pj.data.orders import in_orders
from pj.engines import Engine, Job, Sampling
from pj.models.prompt import Prompt, PromptEncoder, share_start
from pj.packing import Group, Sample
from pj.policy import Policy
from pj.reward import pair_reward, ranking_reward
from pj.runtime import ranks
from pj.runtime.devices import timed
from pj.runtime.errors import NoMixedGroups, UnusableRow, UserError
from pj.runtime.ranks import permutation, seed_for
from pj.runtime.user_functions import call_reward, takes
from pj.runtime.watchdog import interruptible

T = TypeVar("T")
Reward = str | Callable[..., Any]  # a name in REWARDS, or the config's own reward(completion, target)
Verdicts = list[Group]  # this rank's share of a validation, with one greedy sample in each group

REWARDS = {"ranking": ranking_reward, "pair": pair_reward}
MIN_BATCHES_TRIED = 10  # skip_equal_groups gives up after skipping so many steps' worth, and as many as there are cases
VALIDATION_BATCH = 256  # prompts that a rank validates at once, since their pixels take memory


@dataclass(frozen=True)
class RolloutOptions:
    """The config's keys of these names."""

    seed: int
    prompts_per_step: int  # 64
    group_size: int  # 5
    reward: Reward  # "ranking"
    carry_over: int  # 0
    max_staleness: int
    skip_equal_groups: bool  # False
    orders: int = 1  # above 1, a case gets so many groups in a row, each with its responses in another order
    advantages: Callable[..., torch.Tensor] = grpo.advantages


class Rollout(NamedTuple):
    groups: list[Group]  # this rank's share of those to train on
    decode_passes: int  # how many this rank's engine ran for them
    pool: "Pool"
    skipped_rewards: Sequence[float] = ()  # one for each group that skip_equal_groups has dropped


class Validation(NamedTuple):
    cases: Sequence[Case]
    report: Callable[[Verdicts], None]  # called while the weights are still those validated


def cases_at(cases: Sequence[Case], numbers: Sequence[int], options: RolloutOptions) -> list[Case]:
    """A run numbers its groups from 0, on through all epochs. Returns the cases of these.

    Each epoch shuffles the cases, drops the last partial batch, and shows each case's responses in a new order, with
    the ranking renamed to match. A case that came as a finished prompt (`messages`, as the paper's released data does)
    is used verbatim, so its responses keep their order. Only `orders` shows it in others too.

    The pair reward is only ever given two responses: here the first two after shuffling, in validation the best two.
    A finished prompt with more has been skipped.
    """
    cases_per_step = options.prompts_per_step // options.orders
    epoch_size = len(cases) - len(cases) % cases_per_step
    epochs = {number // options.orders // epoch_size for number in numbers}
    rows = {epoch: permutation(len(cases), options.seed, "rows", epoch) for epoch in epochs}
    shown = []
    for number in numbers:
        epoch, place = divmod(number // options.orders, epoch_size)
        row = rows[epoch][place]
        case = cases[row].shuffled(options.seed, "responses", epoch, row)
        if options.reward == "pair" and not case.messages:
            case = case.select([0, 1])
        shown.append(in_orders(case, options.orders)[number % options.orders])
    return shown


def by_case(items: Sequence[T], orders: int) -> list[Sequence[T]]:
    """A case's orders are always neighbours, and on one rank."""
    return [items[start : start + orders] for start in range(0, len(items), orders)]


@dataclass
class Sampler:
    """Every rank must make the same calls."""

    engine: Engine
    policy: Policy
    cases: Sequence[Case]
    sampling: Sampling
    options: RolloutOptions

    def generate(self, step: int, pool: "Pool", validation: Validation | None) -> Rollout:
        """Validating the previous step takes the same weights, so both share one batch and one wait for the longest."""
        batches = self._validation_batches(validation.cases if validation else [])
        verdicts = next(batches, [])  # empty, in a step with no validation
        val_jobs, size = self.jobs(verdicts, greedy=True), self.options.prompts_per_step
        if self.options.carry_over or self.options.skip_equal_groups:
            rollout = generate_from_pool(self, step, pool, val_jobs)
        else:
            groups = self.new_groups(step, range((step - 1) * size, step * size))
            rollout = Rollout(groups, self._decode(self.jobs(groups) + val_jobs), pool)
        if validation:  # decodes only what is left: further batches, and verdicts that carry-over has paused
            validation.report(self._validate(chain([verdicts], batches)))
        return rollout

    def validate(self, cases: Sequence[Case]) -> Verdicts:
        """One greedy verdict per case, with its reward."""
        return self._validate(self._validation_batches(cases))

    def new_groups(self, step: int, numbers: Sequence[int]) -> list[Group]:
        groups = self._empty_groups(cases_at(self.cases, numbers, self.options), numbers, self.options.group_size)
        return [replace(group, first_step=step) for group in groups]

    def jobs(self, groups: Iterable[Group], greedy: bool = False) -> list[Job]:
        """One per sample. Its seed depends on its place in the run, and not on the rank or the batch."""
        sampling, jobs = replace(self.sampling, temperature=0.0) if greedy else self.sampling, []
        for group in groups:
            batch, place = divmod(group.number, self.options.prompts_per_step)
            for i, sample in enumerate(group.samples):
                jobs.append(Job(group.prompt, seed_for(self.options.seed, batch + 1, place, i), sampling, sample))
        return jobs

    @timed("prepare")
    def _empty_groups(self, cases: Sequence[Case], numbers: Sequence[int], size: int) -> list[Group]:
        """For this rank's share of the cases: rank r of W takes r, r + W, r + 2W, ..., each in all of its orders."""
        groups = []
        try:
            for indices in ranks.shard(by_case(range(len(cases)), self.options.orders)):
                prompts = [self.engine.encoder.prompt(cases[index]) for index in indices]
                share_start(prompts)
                for index, prompt in zip(indices, prompts, strict=True):
                    samples = [Sample([], []) for _ in range(size)]
                    groups.append(Group(prompt, samples, cases[index], index, numbers[index]))
        except UnusableRow as reason:
            raise UserError(f"{reason}, though it was usable when the run began. Restore it and resume") from None
        self.policy.cache_image_features([group.prompt for group in groups])
        return groups

    @interruptible()
    @timed("generate")
    def _decode(self, jobs: list[Job]) -> int:
        """Finish the jobs' samples. Returns the pass in which the last one ended, greedy ones aside."""
        passes = enumerate(self.engine.decode(jobs), 1)
        return max((n for n, ended in passes if any(job.sampling.temperature for job in ended)), default=0)

    def _validation_batches(self, cases: Sequence[Case]) -> Iterator[list[Group]]:
        size = math.ceil(VALIDATION_BATCH / self.options.orders) * self.options.orders * ranks.world_size()
        for start in range(0, len(cases), size):
            yield self._empty_groups(cases[start : start + size], range(start, start + size), size=1)

    def _validate(self, batches: Iterable[list[Group]]) -> Verdicts:
        verdicts = []
        for groups in batches:
            self._decode(self.jobs(groups, greedy=True))
            compute_rewards(groups, self.engine.encoder, self.options.reward)
            verdicts += [replace(group, prompt=Prompt([], torch.empty(0))) for group in groups]  # frees the pixels
        return verdicts


@interruptible()
@timed("reward")
def compute_rewards(groups: Sequence[Group], encoder: PromptEncoder, reward: Reward) -> None:
    """Set each sample's text and reward. One that was cut off is scored, and trained on, like any other."""
    for group in (group for group in groups if group.is_mixed is None):
        target = target_of(group.case, reward)
        for sample in group.samples:
            sample.text = encoder.decode(sample.tokens)  # keeps every tag, and drops only the stop token
            if callable(reward):  # it gets the case and the tokens only if it names them
                sample.reward, sample.parts = call_reward(reward, sample.text, target, group.case, sample.tokens)
            else:
                sample.reward = REWARDS[reward](sample.text, target)
        group.is_mixed = len({sample.reward for sample in group.samples}) > 1


@interruptible()
@timed("reward")
def compute_advantages(groups: Sequence[Group], advantages: Callable[..., torch.Tensor], orders: int = 1) -> None:
    for case_groups in by_case(groups, orders):
        table = [[sample.reward for sample in group.samples] for group in case_groups]
        case_rewards = torch.tensor(table, dtype=torch.float64)  # [orders, G]
        extras = {"case_rewards": case_rewards} if takes(advantages, "case_rewards") else {}
        for group, rewards in zip(case_groups, case_rewards, strict=True):
            for sample, advantage in zip(group.samples, advantages(rewards, **extras).tolist(), strict=True):
                sample.advantage = advantage


def target_of(case: Case, reward: Reward) -> str:
    """The true ranking, such as "BAC", or for the pair reward its winner. A row in verl's layout brings its own."""
    if callable(reward) and case.ground_truth is not None:
        return case.ground_truth
    return (case.ranking or "")[: 1 if reward == "pair" else None]  # only a reward that reads the case may have none


# The pool. Skip the rest of this file if carry_over and skip_equal_groups are off, as they are in the paper.
#
# A step would wait for its longest sample. So carry_over more groups are kept in flight than it needs, and it ends as
# soon as enough are complete. The others keep their tokens, and continue in the next step, under the new weights.
# With skip_equal_groups, a group whose rewards are all equal leaves the pool, and the run's next case takes its place.
# A case's orders enter, wait and leave together.


class Carried(NamedTuple):
    number: int
    first_step: int
    samples: list[Sample]


class Pool(NamedTuple):
    """What is left between two steps. Every rank holds all of it, and so does a checkpoint."""

    carried: Sequence[Carried] = ()  # oldest first
    skipped: int = 0  # groups, in the whole run


def generate_from_pool(sampler: Sampler, step: int, pool: Pool, val_jobs: list[Job]) -> Rollout:
    options, size = sampler.options, sampler.options.prompts_per_step
    first_steps = {old.number: old.first_step for old in pool.carried}  # by number, of all ranks' groups in flight
    groups = sampler.new_groups(step, list(first_steps))  # this rank's
    for group in groups:  # copied, since a signal may yet have the run save the pool as it was
        _, group.first_step, samples = pool.carried[group.index]
        group.samples = [Sample([*s.tokens], [*s.logprobs], s.finished, len(s.tokens)) for s in samples]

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

    if options.carry_over:  # or the first minibatch would get the longest samples, and weigh their tokens less
        cases = by_case(chosen, options.orders)
        chosen = [number for i in permutation(len(cases), options.seed, "minibatches", step) for number in cases[i]]
    trained = [replace(group, index=chosen.index(group.number)) for group in groups if group.number in chosen]
    left = [Carried(g.number, g.first_step, g.samples) for g in groups if g.number in candidates.keys() - chosen]
    pool = Pool(sorted(ranks.all_gather(left)), pool.skipped + len(skipped))
    return Rollout(trained, passes, pool, list(skipped.values()))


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
    size, trained = options.prompts_per_step, (step - 1) * options.prompts_per_step
    stop = trained + skipped + size + options.carry_over + spares
    epoch_end = math.ceil(step / (prompts // size)) * (prompts // size) * size
    return range(trained + skipped + in_flight, stop if options.skip_equal_groups else min(stop, epoch_end))


def groups_to_train(
    step: int, first_steps: dict[int, int], complete: set[int], options: RolloutOptions
) -> list[int] | None:
    """The numbers of the oldest complete groups; or None, if decoding must go on.

    The step also waits for any group that would otherwise exceed max_staleness, so long answers are never left out.
    """
    size, ready = options.prompts_per_step, [number for number in first_steps if number in complete]
    # The oldest `due` groups can't wait. If 70 must be trained on by the next step, which takes 64, then 6 are due.
    slacks = [first_step + options.max_staleness - step for first_step in first_steps.values()]
    due = max(0, *(i + 1 - slack * size for i, slack in enumerate(slacks)))
    return ready[:size] if len(ready) >= size and complete.issuperset(islice(first_steps, due)) else None


def passes_between_checks(passes: int) -> int:
    """Ranks compare notes by passes and not by the clock, so that a run repeats. A step overshoots by 3% at most."""
    return 1 + passes // 32
