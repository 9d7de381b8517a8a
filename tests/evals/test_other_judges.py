"""Judges that only rate single responses, or only pick one of two, go through the same benchmarks as any other."""

import json
import re

import pytest
from scripted import completion, perfect, refusal, serving, verdict, with_logprobs, write_patches
from support import evaluated, read_lines, write_lines
from test_before_the_calls import many_pairs

RATER = {"score": "Rate it.", "pattern": r"Rating: (\d)", "scale": [1, 5], "thinking": False}
PICKER = {"pair": "Pick one.", "pattern": r"\[\[([AB])\]\]"}


def rater(asked):
    """Reads only the first response, which is its own rating."""
    return f"Rating: {asked.responses[0] if asked.responses else 2}"


def served(script, prompts, folder, *flags):
    (path := folder / "prompts.json").write_text(json.dumps(prompts))
    with serving(script) as (endpoint, asked):
        return evaluated(folder, "--ckpt", "j", "--endpoint", endpoint, "--prompts", path, *flags), asked


def rated_rows(folder, ratings):
    rows = [{"question": f"Q{i}", "responses": list(own), "ranking": "ABC"} for i, own in enumerate(ratings)]
    return write_lines(folder / "rows.jsonl", rows)


def test_a_rater_ranks_systems_with_one_call_for_each_response(tmp_path, capsys):
    data = rated_rows(tmp_path, ["531", "541", "351", "442"])
    results, asked = served(rater, RATER, tmp_path, "--bench", "compare", "preference", "--data", data, "--at_once", 1)
    metrics = results["metrics"]
    assert metrics["compare/system/A/over/B"] == (1 + 1 + 0 + 0.5) / 4 and metrics["compare/system/C"] == 0
    assert metrics["preference/accuracy"] == pytest.approx((3 + 3 + 2 + 2) / 12)
    assert [len(call.responses) for call in asked] == [1] * 11  # the last row's two equal responses share a call
    assert int(re.search(r"at most (\d+) calls", capsys.readouterr().err)[1]) >= len(asked)
    assert "alone" in str(results["notes"]) and "from 1 to 5" in str(results["notes"])
    again = evaluated(tmp_path / "again", "--judgments", tmp_path / "out")
    assert again["metrics"] == metrics


def test_one_unparsed_rating_leaves_its_case_without_a_verdict(tmp_path):
    data = rated_rows(tmp_path, ["531", "5?1"])
    results, _ = served(rater, RATER, tmp_path, "--bench", "preference", "--data", data, "--at_once", 1)
    assert results["metrics"]["preference/accuracy"] == results["metrics"]["preference/unparsed"] == 0.5


def test_one_failed_rating_fails_its_case(tmp_path):
    def flaky(asked):
        return refusal(500, "Oops") if asked.responses == ["4"] else rater(asked)

    flags = ["--bench", "preference", "--data", rated_rows(tmp_path, ["531", "541"]), "--at_once", 1, "--retries", 0]
    with pytest.raises(SystemExit, match="2"):
        served(flaky, RATER, tmp_path, *flags)
    judgments = read_lines(tmp_path / "out/judgments.jsonl")
    assert {(line["row"], bool(line["error"])) for line in judgments} == {(0, False), (1, True)}


def test_without_the_flag_the_error_names_it(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        served(rater, RATER, tmp_path, "--bench", "preference", "--data", rated_rows(tmp_path, ["531"]))
    printed = capsys.readouterr()
    assert "not a verdict on 3 responses" in printed.err and "--at_once" in printed.err
    worries = str(json.loads((tmp_path / "out/results.json").read_text())["worries"])
    assert "preference/unparsed" in worries and "order_consistency" not in worries  # which would only restate it


def test_a_verdict_is_not_taken_for_a_caption(tmp_path):
    results, asked = served(
        lambda asked: "Rating: 2" if asked.responses or asked.colour == "red" else "It looks so [[B]]",
        RATER,
        tmp_path,
        "--bench",
        "audit",
        "--data",
        write_patches(tmp_path),
    )
    assert sum("The image shows" in call.text for call in asked) == 6 and not any(
        "Rating" in call.text or "]]" in call.text for call in asked
    )
    assert "caption for 6 cases" in str(results["notes"])


def picker(asked):
    if not asked.responses:
        return perfect(asked)
    return "[[B]]" if f"is {asked.colour}" in asked.responses[-1] else "[[A]]"


def test_a_judge_that_names_a_winner_is_audited_on_pairs(tmp_path):
    results, asked = served(picker, PICKER, tmp_path, "--bench", "audit", "--data", write_patches(tmp_path))
    assert {len(call.responses) for call in asked} == {0, 2}
    assert results["metrics"]["bias/unparsed"] == 0 and results["metrics"]["bias/response"] == 1
    assert "Scores stay high" not in str(results["worries"]) and "only names a winner" in str(results["notes"])


def test_a_style_that_breaks_the_format_is_named(tmp_path):
    def fragile(asked):
        return "Hm?" if "Thank you" in asked.text else picker(asked)

    results, _ = served(fragile, PICKER, tmp_path, "--bench", "audit", "--data", write_patches(tmp_path))
    assert "bias/response" not in results["metrics"] and "the means with padding" in str(results["notes"])


def test_identical_responses_say_nothing_about_the_order(tmp_path):
    pairs = [["right", "wrong"], ["wrong", "right"], ["right", "right"], ["wrong", "bad"]]
    data = write_lines(tmp_path / "rows.jsonl", [{"question": "Q", "responses": pair} for pair in pairs])

    def prefers_right(asked):
        return "[[B]]" if asked.responses == ["wrong", "right"] else "[[A]]"

    results, _ = served(prefers_right, PICKER, tmp_path, "--bench", "compare", "--data", data)
    assert results["metrics"]["compare/order_consistency"] == pytest.approx(2 / 3)


def test_it_can_be_shown_triplets_as_pairs(tmp_path):
    flags = ["--bench", "perception", "preference", "--data", write_patches(tmp_path), "--at_once", 2]
    results, asked = served(picker, PICKER, tmp_path, *flags)
    assert {len(call.responses) for call in asked} == {0, 2}
    assert results["metrics"]["perception/easy_accuracy"] == results["metrics"]["preference/accuracy"] == 1


def test_a_judge_that_always_fills_the_servers_context_is_given_up_after_its_trial(tmp_path, capsys):
    flags = ["--ckpt", "j", "--bench", "preference", "--data", many_pairs(tmp_path)]
    with (
        serving(lambda _: completion("On and on", "length")) as (endpoint, asked),
        pytest.raises(SystemExit, match="2"),
    ):
        evaluated(tmp_path, *flags, "--endpoint", endpoint)
    assert len(asked) == 20 and "--max_response_tokens" in capsys.readouterr().err


def test_a_call_that_fails_in_the_trial_and_succeeds_afterwards_is_no_failure(tmp_path):
    calls = []

    def fails_first(asked):
        calls.append(asked)
        return refusal(500, "Oops") if len(calls) == 1 else verdict(9, 1)

    flags = [
        "--ckpt",
        "j",
        "--bench",
        "preference",
        "--data",
        many_pairs(tmp_path),
        "--retries",
        0,
        "--concurrency",
        1,
    ]
    with serving(fails_first) as (endpoint, asked):
        assert evaluated(tmp_path, *flags, "--endpoint", endpoint)["failed"] == []
    assert len(asked) == 121


def test_a_failure_counts_though_another_benchmark_repeats_the_call(tmp_path):
    calls = []

    def fails_first(asked):
        calls.append(asked)
        return refusal(500, "Oops") if len(calls) == 1 else verdict(9, 1)

    data = write_lines(tmp_path / "rows.jsonl", read_lines(many_pairs(tmp_path))[:6])
    flags = ["--ckpt", "j", "--bench", "perception", "preference", "--data", data, "--retries", 0, "--concurrency", 1]
    with serving(fails_first) as (endpoint, _), pytest.raises(SystemExit, match="2"):
        evaluated(tmp_path, *flags, "--endpoint", endpoint)


def test_a_judge_whose_trial_fails_costs_the_others_nothing(tmp_path):
    def script(asked):
        return verdict(9, 1) if asked.body["model"] == "good" else completion("On and on", "length")

    flags = ["--ckpt", "good", "bad", "--bench", "preference", "--data", many_pairs(tmp_path)]
    with serving(script) as (endpoint, _), pytest.raises(SystemExit, match="2"):
        evaluated(tmp_path, *flags, "--endpoint", endpoint)
    assert list(json.loads((tmp_path / "out/results.json").read_text())["judges"]) == ["good"]


def test_a_noisy_rater_is_sampled_once_for_each_response_and_seed(tmp_path):
    flags = ["--bench", "compare", "--data", write_patches(tmp_path), "--at_once", 1, "--seeds", 0, 1]
    results, asked = served(lambda asked: f"Rating: {1 + asked.body['seed'] % 5}", RATER, tmp_path, *flags)
    assert len({call.body["seed"] for call in asked}) == len(asked) == 6 * 3 * 2
    assert results["metrics"]["compare/order_consistency"] == 1


def trained_on(responses, folder):
    folder.mkdir()
    (folder / "judge.json").write_text(json.dumps({"format": 3, "responses": responses}))
    return folder


def test_each_judge_gets_as_many_responses_as_it_was_trained_on(tmp_path):
    judges = [trained_on(size, tmp_path / f"takes-{size}") for size in (1, 3)]

    def script(asked):
        return "No idea." if asked.responses == ["Four."] else perfect(asked)

    flags = ["--ckpt", *judges, "--bench", "preference", "audit", "--data", write_patches(tmp_path)]
    with serving(script) as (endpoint, asked):
        results = evaluated(tmp_path, *flags, "--endpoint", endpoint)
    sizes = {(call.body["model"][-1], len(call.responses)) for call in asked if call.responses}
    assert sizes == {("1", 1), ("3", 3)}
    assert results["judges"][str(judges[0])]["metrics"]["bias/unparsed"] == 0  # the worst response isn't asked about


def test_expected_ratings_break_ties_and_claim_no_confidence(tmp_path):
    def unsure(asked):
        return with_logprobs("Rating: ", {"3": 0.6, asked.responses[0]: 0.4})

    flags = ["--bench", "preference", "--data", rated_rows(tmp_path, ["541"]), "--at_once", 1, "--expected"]
    results, _ = served(unsure, RATER, tmp_path, *flags)
    assert results["metrics"]["preference/accuracy"] == 1
    assert {line["confidence"] for line in read_lines(tmp_path / "out/judgments.jsonl")} == {None}


def test_the_score_line_is_asked_of_one_response(tmp_path):
    flags = ["--ckpt", "j", "--bench", "audit", "--data", write_patches(tmp_path), "--verdict_format", "score"]
    with serving(lambda _: "Fine.\n### Score: 7") as (endpoint, asked):
        evaluated(tmp_path, *flags, "--at_once", 2, "--endpoint", endpoint)
    assert {len(call.responses) for call in asked} == {0, 1}


def test_a_caption_that_holds_a_number_is_kept(tmp_path):
    flags = ["--bench", "audit", "--data", write_patches(tmp_path)]
    _, asked = served(
        lambda asked: "7" if asked.responses else "There are 2 dogs.", {"pattern": r"(\d+)"}, tmp_path, *flags
    )
    assert sum("The image shows: There are 2 dogs." in call.text for call in asked) == 6
