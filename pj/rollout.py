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
from statistics import fmean
from typing import NamedTuple

from pj.data.cases import Case
from pj.engines import Engine, Job, Sampling
from pj.models.prompt import PromptEncoder
from pj.packing import Group, Sample
from pj.policy import Policy
from pj.reward import best_wins, pair_reward, parse_scores, ranking_reward
from pj.runtime import ranks
from pj.runtime.devices import timed
from pj.runtime.errors import UnusableRow, UserError, excerpt
from pj.runtime.ranks import permutation, seed_for
from pj.runtime.watchdog import interruptible

Reward = str | Callable[[str, str], float]  # a name in REWARDS, or the config's own reward(completion, target)

REWARDS = {"ranking": ranking_reward, "pair": pair_reward}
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


class Rollout(NamedTuple):
    groups: list[Group]  # this rank's share of those to train on
    decode_passes: int  # how many this rank's engine ran for them
    carried: Sequence["Carried"] = ()


class Validation(NamedTuple):
    cases: Sequence[Case]
    report: Callable[[dict[str, float]], None]  # takes the metrics, while the weights are still those validated


def cases_at(cases: Sequence[Case], numbers: Sequence[int], options: RolloutOptions) -> list[Case]:
    """A run numbers its groups from 0, on through all epochs. Returns the cases of these, which share an epoch.

    Each epoch shuffles the cases, drops the last partial batch, and shows each case's responses in a new order, with
    the ranking renamed to match. A case that came as a finished prompt (`messages`, as the paper's released data does)
    is used verbatim, so its responses keep their order.

    The pair reward is only ever given two responses: here the first two after shuffling, in validation the best two.
    A finished prompt with more has been skipped.
    """
    epoch_size = len(cases) - len(cases) % options.prompts_per_step
    order = permutation(len(cases), options.seed, "rows", epoch := numbers[0] // epoch_size)
    rows = [order[number % epoch_size] for number in numbers]
    chosen = [cases[row].shuffled(options.seed, "responses", epoch, row) for row in rows]
    return [case.select([0, 1]) if options.reward == "pair" and not case.messages else case for case in chosen]


@dataclass
class Sampler:
    """Every rank must make the same calls."""

    engine: Engine
    policy: Policy
    cases: Sequence[Case]
    sampling: Sampling
    options: RolloutOptions

    def generate(self, step: int, carried: Sequence["Carried"], validation: Validation | None) -> Rollout:
        """Validating the previous step takes the same weights, so both share one batch and one wait for the longest."""
        batches = self._validation_batches(validation.cases if validation else [])
        verdicts = next(batches, [])  # empty, in a step with no validation
        val_jobs, size = self.jobs(verdicts, greedy=True), self.options.prompts_per_step
        if self.options.carry_over:
            rollout = generate_with_carry_over(self, step, carried, val_jobs)
        else:
            groups = self.new_groups(step, range((step - 1) * size, step * size))
            rollout = Rollout(groups, self._decode(self.jobs(groups) + val_jobs))
        if validation:  # decodes only what is left: further batches, and verdicts that carry-over has paused
            validation.report(self._validate(chain([verdicts], batches)))
        return rollout

    def validate(self, cases: Sequence[Case]) -> dict[str, float]:
        """One greedy verdict per case. Accuracy is how often the correct response scores above the misreading one."""
        return self._validate(self._validation_batches(cases))

    def new_groups(self, step: int, numbers: Sequence[int]) -> list[Group]:
        groups = self._empty_groups(cases_at(self.cases, numbers, self.options), self.options.group_size)
        return [replace(group, number=numbers[group.index], first_step=step) for group in groups]

    def jobs(self, groups: Iterable[Group], greedy: bool = False) -> list[Job]:
        """One per sample. Its seed depends on its place in the run, and not on the rank or the batch."""
        sampling, jobs = replace(self.sampling, temperature=0.0) if greedy else self.sampling, []
        for group in groups:
            batch, place = divmod(group.number, self.options.prompts_per_step)
            for i, sample in enumerate(group.samples):
                jobs.append(Job(group.prompt, seed_for(self.options.seed, batch + 1, place, i), sampling, sample))
        return jobs

    @timed("prepare")
    def _empty_groups(self, cases: Sequence[Case], size: int) -> list[Group]:
        """For this rank's share of the cases: rank r of W takes r, r + W, r + 2W, ..."""
        try:
            groups = [
                Group(self.engine.encoder.prompt(case), [Sample([], []) for _ in range(size)], case, index)
                for index, case in ranks.shard(list(enumerate(cases)))
            ]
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
        for start in range(0, len(cases), size := VALIDATION_BATCH * ranks.world_size()):
            yield self._empty_groups(cases[start : start + size], size=1)

    def _validate(self, batches: Iterable[list[Group]]) -> dict[str, float]:
        results = []
        for groups in batches:
            self._decode(self.jobs(groups, greedy=True))
            compute_rewards(groups, self.engine.encoder, self.options.reward)
            for case, [sample] in ((group.case, group.samples) for group in groups):
                scores = parse_scores(sample.text, case.size)
                results.append((sample.reward, best_wins(scores, case.ranking), scores is not None, len(sample.tokens)))
        names = ("val/reward", "val/accuracy", "val/parsed", "val/response_tokens")
        return dict(zip(names, map(fmean, zip(*ranks.all_gather(results), strict=True)), strict=True))


@interruptible()
@timed("reward")
def compute_rewards(groups: Sequence[Group], encoder: PromptEncoder, reward: Reward) -> None:
    """Set each sample's text and reward. One that was cut off is scored, and trained on, like any other."""
    for group in groups:
        target = target_of(group.case, reward)
        for sample in group.samples:
            sample.text = encoder.decode(sample.tokens)  # keeps every tag, and drops only the stop token
            if callable(reward):
                sample.reward = _call_user_reward(reward, sample.text, target, group.case.where)
            else:
                sample.reward = REWARDS[reward](sample.text, target)


def target_of(case: Case, reward: Reward) -> str:
    """The true ranking, such as "BAC", or for the pair reward its winner. A row in verl's layout brings its own."""
    if callable(reward) and case.ground_truth is not None:
        return case.ground_truth
    assert case.ranking is not None
    return case.ranking[0] if reward == "pair" else case.ranking


def _call_user_reward(reward: Callable[[str, str], float], text: str, target: str, where: str) -> float:
    try:
        value = float(reward(text, target))
        if not math.isfinite(value):
            raise ValueError(f"it returned {value}")
    except Exception as error:
        raise UserError(
            f"the reward function failed on {where}: {error!r}. It must return a finite number for any text. "
            f"The target was {target!r} and the completion {excerpt(text)!r}"
        ) from None
    return value


# Carry-over. Skip the rest of this file if carry_over is 0, as it is in the paper.
#
# A step would wait for its longest sample. So carry_over more groups are kept in flight than it needs, and it ends as
# soon as enough are complete. The others keep their tokens, and continue in the next step, under the new weights.


class Carried(NamedTuple):
    """A group between two steps. Every rank holds all of them, and so does a checkpoint."""

    number: int
    first_step: int
    samples: list[Sample]


def generate_with_carry_over(sampler: Sampler, step: int, carried: Sequence[Carried], val_jobs: list[Job]) -> Rollout:
    numbers = numbers_in_flight(step, [old.number for old in carried], len(sampler.cases), sampler.options)
    first_steps = [old.first_step for old in carried] + [step] * (len(numbers) - len(carried))
    groups = sampler.new_groups(step, numbers)
    for group in groups:
        if group.index < len(carried):  # copied, since a signal may yet have the run save `carried` as it was
            _, group.first_step, samples = carried[group.index]
            group.samples = [Sample([*s.tokens], [*s.logprobs], s.finished, len(s.tokens)) for s in samples]

    def choose() -> list[int] | None:
        complete = [group.index for group in groups if all(sample.finished for sample in group.samples)]
        return groups_to_train(step, first_steps, sorted(ranks.all_gather(complete)), sampler.options)

    passes = 0
    with closing(sampler.engine.decode(sampler.jobs(groups) + val_jobs, pausable=True)) as decoding:
        while (chosen := choose()) is None:
            with interruptible(), timed("generate"):
                passes += len(list(islice(decoding, passes_between_checks(passes))))
    # Shuffled, or the first minibatch would get the oldest and longest samples, and weigh each of their tokens less.
    chosen = [chosen[i] for i in permutation(len(chosen), sampler.options.seed, "minibatches", step)]
    left = [Carried(group.number, group.first_step, group.samples) for group in groups if group.index not in chosen]
    trained = [replace(group, index=chosen.index(group.index)) for group in groups if group.index in chosen]
    return Rollout(trained, passes, sorted(ranks.all_gather(left)))


def numbers_in_flight(step: int, carried: list[int], cases: int, options: RolloutOptions) -> list[int]:
    """Oldest first. No group is started from the next epoch, so each epoch trains on all of its own."""
    size = options.prompts_per_step
    epoch_end = math.ceil(step / (cases // size)) * (cases // size) * size
    return [*carried, *range((step - 1) * size + len(carried), min(step * size + options.carry_over, epoch_end))]


def groups_to_train(
    step: int, first_steps: list[int], complete: list[int], options: RolloutOptions
) -> list[int] | None:
    """The oldest complete groups, by their index in `first_steps`; or None, if decoding must go on.

    The step also waits for any group that would otherwise exceed max_staleness, so long answers are never left out.
    """
    size = options.prompts_per_step
    # The oldest `due` groups can't wait. If 70 must be trained on by the next step, which takes 64, then 6 are due.
    slacks = [first_step + options.max_staleness - step for first_step in first_steps]
    due = max(i + 1 - slack * size for i, slack in enumerate(slacks))
    return complete[:size] if len(complete) >= size and set(range(due)) <= set(complete) else None


def passes_between_checks(passes: int) -> int:
    """Ranks compare notes by passes and not by the clock, so that a run repeats. A step overshoots by 3% at most."""
    return 1 + passes // 32
