"""Cases -> groups of samples, and their rewards: for a training step, or for validation.

A Case is a question, its images, the responses to judge and their true `ranking`. Its prompt is the model's own chat
template around two messages, with the images at the size that the model's processor gives them:

    system   Check each claim against the image, reason in <think>, then give each answer a different score, 1 to 10.
    user     (the images) [Question] ... [Assistant 1's Answer] ... [Assistant 2's Answer] ...

That is the gist of the system message, which the config's `prompts` can replace. The prompt ends with an opened
<think>. A sample, or completion, is what the judge writes from there on: "response tokens" are a sample's tokens.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from pj.data.cases import Case
from pj.engines import Engine, Sampling
from pj.packing import Group
from pj.policy import Policy
from pj.reward import best_wins, pair_reward, parse_scores, ranking_reward
from pj.runtime import ranks
from pj.runtime.devices import timed
from pj.runtime.errors import UnusableRow, UserError, excerpt
from pj.runtime.ranks import permutation
from pj.runtime.watchdog import interruptible

Reward = str | Callable[[str, str], float]  # a name in REWARDS, or the config's own reward(completion, target)

REWARDS = {"ranking": ranking_reward, "pair": pair_reward}
VALIDATION_BATCH = 256  # prompts whose pixels a rank holds at once


def cases_for_step(cases: Sequence[Case], step: int, size: int, seed: int, as_pairs: bool) -> list[Case]:
    """Each epoch shuffles the cases, drops the last partial batch, and shows each case's responses in a new order.

    Shuffling a case renames its ranking to match. A case that came as a finished prompt (`messages`, as the paper's
    released data does) is used verbatim, so its responses keep their order.

    The pair reward is only ever given two responses: here the first two after shuffling, in validation the best two.
    A finished prompt with more has been skipped.
    """
    epoch, batch = divmod(step - 1, len(cases) // size)
    rows = permutation(len(cases), seed, "rows", epoch)[batch * size : (batch + 1) * size]
    chosen = [cases[row].shuffled(seed, "responses", epoch, row) for row in rows]
    return [case.select([0, 1]) if as_pairs and not case.messages else case for case in chosen]


@interruptible()
@timed("prepare")  # the engine times its own part, as "generate"
def generate(
    engine: Engine, policy: Policy, cases: Sequence[Case], seeds: Sequence[list[int]], sampling: Sampling
) -> list[Group]:
    """Every rank passes all the cases, and gets a group for each of its share of them, with a sample per seed."""
    indices = ranks.shard(range(len(cases)))  # rank r of W takes r, r + W, r + 2W, ...
    try:
        prompts = [engine.encoder.prompt(cases[i]) for i in indices]
    except UnusableRow as reason:
        raise UserError(f"{reason}, though it was usable when the run began. Restore it and resume") from None
    policy.cache_image_features(prompts)

    samples = engine.generate(prompts, [seeds[i] for i in indices], sampling)
    groups = [Group(prompts[n], samples[n], cases[i], index=i) for n, i in enumerate(indices)]
    for group in groups:
        for sample in group.samples:
            sample.text = engine.encoder.decode(sample.tokens)  # keeps every tag, and drops only the stop token
    return groups


@interruptible()
@timed("reward")
def compute_rewards(groups: Sequence[Group], reward: Reward) -> None:
    """Set each sample's reward. One that the length limit cut off is scored, and trained on, like any other."""
    for group in groups:
        target = target_of(group.case, reward)
        for sample in group.samples:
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


def validate(
    engine: Engine, policy: Policy, cases: Sequence[Case], reward: Reward, max_tokens: int
) -> dict[str, float]:
    """One greedy verdict per case. Accuracy is how often the correct response scores above the misreading one."""
    results, greedy = [], Sampling(max_tokens, temperature=0.0)
    for start in range(0, len(cases), size := VALIDATION_BATCH * ranks.world_size()):
        batch = cases[start : start + size]
        groups = generate(engine, policy, batch, [[0]] * len(batch), greedy)
        compute_rewards(groups, reward)
        for group in groups:
            case, [sample] = group.case, group.samples
            scores = parse_scores(sample.text, case.size)
            results.append((sample.reward, best_wins(scores, case.ranking), scores is not None, len(sample.tokens)))
    columns = zip(*ranks.all_gather(results), strict=True)
    names = ("val/reward", "val/accuracy", "val/parsed", "val/response_tokens")
    return {name: fmean(column) for name, column in zip(names, columns, strict=True)} if cases else {}
