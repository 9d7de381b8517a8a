"""A `prompts` file's format: what SFT writes in it, and what the rewards read."""

import json

import pytest

from pj.case import SYSTEM_MESSAGES, Case
from pj.config import Config
from pj.data.verdict_format import ANSWER_TAGS, read_prompts
from pj.reward import ranking_reward
from pj.rollout import reward_for
from pj.runtime.errors import UnusableRow, UserError
from pj.samples import Sample
from pj.training.dataset import fitted_to_ratings
from pj.training.targets import require_target, with_target


@pytest.fixture
def format_of(tmp_path):
    def read(pattern=None, **content):
        (tmp_path / "prompts.json").write_text(json.dumps({"pattern": pattern} | content))
        return read_prompts(str(tmp_path / "prompts.json")).verdict_format({})

    return read


def earned(text, case, reward, verdict_format):
    sample = Sample([], [], text=text, scores=verdict_format.parse(text, case.size))
    return reward_for(sample, case, reward, verdict_format)[0]


@pytest.mark.parametrize(
    ("pattern", "scores", "written"),
    [
        (None, [9, 1], ["<answer>9</answer>", "<answer>1</answer>"]),
        (r"\[\[(A|B)\]\]", [1, 9], ["[[B]]"]),
        (r"\[\[\s*([ABC])\s*]]", [5, 5], ["[[C]]"]),
        (r"Winner: (A|B|tie)", [5, 5], ["Winner: tie"]),
        (r"\\boxed\{([A-C])\}", [1, 2, 9], [r"\boxed{C}"]),
        (r"\[\[(\w+)]]", [9, 1], ["[[9]]", "[[1]]"]),
        (r"(?i)^score:\s*(\d+(?:\.\d+)?)\s*/\s*10$", [7], ["score: 7/10"]),
        (r"Grade (\d\.\d)", [4], ["Grade 4.0"]),
        (r"A=(\d), B=(\d)", [3, 4], ["A=3, B=4"]),
    ],
)
def test_a_verdict_is_written_from_the_pattern_alone(pattern, scores, written, format_of):
    assert format_of(pattern).write(scores) == written


@pytest.mark.parametrize(
    ("pattern", "template", "written"),
    [
        (r"\[RESULT\]\s+\(?(\d)\)?", "[RESULT] {score}", "[RESULT] 4"),
        (r"(?<=Grade )(\d\.\d)", "Grade {score}", "Grade 4.0"),
        (r"#{3} Score.*?(\d)", "### Score: {score}", "### Score: 4"),
    ],
)
def test_any_other_pattern_needs_a_template(pattern, template, written, format_of):
    with pytest.raises(UnusableRow, match="give a `template`"):
        format_of(pattern).write([4])
    assert format_of(pattern, template=template).write([4]) == [written]


@pytest.mark.parametrize(
    ("pattern", "reply", "responses", "scores"),
    [
        (r"Winner: ([AB])", "Winner: Assistant 2", 2, None),
        (r"Winner: ([AB])", "Winner: Both are fine", 2, None),
        (r"Winner: ([AB])", "Winner: A. No, Winner: B.", 2, [1, 10]),
        (r"Rating: (\d)", "Rating: 10/10", 1, None),
        (r"Rating: (\d)", "Rating: 4.5", 1, None),
        (r"Rating: (\d)", "Rating: 4.", 1, [4]),
        (r"(\d+) (\d+)", "9 8.5", 2, None),
        (r"(\d+) (\d+)", "8.5 9", 2, None),
        (r"Score: (\d+(\.\d+)?)", "Score: 3.0, Score: 8.5", 2, [3, 8.5]),
        *[(r"\[\[([AB<>=]+)]]", f"[[{text}]]", 2, [10, 1]) for text in ("A>B", "A>>B")],
        (r"\[\[([AB<>=]+)]]", "[[A=B]]", 2, [5.5, 5.5]),
        (r"Winner: (\w+)", "Winner: tie", 2, [5.5, 5.5]),
    ],
)
def test_a_verdict_is_read_whole_or_not_at_all(pattern, reply, responses, scores, format_of):
    assert format_of(pattern, thinking=False).parse(reply, responses) == scores


def test_a_pattern_that_takes_either_follows_the_example_in_the_message(format_of):
    assert format_of(r"\[\[(\w+)]]", pair="Reply [[A]] or [[B]].").write([9, 1]) == ["[[A]]"]


@pytest.mark.parametrize(("pattern", "scores"), [(r"\[\[([AB])]]", [5, 5]), (r"(\d)=\1", [5]), (r"=(\d)!", [10])])
def test_a_verdict_that_cannot_be_written_is_refused(pattern, scores, format_of):
    with pytest.raises(UnusableRow, match="can't write the scores"):
        format_of(pattern).write(scores)


@pytest.mark.parametrize(
    ("content", "reward", "labels"),
    [
        ({"pattern": r"\[\[([AB])]]"}, "pair", {"places": (2, 0, 1)}),
        ({"pattern": r"(\d)", "scale": [1, 5]}, "ranking", {"places": (2, 0, 1)}),  # it matches inside the responses
        ({"pattern": r"p=([\d.]+)", "scale": [0, 1]}, "ranking", {"places": (2, 0, 1)}),
        ({"pattern": r"^(\d+) (\d+)"}, "pair", {"places": (2, 0, 1)}),
        ({"thinking": False}, "ranking", {"places": (2, 0, 1)}),
        ({"scale": [0, 100]}, "rating", {"responses": ("a",), "rating": 35}),
    ],
)
@pytest.mark.parametrize("answer", [None, "2"])
def test_sfts_true_verdicts_earn_the_whole_reward(content, reward, labels, answer, format_of):
    verdict_format = format_of(**content)
    case = Case(**{"responses": ("It is 1.", "It is 2.", "It is 3."), "answer": answer} | labels)
    for number in range(4):
        shown = with_target(case, Config(reward=reward, sft_steps=1, sft_labels=True), number, None, verdict_format)
        assert earned(shown.completion, shown, reward, verdict_format) == 1
        assert ("</think>" in shown.completion) == verdict_format.thinking
        untrue = with_target(case, Config(reward=reward), number, answer, verdict_format)
        assert verdict_format.parse(untrue.completion, untrue.size)


def test_sft_refuses_at_the_start_a_scale_that_the_pattern_cannot_write(format_of):
    with pytest.raises(UnusableRow, match=r"can't write the scores \[10\]"):
        require_target(Case(responses=("a",)), Config(), format_of(r"Score: (\d)"))


def test_a_verdict_inside_the_thinking_earns_nothing(format_of):
    case, verdict_format = Case(places=(0, 1)), format_of(r"\[\[([AB])]]")
    texts = ("[[A]]", "[[A]]</think>", "[[A]]</think>[[B]]", "</think>[[A]]")
    assert [earned(text, case, "pair", verdict_format) for text in texts] == [0, 0, 0, 1]


def test_a_configs_own_reward_can_read_the_format(format_of):
    def halved(completion, target, parse_verdict):
        return ranking_reward(completion, target, parse_verdict) / 2

    assert earned("=1 =3", Case(places=(1, 0)), halved, format_of(r"=(\d)", thinking=False)) == 0.5


@pytest.mark.parametrize(
    ("scale", "ratings", "rewards"),  # for the score 4, against the lowest rating and the highest
    [
        (None, [1, 5], [6 / 9, 3 / 9]),
        (None, [2, 9], [7 / 9, 4 / 9]),
        ([1, 5], [4, 5], [1, 0.75]),
        ([0, 10], [0, 1], [0.6, 0.4]),
        ([1, 5], [-1.5, 0.25], [0.25, 0.75]),
    ],
)
def test_ratings_are_stretched_unless_they_are_on_the_judges_scale(scale, ratings, rewards, format_of):
    cases = [Case(responses=("a",), rating=rating) for rating in ratings]
    fitted = fitted_to_ratings(cases, format_of(scale=scale))
    assert [earned("</think><answer>4</answer>", case, "rating", fitted) for case in cases] == pytest.approx(rewards)
    assert earned("</think>", cases[0], "rating", fitted) == 0


def test_our_own_messages_ask_for_the_format_and_others_stay(format_of):
    assert ANSWER_TAGS.reworded(SYSTEM_MESSAGES) == SYSTEM_MESSAGES
    messages = format_of(r"\[\[([AB])]]", thinking=False).reworded(SYSTEM_MESSAGES | {"rank": "Mine."})
    assert messages["pair"].endswith("[[B]]") and "<" not in messages["pair"] and messages["rank"] == "Mine."


def test_thinking_must_be_a_boolean(format_of):
    with pytest.raises(UserError, match=r"thinking.*boolean"):
        format_of(thinking="false")
