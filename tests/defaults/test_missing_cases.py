"""A figure counts every case: one that has no verdict, no reply or no image never makes it look better."""

import json
import random

import pytest
import scripted
from scripted import refusal, serving, verdict, write_patches
from support import evaluated, read_lines, run_script, small_config, write_lines

import sample
from pj import Judge, UserError
from pj.data.verdict_format import ANSWER_TAGS
from pj.training.dataset import load_dataset

CASES = 40


def results_of(folder, script, *flags, status=0):
    with serving(script) as (endpoint, _):
        try:
            evaluated(folder, "--ckpt", "j", "--endpoint", endpoint, "--retries", 0, *flags)
            assert status == 0
        except SystemExit as stop:
            assert stop.code == status
    return json.loads((folder / "out/results.json").read_text())


@pytest.mark.parametrize("failure", ["unparsed", "failed call"])
@pytest.mark.parametrize("seed", range(6))
def test_whichever_cases_a_perfect_judge_misses_no_figure_flatters(seed, failure, tmp_path):
    """Each response is its own quality. The judge misses random cases, or those that the first system loses."""
    rng = random.Random(seed)
    qualities = [rng.sample(range(1, 11), 2) for _ in range(CASES)]
    qualities = [sorted(pair, reverse=rng.random() < 0.2) for pair in qualities]
    worst_first = sorted(range(CASES), key=lambda i: rng.random() if seed % 2 else qualities[i][0] - qualities[i][1])
    missed = set(worst_first[: [4, 8, 14, 19, 26, 32][seed]])

    def judge(asked):
        if int(asked.question) not in missed:
            return verdict(*asked.responses)
        return "No idea." if failure == "unparsed" else refusal(400, "It was flagged")

    labelled = [{"responses": pair, "ranking": "AB" if pair[0] > pair[1] else "BA"} for pair in qualities]
    rated = [{"responses": pair[:1], "rating": pair[0]} for pair in qualities]
    results = {}
    for name, rows, benches in [("pairs", labelled, ["compare", "preference"]), ("rated", rated, ["preference"])]:
        data = write_lines(tmp_path / f"{name}.jsonl", [row | {"question": str(i)} for i, row in enumerate(rows)])
        found = results_of(
            tmp_path / name, judge, "--data", data, "--bench", *benches, status=2 * (failure != "unparsed")
        )
        results |= found["intervals"]
        assert found["metrics"].keys() - {"compare/labels", "compare/labels_worth"} == found["intervals"].keys()

    # The missed cases could have gone either way, so each figure must allow for both, or be withheld.
    share = len(missed) / CASES
    wins = sum(a > b for i, (a, b) in enumerate(qualities) if i not in missed) / CASES
    is_withheld = failure == "unparsed" and share > 0.5
    assert ("compare/win_rate" not in results) == ("preference/spearman" not in results) == is_withheld
    for name in ("compare/win_rate", "compare/wins") * (not is_withheld):
        assert results[name][0] <= wins and wins + share <= results[name][1]
    assert results["preference/accuracy"][0] <= 1 - share
    for name in ("preference/spearman", "preference/pearson") * (not is_withheld):
        assert results[name][0] <= 2 * (1 - share) ** 3 - 1  # had it put the missed ones at the wrong ends


def test_after_failed_calls_the_status_is_not_0_and_a_rerun_fills_the_gaps(tmp_path):
    is_down = True

    def script(asked):
        return refusal(500, "Oops") if is_down and "patch 1" in asked.question else scripted.perfect(asked)

    out = tmp_path / "v.jsonl"
    with serving(script) as (endpoint, _):
        command = [sample, "--ckpt", "j", "--endpoint", endpoint, "--retries", 0, "--data", write_patches(tmp_path)]
        with pytest.raises(SystemExit, match="2"):
            run_script(*command, "--out", out)
        assert len(read_lines(out)) == 5
        is_down = False
        run_script(*command, "--out", out)
    assert len(read_lines(out)) == 6


def test_too_many_unusable_rows_stop_training_and_evaluation(tmp_path, capsys):
    data = write_patches(tmp_path)
    for number in (0, 1):
        (tmp_path / f"{number}.png").unlink()
    with pytest.raises(UserError, match=r"2 of its 6 rows are unusable.*max_skipped = 0.2"):
        load_dataset(small_config("model", data, "out"), None, ANSWER_TAGS)
    assert len(load_dataset(small_config("model", data, "out", max_skipped=0.4), None, ANSWER_TAGS).train) == 4
    chosen = small_config("model", data, "out", columns=lambda row: row if row["id"] > "p1" else None)
    assert len(load_dataset(chosen, None, ANSWER_TAGS).train) == 4

    with serving(scripted.perfect) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--data", data]
        for bench in ("preference", "audit"):
            with pytest.raises(SystemExit, match="2"):
                evaluated(tmp_path, *flags, "--bench", bench)
            assert "2 of its 6 rows are unusable" in capsys.readouterr().err
        assert evaluated(tmp_path, *flags, "--bench", "preference", "--max_skipped", 0.4)["cases"] == 4


def test_a_limit_is_a_sample_of_the_usable_cases(tmp_path):
    rows = [{"question": i, "responses": ["a", "b"], "ranking": "A" if i % 2 else None} for i in range(200)]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    assert results_of(tmp_path, scripted.first, "--data", data, "--bench", "preference", "--limit", 20)["cases"] == 20
    assert 70 < sum(line["row"] for line in read_lines(tmp_path / "out/judgments.jsonl")) / 40 < 130


def test_a_judge_that_knows_only_triplets_is_audited(tmp_path, monkeypatch):
    monkeypatch.setattr("pj.inference.local.describe_served", lambda name: ({"responses": 3}, {}, "", False))
    data = write_patches(tmp_path)
    with serving(lambda asked: scripted.perfect(asked) if len(asked.responses) in (0, 3) else "Eh?") as (endpoint, _):
        metrics = evaluated(tmp_path, "--ckpt", tmp_path, "--endpoint", endpoint, "--bench", "audit", "--data", data)[
            "metrics"
        ]
    assert (metrics["bias/unparsed"], metrics["bias/integrality"], metrics["bias/robustness"]) == (0, 1, 1)
    assert len({line["target"] for line in read_lines(tmp_path / "out/judgments.jsonl")}) > 1


def test_a_judge_is_not_scored_against_its_own_verdicts(tmp_path, capsys):
    with serving(scripted.by_name) as (endpoint, _):
        flags = ["--endpoint", endpoint, "--data"]
        run_script(
            sample, "--ckpt", "blind", *flags, write_patches(tmp_path, ranking=None), "--out", tmp_path / "v.csv"
        )
        flags += [tmp_path / "v.csv", "--bench", "preference"]
        with pytest.raises(SystemExit, match="2"):
            evaluated(tmp_path, "--ckpt", "blind", *flags)
        assert "against its own verdicts" in capsys.readouterr().err
        assert evaluated(tmp_path, "--ckpt", "perfect", *flags)["metrics"]["preference/accuracy"] < 1


def test_a_trainer_is_stopped_if_it_keeps_getting_no_reward():
    with serving(lambda asked: "Eh?") as (endpoint, _), pytest.warns(match="reward of None"):
        judge = Judge("j", endpoint=endpoint)
        assert [judge.reward(["Q"], ["a"]) for _ in range(2)] == [[None]] * 2
        with pytest.raises(UserError, match="no completion has had a reward"):
            judge.reward(["Q"], ["a"])
