"""A ranking gives each response a place, from 0 for the best. Responses that tie share a place.

Files and people write it as letters, best first: BAC is the places (1, 0, 2), and B>A=C is (1, 0, 1).
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, permutations

Places = tuple[int, ...]
Order = tuple[int, ...]  # the responses as they are shown, each by its index in the case

LETTERS = "ABCDEFGHIJ"
TIE = "C"  # two equally good responses, neither of which is C


def places_of(scores: Sequence[float]) -> Places:
    levels = sorted(set(scores), reverse=True)
    return tuple(map(levels.index, scores))


def places_lowest_first(values: Sequence[float]) -> Places:
    """Number the places afresh, for values of which the lowest is best."""
    return places_of([-value for value in values])


def best_first(places: Places) -> list[int]:
    """List the responses' indices from the best down. Those that tie keep their order."""
    return sorted(range(len(places)), key=places.__getitem__)


def as_letters(places: Places) -> str:
    return "".join(LETTERS[i] for i in best_first(places))


def as_letters_with_ties(places: Places) -> str:
    levels = ([LETTERS[i] for i, place in enumerate(places) if place == level] for level in sorted(set(places)))
    return ">".join(map("=".join, levels))


def parse_ranking(text: str, responses: int) -> Places | None:
    """Read BAC or B > A = C; for two responses also A, B, C or tie. Return None for anything else."""
    written = re.sub(r"[\s>,]", "", text).upper()
    if responses == 2:
        written = "A=B" if re.fullmatch(r"C|TIE(\(\w+\))?", written) else {"A": "AB", "B": "BA"}.get(written, written)
    levels = re.findall(r"[A-Z](?:=[A-Z])*", written)
    place_of = {letter: place for place, level in enumerate(levels) for letter in level.split("=")}
    if "".join(levels) != written or sorted(written.replace("=", "")) != list(LETTERS[:responses]):
        return None
    return tuple(place_of[letter] for letter in LETTERS[:responses])


def rotations_first(start: Order) -> Iterator[Order]:
    """Yield every order once. The rotations come first, since together they put each response in every position."""
    rotations = [start[i:] + start[:i] for i in range(len(start))]
    first = dict.fromkeys([*rotations, *(rotation[::-1] for rotation in rotations)])
    return chain(first, (order for order in permutations(sorted(start)) if order not in first))


def winner_of(scores: Sequence[float]) -> str | None:
    """Return the letter of the highest score, or None if several share it."""
    places = places_of(scores)
    return LETTERS[places.index(0)] if places.count(0) == 1 else None
