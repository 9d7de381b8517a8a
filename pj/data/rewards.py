"""What the config's `reward` stands for: one of the paper's two, the reward for ratings, or a function of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

from pj.case import Case
from pj.data.verdict_format import ANSWER_TAGS, VerdictFormat
from pj.reward import REWARDS, Reward
from pj.runtime import ranks
from pj.runtime.errors import UserError
from pj.runtime.user_functions import takes


def reward_of(key: str | Callable[..., Any], verdict_format: VerdictFormat = ANSWER_TAGS) -> Reward:
    """A function that names `parse_verdict` reads its scores in this format."""
    if key == "rating":
        return Reward(partial(rating_reward, verdict_format=verdict_format), lambda case: f"{case.rating:.12g}", 1)
    reward = REWARDS[key] if isinstance(key, str) else Reward(key, _label_as_written)
    if not takes(reward.function, "parse_verdict"):
        return reward
    in_format = partial(reward.function, parse_verdict=verdict_format.parse)
    return replace(reward, function=update_wrapper(in_format, reward.function))


def _label_as_written(case: Case) -> str:
    return (case.ranking or "") if case.ground_truth is None else case.ground_truth


def rating_reward(completion: str, target: str, verdict_format: VerdictFormat) -> float:
    """1 for the rating's own score, falling linearly to 0 for one that is the whole scale away, or a broken format."""
    scores = verdict_format.parse(completion, 1)
    if scores is None:
        return 0.0
    low, high = verdict_format.scale
    return max(0.0, 1 - abs(scores[0] - verdict_format.score_for(float(target))) / (high - low))


def fitted_to(cases: Sequence[Case], verdict_format: VerdictFormat) -> VerdictFormat:
    """Stretch the ratings' range onto the judge's scale, unless they seem to be on that scale already."""
    ratings = [case.rating for case in cases if case.rating is not None]
    lowest = min(ratings)
    highest = max(ratings)
    if lowest == highest:
        raise UserError(f"every training row has the rating {lowest:g}, so there is nothing to learn")
    low, high = verdict_format.ratings or verdict_format.scale
    are_verdicts = all(case.verdict and case.verdict.is_label for case in cases)
    fills_scale = highest == high or highest - lowest >= (high - low) / 2  # 1 to 5 isn't meant as part of 1 to 10
    if lowest < low or highest > high or not (fills_scale or are_verdicts):
        verdict_format = replace(verdict_format, ratings=[lowest, highest])
    scores = " to ".join(f"{verdict_format.score_for(rating):g}" for rating in (lowest, highest))
    ranks.print0(f"the ratings, from {lowest:g} to {highest:g}, are the judge's scores from {scores}")
    return verdict_format
