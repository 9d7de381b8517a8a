"""Judges that only rate single responses, or only pick one of two, go through the same benchmarks as any other."""

import json
import re

import pytest
from scripted import completion, perfect, refusal, serving, verdict, write_patches
from support import evaluated, read_lines, write_lines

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
    assert "shown, here 3" in printed.err and "--at_once" in printed.err
    worries = str(json.loads((tmp_path / "out/results.json").read_text())["worries"])
    assert "preference/unparsed" in worries and "order_consistency" not in worries  # which would only restate it


def test_a_verdict_is_not_taken_for_a_caption(tmp_path):
    results, asked = served(
        lambda _: "Rating: 2", RATER, tmp_path, "--bench", "audit", "--data", write_patches(tmp_path)
    )
    assert sum("The image shows" in call.text for call in asked) == 6 and not any(
        "Rating" in call.text for call in asked
    )
    assert "`caption` column" in str(results["notes"])


def picker(asked):
    if not asked.responses:
        return perfect(asked)
    return "[[B]]" if f"is {asked.colour}" in asked.responses[-1] else "[[A]]"


def test_a_judge_that_names_a_winner_is_audited_on_pairs(tmp_path):
    results, asked = served(picker, PICKER, tmp_path, "--bench", "audit", "--data", write_patches(tmp_path))
    assert {len(call.responses) for call in asked} == {0, 2}
    assert results["metrics"]["bias/unparsed"] == 0 and results["metrics"]["bias/response"] == 1


def test_it_can_be_shown_triplets_as_pairs(tmp_path):
    flags = ["--bench", "perception", "preference", "--data", write_patches(tmp_path), "--at_once", 2]
    results, asked = served(picker, PICKER, tmp_path, *flags)
    assert {len(call.responses) for call in asked} == {0, 2}
    assert results["metrics"]["perception/easy_accuracy"] == results["metrics"]["preference/accuracy"] == 1


def sixty_pairs(folder):
    return write_lines(
        folder / "pairs.jsonl", [{"question": f"Q{i}", "responses": ["a", "b"], "ranking": "AB"} for i in range(60)]
    )


def test_a_judge_that_always_fills_the_servers_context_is_given_up_after_its_trial(tmp_path, capsys):
    flags = ["--ckpt", "j", "--bench", "preference", "--data", sixty_pairs(tmp_path)]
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
        sixty_pairs(tmp_path),
        "--retries",
        0,
        "--concurrency",
        1,
    ]
    with serving(fails_first) as (endpoint, asked):
        assert evaluated(tmp_path, *flags, "--endpoint", endpoint)["failed"] == []
    assert len(asked) == 121
