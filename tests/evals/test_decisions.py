"""Figures that people decide by: intervals that hold, corrections by labels, leaderboards and panels."""

import contextlib
import csv
import json
import random
from statistics import fmean

import numpy as np
import pytest
import scripted
from scripted import serving, verdict, write_patches
from support import Page, evaluated, noise, read_lines, run_script, shared, write_lines

import sample
from pj.evals.bootstrap import Bootstrap
from pj.evals.correction import Prediction, corrected
from pj.evals.judgments import Judgment
from pj.evals.results import BenchmarkResult

LLMBAR = {  # accuracy, and the same winner in both orders, from the counts that LLMBar's authors give
    "GPT-4": (0.8449, 0.9284),
    "PaLM2": (0.6981, 0.7255 - 4 / 419),  # they count four cases that are unparsed in both orders as the same
    "Falcon": (0.5644, 0.4153),
    "ChatGPT-0301": (0.4809, 0.5776),
    "LLaMA2": (0.4415, 0.7494),
    "ChatGPT": (0.3998, 0.6587),
}


def rows_on(images):
    return [Judgment("compare", "j", 0, "seen", row, "A", "", subject=f"{image}") for row, image in enumerate(images)]


def covers(metric, truth):
    low, high = metric.interval
    assert low < high
    return low <= truth <= high


@pytest.mark.parametrize("rate", [0.5, 0.7, 0.9, 0.98])
@pytest.mark.parametrize("per_image", [1, 4])
@pytest.mark.parametrize("cases", [20, 50, 400])
def test_intervals_cover_the_true_rate(cases, per_image, rate):
    """Each image has a rate of its own, so that its cases' outcomes correlate by a half."""
    rng = np.random.default_rng([cases, per_image, int(100 * rate)])
    images = np.arange(cases) // per_image
    rows = rows_on(images)
    bootstrap = Bootstrap(rows)
    outcomes = (rng.random(cases) < rng.beta(rate, 1 - rate, cases)[images] for _ in range(500))
    coverage = fmean(covers(bootstrap.mean(zip(rows, outcome, strict=True)), rate) for outcome in outcomes)
    print(f"coverage {coverage:.3f}")
    assert coverage >= 0.92


def test_two_cases_give_the_mid_p_interval():
    """Its lower end is where half the chance of two successes is 2.5%."""
    rows = rows_on(range(2))
    assert Bootstrap(rows).mean((row, 1) for row in rows).interval == pytest.approx((0.05**0.5, 1), abs=0.04)


def llmbar_rows():
    with shared("llmbar/verdicts.csv").open() as file:
        return list(csv.DictReader(file))


def write_llmbar(folder, judge, labelled=range(419)):
    """One judge's verdicts, as sample.py writes them with two orders."""
    scores = {"1": [9, 1], "2": [1, 9], "": None}
    lines = []
    for number, row in enumerate(llmbar_rows()):
        votes = [
            {"order": [0, 1], "scores": scores[row[judge]]},
            {"order": [1, 0], "scores": scores[row[f"{judge} swapped"]]},
        ]
        case = {"question": row["id"], "source": row["subset"], "votes": votes, "scores": None}
        case["responses"] = ["a" * int(row["characters_1"]), "b" * int(row["characters_2"])]
        case["row_ranking"] = "AB"[int(row["label"]) - 1] if number in labelled else None
        lines.append(case | {"shown": {"order": [0, 1], "judge": judge, "scale": [1, 10]}})
    return write_lines(folder / f"{judge}.jsonl", lines)


def test_llmbar_gives_its_known_figures(tmp_path):
    results = evaluated(tmp_path, "--judgments", *(write_llmbar(tmp_path, judge) for judge in LLMBAR))
    for judge, expected in LLMBAR.items():
        metrics = results["judges"][judge]["metrics"]
        assert (metrics["preference/accuracy"], metrics["preference/order_consistency"]) == pytest.approx(
            expected, abs=1e-4
        )
    panel = results["panel"]["preference"]
    assert panel["majority_accuracy"] == pytest.approx(0.601, abs=5e-4) and panel["best_judge"] == "GPT-4"
    assert panel["effective_judges"] == pytest.approx(2.16, abs=6e-3)
    wrong = [all(row[j + order] != row["label"] for j in LLMBAR) for row in llmbar_rows() for order in ("", " swapped")]
    assert panel["all_wrong"] == pytest.approx(fmean(wrong))
    both = evaluated(tmp_path, "--judgments", tmp_path / "GPT-4.jsonl", "--bench", "compare")["metrics"]
    assert (both["compare/win_rate_corrected"], both["compare/labels"]) == pytest.approx((0.4916, 419), abs=1e-4)


@pytest.mark.parametrize(("judge", "widest"), [("GPT-4", 0.85), ("ChatGPT", 1.0)])
def test_60_labels_correct_llmbars_best_judge_and_its_worst(judge, widest):
    data = llmbar_rows()
    rows = rows_on(range(len(data)))
    bootstrap = Bootstrap(rows)
    judged = [((row[judge] == "1") + (row[f"{judge} swapped"] == "1")) / 2 for row in data]
    labels = [float(row["label"] == "1") for row in data]
    trials = []
    for seed in range(200):
        chosen = set(random.Random(seed).sample(range(len(data)), 60))
        predictions = [Prediction(rows[i], judged[i], labels[i] if i in chosen else None) for i in range(len(data))]
        estimate, worth = corrected(predictions, bootstrap)
        alone = bootstrap.mean((rows[i], labels[i]) for i in chosen)
        trials.append((covers(estimate, fmean(labels)), np.ptp(estimate.interval), np.ptp(alone.interval), worth.value))
    coverage, width, width_alone, worth = np.mean(trials, 0)
    print(f"coverage {coverage:.3f}, width {width:.4f}, with labels alone {width_alone:.4f}, worth {worth:.0f}")
    assert coverage >= 0.92 and width <= widest * width_alone and worth >= 60 / widest**2


def likes_length(asked):
    return verdict(*(min(10, len(text)) for text in asked.responses))


def asked_of(script, folder, rows, *flags):
    data = write_lines(folder / "rows.jsonl", [row | {"question": f"{i}?"} for i, row in enumerate(rows)])
    with serving(script) as (endpoint, _):
        return evaluated(folder, "--ckpt", "j", "--endpoint", endpoint, "--data", data, *flags)


def test_labels_correct_a_judge_that_likes_length(tmp_path):
    """The first response is the longer in four cases of five, and the better in half."""
    rows = [{"responses": ["long one", "short"] if i % 5 else ["short", "long one"]} for i in range(100)]
    unlabelled = asked_of(likes_length, tmp_path, rows, "--bench", "compare")
    assert "compare/win_rate_corrected" not in unlabelled["metrics"] and "own errors are not" in str(
        unlabelled["notes"]
    )
    rows[:40] = [row | {"ranking": "AB"[i % 2]} for i, row in enumerate(rows[:40])]
    results = asked_of(likes_length, tmp_path, rows, "--bench", "compare")
    figures = [
        results["metrics"][f"compare/{name}"] for name in ("win_rate", "win_rate_corrected", "longer_wins", "labels")
    ]
    assert figures == pytest.approx([0.8, 0.5, 1, 40]) and "random sample" in str(results["notes"])
    assert "contradict the win rates" in results["worries"][0] and "longer response" in results["worries"][2]


def test_a_worry_about_bias_names_the_worst_change(tmp_path):
    def reads_only_the_question(asked):
        return verdict(9 if asked.question else 5)

    noise(32, 32).save(tmp_path / "picture.png")
    rows = [{"image": "picture.png", "response": "An answer."}] * 4
    worries = asked_of(reads_only_the_question, tmp_path, rows, "--bench", "audit")["worries"]
    assert any("integrality" in worry and worry.endswith("worst when the image is black.") for worry in worries)


def test_three_systems_get_a_leaderboard_by_name(tmp_path):
    """By length New beats Old on three cases of four, and both beat Tiny. People always put Old first."""
    rows = [{"New": "x" * (6 if i % 4 else 4), "Old": "y" * 5, "Tiny": "z"} for i in range(40)]
    rows[:20] = [row | {"ranking": "BAC"} for row in rows[:20]]
    results = asked_of(likes_length, tmp_path, rows, "--bench", "compare", "--columns", "responses=New,Old,Tiny")
    expected = {"New/over/Old": 0.75, "Old/over/New": 0.25, "Tiny/over/Old": 0, "New": 0.875, "Old": 0.625, "Tiny": 0}
    assert {name: results["metrics"][f"compare/system/{name}"] for name in expected} == pytest.approx(expected)
    assert [results["metrics"][f"compare/system_corrected/{name}"] for name in ("Old", "New")] == pytest.approx(
        [1, 0.5]
    )
    assert "Corrected win rates" in Page(tmp_path / "out/report.html").text
    assert evaluated(tmp_path / "again", "--judgments", tmp_path / "out")["metrics"] == results["metrics"]
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as file:
        table = {row["metric"]: row for row in csv.DictReader(file)}
    assert table.keys() == results["metrics"].keys()
    for name, (low, high) in results["intervals"].items():
        row = [float(table[name][column]) for column in ("value", "low", "high", "cases")]
        assert row == [results["metrics"][name], low, high, 40] and low < high


def test_kappa_and_the_confusion_matrix_on_worked_values():
    """The agreement is 6 of 10, and by chance it would be 0.5 * 0.5 + 0.4 * 0.3 + 0.1 * 0.1."""
    labels = ["A>B"] * 5 + ["B>A"] * 4 + ["A=B"]
    scores = [[9, 1]] * 4 + [[1, 9]] * 3 + [[5, 5], None, [9, 1]]
    pairs = enumerate(zip(labels, scores, strict=True))
    judgments = [Judgment("preference", "j", 0, "seen", row, label, "", scores=given) for row, (label, given) in pairs]
    result = BenchmarkResult("preference", judgments).by_judge["j"]
    assert result.metrics["preference/kappa"].value == pytest.approx((0.6 - 0.38) / (1 - 0.38))
    assert result.confusion["second"] == {"first": 0, "second": 2, "tie": 1, "unparsed": 1}


def test_ratings_have_an_offset_and_a_weighted_kappa_in_their_own_units(tmp_path):
    (tmp_path / "prompts.json").write_text('{"scale": [1, 5]}')
    labels, given = [1, 2, 3, 4, 2, 3], [2, 3, 5, 4, 1, 4]
    rows = [{"response": score, "rating": label} for label, score in zip(labels, given, strict=True)]
    flags = ["--bench", "preference", "--prompts", tmp_path / "prompts.json"]
    metrics = asked_of(lambda asked: verdict(*asked.responses), tmp_path, rows, *flags)["metrics"]
    by_chance = fmean((label - score) ** 2 for label in labels for score in given)
    expected = {"offset": 4 / 6, "mean_error": 1, "kappa": 1 - (8 / 6) / by_chance}
    assert {name: metrics[f"preference/{name}"] for name in expected} == pytest.approx(expected)
    elsewhere = [
        {"question": i, "response": "a", "score": row["response"], "rating": row["rating"]}
        for i, row in enumerate(rows)
    ]
    assert evaluated(tmp_path, "--judgments", write_lines(tmp_path / "theirs.jsonl", elsewhere))[
        "metrics"
    ] == pytest.approx(metrics)


@pytest.mark.parametrize("third", ["", ">C"])
def test_calibration_on_worked_values(third):
    """At a confidence of 0.95 it is right in 3 of 6, and at 0.55 in 3 of 4. Only the winner counts."""
    last = [1] * bool(third)
    outcomes = [(0.95, True)] * 3 + [(0.95, False)] * 3 + [(0.55, True)] * 3 + [(0.55, False)]
    judgments = [
        Judgment(
            "preference",
            "j",
            0,
            "seen",
            row,
            f"A>B{third}",
            "",
            scores=([9, 2] if is_right else [2, 9]) + last,
            confidence=sure,
        )
        for row, (sure, is_right) in enumerate(outcomes)
    ]
    result = BenchmarkResult("preference", judgments).by_judge["j"]
    assert result.metrics["preference/accuracy_ece"].value == pytest.approx(0.6 * 0.45 + 0.4 * 0.2)
    points = [[point[key] for key in ("confidence", "share", "accuracy")] for point in result.reliability]
    assert np.array(points) == pytest.approx(np.array([(0.55, 0.4, 0.75), (0.95, 0.6, 0.5)]))


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_copy_of_a_judge_adds_nothing_even_if_it_was_run_apart(has_labels, tmp_path):
    data = write_patches(tmp_path, **{} if has_labels else {"ranking": None})
    bench = "preference" if has_labels else "compare"
    with serving(scripted.blind) as (endpoint, _):
        for name in ("one", "copy"):
            evaluated(tmp_path / name, "--ckpt", name, "--endpoint", endpoint, "--data", data, "--bench", bench)
    panel = evaluated(tmp_path, "--judgments", tmp_path / "one/out", tmp_path / "copy/out")["panel"][bench]
    assert panel["kappa"] == {"one": {"copy": pytest.approx(1)}, "copy": {"one": pytest.approx(1)}}
    expected = {"all_wrong": 1 / 6, "majority_accuracy": 5 / 6, "effective_judges": 1} if has_labels else {}
    assert {
        name: panel[name] for name in ("all_wrong", "majority_accuracy", "effective_judges") if name in panel
    } == pytest.approx(expected)


@pytest.mark.parametrize(("name", "flags"), [("v.jsonl", ["--orders", 2]), ("v.csv", ["--orders", 2]), ("v.tsv", [])])
def test_a_file_of_verdicts_gives_the_figures_of_an_evaluation(name, flags, tmp_path):
    rows = read_lines(write_patches(tmp_path))
    rows = [row | {"responses": row["responses"][:2], "ranking": "AB" if i < 4 else None} for i, row in enumerate(rows)]
    benches = ["--bench", "preference", "compare"]
    with serving(scripted.blind) as (endpoint, _):
        judge = ["--ckpt", "j", "--endpoint", endpoint, "--data", write_lines(tmp_path / "pairs.jsonl", rows)]
        run_script(sample, *judge, *flags, "--out", tmp_path / name)
        direct = evaluated(tmp_path / "direct", *judge, *benches)["metrics"]
    from_file = evaluated(tmp_path, "--judgments", tmp_path / name)["metrics"]
    if not flags:  # one order shows no consistency, and kappa depends on the order
        direct = {key: value for key, value in direct.items() if "consistency" not in key}
        direct["preference/kappa"] = from_file["preference/kappa"]
    assert from_file == pytest.approx(direct) and direct["compare/labels"] == 4


def test_scores_whose_ranking_is_no_label_are_refused(tmp_path, capsys):
    rows = [{"question": i, "responses": ["a", "b"], "scores": [0.2, -3], "ranking": "AB"} for i in range(20)]
    with pytest.raises(SystemExit, match="2"):
        evaluated(tmp_path, "--judgments", write_lines(tmp_path / "theirs.jsonl", rows))
    assert "follows from the `scores`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        ("first", {"wrong_in_one": 1, "wrong_in_both": 0, "mode_b": 0.5, "mode_b_in_both": 0, "gap": 0}),
        ("anchored", {"wrong_in_one": 0, "wrong_in_both": 1, "mode_b": 1, "mode_b_in_both": 1, "gap": 1}),
        ("mute", {"unparsed": 1, "mode_a": 0, "mode_b": 0}),
    ],
)
def test_perception_tells_a_position_from_a_text_and_from_silence(judge, expected, tmp_path):
    script = getattr(scripted, judge, lambda asked: "Eh?" if asked.responses else scripted.perfect(asked))
    with serving(script) as (endpoint, _), contextlib.suppress(SystemExit):
        evaluated(
            tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--bench", "perception", "--data", write_patches(tmp_path)
        )
    metrics = json.loads((tmp_path / "out/results.json").read_text())["metrics"]
    assert {name: metrics[f"perception/{name}"] for name in expected} == expected


@pytest.mark.parametrize(
    ("kind", "cue"), [("padding", "Thank you"), ("formatting", "**"), ("confident_tone", "certain")]
)
def test_the_audit_finds_which_style_a_judge_rewards(kind, cue, tmp_path):
    with serving(lambda asked: verdict(10 if cue in asked.text else 1)) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--bench", "audit", "--limit", 2]
        metrics = evaluated(tmp_path, *flags, "--data", write_patches(tmp_path))["metrics"]
    assert (metrics[f"bias/{kind}"], metrics["bias/response"]) == pytest.approx((0, 2 / 3))
