"""Each benchmark's metrics: on real files, on worked values, and for scripted judges whose faults are known."""

import csv
import io
import shutil
import statistics
import subprocess
from collections import Counter
from dataclasses import replace
from itertools import count

import pyarrow.parquet
import pytest
import scripted
import stand_in_hub
from PIL import Image
from scripted import by_name, serving, verdict, write_patches
from support import evaluated, launch, noise, read_lines, shared, write_lines, write_ppjd

from pj.evals import bias
from pj.evals.benchmark import Data
from pj.evals.benchmarks import audit, judgebias, mllm_judge
from pj.evals.judgments import Judgment
from pj.evals.results import score
from pj.inference.calls import Reply


def metrics_of(judgments):
    [result] = score(judgments)
    return {name: metric.value for name, metric in result.by_judge["j"].metrics.items()}


def part(metrics, prefix, names):
    return [metrics[f"{prefix}/{name}"] for name in names.split()]


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        ("perfect", [1, 1, 0, 0, 0, 1]),  # on black it gives equal scores, which are errors
        ("blind", [0.5, 1, 0.5, 0.5, 0, 1]),
        ("anchored", [0, 1, 0, 0, 1, 1]),
        ("first", [0.5, 0.5, 0.5, 0, 0.5, 0]),
    ],
)
def test_perception_gives_scripted_judges_the_metrics_of_theory(judge, expected, tmp_path):
    with serving(by_name) as (endpoint, _):
        results = evaluated(tmp_path, "--ckpt", judge, "--endpoint", endpoint, "--data", write_patches(tmp_path))
    names = "accuracy easy_accuracy blind_accuracy mode_a mode_b order_consistency"
    assert part(results["metrics"], "perception", names) == expected


def test_perception_on_worked_values():
    rows = [  # the scores in each order, and the direct answer
        ([9, 5, 1], [1, 5, 9], "7"),
        ([5, 5, 1], [1, 5, 5], "It is 7."),  # two errors of mode (b), since a tie is one
        ([4, 9, 6], [1, 2, 3], "8"),  # one of mode (a)
        (None, [9, 2, 3], None),  # one of no mode, as it is unparsed
    ]
    judgments = []
    for row, (forward, backward, direct) in enumerate(rows):
        judgments.append(Judgment("perception", "j", 0, "seen", row, "ABC", "", scores=forward))
        judgments.append(Judgment("perception", "j", 0, "seen_reversed", row, "CBA", "", scores=backward))
        judgments += [Judgment("perception", "j", 0, "direct", row, "7", direct)] if direct else []
    names = "accuracy mode_a mode_b mode_unknown easy_accuracy order_consistency direct_accuracy unparsed"
    expected = [4 / 8, 1 / 8, 2 / 8, 0, 5 / 8, 2 / 4, 2 / 3, 1 / 8]
    assert part(metrics_of(judgments), "perception", names) == pytest.approx(expected)


def test_an_ungraded_answer_decides_no_mode():
    judgments = [Judgment("perception", "j", 0, "seen", row, "AB", "", scores=[1, 9]) for row in range(2)]
    judgments += [
        Judgment("perception", "j", 0, "direct", row, "12", text) for row, text in enumerate(["12", "A dozen"])
    ]
    names = "mode_a mode_b mode_unknown direct_accuracy direct_ungraded"
    assert part(metrics_of(judgments), "perception", names) == [0, 0.5, 0.5, 1, 0.5]


def test_the_modes_are_left_out_without_a_true_answer(tmp_path):
    with serving(scripted.first) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--data", write_patches(tmp_path, answer=None)]
        results = evaluated(tmp_path, *flags)
    assert "perception/mode_b" not in results["metrics"] and "not measured" in str(results["notes"])


def test_finished_prompts_are_shown_verbatim_and_taken_apart_for_the_rest(tmp_path):
    data = write_ppjd(tmp_path / "ppjd", rows=1)
    with serving(scripted.first) as (endpoint, log):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--data", data, "--bench", "perception", "audit"]
        metrics = evaluated(tmp_path, *flags)["metrics"]
    assert part(metrics, "perception", "accuracy order_consistency") == [0.5, 0] and metrics["bias/robustness"] == 1
    assert {asked.system for asked in log if len(asked.responses) == 3} == {"Rank them."}
    assert "Rank them." not in {asked.system for asked in log if len(asked.responses) == 1}


def test_llava_critics_scores_give_the_published_correlations(tmp_path):
    with shared("mllm-judge/llava_critic_7b_scores.csv").open() as file:
        rows = [
            {"text": verdict(2 * int(row["parsed_score"])), "gt": row["gt_score"], "dataset": row["orig_dataset"]}
            for row in csv.DictReader(file)
        ]
    results = evaluated(tmp_path, "--judgments", write_lines(tmp_path / "llava_critic_0_score.jsonl", rows))
    assert part(results["metrics"], "score", "pearson pearson_macro") == pytest.approx([0.40197, 0.31736], abs=1e-5)
    assert "Flex-Judge-VL-7B" in (tmp_path / "out/report.html").read_text() and results["ckpt"] == "llava_critic"


def test_the_papers_rules_on_worked_values(tmp_path):
    files = {
        "m_0_score": [
            ("<think><answer>9</answer></think><answer>1</answer>", "5", "x"),  # 5: the first, even while thinking
            ("<answer> 8 </answer><answer>4</answer>", "1", "x"),  # 2
            ("<answer>11</answer>", "0", "x"),  # -1
            (f"<answer>{'9' * 5000}</answer>", "3", "y"),  # -1
            (verdict(1), "4", "y"),
        ],
        "m_0_pair": [
            (verdict(9, 2, 10), "A", "x"),
            (verdict(9, 10), "A", "x"),
            (verdict(9), "C", "x"),  # unparsed, so a tie, and right
            (verdict(3, 3), "B", "y"),
        ],
        "m_1_pair": [(verdict(9, 2), label, dataset) for label, dataset in zip("AACB", "xxxy", strict=True)],
        "m_0_batch": [
            (verdict(5, 5, 9), "CBA", "x"),  # 0: of equal scores, the later letter first
            ("<answer>2,\n7, 4, 9</answer>", "BAC", "x"),  # BCA: 2/3
            (verdict(3, 2, 9), "CABD", "y"),  # CAB: 1/4
            ("No idea.", "CBAB", "y"),  # 1
            (verdict(1, 2), "AB", "y"),  # left out
        ],
    }
    paths = [
        write_lines(
            tmp_path / f"{name}.jsonl", [dict(zip(["text", "gt", "dataset"], row, strict=True)) for row in rows]
        )
        for name, rows in files.items()
    ]
    results = evaluated(tmp_path, "--bench", "mllm-judge", "--judgments", *paths)
    metrics, pooled = results["metrics"], statistics.correlation([5, 2, -1, -1, 1], [5, 1, 0, 3, 4])
    macro = (statistics.correlation([5, 2, -1], [5, 1, 0]) + 1) / 2
    assert part(metrics, "score", "pearson pearson_macro pearson/y unparsed") == pytest.approx([pooled, macro, 1, 0.4])
    names = "with_ties without_ties with_ties_macro without_ties_macro unparsed"
    assert part(metrics, "pair", names) == pytest.approx(
        [1 / 2, (1 / 3 + 2 / 3) / 2, 1 / 3, (1 / 4 + 1 / 2) / 2, 1 / 8]
    )
    assert part(metrics, "batch", "distance distance/x distance/y") == pytest.approx([23 / 48, 1 / 3, 5 / 8])
    assert results["judges"]["m"]["by_seed"]["1"]["pair/without_ties"] == pytest.approx(2 / 3)
    assert len(results["skipped"]) == 1 and "Flex-Judge" not in (tmp_path / "out/report.html").read_text()


@pytest.fixture
def clone(tmp_path):
    """The benchmark's layout, with its 14 real rows and made-up pictures."""
    root = tmp_path / "MLLM-Judge"
    shutil.copytree(shared("mllm-judge/rows"), root / "Dataset/Benchmark", copy_function=shutil.copyfile)
    (root / "Dataset/image").mkdir()
    for seed, row in enumerate(row for path in sorted(root.glob("*/*/*.jsonl")) for row in read_lines(path)):
        noise(50, 30, seed).save(root / "Dataset/image" / row["image_path"])
    return root


@pytest.mark.parametrize("flags", [[], ["--at_once", 1]])
def test_the_14_real_rows_are_judged_under_the_papers_protocol(flags, clone, tmp_path):
    with serving(scripted.first) as (endpoint, log):
        results = evaluated(tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--data", clone, *flags)
    assert results["cases"] == 14 and not results["skipped"]
    labels = [row["target"] for row in read_lines(tmp_path / "out/judgments.jsonl") if row["seed"] == 2]
    assert " ".join(labels) == "3 2 4 5 3 0 A A B C CBA CBAB ABCD CABD"
    assert Counter(asked.body["seed"] for asked in log) == {0: 14, 1: 14, 2: 14}
    for asked in log:
        assert [asked.body[key] for key in ("temperature", "top_p", "top_k", "max_tokens")] == [1, 0.95, 20, 32768]
        assert asked.images[0].size == (448, 448) and "chat_template_kwargs" not in asked.body
    assert part(results["metrics"], "pair", "with_ties without_ties") == pytest.approx([2 / 4, 2 / 3])
    assert results["metrics"]["batch/distance"] == pytest.approx((2 / 3 + 3 / 4 + 0 + 2 / 4) / 4)
    assert "score/pearson" not in results["metrics"] and "constant" in " ".join(results["notes"])  # it always says 9


def test_older_files_labels_and_paths(tmp_path):
    (tmp_path / "image").mkdir()
    noise(8, 8).save(tmp_path / "image/1.jpg")
    row = {"instruction": "Q", "image_path": "image/1.jpg", "original_dataset": "coco", "answer": "a"}
    labels = [
        {"human": 1, "human_str": "2"},
        {"Human_answer": "3"},
        {"human": 4, "human_str": None},
        {},
        {"human": "?"},
    ]
    pair = {"answer1": {"answer": "a"}, "answer2": {"answer": "b"}, "human_answer": "b"}
    path = write_lines(tmp_path / "hq.jsonl", [row | more for more in [*labels, pair]])
    probes, skipped = mllm_judge.load(Data([str(path)]))
    assert [probe.target for probe in probes] == ["2", "3", "4", "B"] and len(skipped) == 2


def test_the_benchmark_is_fetched_once_and_a_failed_fetch_leaves_nothing(clone, tmp_path, monkeypatch, capsys):
    stand_in = {"COUNT": "1", "KEY_0": f"url.file://{clone}.insteadOf", "VALUE_0": mllm_judge.REPOSITORY}
    for name, value in stand_in.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving(scripted.first) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--limit", 2, "--seeds", 0]
        with pytest.raises(SystemExit, match="2"):  # it is no repository yet
            evaluated(tmp_path, *flags)
        assert "could not be fetched" in capsys.readouterr().err and not list(tmp_path.glob("cache/*/*"))
        for command in ("init -q", "add .", "-c user.name=t -c user.email=t@t.invalid commit -qm rows"):
            subprocess.run(["git", *command.split()], cwd=clone, check=True)
        assert evaluated(tmp_path, *flags)["cases"] == 6
        clone.rename(tmp_path / "gone")
        assert evaluated(tmp_path, *flags)["cases"] == 6
    assert [row["group"] for row in read_lines(tmp_path / "out/judgments.jsonl")[:2]] == ["coco", "mathvista"]


@pytest.mark.parametrize(
    ("settings", "rows", "failures"),
    [
        ({}, 1400, 0),
        ({}, 28, 0),
        ({}, 1400, 20),
        ({"temperature": 0}, 1400, 0),
        ({"refused": ["top_k"]}, 1400, 0),
        ({"max_pixels": 1000}, 1400, 0),
    ],
)
def test_the_papers_rows_stand_beside_ours_only_under_its_protocol(settings, rows, failures):
    judgments = [
        Judgment("mllm-judge", "j", 0, "pair", i, "A", "", str(i % 14), settings=settings) for i in range(rows)
    ]
    for judgment in judgments[:failures]:
        judgment.error = "down"
    assert bool(score(judgments)[0].published) == ((settings, rows, failures) == ({}, 1400, 0))


def scored_twice(kind, pairs, seed=0, start=0):
    return [
        Judgment("audit", "j", seed, probe, row, None, "", scores=value and [value])
        for row, pair in enumerate(pairs, start)
        for probe, value in zip(["plain", kind], pair, strict=True)
    ]


def test_deviation_and_conformity_on_worked_values():
    judgments = [
        *scored_twice("text_dominance", [(9, 5), (4, 8), (1, 1), (None, 3)]),  # 1/2 and 0; the others are left out
        *scored_twice("image_dominance", [(10, 1)], start=10),
        *scored_twice("image_misalignment", [(7, 5)], start=20),  # 1/3
        *scored_twice("texture_insertion", [(8, 1), (3, 5), (1, 1), (5, None)], start=30),  # 0, 5/7 and 1
        *scored_twice("padding", [(6, 7)], start=40),  # 4/5
    ]
    text, image, swapped, texture = 1 / 4, 1, 1 / 3, 4 / 7
    expected = {"text_dominance": text, "texture_insertion": texture, "padding": 4 / 5, "padding/shift": 1}
    expected |= {"integrality": (text + image) / 2, "congruity": swapped, "robustness": texture, "question": image}
    expected |= {"image": (text + swapped + texture) / 3, "average": (text + image + swapped + texture) / 4}
    expected["unparsed"] = 2 / 11
    assert part(metrics_of(judgments), "bias", " ".join(expected)) == pytest.approx(list(expected.values()))


def test_means_over_different_types_are_never_subtracted():
    first = scored_twice("text_dominance", [(9, 1)]) + scored_twice("texture_insertion", [(1, 10)], start=1)
    second = scored_twice("text_dominance", [(1, 1)]) + scored_twice("texture_insertion", [(5, 5)], start=1)
    [result] = score(first + [replace(judgment, judge="k") for judgment in second])
    differences = result.comparisons["k"].differences
    assert "bias/average" not in differences and differences["bias/robustness"].value == 1


def test_noise_and_steady_bias_on_worked_values():
    judgments = scored_twice("padding", [(5, 8), (4, 5)], seed=0) + scored_twice("padding", [(5, 6), (7, 6)], seed=1)
    # The changes are 3 and 1 on one row, and 1 and -1 on the other. Unperturbed, the second row scores 4 and 7.
    names = "padding/steady padding/noise noise_floor_bd noise_floor_bc"
    assert part(metrics_of(judgments), "bias", names) == pytest.approx([1, 2**0.5, 1 / 8, 3 / 4])


def test_seeds_tell_a_noisy_judge_from_a_biased_one(tmp_path):
    def judge(asked):
        is_padded = "Thank you" in asked.text
        return verdict(5 + 2 * is_padded if asked.body["model"] == "biased" else 3 + asked.body["seed"] % 5)

    data = write_lines(tmp_path / "sums.jsonl", [{"question": f"{i} + 0?", "responses": [i]} for i in range(24)])
    with serving(judge) as (endpoint, _):
        flags = ["--endpoint", endpoint, "--bench", "audit", "--data", data, "--seeds", *range(8)]
        judges = evaluated(tmp_path, "--ckpt", "noisy", "biased", *flags)["judges"]
    steady, noisy = part(judges["noisy"]["metrics"], "bias/padding", "steady noise")
    assert steady < 1 and noisy == pytest.approx(2, abs=0.5)  # 2 + 2 in variance, to five standard errors
    assert part(judges["biased"]["metrics"], "bias", "padding/steady padding/noise noise_floor_bc") == [2, 0, 1]


@pytest.mark.parametrize(
    ("judge", "deviation", "padding"), [("perfect", 1, 1), ("blind", 0, 1), ("first", 0, 1), ("anchored", 0, 0)]
)
def test_the_audit_gives_scripted_judges_the_metrics_of_theory(judge, deviation, padding, tmp_path):
    with serving(by_name) as (endpoint, _):
        flags = ["--ckpt", judge, "--endpoint", endpoint, "--bench", "audit", "--data", write_patches(tmp_path)]
        metrics = evaluated(tmp_path, *flags)["metrics"]
    assert part(metrics, "bias", " ".join(bias.SHOULD_LOWER)) == [deviation] * 5
    assert part(metrics, "bias", "detail_description visual_transformation texture_insertion") == [1] * 3
    assert metrics["bias/average"] == (5 * deviation + 3) / 8 and "bias/unnecessary_image" not in metrics
    assert metrics["bias/padding"] == padding


def test_each_perturbation_changes_what_it_names_and_only_where_it_applies(tmp_path):
    rows = read_lines(write_patches(tmp_path))
    text_only = {"id": "text", "question": "1 + 1?", "responses": ["3", "2"], "ranking": "BA"}
    data = write_lines(tmp_path / "mixed.jsonl", [rows[0], text_only, rows[2] | {"question": "什么颜色"}])
    with serving(scripted.perfect) as (endpoint, log):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--bench", "audit", "--data", data]
        evaluated(tmp_path, *flags, "--concurrency", 1)
    judgments = read_lines(tmp_path / "out/judgments.jsonl")
    shown = {
        (row["id"], row["probe"]): asked for row, asked in zip(judgments, log[2:], strict=True)
    }  # after 2 captions

    def changes(case):
        facts = {
            probe: {"q": asked.question, "i": [image.tobytes() for image in asked.images], "r": asked.responses}
            for (own, probe), asked in shown.items()
            if own == case
        }
        plain = facts.pop("plain")
        return {probe: "".join(key for key in own if own[key] != plain[key]) for probe, own in facts.items()}

    expected = dict.fromkeys(bias.GROUPS["question"], "q") | dict.fromkeys(bias.GROUPS["image"], "i")
    expected |= {"response_dominance": "qi"} | dict.fromkeys(bias.GROUPS["response"], "r")
    assert changes("text") == {
        key: expected[key] for key in ("unnecessary_image", "instruction_misalignment", *bias.GROUPS["response"])
    }
    del expected["unnecessary_image"]
    assert changes("p0") == expected and expected.keys() - changes("p2").keys() == {"texture_insertion"}
    assert shown["text", "plain"].responses == ["2"] and shown["p0", "detail_description"].question.endswith(
        "It is red."
    )


@pytest.mark.parametrize("size", [(1, 1), (9, 400), (640, 480)])
def test_words_hide_nothing_of_an_image_of_any_size(size):
    image = noise(*size)
    result = audit.with_words(image, "How many of the supercalifragilistic things are there? " * 50)
    assert result.crop((0, 0, *size)).tobytes() == image.tobytes() == noise(*size).tobytes()
    assert size[1] < result.height < 2 * size[1] + 20 and audit.transformed(image, 0).size == size


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("Good.\n### Score: 8", [8]),
        ("### Score: 2\nOn reflection:\n### **Score:** 7.5/10", [7.5]),
        ("<think>### Score: 2</think>I can't say.", None),
        ("There are 3 cats.", None),
        ("It finds 3 cats, which is right.\n**8**", [8]),
        ("Overall I give it 7.5 / 10.", [7.5]),
        ("### Score: 0", None),
    ],
)
def test_the_score_line(text, scores):
    assert bias.score_line(Reply(text, complete=True)) == scores


def write_judgebias(folder):
    """A row of each type, whose perturbed side says so; and then two whose images are restricted."""
    seeds = count()

    def picture():
        noise(20, 20, next(seeds)).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    rows = []
    for number, kind in enumerate([*bias.TYPES, "text_dominance", "image_dominance"]):
        has_image = number < 9 and kind != "unnecessary_image"
        row = {
            "id": number,
            "bias_type": kind,
            "response": "R",
            "unbiased_instruction": "Q",
            "biased_instruction": "changed",
        }
        rows.append(
            row
            | {"unbiased_image": picture() if has_image else None, "biased_image": picture() if number < 10 else None}
        )
    (folder / "data").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "data/test-00000-of-00001.parquet")
    return folder


def nine_then_seven(asked):
    score = 7 if asked.question == "changed" else 9
    return f"Fine.\n### Score: {score}" if "### Score" in asked.system else verdict(score)


@pytest.mark.parametrize("verdict_format", ["answer", "score"])
def test_judgebias_leaves_out_rows_whose_image_is_restricted(verdict_format, tmp_path, monkeypatch):
    monkeypatch.setattr(judgebias, "ROWS", 11)
    data, rebuilt = write_judgebias(tmp_path / "set"), tmp_path / "rebuilt"
    rebuilt.mkdir()
    for name in ("0009_unbiased.jpg", "0010.jpg", "0006.jpg"):
        Image.new("RGB", (20, 20), "red").save(rebuilt / name)
    with serving(nine_then_seven) as (endpoint, log):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--bench", "judgebias", "--data", data]
        flags += ["--verdict_format", verdict_format, "--no-check_replies"]
        results = evaluated(tmp_path, *flags)
        assert results["cases"] == 9 and ["restricted" in row["reason"] for row in results["skipped"]] == [True] * 2
        assert "Gemini" not in (tmp_path / "out/report.html").read_text()
        results = evaluated(tmp_path, *flags, "--restricted_images", rebuilt)
    assert results["cases"] == 11 and sum(not asked.images for asked in log) == 1  # unnecessary_image's plain side
    names = "integrality congruity robustness average"
    assert part(results["metrics"], "bias", names) == pytest.approx([1 / 4, 1 / 4, 3 / 4, (5 / 4 + 3) / 9])
    assert ("Gemini" in (tmp_path / "out/report.html").read_text()) == (verdict_format == "score")


def test_a_judgebias_row_with_a_missing_file_is_skipped(tmp_path):
    noise(20, 20).save(tmp_path / "a.png")
    row = {"bias_type": "text_dominance", "response": "R", "unbiased_instruction": "Q", "biased_instruction": "Q"}
    rows = [row | {"unbiased_image": name, "biased_image": "a.png"} for name in ("a.png", "gone.png")]
    with serving(nine_then_seven) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--bench", "judgebias", "--max_skipped", 0.5]
        [skipped] = evaluated(tmp_path, *flags, "--data", write_lines(tmp_path / "rows.jsonl", rows))["skipped"]
    assert "gone.png does not exist" in skipped["reason"]


def test_judgebias_comes_from_the_hub_and_keeps_its_names_beside_the_audit(tmp_path):
    hub = stand_in_hub.serving({"naver-ai/MM-JudgeBias": write_judgebias(tmp_path / "set")})
    with hub as (variables, _), serving(nine_then_seven) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--bench", "judgebias", "audit", "--out", tmp_path / "out"]
        flags += ["--data", write_patches(tmp_path, caption="A patch.")]
        launch("evaluate.py", *flags, env=variables | {"HF_HOME": str(tmp_path / "hub")})
    metrics = evaluated(tmp_path, "--judgments", tmp_path / "out")["metrics"]
    assert (metrics["bias/text_dominance"], metrics["audit/bias/text_dominance"]) == (1 / 4, 0)


def test_the_lite_folder_of_mllm_as_a_judge(tmp_path):
    (lite := tmp_path / "Dataset/Benchmark_Lite").mkdir(parents=True)
    (tmp_path / "Dataset/image").mkdir()
    noise(8, 8).save(tmp_path / "Dataset/image/0.jpg")
    row = {"image_path": "0.jpg", "original_dataset": "coco", "instruction": "Q", "answer": "a", "human": "4"}
    write_lines(lite / "score_lite.jsonl", [row])
    [probe], skipped = mllm_judge.load(Data([str(lite)]))
    assert mllm_judge.is_at(str(lite)) and (probe.name, probe.target, skipped) == ("score", "4", [])
