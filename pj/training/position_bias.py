"""Signs that the judge scores responses by where they stand. Every rank must make the same calls."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pj.ranking import Places, as_letters_with_ties, places_of
from pj.runtime import ranks
from pj.runtime.errors import warn
from pj.samples import Group

WATCHED_GROUPS = 32  # the latest so many, or a whole step's if it has more
MIN_EVIDENCE = 10  # groups whose true ranking is not the commonest
COLLAPSED_SHARE = 0.8  # of those groups' verdicts, that give the commonest ranking all the same


class Rankings(NamedTuple):
    """Of one group."""

    truth: Places
    given: list[Places]  # by its samples that parsed


def rankings_of(groups: Sequence[Group]) -> list[Rankings]:
    """For all ranks' groups, in the run's order. A single response has no ranking."""
    mine = []
    for group in groups:
        given = [places_of(sample.scores) for sample in group.samples if sample.scores and len(sample.scores) > 1]
        mine.append((group.number, Rankings(group.case.places, given)))
    return [rankings for _, rankings in sorted(ranks.all_gather(mine))]


def commonest_share(groups: list[Rankings]) -> dict[str, float]:
    """How often the commonest ranking of positions occurs. For a fair judge of triplets that is near 1/6."""
    commonest = _commonest(groups)
    is_commonest = [given in commonest for group in groups for given in group.given]
    return {"commonest_ranking": sum(is_commonest) / len(is_commonest)} if is_commonest else {}


class CollapseWatch:
    """Warns when the policy gives one ranking whatever the truth is. A small step alone could do that by chance."""

    def __init__(self) -> None:
        self.recent: deque[Rankings] = deque()
        self.is_collapsed = False

    def add(self, groups: Sequence[Group]) -> None:
        step = rankings_of(groups)
        self.recent = deque([*self.recent, *step], maxlen=max(WATCHED_GROUPS, len(step)))
        commonest = _commonest(self.recent)
        others = [group for group in self.recent if group.given and group.truth not in commonest]
        given = [ranking for group in others for ranking in group.given]
        share = sum(ranking in commonest for ranking in given) / len(given) if len(others) >= MIN_EVIDENCE else 0
        if share >= COLLAPSED_SHARE and not self.is_collapsed:
            ranking = " or ".join(" ".join(as_letters_with_ties(places)) for places in commonest)  # such as B > A = C
            warn(
                f"the policy has collapsed to one ranking of positions, {ranking}. "
                f"It gives that in {share:.0%} of the recent verdicts where the truth differs, so it has little left "
                "to explore. Start from SFT with sft_labels, and use orders: see docs/troubleshooting.md"
            )
        self.is_collapsed = share >= COLLAPSED_SHARE


def _commonest(groups: Iterable[Rankings]) -> list[Places]:
    """One for each number of responses."""
    counts = Counter(given for group in groups for given in group.given)
    return list({len(ranking): ranking for ranking, _ in reversed(counts.most_common())}.values())
