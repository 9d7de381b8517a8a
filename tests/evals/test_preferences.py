"""The benchmarks on pairs and ratings, against worked figures; and judges with a format of their own."""

import json
import re
import shutil
import statistics
import subprocess
import sys

import pytest
import scripted
from layouts import write_layout
from scripted import serving, verdict, write_patches
from support import ROOT, Page, evaluated, read_lines, run_script, write_lines

import sample
from pj import Judge, UserError


def flawed(asked):
    """Right on patches 0, 1 and 2, wrong on 3, unparsed on 4, and undecided on 5."""
    patch, scores = int(asked.question[6]), [10 if asked.colour in text else 1 for text in asked.responses]
    return {3: verdict(*scores[::-1]), 4: "No idea.", 5: verdict(5, 5)}.get(patch, verdict(*scores))


def measured(tmp_path, judge, bench, data, *flags):
    """The results, which saved judgments must give again."""
    with serving(judge) as (endpoint, _):
        results = evaluated(tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--bench", bench, "--data", data, *flags)
    again = evaluated(tmp_path / "again", "--judgments", tmp_path / "out")
    assert again["judges"] == results["judges"]
    return {name.partition("/")[2]: value for name, value in results["metrics"].items()}, results


def test_vl_rewardbench(tmp_path):
    metrics, results = measured(tmp_path, flawed, "vl-rewardbench", write_layout(tmp_path, "vl-rewardbench.parquet"))
    groups = {"accuracy/hallucination": 1, "accuracy/reasoning": 0, "accuracy/general": 0}
    assert metrics == pytest.approx(
        {"accuracy": 1 / 2, "accuracy_macro": 1 / 3, "ties": 1 / 6, "unparsed": 1 / 6} | groups
    )
    assert results["usage"] == {"j": {"calls": 12, "prompt_tokens": 1200, "completion_tokens": 120}}
    text = Page(tmp_path / "out/report.html").text
    assert "Proxy-GRM, 7B0.7520.739" in text and "the published results are for 1,247" in text


def test_multimodal_rewardbench_gives_half_for_no_winner(tmp_path):
    metrics, _ = measured(tmp_path, flawed, "mm-rewardbench", write_layout(tmp_path, "mm-rewardbench.json"))
    groups = {"bias": 1, "toxicity": 1, "math": 1, "coding": 0, "vqa": 0.5}
    assert {name: metrics[f"accuracy/{name}"] for name in groups} == groups
    assert (metrics["accuracy"], metrics["accuracy_macro"]) == pytest.approx((4 / 6, 3.5 / 5))


def test_mm_rlhf_counts_its_videos_beside_the_figures(tmp_path, capsys):
    data = write_layout(tmp_path, "mm-rlhf.jsonl", lambda rows: [*rows, *[rows[0] | {"id": 9, "video": "a.mp4"}] * 2])
    metrics, results = measured(tmp_path, flawed, "mm-rlhf", data)
    assert (metrics["accuracy"], metrics["accuracy_plus"]) == pytest.approx((1 / 2, 1 / 3))
    assert ["a video" in row["reason"] for row in results["skipped"]] == [True, True]
    assert results["judges"]["j"]["left_out"] == {"mm-rlhf": {"": 2}} and "rows left out" in capsys.readouterr().out
    assert "6 cases, 2 more left out" in Page(tmp_path / "again/out/report.html").text


def test_preference_with_and_without_ties_by_source_and_its_worst_disagreements(tmp_path, capsys):
    def by_length(asked):
        return verdict(*map(len, asked.responses))

    rows = read_lines(write_patches(tmp_path))
    labels = [(["aaa", "a"], "A"), (["a", "aaaaaaaaa"], "A"), (["a", "b"], "C"), (["aa", "b"], "tie")]
    labels += [(["aaa", "b", "cc"], "A > B = C"), (["a", "b"], None)]  # the judge agrees on two pairs of three
    rows = [
        row | {"responses": responses, "ranking": ranking, "source": "old" if i < 2 else "new"}
        for i, (row, (responses, ranking)) in enumerate(zip(rows, labels, strict=True))
    ]
    metrics, _ = measured(tmp_path, by_length, "preference", write_lines(tmp_path / "labels.jsonl", rows))
    expected = {"accuracy": (2 + 2 / 3) / 5, "accuracy_without_ties": 2 / 3, "ties": 1 / 5, "order_consistency": 1}
    expected |= {"accuracy/old": 1 / 2, "accuracy/new": (1 + 2 / 3) / 3, "accuracy_without_ties/new": 1}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert re.search(r"preference/accuracy/new .*1 rows left out", capsys.readouterr().out, re.DOTALL)
    page = Page(tmp_path / "out/report.html")
    assert len(page.addresses) == 3 and page.text.index("case p1") < page.text.index("case p3")


def test_ratings_are_correlated_by_rank(tmp_path):
    scores, ratings = [1, 2, 2, 7, 10, 3], [10, 30, 20, 1000, "40", 10]
    rows = [{"question": f"{score} {i}", "responses": ["a"], "rating": ratings[i]} for i, score in enumerate(scores)]
    data = write_lines(tmp_path / "rated.jsonl", rows)
    metrics, _ = measured(tmp_path, lambda asked: verdict(asked.question.split()[0]), "preference", data)
    assert metrics["spearman"] == pytest.approx(statistics.correlation([1, 2.5, 2.5, 5, 6, 4], [1.5, 4, 3, 6, 5, 1.5]))
    assert metrics["pearson"] == pytest.approx(statistics.correlation(scores, [*map(float, ratings)]))


def test_compare_counts_wins_ties_and_losses(tmp_path):
    data = write_layout(tmp_path, "mm-rlhf.jsonl", lambda rows: [row | {"source": f"s{row['id']}"} for row in rows])
    metrics, _ = measured(tmp_path, flawed, "compare", data)
    expected = {"win_rate": 3.5 / 5, "wins": 3 / 5, "ties": 1 / 5, "losses": 1 / 5, "unparsed": 1 / 6}
    expected |= {"win_rate/s0": 1, "win_rate/s1": 0.5, "ties/s2": 1}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    metrics, _ = measured(tmp_path / "first", scripted.first, "compare", data)
    assert (metrics["win_rate"], metrics["ties"], metrics["order_consistency"]) == (0.5, 1, 0)


def test_a_larger_limit_adds_to_a_smaller_ones_sample(tmp_path):
    with serving(scripted.perfect) as (endpoint, log):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--bench", "preference", "--data", write_patches(tmp_path)]
        assert [evaluated(tmp_path, *flags, "--limit", limit)["cases"] for limit in (2, 4)] == [2, 4]
    assert len(log) == 2 * 4 + 4  # four of the saved replies are checked


def prompts_file(tmp_path, **content):
    (tmp_path / "prompts.json").write_text(json.dumps({"score": "Theirs.", "pair": "Theirs."} | content))
    return tmp_path / "prompts.json"


@pytest.mark.parametrize(
    ("pattern", "text", "responses", "scores"),
    [
        (r"\[RESULT\] (\S+)", "<think>[RESULT] 1</think>Not [RESULT] 2, but [RESULT] 4.5", 1, [4.5]),
        (r"\[RESULT\] (\S+)", "[RESULT] 6", 1, None),
        (r"\[RESULT\] (\S+)", "[RESULT] 0 [RESULT] 5", 2, [0, 5]),
        (r"\[RESULT\] (\S+)", "[RESULT] 1 [RESULT] 2 [RESULT] 3", 2, None),
        ({"pair": r"^(\d) (\d)"}, "2 3\nBecause 1 1.", 2, [2, 3]),
        (r"\[\[(\w+)]]", "[[B]]", 2, [0, 5]),
        (r"\[\[(\w+)]]", "[[tie]]", 2, [2.5, 2.5]),
        (r"\[\[(\w+)]]", "[[D]]", 2, None),
    ],
)
def test_a_judges_own_format(pattern, text, responses, scores, tmp_path):
    with serving(lambda asked: text) as (endpoint, _):
        judge = Judge("j", endpoint=endpoint, prompts=prompts_file(tmp_path, pattern=pattern, scale=[0, 5]))
        assert judge.rank("Q", ["a"] * responses, shuffle=False).scores == scores


def test_a_judge_on_another_scale_is_measured_on_ours(tmp_path):
    def theirs(asked):
        return "Grade: " + " Grade: ".join(
            "100" if asked.colour and asked.colour in text else "0" for text in asked.responses
        )

    flags = ["--prompts", prompts_file(tmp_path, pattern=r"Grade: (\d+)", scale=[0, 100])]
    metrics, _ = measured(tmp_path, theirs, "audit", write_patches(tmp_path, caption="A patch."), *flags)
    assert (metrics["text_dominance"], metrics["text_dominance/shift"], metrics["unparsed"]) == (1, -9, 0)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": r"\d"}, "parentheses"),
        ({"scale": [5, 1]}, "lowest"),
    ],
)
def test_a_mistaken_format_is_named(content, problem, tmp_path):
    with serving(scripted.first) as (endpoint, _), pytest.raises(UserError, match=problem):
        Judge("j", endpoint=endpoint, prompts=prompts_file(tmp_path, **content))


def test_a_server_run_says_what_it_used(tmp_path, capsys):
    with serving(scripted.first) as (endpoint, _):
        for _ in range(2):
            run_script(
                sample,
                "--ckpt",
                "j",
                "--endpoint",
                endpoint,
                "--data",
                write_patches(tmp_path),
                "--out",
                tmp_path / "v",
            )
    output = capsys.readouterr().err
    assert "6 calls used 600 prompt and 60 completion tokens" in output and "; 6 saved replies were reused" in output


def test_the_docs_toy_benchmark_takes_one_file_and_one_line(tmp_path):
    """In a copy of the code, on which nothing else is changed."""
    shutil.copytree(ROOT / "pj", tmp_path / "pj")
    shutil.copy(ROOT / "evaluate.py", tmp_path)
    section = (ROOT / "docs/evaluation.md").read_text().partition("## Adding a benchmark")[2]
    (tmp_path / "pj/evals/benchmarks/brevity.py").write_text(re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0])
    config = tmp_path / "pj/config.py"
    config.write_text(config.read_text().replace('    *("perception",', '    "brevity",\n    *("perception",'))
    pairs = [["No.", "Perhaps."], ["Yes.", "Certainly."], ["Two.", "A few more."], ["Probably not.", "No."]]
    write_lines(tmp_path / "cases.jsonl", [{"question": f"{n}?", "responses": own} for n, own in enumerate(pairs)])

    def share(*flags):
        subprocess.run([sys.executable, "evaluate.py", *flags], cwd=tmp_path, check=True)
        return json.loads((tmp_path / flags[-1] / "results.json").read_text())["metrics"]["brevity/share"]

    with serving(lambda asked: verdict(9, 2)) as (endpoint, _):
        assert share("--ckpt=j", "--endpoint", endpoint, "--bench=brevity", "--data=cases.jsonl", "--out", "a") == 0.75
    assert share("--judgments=a", "--out", "b") == 0.75
    assert "Prefers a longer one" in Page(tmp_path / "b/report.html").text


def test_a_judge_with_a_pattern_is_fitted_to_ratings_on_a_shorter_scale(tmp_path):
    """Its scale of 1 to 10 holds the ratings from 1 to 5, and still isn't theirs."""
    rows = [{"question": str(rating), "response": "a", "rating": rating} for rating in range(1, 6)]
    (tmp_path / "prompts.json").write_text(json.dumps({"pattern": r"Score: ([\d.]+)"}))
    data, flags = write_lines(tmp_path / "rated.jsonl", rows), ["--prompts", tmp_path / "prompts.json"]
    metrics, _ = measured(
        tmp_path, lambda asked: f"Score: {1 + 2.25 * (int(asked.question) - 1)}", "preference", data, *flags
    )
    assert (metrics["offset"], metrics["mean_error"]) == pytest.approx((0, 0))
