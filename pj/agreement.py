"""How far scores agree with labels, and with each other. Training's metrics and evaluation's share these."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pj.ranking import LETTERS, TIE, places_of

Scores = Sequence[float] | None  # one for each response; None if the verdict is unparsed


def margin(scores: Scores, ranking: str, place: int = 1) -> float:
    """Subtract the score of the response in that true place from the best one's. An unparsed verdict gives 0."""
    return scores[LETTERS.index(ranking[0])] - scores[LETTERS.index(ranking[place])] if scores else 0


def is_accurate(scores: Scores, ranking: str) -> bool:
    """Whether the best response scores above the second best, or equal scores meet a tie."""
    return len(set(scores or ())) == 1 if ranking == TIE else margin(scores, ranking) > 0


def is_consistent(verdicts: Iterable[tuple[Sequence[int], Scores]]) -> bool:
    """Whether a case's verdicts, each with the order that was shown, rank its responses alike. Unparsed ones don't."""
    rankings = {frozenset(zip(order, places_of(scores or ()), strict=False)) for order, scores in verdicts}
    return len(rankings) == 1 and all(rankings)


def spearman(scores: ArrayLike, labels: ArrayLike, weightings: Iterable[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Correlate ranks under each weighting of the cases. Equal values share their mean rank, and constants give NaN."""
    levels = [np.unique(values, return_inverse=True)[1] for values in (scores, labels)]
    correlations = []
    for weights in weightings:
        totals = [np.bincount(level, weights) for level in levels]
        a, b = ((n.cumsum() - n / 2 - n.sum() / 2)[level] for n, level in zip(totals, levels, strict=True))
        spread = np.sqrt((weights @ (a * a)) * (weights @ (b * b)))
        correlations.append(weights @ (a * b) / spread if spread > 1e-12 else np.nan)
    return np.array(correlations)
