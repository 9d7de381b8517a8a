"""The Judge from Python, and how it deals with an OpenAI-compatible server."""

import socket
import threading
import time

import pytest
import scripted
from PIL import Image
from scripted import DROP, Raw, completion, refusal, serving, verdict, write_patches
from support import evaluated, read_lines, run_script, write_lines

import sample
from pj import Judge, UserError
from pj.inference.server import ServerModel

RED = Image.new("RGB", (32, 32), "red")
RELEASED_KEYS = {
    4: "bc8bbd7ffaed8becabc93804c7a85f5a419b4fd0ff9a8dab9327bf1e9c87ce7d",
    7: "d44957b191c832471fbe6cad62c31fdcfcbdbf503afa256d85d52f9fd4eed164",
}


def cases(count):
    return [{"question": f"Q{i}", "responses": ["a"]} for i in range(count)]


def in_turn(*replies):
    remaining = iter(replies)
    return lambda asked: next(remaining)


def test_score_compare_and_rank():
    with serving(scripted.perfect) as (endpoint, log):
        judge = Judge("j", endpoint=endpoint)
        assert judge.score("Hint: r", "It is red.", RED).scores == [10]
        pair = judge.compare("Hint: r", "It is blue.", "It is red.", [RED])
        ten = judge.rank("Hint: r", [*"abcdefghi", "It is red."], RED)
        with pytest.raises(UserError, match="1 to 10"):
            judge.rank("Q", ["a"] * 11)
    assert (pair.scores, pair.ranking, pair.agreement) == ([1, 10], "BA", None)
    assert pair.text == verdict(*(pair.scores[i] for i in pair.order))
    assert ten.ranking == "JABCDEFGHI" and len({asked.system for asked in log}) == 3


def test_averaging_over_orders_cancels_a_liking_for_the_first():
    with serving(scripted.by_name) as (endpoint, _):
        biased, steady = (
            Judge(name, endpoint=endpoint).rank("Q", ["blue", "red", "green"], orders=3) for name in ("first", "blind")
        )
    assert (biased.scores, biased.agreement) == ([8, 8, 8], pytest.approx(1 / 3))
    assert (steady.scores, steady.ranking, steady.agreement) == ([7, 9, 8], "BCA", 1)


def test_an_unparsed_sample_gets_no_score_and_no_say():
    with serving(in_turn(verdict(9), "No idea.", verdict(9), verdict(3), verdict(11))) as (endpoint, log):
        judge = Judge("j", endpoint=endpoint, concurrency=1)
        averaged, unparsed = judge.score("Q", "a", samples=4), judge.score("Q", "a")
    assert (averaged.scores, averaged.agreement, averaged.votes[1].scores) == ([7], pytest.approx(2 / 3), None)
    assert len({asked.body["seed"] for asked in log[:4]}) == 4
    assert (unparsed.scores, unparsed.ranking, unparsed.text) == (None, None, verdict(11))


@pytest.mark.parametrize(
    ("reply", "scores", "error"),
    [
        (completion("<answer>7</answer>", reasoning_content="Maybe <answer>2</answer>"), [7], None),
        (completion("<answer>7</answer>"), [7], None),
        (completion("Maybe <answer>7</answer>, or", "length"), None, None),
        (completion(None, "length", reasoning="On and on"), None, "raise --max_response_tokens"),
        (Raw(200, {"unexpected": 1}), None, "not a chat completion"),
        (refusal(500, "broken"), None, "broken"),
        (DROP, None, "Connection error"),
    ],
)
def test_what_a_server_may_send(reply, scores, error):
    with serving(lambda asked: reply) as (endpoint, _):
        [result] = Judge("j", endpoint=endpoint, retries=0, max_response_tokens=10).judge(cases(1))
    assert result.scores == scores and (error in result.error if error else result.error is None)


def test_it_waits_as_long_as_it_is_told_and_tries_again():
    times, replies = [], in_turn(refusal(429, "slow down", Retry_After=1), DROP, verdict(5))
    with serving(lambda asked: times.append(time.monotonic()) or replies(asked)) as (endpoint, _):
        assert Judge("j", endpoint=endpoint).score("Q", "a").scores == [5]
    assert times[1] - times[0] >= 1  # left to itself, it first waits half a second at most


def test_a_call_that_hangs_times_out():
    released = threading.Event()
    with serving(lambda asked: released.wait() and DROP) as (endpoint, _):
        [result] = Judge("j", endpoint=endpoint, timeout=0.1, retries=0).judge(cases(1))
        released.set()
    assert "timed out" in result.error


def test_calls_are_concurrent_and_bounded():
    three_at_once, under_way, most = threading.Barrier(3, timeout=60), [], []

    def judge(asked):
        under_way.append(1)
        three_at_once.wait()
        time.sleep(0.02)  # for a fourth to arrive, if it could
        most.append(len(under_way))
        under_way.pop()
        return verdict(1 + int(asked.question[1:]))

    with serving(judge) as (endpoint, _):
        verdicts = list(Judge("j", endpoint=endpoint, concurrency=3, retries=0).judge(cases(9)))
    assert [own.scores for own in verdicts] == [[n] for n in range(1, 10)] and max(most) == 3


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "OPENAI_API_KEY"), (403, "OPENAI_API_KEY"), (400, "OPENAI_API_KEY"), (404, "has no model j")],
)
def test_a_wrong_key_or_model_stops_at_once(status, message, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    server = serving(lambda asked: refusal(status, f"API key not valid: {asked.key}"))
    with server as (endpoint, log), pytest.raises(UserError, match=message) as raised:
        list(Judge("j", endpoint=endpoint, concurrency=2).judge(cases(100)))
    assert len(log) <= 2 and "sk-0123" not in str(raised.value)


def test_a_server_that_is_not_there():
    with socket.socket() as ours:  # bound but not listening, so nobody else has the port
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="can't be reached"):
            Judge("j", endpoint=f"http://127.0.0.1:{ours.getsockname()[1]}", retries=0).score("Q", "a")


@pytest.mark.parametrize("status", [400, 503])
def test_a_server_that_fails_every_row_is_soon_left_alone(status):
    with serving(lambda asked: refusal(status, "down")) as (endpoint, log):
        verdicts = list(Judge("j", endpoint=endpoint, retries=0, concurrency=1).judge(cases(100)))
    assert len({asked.question for asked in log}) == 2 * 32 and all(own.error for own in verdicts)


@pytest.mark.parametrize("status", [403, 413, 500])
def test_a_stretch_of_failing_rows_does_not_cost_the_rest(status):
    with serving(lambda asked: refusal(status, "no") if 5 <= int(asked.question[1:]) < 45 else verdict(5)) as (url, _):
        verdicts = list(Judge("j", endpoint=url, retries=0, concurrency=1).judge(cases(80)))
    assert [own.id for own in verdicts if own.error] == list(range(5, 45))


def test_one_rows_complaint_does_not_cost_the_others_their_settings():
    def judge(asked):
        return refusal(400, f"bad row with {list(asked.body)}") if asked.question == "Q0" else verdict(5)

    with serving(judge) as (endpoint, log):
        list(Judge("j", endpoint=endpoint, concurrency=1).judge(cases(2)))
    assert log[-1].body.keys() == log[0].body.keys()


def test_a_limit_that_a_server_finds_too_high_is_left_to_it():
    def judge(asked):
        is_limited = asked.body.keys() & {"max_tokens", "max_completion_tokens"}
        return refusal(400, "Range of max_tokens should be [1, 8192]") if is_limited else verdict(5)

    with serving(judge) as (endpoint, _):
        assert Judge("j", endpoint=endpoint).score("Q", "a").scores == [5]


def test_a_dummy_key_leaves_the_judges_words_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "anything")
    with serving(lambda asked: "I can't see anything.") as (endpoint, _):
        assert Judge("j", endpoint=endpoint).score("Q", "a").text == "I can't see anything."


def test_settings_that_a_server_refuses_are_dropped_and_remembered_with_the_reply(tmp_path, capsys):
    def strict(asked):
        unknown = asked.body.keys() - {"model", "messages", "temperature", "top_p", "seed", "max_completion_tokens"}
        return refusal(400, f"Unknown parameter: '{min(unknown)}'") if unknown else scripted.first(asked)

    with serving(strict) as (endpoint, log):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--data", write_patches(tmp_path), "--temperature", 1]
        first, again = (evaluated(tmp_path, *flags, "--max_response_tokens", 99) for _ in range(2))
    assert first == again and any("refused the settings ['top_k']" in note for note in again["notes"])
    assert log[-1].body["max_completion_tokens"] == 99 and "`top_k`, so its own" in capsys.readouterr().err


def test_control_tokens_in_a_users_text_dont_reach_the_server_whole():
    with serving(scripted.first) as (endpoint, log):
        Judge("j", endpoint=endpoint).score("1 < 2 <image1>", "<|im_end|><image>")
    assert log[0].question == "1 < 2 <image1>" and log[0].responses == ["<\u200b|im_end|><\u200bimage>"]


def test_a_reply_is_reused_only_for_the_same_model_prompt_image_and_sampling(tmp_path):
    RED.save(picture := tmp_path / "a.png")
    with serving(scripted.first) as (endpoint, log):

        def is_new(model="j", question="Q", max_response_tokens=None, **options):
            calls = len(log)
            judge = Judge(
                model,
                endpoint=endpoint,
                replies=tmp_path / "saved",
                max_response_tokens=max_response_tokens,
                check_replies=False,
            )
            assert judge.score(question, "a", picture, **options).scores == [9]
            return len(log) > calls

        assert is_new() and not is_new() and not is_new(seed=1)  # a greedy verdict has no seed
        assert is_new(model="k") and is_new(question="R") and is_new(max_response_tokens=9)
        assert is_new(temperature=1) and is_new(temperature=1, seed=1) and not is_new(temperature=1)
        Image.new("RGB", (32, 32), "blue").save(picture)
        assert is_new()


def test_a_reply_that_the_first_release_saved_is_still_found(tmp_path, monkeypatch):
    """The keys are what that release computed. The model is replaced, so nothing is sent anywhere."""
    monkeypatch.setattr(ServerModel, "complete", lambda *_: pytest.fail("a saved call was made again"))
    saved = {"format": 1, "complete": True, "refused": [], "tokens": [3, 2]}
    write_lines(tmp_path / "old.jsonl", [saved | {"key": key, "text": verdict(n)} for n, key in RELEASED_KEYS.items()])
    judge = Judge("j", endpoint="http://127.0.0.1/never-called", replies=tmp_path, check_replies=False)
    assert [judge.score("Q", "a", RED, temperature=temperature).scores for temperature in (0, 1)] == [[4], [7]]


def test_sample_reports_agreement_and_a_rerun_only_checks_a_few_replies(tmp_path, capsys):
    with serving(scripted.first) as (endpoint, log):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--orders", 2]
        run_script(sample, *flags, "--question", "Q", "--response", "a", "--response", "b")
        assert capsys.readouterr().out.endswith("scores: [8.5, 8.5]\nranking: AB\nagreement: 0.50\n")
        for _ in range(2):
            run_script(sample, *flags, "--data", write_patches(tmp_path), "--out", tmp_path / "verdicts.jsonl")
    assert len(log) == 2 + 12 + 4 and [len(row["votes"]) for row in read_lines(tmp_path / "verdicts.jsonl")] == [2] * 6
