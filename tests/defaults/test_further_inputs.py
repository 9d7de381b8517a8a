"""The rules of the other files here, on further inputs."""

import json

import pytest
from scripted import completion, serving, verdict
from support import run_script, write_lines

import sample
from pj import Judge, UserError
from pj.config import Config
from pj.config_files import from_command_line
from pj.data.rows import read_cases
from pj.data.verdict_format import ANSWER_TAGS, Prompts
from pj.training.dataset import load_dataset
from pj.training.sft import sft_cases
from pj.training.targets import with_target


def config_for(folder, train, validation=None, **keys):
    paths = {"train_data": str(write_lines(folder / "train.jsonl", train))}
    paths["val_data"] = validation and str(write_lines(folder / "held-out.jsonl", validation))
    return Config(model="m", prompts_per_step=4, prompts_per_update=2, **paths, **keys)


def numbered(count, **fields):
    return [{"question": f"Q{number}"} | fields for number in range(count)]


def best_first(number, closing="", size=2):
    answers = "".join(f"\n\n[Assistant {i + 1}'s Answer]\nI look.\nIt is {number + i}." for i in range(size))
    prompt = [{"role": "user", "content": f"[Question]\nQ{number}{answers}{closing}"}]
    return {"prompt": prompt, "reward_model": {"ground_truth": "ABC"[:size]}}


@pytest.mark.parametrize(
    "rows",
    [
        [best_first(i, f"\n\nScore the {2 + i % 2} answers above.", 2 + i % 2) for i in range(20)],
        [best_first(i, f"\n\n[Reference]\nIt is {i}!") for i in range(20)],
    ],
)
def test_closing_text_that_varies_never_moves_with_a_response(rows, tmp_path):
    with pytest.raises(UserError, match="can't be shuffled"):
        load_dataset(config_for(tmp_path, rows), None, ANSWER_TAGS)
    with serving(lambda asked: verdict(9, 1)) as (endpoint, log):
        judge = Judge("j", endpoint=endpoint)
        with pytest.raises(UserError, match="can't be shuffled"):
            list(judge.judge(rows))
        list(judge.judge([{"prompt": row["prompt"], "reward_model": {"ground_truth": None}} for row in rows]))
    assert {asked.text for asked in log} == {row["prompt"][0]["content"] for row in rows}


def test_responses_of_several_lines_still_move(tmp_path):
    cases, _ = read_cases(str(write_lines(tmp_path / "rows.jsonl", map(best_first, range(20)))), "train")
    assert all(case.can_move for case in cases)


def test_each_order_weighs_the_same_however_many_of_its_votes_parse():
    def likes_the_first(asked):
        is_cut_off = asked.responses[0] == "bad" and sum(earlier.text == asked.text for earlier in log) > 1
        return "Eh?" if is_cut_off else verdict(9, 2)

    with serving(likes_the_first) as (endpoint, log):
        found = Judge("j", endpoint=endpoint, concurrency=1).compare("Q", "good", "bad", orders=2, samples=4)
    assert sum(vote.scores is None for vote in found.votes) == 3 and found.scores == [5.5, 5.5] and not found.winner


def test_one_changed_short_verdict_shows_new_weights(tmp_path):
    rows = numbered(4, response="a")
    changed = []
    with serving(lambda asked: verdict(2 if asked.question in changed else 9)) as (endpoint, _):
        list(Judge("j", endpoint=endpoint, replies=tmp_path).judge(rows))
        changed.append("Q2")
        with pytest.raises(UserError, match="weights seem to have changed"):
            list(Judge("j", endpoint=endpoint, replies=tmp_path).judge(rows))


@pytest.mark.parametrize("text", [json.dumps(list(range(20000)), separators=(",", ":")), "นี่คือคำตอบ" * 10000], ids=len)
def test_a_cut_prompt_without_spaces_gets_no_verdict(text):
    reply = completion(verdict(9))
    reply.body["usage"] = {"prompt_tokens": 4096, "completion_tokens": 10}
    with serving(lambda asked: reply) as (endpoint, _), pytest.raises(UserError, match="read only 4,096"):
        Judge("j", endpoint=endpoint).score("Q", text)


def test_a_missing_picture_is_the_users_error_in_a_reward():
    with serving(lambda asked: verdict(9)) as (endpoint, _), pytest.raises(UserError, match="absent"):
        Judge("j", endpoint=endpoint).reward(["Q"], ["a"], image=["absent.png"])


def test_an_out_of_a_kind_that_is_not_written_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_script(sample, "--ckpt", "j", "--question", "Q", "--response", "a", "--out", tmp_path / "out.xlsx")
    assert "can't write .xlsx" in capsys.readouterr().err


def test_a_code_among_the_ratings_stops_however_often_it_occurs(tmp_path):
    rows = [row | {"rating": 99 if i < 20 else 1 + i % 5} for i, row in enumerate(numbered(100, response="a"))]
    with pytest.raises(UserError, match="its rating is 99"):
        load_dataset(config_for(tmp_path, rows, reward="rating"), None, ANSWER_TAGS)


def test_a_taught_pair_is_not_validation_but_another_rubric_is(tmp_path):
    pairs = numbered(3, responses=["b", "a"], ranking="BA") + numbered(2, responses=["a", "z"], ranking="AB")
    pairs += numbered(4, responses=["a", "b"], ranking="BA", rubric="Safety")
    config = config_for(tmp_path, numbered(8, responses=["a", "b", "c"], ranking="ABC"), pairs, reward="pair")
    assert len(load_dataset(config, None, ANSWER_TAGS).validation) == 2 + 4


def test_completions_that_always_put_the_first_on_top_are_refused_unless_sft_has_begun(tmp_path):
    rows = numbered(20, responses=["good", "bad"], ranking="AB", completion=verdict(9, 1))
    config = config_for(tmp_path, rows, sft_steps=1)
    with pytest.raises(UserError, match="same position"):
        sft_cases(config, None, ANSWER_TAGS)
    assert len(sft_cases(config, None, ANSWER_TAGS, has_begun=True)[0]) == 20


def test_a_bare_verdict_is_taught_so_that_it_parses(tmp_path):
    config = config_for(tmp_path, numbered(1, response="a", completion="<answer>4</answer>"), sft_steps=1)
    [case], _ = sft_cases(config, None, ANSWER_TAGS)
    assert list(ANSWER_TAGS.parse(case.completion, 1)) == [4]


def test_the_first_of_several_accepted_answers_is_taught(tmp_path):
    rows = numbered(1, responses=["a", "b"], ranking="AB", answer=["red", "dark red"])
    config = config_for(tmp_path, rows, sft_steps=1)
    [case], _ = sft_cases(config, None, ANSWER_TAGS)
    assert with_target(case, config, 0).completion.startswith("Red.</think>")


@pytest.mark.parametrize(
    ("pattern", "size", "reply", "scores"),
    [
        *((r"Winner: ([AB])", 2, f"Winner: {text}", None) for text in ("A tie", "A = B", "A and B are equal", "A/B")),
        *((r"Winner: ([AB])", 2, f"Winner: {text}", [10, 1]) for text in ("A. And B errs", "A and by far")),
        *((r"(\d+)", 1, text, None) for text in ("4,5", "3-4", "7/10", "-3")),
        (r"Rating: (\d+)", 1, "Rating: 4,5", None),
        (r"Rating: (\d+)", 1, "Rating: 4/10, 2 errors", [4]),
        (r"(\d+),(\d+)", 2, "4,5", [4, 5]),
        (r"(\d+)-(\d+)", 2, "3-4", [3, 4]),
    ],
)
def test_a_verdict_is_read_whole_or_not_at_all(pattern, size, reply, scores):
    assert Prompts(pattern=pattern).verdict_format({}).parse(f"</think>{reply}", size) == scores


def test_a_prompts_file_leaves_the_rest_of_a_trained_format():
    stored = {"patterns": {"score": r"Rating: (\d)"}, "scale": [1, 5], "ratings": [0, 100]}
    looser = Prompts(pattern=r"Rating:\s*(\d)").verdict_format({"verdict_format": stored})
    assert looser.rating_for(*looser.parse("</think>Rating:5", 1)) == 100
    assert Prompts(scale=(0, 5)).verdict_format({"verdict_format": stored}).parse("</think>Rating: 0", 1) == [0]


@pytest.mark.parametrize("train_data", ["", "train_data = 'mine/train.jsonl'"])
def test_your_own_val_data_outlasts_a_flag_for_the_train_data_that_goes_with_it(train_data, tmp_path):
    (tmp_path / "config.py").write_text(f"val_data = 'mine/held-out.jsonl'\n{train_data}")
    config = from_command_line([str(tmp_path / "config.py"), "--train_data=./mine/train.jsonl"])[0]
    assert config.val_data == "mine/held-out.jsonl"
