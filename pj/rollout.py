"""Cases -> groups of samples -> their rewards and advantages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from pj.case import Case
from pj.config import Config
from pj.data.verdict_format import VerdictFormat
from pj.engines.base import Engine, Job, Sampling
from pj.models.prompt import PromptEncoder
from pj.policy import Policy
from pj.reward import pair_reward, ranking_reward, rating_reward
from pj.runtime import ranks
from pj.runtime.devices import timed
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.ranks import permutation, seed_for
from pj.runtime.user_functions import Function, as_parts, as_tensor_like, call
from pj.runtime.watchdog import interruptible
from pj.samples import Group, Sample, share_start

T = TypeVar("T")


@dataclass
class Rollout:
    groups: list[Group]  # this rank's share of those to train on
    decode_passes: int  # how many this rank's engine ran for them
    skipped_rewards: Sequence[float] = ()  # one for each group that skip_equal_groups has dropped


def cases_at(cases: Sequence[Case], numbers: Sequence[int], config: Config) -> list[Case]:
    """Find the cases of these groups. A run numbers its groups from 0, on through all epochs.

    Each epoch shuffles the cases, drops the last partial step, and shuffles each case's responses afresh (but not a
    finished prompt's). In the paper, `orders` is 1.
    """
    cases_per_step = config.prompts_per_step // config.orders
    epoch_size = len(cases) - len(cases) % cases_per_step
    epochs = {number // config.orders // epoch_size for number in numbers}
    rows = {epoch: permutation(len(cases), config.seed, "rows", epoch) for epoch in epochs}
    shown = []
    for number in numbers:
        epoch, place = divmod(number // config.orders, epoch_size)
        row = rows[epoch][place]
        case = cases[row]
        if not case.finished:  # the label moves too. The ranking reward keeps all responses, and the pair reward two
            case = case.select(permutation(case.size, config.seed, "responses", epoch, row)[: config.responses_shown])
        shown.append(case.in_orders(config.orders)[number % config.orders])
    return shown


def by_case(items: Sequence[T], orders: int) -> list[Sequence[T]]:
    """Split a list of groups into cases. A case's orders are always neighbours, and on one rank."""
    return [items[start : start + orders] for start in range(0, len(items), orders)]


@dataclass
class Sampler:
    """Every rank must make the same calls."""

    engine: Engine
    policy: Policy
    cases: Sequence[Case]
    config: Config

    def generate(self, step: int) -> Rollout:
        """Sample the groups of a step, counted from 1."""
        size = self.config.prompts_per_step
        groups = self.new_groups(step, range((step - 1) * size, step * size))
        return Rollout(groups, decode_passes=self.decode(self.jobs(groups)))

    def new_groups(self, step: int, numbers: Sequence[int]) -> list[Group]:
        cases = cases_at(self.cases, numbers, self.config)
        return [replace(group, first_step=step) for group in self.empty_groups(cases, numbers, self.config.group_size)]

    @timed("prepare")
    def empty_groups(self, cases: Sequence[Case], numbers: Sequence[int], size: int) -> list[Group]:
        """Encode the prompts of this rank's share of the cases: rank r of W takes r, r + W, r + 2W, and so on."""
        groups = []
        for indices in ranks.shard(by_case(range(len(cases)), self.config.orders)):
            try:
                prompts = [self.engine.encoder.prompt(cases[index]) for index in indices]
            except UnusableRow as reason:  # such as an image that has been deleted
                raise UserError(f"{reason}, though it was usable when the run began. Restore it and resume") from None
            share_start(prompts)
            for index, prompt in zip(indices, prompts, strict=True):
                samples = [Sample([], []) for _ in range(size)]
                groups.append(Group(prompt, samples, cases[index], index, numbers[index]))
        self.policy.cache_image_features([group.prompt for group in groups])
        return groups

    def jobs(self, groups: Iterable[Group], greedy: bool = False) -> list[Job]:
        """Make a job for each sample. Its seed depends on its place in the run, and not on the rank or the batch."""
        config = self.config  # in the paper: 32,768 tokens at most, temperature 1, top-p 0.95 and top-k 20
        sampling = Sampling(
            config.max_response_tokens, config.temperature, config.top_p, config.top_k, config.stop_loops
        )
        if greedy:  # for validation. Greedy decoding rarely leaves a loop, and every GPU would wait for its end
            sampling = replace(sampling, temperature=0.0, stop_loops=True)
        jobs = []
        for group in groups:
            steps_before, place = divmod(group.number, config.prompts_per_step)
            for i, sample in enumerate(group.samples):
                seed = seed_for(config.seed, steps_before + 1, place, i)
                jobs.append(Job(group.prompt, seed, sampling, sample))
        return jobs

    @interruptible()  # a signal may end the run here, since the work is safe to redo
    @timed("generate")
    def decode(self, jobs: list[Job]) -> int:
        """Fill in the jobs' samples, and return how many decoding passes that took."""
        return sum(1 for _ in self.engine.decode(jobs))


@interruptible()
@timed("reward")
def compute_rewards(groups: Sequence[Group], encoder: PromptEncoder, reward: str | Function) -> None:
    """Set each sample's text, scores and reward. One that was cut off is scored, and trained on, like any other."""
    for group in groups:
        if group.is_mixed is not None:  # skip_equal_groups has rewarded it already
            continue
        for sample in group.samples:
            sample.text = encoder.decode(sample.tokens)  # keeps every tag, and drops only the stop token
            sample.scores = encoder.verdict_format.parse(sample.text, group.case.size)  # for the metrics
            sample.reward, sample.parts = reward_for(sample, group.case, reward, encoder.verdict_format)
        group.is_mixed = len({sample.reward for sample in group.samples}) > 1


def reward_for(
    sample: Sample, case: Case, reward: str | Function, verdict_format: VerdictFormat
) -> tuple[float, dict[str, float]]:
    """Return the reward, and its parts if the config's own function names any. The paper's is `ranking`."""
    target = target_of(case, reward)
    if callable(reward):
        name = f"the reward function, on {case.where},"
        offered = {"case": case, "tokens": [*sample.tokens], "parse_verdict": verdict_format.parse}
        return as_parts(name, call(name, reward, sample.text, target, **offered))
    if reward == "rating":
        true_score = verdict_format.score_for(float(target))
        return rating_reward(sample.scores[0], true_score, verdict_format.scale) if sample.scores else 0.0, {}
    return (pair_reward if reward == "pair" else ranking_reward)(sample.text, target, verdict_format.parse), {}


def target_of(case: Case, reward: str | Function) -> str:
    """Write the case's label as this reward takes it."""
    if callable(reward):
        return case.ranking if case.ground_truth is None else case.ground_truth
    return f"{case.rating:.12g}" if reward == "rating" else case.ranking[:1] if reward == "pair" else case.ranking


@interruptible()
@timed("reward")
def compute_advantages(groups: Sequence[Group], advantages: Function, orders: int = 1) -> None:
    """Set each sample's advantage. `advantages` is grpo.advantages, unless the config has its own."""
    name = "the advantages function"
    for case_groups in by_case(groups, orders):
        table = [[sample.reward for sample in group.samples] for group in case_groups]
        case_rewards = torch.tensor(table, dtype=torch.float64)  # [orders, G]
        for group, rewards in zip(case_groups, case_rewards, strict=True):
            result = call(name, advantages, rewards.clone(), case_rewards=case_rewards.clone())
            for sample, advantage in zip(group.samples, as_tensor_like(name, result, rewards).tolist(), strict=True):
                sample.advantage = advantage
