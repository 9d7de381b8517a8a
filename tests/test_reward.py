from itertools import permutations

import pytest

from pj.agreement import is_accurate
from pj.ranking import as_letters, as_letters_with_ties, parse_ranking, places_of
from pj.reward import pair_reward, parse_scores, ranking_reward


def verdict(*scores):
    return "thinking</think>" + "".join(f"<answer>{score}</answer>" for score in scores)


@pytest.mark.parametrize(
    ("scores", "thirds"),
    [((5, 9, 1), 3), ((9, 5, 1), 2), ((1, 9, 5), 2), ((9, 1, 5), 1), ((1, 5, 9), 1), ((5, 1, 9), 0)],
)
def test_worked_values_for_bac(scores, thirds):
    assert ranking_reward(verdict(*scores), "BAC") == pytest.approx(thirds / 3)


@pytest.mark.parametrize("letters", ["AB", "ABC", "ABCD"])
def test_every_order_against_a_count_of_bubble_sort_swaps(letters):
    for target in permutations(letters):
        for given in permutations(letters):
            places, swaps = [target.index(letter) for letter in given], 0
            while unsorted := [i for i in range(len(places) - 1) if places[i] > places[i + 1]]:
                i = unsorted[0]
                places[i], places[i + 1], swaps = places[i + 1], places[i], swaps + 1
            text = verdict(*(10 - given.index(letter) for letter in letters))
            pairs = len(letters) * (len(letters) - 1) / 2
            assert ranking_reward(text, "".join(target)) == pytest.approx(1 - swaps / pairs)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "<answer>9</answer><answer>5</answer><answer>1</answer>",
        "<answer>9</answer><answer>5</answer><answer>1</answer></think>",
        verdict(9, 5),
        verdict(9, 5, 1, 2),
        verdict(9, 5, 1) * 2,
        verdict(9, 5, 1) + "</think>",
        verdict(9, 5, 1) + "<think>",
        verdict(9, 5, 1) + "<answer>",
        verdict(9, 5, 1) + "<answer>good</answer>",
        verdict(9, 5) + "<answer>1",
        verdict(9, 5, 5),
        *(verdict(bad, 5, 1) for bad in ["", 0, 11, -7, 7.5, "9/10", "٩", "9 8", "9" * 5000]),
    ],
    ids=lambda text: ascii(text[-60:]),
)
def test_a_broken_format_earns_nothing(text):
    assert ranking_reward(text, "ABC") == 0


def test_spaces_prose_and_tags_in_the_thinking_are_fine():
    text = "<answer>1</answer>?</think> First <answer> 10\n</answer>, then <answer>5</answer> and <answer>1</answer>."
    assert parse_scores(text, 3) == [10, 5, 1]
    assert ranking_reward(text, "ABC") == 1


@pytest.mark.parametrize(
    ("scores", "right"), [((7, 3), {"A", "AB"}), ((3, 7), {"B", "BA"}), ((4, 4), {"C"}), ((4,), ())]
)
def test_pair_reward(scores, right):
    for target in ["A", "B", "C", "AB", "BA"]:
        assert pair_reward(verdict(*scores), target) == (target in right)


@pytest.mark.parametrize(("reward", "target"), [(ranking_reward, "ABB"), (ranking_reward, "A"), (pair_reward, "ABC")])
def test_a_target_that_makes_no_sense_is_refused(reward, target):
    with pytest.raises(ValueError, match=target):
        reward(verdict(1, 2), target)


def test_a_ranking_is_written_and_read_as_letters():
    places = places_of([3, 9, 3, 7])
    assert (places, as_letters(places), as_letters_with_ties(places)) == ((2, 0, 2, 1), "BDAC", "B>D>A=C")
    assert parse_ranking("b > d > a = c", 4) == places
    assert [parse_ranking(text, 2) for text in ("B", "tie", "A>>B", "1", "AA")] == [(1, 0), (0, 0), (0, 1), None, None]


def test_accuracy_is_the_best_response_above_the_second_best():
    assert is_accurate([5, 9, 1], "BAC") and is_accurate([4, 4], "C")
    for scores, ranking in [([9, 9, 1], "ABC"), ([4, 5], "C"), (None, "AB"), (None, "C")]:
        assert not is_accurate(scores, ranking)
