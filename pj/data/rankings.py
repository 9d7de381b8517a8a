"""What a verdict's scores say about the order of the responses."""

from collections.abc import Sequence

from pj.reward import LETTERS, TIE, best_first


def best_wins(scores: Sequence[float] | None, ranking: str | None) -> bool:
    """Whether the best response scored above the second best, or equal scores met a TIE. Unparsed counts as wrong."""
    if scores is None or ranking is None or len(scores) < 2:
        return False
    if ranking == TIE:
        return scores[0] == scores[1]
    best, second, *_ = best_first(scores, ranking)
    return best > second


def places(scores: Sequence[float]) -> tuple[int, ...]:
    """Each response's rank from 0, which equal scores share."""
    return tuple(sum(other > score for other in scores) for score in scores)


def ranking_from(scores: Sequence[float]) -> str:
    """Letters by falling score. Equal scores keep the order shown."""
    return "".join(LETTERS[i] for i in sorted(range(len(scores)), key=lambda i: -scores[i]))
