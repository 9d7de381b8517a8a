"""A server that answers 200 may still have cut the prompt or the reply, or be another model than it was."""

import json
import math
import random
import time

import pytest
import scripted
from scripted import completion, refusal, serving, verdict, with_logprobs, write_patches
from support import evaluated

from pj import Judge, UserError


def with_usage(reply, **usage):
    reply.body["usage"] = scripted.USAGE | usage
    return reply


@pytest.mark.parametrize("text", ["word " * 6000, "字" * 18000])
def test_a_prompt_that_the_server_has_cut_gets_no_verdict(text):
    with serving(lambda asked: with_usage(completion(verdict(9)), prompt_tokens=4096)) as (endpoint, _):
        judge = Judge("j", endpoint=endpoint)
        assert judge.score("Q", text[: len(text) // 2]).scores == [9]
        with pytest.raises(UserError, match="read only 4,096 tokens"):
            judge.score("Q", text)


def test_a_reply_that_ends_at_the_servers_context_is_not_saved(tmp_path):
    with serving(lambda asked: with_usage(completion("<think>Hm", "length"), completion_tokens=900)) as (endpoint, _):
        with pytest.raises(UserError, match=r"900 tokens.*context"):
            Judge("j", endpoint=endpoint, replies=tmp_path).score("Q", "a")
        assert not list(tmp_path.iterdir())
        assert Judge("j", endpoint=endpoint, max_response_tokens=900).score("Q", "a").scores is None


@pytest.mark.parametrize("is_a_folder", [False, True])
def test_new_weights_behind_the_same_name_are_noticed(is_a_folder, models, tmp_path, capsys):
    """A server may hold other weights than the folder of its model's name does."""
    name = models("shallow") if is_a_folder else "j"
    weights = scripted.blind
    with serving(lambda asked: weights(asked)) as (endpoint, log):
        flags = ["--ckpt", name, "--endpoint", endpoint, "--bench", "preference", "--data", write_patches(tmp_path)]
        first = evaluated(tmp_path, *flags)
        log.clear()
        assert evaluated(tmp_path, *flags) == first and 0 < len(log) <= 5
        weights = scripted.perfect
        with pytest.raises(SystemExit, match="2"):
            evaluated(tmp_path, *flags)
        assert "weights seem to have changed" in capsys.readouterr().err
        log.clear()
        assert evaluated(tmp_path, *flags, "--no-check_replies") == first and not log


def test_a_server_that_never_repeats_itself_keeps_its_saved_replies(tmp_path):
    with serving(lambda asked: f"{verdict(9, 5, 1)} {random.random()}") as (endpoint, log):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--bench", "preference", "--data", write_patches(tmp_path)]
        assert evaluated(tmp_path, *flags) == evaluated(tmp_path, *flags) and len(log) == 12 + 5


def sure_of_nine(asked=None):
    return with_logprobs("</think>", "<answer>", {"9": 0.5, "8": 0.5}, "</answer>")


def test_a_limit_on_top_logprobs_is_remembered():
    def script(asked):
        return sure_of_nine() if asked.body["top_logprobs"] <= 5 else refusal(400, "top_logprobs must be at most 5")

    with serving(script) as (endpoint, log):
        judge = Judge("j", endpoint=endpoint, expected=True)
        assert [judge.score(question, "a").scores for question in "PQ"] == [[8.5]] * 2 and len(log) == 3


def test_forbidden_logprobs_are_not_blamed_on_the_key():
    forbidden = refusal(403, "You may not request logprobs")
    with serving(lambda asked: forbidden) as (endpoint, _), pytest.raises(UserError, match="gives no log-probs"):
        Judge("j", endpoint=endpoint, expected=True).score("Q", "a")


def test_a_logprob_that_is_nan_fails_only_its_call_and_is_never_reused(tmp_path):
    broken = sure_of_nine()
    broken.body["choices"][0]["logprobs"]["content"][2]["top_logprobs"][1]["logprob"] = math.nan
    replies = iter([broken, sure_of_nine(), sure_of_nine()])
    with serving(lambda asked: next(replies)) as (endpoint, _):
        options = {"endpoint": endpoint, "expected": True, "replies": tmp_path}
        with pytest.raises(UserError, match="not a number"):
            Judge("j", **options).score("Q", "a")
        assert Judge("j", **options).score("Q", "a").scores == [8.5]
        [saved] = tmp_path.iterdir()  # as an earlier version would have saved it
        saved.write_text(saved.read_text().replace(json.dumps(math.log(0.5)), "NaN"))
        assert Judge("j", **options).score("Q", "a").scores == [8.5]


def test_a_dripping_reply_times_out():
    def drip():
        for _ in range(100):
            time.sleep(0.05)
            yield b" "
        yield json.dumps(completion(verdict(9)).body).encode()

    with serving(lambda asked: scripted.Raw(200, drip())) as (endpoint, _), pytest.raises(UserError, match="timed out"):
        Judge("j", endpoint=endpoint, timeout=0.5, retries=0).score("Q", "a")
