"""--expected: worked values from a scripted server, and a plain computation from transformers' logits."""

import json
import shutil
import tarfile

import plain
import pytest
from scripted import refusal, serving, verdict, with_logprobs
from small_models import sft_on_unsure_scores
from support import ROOT, Page, evaluated, read_lines, run_script, small_config, write_lines

import sample
import train
from pj import Judge, UserError
from pj.data.rows import read_cases

WINNER = {"pattern": r"\[\[(\w+)\]\]", "scale": [0, 1]}
PERCENT = {"pattern": r"Score: ([\d.]+)", "scale": [0, 100]}


def judged(reply, responses, tmp_path, prompts=None, **options):
    (tmp_path / "prompts.json").write_text(json.dumps(prompts or {}))
    with serving(reply if callable(reply) else lambda asked: reply) as (endpoint, log):
        judge = Judge("j", endpoint=endpoint, prompts=tmp_path / "prompts.json", expected=True)
        return judge.rank("Q", list("abc"[:responses]), shuffle=False, **options), log


def tagged(*pieces):
    return ["<answer>", *pieces, "</answer>"]


@pytest.mark.parametrize(
    ("pieces", "prompts", "score", "confidence"),
    [
        (tagged({"7": 0.4, "8": 0.3, " 6": 0.1, "no": 0.1, "0": 0.1}), None, 7.25, 0.5),  # renormalised over 0.8
        ([{"3": 0.5, "4": 0.5}, "</think>", *tagged({"3": 0.75, "7": 0.25})], None, 4, 0.75),  # a digit in the thinking
        (tagged({"1": 0.8, "9": 0.2}, {"0": 0.75, "</": 0.25}), None, 8, 0.2),  # 10: 0.6, 9: 0.2, 1: 0.2
        (["<answer>", {"1": 0.8, "2": 0.2}, {"</answer>": 0.75, "0": 0.25}], None, 3, 0.2),  # 1: 0.6, 2: 0.2, 10: 0.2
        (tagged({"9": 0.6, "1": 0.4}), None, 9.4, 0.6),  # beside a 9, an unwritten 1 begins a 10
        (tagged({"2": 0.6, "1": 0.4}), None, 1.6, 0.6),
        (tagged({"9": 0.5, "10": 0.4, "1": 0.1}), None, 8.6, 0.5),  # this tokenizer has a 10 of its own
        (["<answer", {">7<": 0.5, ">8<": 0.25, ">1<": 0.25}, "/answer>"], None, 5.75, 0.5),
        (["Score:", " ", {"8": 0.5, "7": 0.5}, {"5": 0.5, "0": 0.5}, " of 100"], PERCENT, 78.75, 0.25),
        (["Score: ", "0", ".", {"8": 0.75, "4": 0.25}], PERCENT | {"scale": [0, 1]}, 0.7, 0.75),
        (["Score: ", {"0": 0.5, "-": 0.5}], {"pattern": r"Score: (-?\d)", "scale": [-1, 1]}, -0.5, 0.5),
    ],
)
def test_a_score_is_the_mean_over_the_valid_scores(pieces, prompts, score, confidence, tmp_path):
    found, log = judged(with_logprobs(*pieces), 1, tmp_path, prompts)
    assert (*found.scores, found.confidence) == pytest.approx((score, confidence)) and len(log) == 1


def test_equal_digits_get_a_winner_and_the_chance_that_it_wins(tmp_path):
    found, _ = judged(with_logprobs(*tagged({"8": 0.6, "7": 0.4}), *tagged({"8": 0.7, "9": 0.3})), 2, tmp_path)
    assert found.scores == pytest.approx([7.6, 8.3]) and found.winner == "B"
    assert found.confidence == pytest.approx(1 - 0.6 * 0.7)


def test_a_winners_letter_gives_its_probability(tmp_path):
    reply = with_logprobs("A is good. ", "[[", {"B": 0.6, "A": 0.2, "C": 0.1, "D": 0.1}, "]]")
    found, _ = judged(reply, 2, tmp_path, WINNER)
    assert (*found.scores, found.confidence) == pytest.approx((2.5 / 9, 6.5 / 9, 6 / 9))


def test_a_likely_tie_stays_one_and_an_invalid_letter_counts_for_nothing(tmp_path):
    tie, _ = judged(with_logprobs("[[", {"C": 0.9, "A": 0.1}, "]]"), 2, tmp_path, WINNER)
    assert (tie.winner, tie.confidence) == (None, pytest.approx(0.9))
    reply = with_logprobs("Not [[B]] but [[", {"A": 0.45, "C": 0.5, "B": 0.05}, "]]")
    assert judged(reply, 2, tmp_path, {"pattern": r"\[\[([AB])]]"})[0].confidence == pytest.approx(0.9)


def test_an_unwritten_one_is_a_score_that_sft_taught(models, cases_file, tmp_path):
    train.train(small_config(models("shallow"), cases_file, tmp_path, sft_steps=1, sft_labels=True, max_steps=0))
    with serving(lambda asked: with_logprobs(*tagged({"9": 0.75, "1": 0.25}))) as (endpoint, _):
        assert Judge(tmp_path, endpoint=endpoint, expected=True).score("Q", "a").scores == pytest.approx([7])


def test_a_judge_that_always_names_the_first_is_unsure_over_both_orders(tmp_path):
    found, _ = judged(with_logprobs("[[", {"A": 0.9, "B": 0.1}, "]]"), 2, tmp_path, WINNER, orders=2)
    assert found.winner is None and found.confidence == 0


def test_tokens_may_hold_the_servers_thinking_its_stop_token_and_garbled_text(tmp_path):
    pieces = ["So 5? ", {"5": 0.5, "1": 0.5}, "<|final|>", "\ufffd", *tagged({"5": 0.5, "6": 0.5}), " of 5", "<|5|>"]
    reply = with_logprobs(*pieces, content="三<answer>5</answer> of 5", reasoning="So 5? 5")
    assert judged(reply, 1, tmp_path)[0].scores == pytest.approx([5.5])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (verdict(5), "gives no log-probs, and --expected"),
        (refusal(400, "`logprobs` is not supported with this model"), "gives no log-probs.*not supported"),
        (with_logprobs("Hello", content=verdict(5)), "don't fit its reply"),
    ],
)
def test_a_server_without_logprobs_is_refused(reply, message, tmp_path):
    with pytest.raises(UserError, match=message):
        judged(reply, 1, tmp_path)


def test_a_server_that_gives_few_logprobs_is_asked_for_five(tmp_path):
    def script(asked):
        is_too_many = asked.body["top_logprobs"] > 5
        return refusal(400, "top_logprobs must be at most 5") if is_too_many else with_logprobs(*tagged("5"))

    assert judged(script, 1, tmp_path)[0].confidence == 1


def test_the_torch_engine_gives_what_transformers_logits_do(models, cases_file, tmp_path):
    folder = sft_on_unsure_scores(models("shallow"), cases_file, tmp_path / "judge")
    cases = read_cases(str(cases_file), "train")[0][:4]
    reference = plain.load(folder)
    for _ in ("asked", "saved"):
        judge = Judge(folder, expected=True, max_response_tokens=32, replies=tmp_path / "replies")
        verdicts = list(judge.judge(cases, shuffle=False))
        for case, found in zip(cases, verdicts, strict=True):
            assert found.scores == pytest.approx(plain.expected_scores(*reference, case, found.text), abs=0.01)
    assert judge.usage["calls"] and not judge.new_usage
    assert any("<answer>10<" in found.text for found in verdicts)


def test_evaluate_reports_accuracy_by_confidence(tmp_path):
    """The judge is right where its confidence is 0.7 or more, and on one case of 0.55."""
    chances = [0.55, 0.45, 0.4, 0.35, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]  # that it gives the better response

    def script(asked):
        right, wrong = "AB" if asked.responses[0] == "good" else "BA"
        chance = chances[int(asked.question)] + 0.01 * (asked.question == "0")
        return with_logprobs("[[", dict(sorted({right: chance, wrong: 1 - chance}.items(), key=lambda p: -p[1])), "]]")

    rows = [{"question": i, "chosen": "good", "rejected": "bad"} for i in range(10)]
    (tmp_path / "prompts.json").write_text(json.dumps(WINNER))
    flags = ["--ckpt", "j", "--bench", "preference", "--data", write_lines(tmp_path / "pairs.jsonl", rows)]
    with serving(script) as (endpoint, _):
        results = evaluated(
            tmp_path, *flags, "--endpoint", endpoint, "--expected", "--prompts", tmp_path / "prompts.json"
        )
    figures = [results["metrics"][f"preference/accuracy{name}"] for name in ("", "_top90", "_top50", "_auroc")]
    assert figures == pytest.approx([0.7, 7 / 9, 1, 19 / 21])
    curve = results["judges"]["j"]["coverage"]["preference"]
    assert curve[4] == pytest.approx({"confidence": 0.7, "share": 0.6, "accuracy": 1})
    assert "polyline" in Page(tmp_path / "out/report.html").tags
    assert evaluated(tmp_path / "again", "--judgments", tmp_path / "out")["metrics"] == results["metrics"]


@pytest.mark.parametrize(("version", "flags"), [(1, []), (2, ["--expected"])])
def test_stored_replies_are_not_asked_for_again(version, flags, tmp_path):
    with tarfile.open(ROOT / "tests/stored/format-1.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    replies = shutil.copytree(ROOT / f"tests/stored/replies-{version}", tmp_path / "out.jsonl.replies")
    [saved] = replies.glob("*.jsonl")
    run_script(
        sample,
        "--ckpt",
        tmp_path / "run",
        "--data",
        tmp_path / "cases.jsonl",
        "--out",
        replies.with_suffix(""),
        "--no-shuffle",
        *flags,
    )
    assert list(replies.glob("*.jsonl")) == [saved]
    assert {line["text"] for line in read_lines(tmp_path / "out.jsonl")} == {line["text"] for line in read_lines(saved)}
