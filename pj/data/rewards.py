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


def fitted_to(ratings: Sequence[float], verdict_format: VerdictFormat) -> VerdictFormat:
    """Stretch the ratings' range onto the judge's scale, unless they are on that scale already."""
    lowest = min(ratings)
    highest = max(ratings)
    low, high = verdict_format.ratings or verdict_format.scale
    is_chosen = verdict_format.patterns or verdict_format.ratings  # else 1 to 5 would pass for part of our 1 to 10
    if low <= lowest and highest <= high and (is_chosen or highest - lowest > (high - low) / 2):
        return verdict_format
    if lowest == highest:
        raise UserError(f"every training row has the rating {lowest:g}, so there is nothing to learn")
    low, high = verdict_format.scale
    ranks.print0(f"the ratings, from {lowest:g} to {highest:g}, become the judge's scores from {low:g} to {high:g}")
    return replace(verdict_format, ratings=[lowest, highest])
