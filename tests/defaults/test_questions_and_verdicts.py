"""The judge is shown the whole question, and its verdict is read whole or not at all."""

import pytest
import scripted
from scripted import completion, serving, verdict
from support import write_lines

from pj import Judge, UserError
from pj.data.answers import grade
from pj.data.rows import read_cases
from pj.data.verdict_format import Prompts

PAIR = {"question": "Which?", "responses": ["This.", "That."]}


def judged(*rows, script=scripted.first, **options):
    with serving(script) as (endpoint, log):
        return list(Judge("j", endpoint=endpoint).judge(rows, **options)), log


@pytest.mark.parametrize("mark", ["<image 1>", "<image>", "<img>door.png</img>"])
def test_a_question_about_a_missing_picture_is_not_judged_blind(mark):
    row = PAIR | {"question": f"What is {mark}?"}
    (blind, declared), log = judged(row, row | {"images": []})
    assert "marks a picture" in blind.error and declared.scores and len(log) == 1


@pytest.mark.parametrize("name", ["options", "choices", "context", "hint", "input", "A"])
def test_options_and_context_are_shown(name):
    columns = {"A": "Seven", "B": "Eight"} if name == "A" else {name: ["Seven", "Eight"]}
    _, [asked] = judged(PAIR | columns)
    assert "Seven" in asked.question and "Eight" in asked.question


def test_other_columns_cost_nothing_and_are_named_once(capsys):
    verdicts, _ = judged(*[PAIR] * 600, PAIR | {"frame": "formal", "scores": [1, 2], "winner": "me"})
    assert (
        all(verdict.scores for verdict in verdicts)
        and capsys.readouterr().err.count("`frame`, `scores`, `winner`") == 1
    )


def test_a_table_that_names_its_system_does_not_tell_the_judge(capsys):
    _, [asked] = judged(PAIR | {"System": "Atlas"})
    assert "Atlas" not in str(asked.body) and "`system`" in capsys.readouterr().err


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Which?", "chosen": "This.", "rejected": "That."},
        PAIR | {"history": [["Hello.", "Hi."]]},
        PAIR | {"question": {"role": "user", "content": "Which?"}},
        {"conversations": [{"from": "human", "value": "Which?"}, {"from": "gpt", "value": "This."}]},
    ],
)
def test_a_conversations_system_message_is_shown(row):
    _, [asked] = judged(row | {"system": "Be brief."})
    assert "Be brief." in asked.text


def test_a_mistake_in_columns_stops(tmp_path):
    path = str(write_lines(tmp_path / "rows.jsonl", [PAIR | {"ranking": "A", "human": "B", "label": 0}]))
    with pytest.raises(UserError, match="no column humna"):
        read_cases(path, "judging", "ranking=humna")
    with pytest.raises(UserError, match="`columns` function"):
        read_cases(path, "judging", lambda row: row | {"ranking": {1: "A"}[row["label"]]})


def test_a_tools_turn_in_a_completion_is_shown():
    turns = [{"role": "assistant", "content": "I look."}, {"role": "tool", "content": "It is 42."}]
    with serving(scripted.first) as (endpoint, log):
        Judge("j", endpoint=endpoint).reward(["Q"], [[*turns, {"role": "assistant", "content": "So."}]])
    assert "It is 42." in log[0].text


def test_one_order_never_decides_alone():
    def cuts_one_off(asked):
        return verdict(9, 1) if asked.responses[0] == "This." else completion("<think>Hm", "length")

    with serving(cuts_one_off) as (endpoint, _):
        judge = Judge("j", endpoint=endpoint, max_response_tokens=10)
        assert judge.compare("Which?", "This.", "That.", orders=2).scores is None


ARENA = r"\[\[([AB][>=]+[AB]|tie)\]\]"


@pytest.mark.parametrize(
    ("pattern", "reply", "responses", "scores"),
    [
        ("Winner: ([AB])", "Winner: Assistant 2", 2, None),
        ("Winner: ([AB])", "Winner: Both are fine", 2, None),
        (r"Rating: (\d)", "Rating: 10/10", 1, None),
        (r"Rating: (\d)", "Rating: 4.5", 1, None),
        (r"(\d+) (\d+)", "9 8.5", 2, None),
        (r"Score: (\d+(\.\d+)?)", "Score: 3.0 and Score: 8.5", 2, [3, 8.5]),
        (ARENA, "[[A>B]]", 2, [10, 1]),
        (ARENA, "[[B>>A]]", 2, [1, 10]),
        (ARENA, "[[A=B]]", 2, [5.5, 5.5]),
        (ARENA, "[[tie]]", 2, [5.5, 5.5]),
    ],
)
def test_a_verdict_is_read_whole_or_not_at_all(pattern, reply, responses, scores):
    assert Prompts(pattern=pattern, thinking=False).verdict_format({}).parse(reply, responses) == scores


def test_a_scale_alone_changes_the_message(tmp_path):
    (tmp_path / "prompts.json").write_text('{"scale": [1, 5]}')
    with serving(lambda asked: verdict(4)) as (endpoint, log):
        assert Judge("j", endpoint=endpoint, prompts=tmp_path / "prompts.json").score("Q", "a").scores == [4]
    assert "to 5" in log[0].system and "10" not in log[0].system


@pytest.mark.parametrize(
    ("options", "reply", "expected"),
    [
        ("A. C\nB. A\nC. B", "C", True),
        ("A. C\nB. A\nC. B", "The answer is C.", True),
        ("A. C\nB. A\nC. B", "A", False),
        ("A. C\nB. A\nC. B", "B", None),  # the true option's text, and a wrong one's letter
        ("A. dog\nB. fox\nC. cat", "C. cat", True),
        ("A. dog\nB. fox\nC. cat", "B. fox", False),
        ("A. dog\nB. fox\nC. cat", "Answer: B. cat", None),
        ("A. dog\nB. fox\nC. cat", "C. fox", None),
    ],
)
def test_a_letter_that_conflicts_with_its_text_is_ungraded(options, reply, expected):
    assert grade(reply, "C", f"Which?\n{options}") is expected
