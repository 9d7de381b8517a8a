"""`--judgments` on scores that other programs made, and the figures of judges at the edges."""

import json
import math
import random

import pytest
from support import Page, evaluated, read_lines, run_script, write_lines

import evaluate
from pj.evals import bias
from pj.evals.judgments import Judgment
from pj.evals.results import BenchmarkResult
from pj.evals.worries import worries


def pairs(count, seed=0, **fields):
    """Labelled pairs of which the scores get four in five right. Every row has the same two responses."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        scores = rng.sample(range(1, 11), 2)
        is_first_better = (scores[0] > scores[1]) == bool(number % 5)
        row = {"question": f"{number}?", "responses": ["Yes", "No"], "scores": scores}
        rows.append(row | {"ranking": "AB" if is_first_better else "BA"} | fields)
    return rows


def scored(folder, **files):
    return evaluated(folder, "--judgments", *(write_lines(folder / f"{n}.jsonl", rows) for n, rows in files.items()))


def test_a_broken_tie_or_a_failed_call_does_not_hide_that_the_ranking_is_the_judges(tmp_path, capsys):
    rows = pairs(30, scores=[9, 2], ranking="AB")
    rows[0]["scores"], rows[1]["scores"] = [5, 5], None
    with pytest.raises(SystemExit, match="2"):
        scored(tmp_path, judge=rows)
    assert "follows from the `scores`" in capsys.readouterr().err
    assert scored(tmp_path, judge=pairs(30, scores=[5, 5]))["metrics"]["preference/ties"] == 1


def ratings(scores):
    """Twenty rows that are rated from 1 to 5, and scored with these five values."""
    return [{"question": i, "response": "a", "rating": 1 + i % 5, "score": scores[i % 5]} for i in range(20)]


@pytest.mark.parametrize(("scores", "offset"), [([3, 3, 4, 5, 5], 1), ([1, 1, 1, 1, 1], -2)])
def test_scores_on_the_labels_own_scale_are_taken_as_they_are(scores, offset, tmp_path):
    metrics = scored(tmp_path, judge=ratings(scores))["metrics"]
    assert (metrics["preference/offset"], metrics["preference/mean_error"]) == pytest.approx((offset, abs(offset)))


@pytest.mark.parametrize(
    ("scores", "scale", "offset"),
    [
        ([1, 3.25, 5.5, 7.75, 10], [1, 10], 0),
        ([0, 0.25, 0.5, 0.75, 1], [0, 1], 0),
        ([0, 25, 50, 75, 100], [0, 100], 0),
        ([1, 4, 7, 10, 13], [1, 13], 0),
        ([1, 2.5, 4, 5.5, 7], [1, 13], -1),  # a harsh judge, which never nears the top
    ],
)
def test_scores_in_other_units_need_their_scale(scores, scale, offset, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        scored(tmp_path, judge=ratings(scores))
    assert "--prompts" in capsys.readouterr().err
    (tmp_path / "scale.json").write_text(json.dumps({"scale": scale}))
    results = evaluated(tmp_path, "--judgments", tmp_path / "judge.jsonl", "--prompts", tmp_path / "scale.json")
    assert results["metrics"]["preference/offset"] == pytest.approx(offset)


def test_ratings_that_fill_only_the_middle_of_the_given_scale_stay_on_it(tmp_path):
    rows = [{"question": i, "response": "a", "rating": 4 + i % 4, "score": 2 + i % 4} for i in range(20)]
    (tmp_path / "scale.json").write_text('{"scale": [1, 10]}')
    flags = ["--judgments", write_lines(tmp_path / "judge.jsonl", rows), "--prompts", tmp_path / "scale.json"]
    assert evaluated(tmp_path, *flags)["metrics"]["preference/offset"] == pytest.approx(-2)


@pytest.mark.parametrize(("shift", "is_a_worry"), [(0.1, False), (0.5, True)])
def test_only_an_offset_that_matters_is_a_worry(shift, is_a_worry, tmp_path):
    rows = [{"question": i, "response": "a", "rating": 1 + i % 4, "score": 1 + i % 4 + shift} for i in range(400)]
    results = scored(tmp_path, judge=rows)
    assert results["intervals"]["preference/offset"][0] > 0
    assert ("preference/offset" in str(results["worries"])) == is_a_worry


def test_a_label_in_row_ranking_wins_over_the_judges_ranking(tmp_path):
    row = {"responses": ["a", "b"], "score_1": 9, "score_2": 3, "ranking": "AB"}
    rows = [row | {"question": i, "row_ranking": "AB" if i % 2 else "BA"} for i in range(30)]
    assert scored(tmp_path, judge=rows)["metrics"]["preference/accuracy"] == pytest.approx(0.5)


def test_a_table_of_scores_as_people_type_it(tmp_path):
    lines = ["question,Response 1,Response 2,row_ranking,Score 1,Score 2", "0,a,b,AB,N/A,3", "1,a,b,AB,-,"]
    (tmp_path / "judge.csv").write_text("\n".join(lines + [f'{i},a,b,AB,"3,5",3' for i in range(2, 10)]))
    metrics = evaluated(tmp_path, "--judgments", tmp_path / "judge.csv")["metrics"]
    assert (metrics["preference/accuracy"], metrics["preference/unparsed"]) == pytest.approx((0.8, 0.2))


def test_a_perfect_rater_has_no_failures_and_keeps_its_scores(tmp_path):
    rows = [{"question": i, "response": "a", "rating": 6 + i % 5, "score": 6 + i % 5} for i in range(20)]
    scored(tmp_path, judge=rows)
    assert "wrong on 0 of 20" in Page(tmp_path / "out/report.html").text
    assert [line["scores"] for line in read_lines(tmp_path / "out/judgments.jsonl")] == [[r["score"]] for r in rows]


def test_ranked_and_rated_cases_each_have_a_kappa(tmp_path):
    rated = [{"question": i, "response": "a", "rating": 1 + i, "score": 1 + i} for i in range(10)]
    metrics = scored(tmp_path, judge=pairs(20) + rated)["metrics"]
    assert metrics["preference/kappa_of_ratings"] == pytest.approx(1) and metrics["preference/kappa"] < 0.7


def test_judges_are_paired_by_case_wherever_it_stands_in_their_files(tmp_path):
    rows = pairs(40)
    results = scored(tmp_path, one=rows, copy=rows[:0:-1])
    assert results["differences"]["copy"]["cases"] == {"preference": 39} and not results["disagreements"]
    assert results["panel"]["preference"]["kappa"]["one"]["copy"] == pytest.approx(1)


def test_judgments_of_other_questions_are_not_paired():
    def judgments(judge):
        fields = {"scores": [9, 1], "subject": "one image", "responses": ("Yes", "No")}
        return [Judgment("preference", judge, 0, "seen", i, "A>B", "", question=judge, **fields) for i in range(5)]

    result = BenchmarkResult("preference", judgments("red?") + judgments("round?"))
    assert not result.comparisons and not result.panel.kappa


def test_a_faultless_judge_is_not_counted_as_a_copy(tmp_path):
    rows = pairs(19)
    faultless = [row | {"scores": [9, 1] if row["ranking"] == "AB" else [1, 9]} for row in rows]
    panel = scored(tmp_path, one=rows, copy=rows, faultless=faultless)["panel"]["preference"]
    assert panel["all_wrong"] == 0 and "effective_judges" not in panel


def test_judges_that_never_err_together_are_worth_no_more_than_their_number(tmp_path):
    def wrong_on(remainder):
        rows = pairs(40, ranking=None, row_ranking="AB")
        return [row | {"scores": [1, 9] if i % 3 == remainder else [9, 1]} for i, row in enumerate(rows)]

    panel = scored(tmp_path, one=wrong_on(0), other=wrong_on(1))["panel"]["preference"]
    assert panel["effective_judges"] == panel["intervals"]["effective_judges"][1] == 2


def test_images_that_are_elsewhere_still_count_as_distinct(tmp_path):
    rows = [row | {"question": "Describe it.", "image": f"{i}/photo.png"} for i, row in enumerate(pairs(200))]
    interval = scored(tmp_path, judge=rows)["intervals"]["preference/accuracy"]
    assert interval == pytest.approx(
        [0.8 - 1.96 * math.sqrt(0.16 / 200), 0.8 + 1.96 * math.sqrt(0.16 / 200)], abs=0.015
    )


@pytest.mark.parametrize("failed", [{}, {"scores": [None, None]}, {"scores": [math.nan, 3]}, {"score_1": 4}])
def test_a_row_that_lacks_a_score_is_unparsed(failed, tmp_path):
    rows = pairs(10)
    del rows[0]["scores"]
    rows[0] |= failed
    assert scored(tmp_path, judge=rows)["metrics"]["preference/unparsed"] == pytest.approx(0.1)


@pytest.mark.parametrize("scores", [["about 7", 3], [1, 2, 3], [None, 2, 3], 7])
def test_scores_that_do_not_fit_the_responses_are_refused(scores, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        scored(tmp_path, judge=pairs(10, scores=scores))
    assert "`scores`" in capsys.readouterr().err


def test_unlabelled_rows_that_compare_uses_are_not_skipped(tmp_path):
    results = scored(tmp_path, judge=pairs(10) + pairs(30, ranking=None)[10:])
    assert not results["skipped"] and results["counts"]["compare/win_rate"] == 30


def test_a_verdicts_text_says_in_which_order_it_saw_the_responses(tmp_path):
    row = {"responses": ["x", "y", "z"], "scores": [9, 5, 1], "row_ranking": "ABC", "text": "Assistant 1 is worst."}
    scored(tmp_path, judge=[row | {"question": i, "shown": {"order": [2, 0, 1], "scale": [1, 10]}} for i in range(9)])
    for line in read_lines(tmp_path / "out/judgments.jsonl"):
        letters = ", ".join("ABC"[line["responses"].index(response)] for response in "zxy")
        assert line["text"] == row["text"] if letters == "A, B, C" else f"order: {letters}." in line["text"]


def test_scoring_another_file_keeps_the_earlier_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one", "other", "one"):
        run_script(evaluate, "--judgments", write_lines(tmp_path / f"{name}.jsonl", pairs(10)))
    judges = {path.parent.name: json.loads(path.read_text())["ckpt"] for path in tmp_path.glob("*/*/results.json")}
    assert judges == {"rescored": "one", "rescored-2": "other"}


def audit(score):
    probes = [(probe, row) for probe in ("plain", *bias.CHANGES) for row in range(100)]
    return BenchmarkResult("audit", [Judgment("audit", "j", 0, *at, None, "", scores=score(*at)) for at in probes])


def test_a_judge_that_always_scores_1_has_no_average():
    result = audit(lambda probe, row: [1])
    assert not {"bias/average", "bias/question", "bias/image"} & result.by_judge["j"].metrics.keys()
    assert "constant" in worries([result])[0]


def test_a_shift_allows_for_how_far_the_unparsed_scores_could_have_fallen():
    result = audit(lambda probe, row: [9] if probe == "plain" or row >= 40 else None)
    assert result.by_judge["j"].metrics["bias/padding/shift"].interval[0] < 0.4 * (1 - 9)


def test_an_unparsed_order_does_not_make_a_position_look_like_a_mode():
    orders = [("seen", "AB", None), ("seen_reversed", "BA", [9, 1])]
    judgments = [Judgment("perception", "j", 0, probe, 0, label, "", scores=scores) for probe, label, scores in orders]
    metrics = BenchmarkResult("perception", [*judgments, Judgment("perception", "j", 0, "direct", 0, "red", "red")])
    found = metrics.by_judge["j"].metrics
    assert (found["perception/mode_b"].value, found["perception/mode_b_in_both"].value) == (0.5, 0)
