"""What all benchmarks share: intervals, comparisons, saved judgments, resuming, and the report."""

import json
import random
import shutil
import statistics

import pytest
import scripted
from scripted import by_name, killed_after, refusal, serving, verdict, write_patches
from support import ROOT, Page, evaluated, read_lines, write_lines

from pj.evals.bootstrap import Bootstrap
from pj.evals.judgments import Judgment
from pj.evals.results import score
from pj.evals.worries import notes
from pj.inference import endpoint as client

STORED = ROOT / "tests/stored"


def pair_judgments(judge, rights, rows_per_image=1):
    return [
        Judgment(
            "mllm-judge",
            judge,
            0,
            "pair",
            row,
            "A",
            "",
            scores=[9, 1 if right else 10],
            subject=str(row // rows_per_image),
        )
        for row, right in enumerate(rights)
    ]


@pytest.mark.parametrize("rows_per_image", [1, 9])
def test_an_interval_is_as_wide_as_the_number_of_images_makes_it(rows_per_image):
    rights = [row // rows_per_image % 2 for row in range(400 * rows_per_image)]
    [result] = score(pair_judgments("j", rights, rows_per_image))
    half_width = 1.96 * 0.5 / 400**0.5
    expected = (0.5 - half_width, 0.5 + half_width)
    assert result.by_judge["j"].metrics["pair/with_ties"].interval == pytest.approx(expected, abs=0.008)


def test_each_draw_is_the_plain_statistic_of_its_weighted_rows():
    """With whole weights, that is the statistic of the rows repeated."""

    def midranks(values):
        return [sum(v < value for v in values) + values.count(value) / 2 for value in values]

    rows = pair_judgments("j", [True] * 90, rows_per_image=3)
    first, second = ([random.randint(1, top) for _ in rows] for top in (5, 50))
    bootstrap = Bootstrap(rows)
    bootstrap.weights, bootstrap.unseen_weight = bootstrap.weights.round(), 0
    pearson, spearman = (measure(rows, first, second).values[0] for measure in (bootstrap.pearson, bootstrap.spearman))
    for draw in (0, 1, 1000):
        times = bootstrap.weights[:, draw].astype(int)
        drawn = [i for i, row in enumerate(rows) for _ in range(times[bootstrap.index[row.cluster]])]
        columns = [[values[i] for i in drawn] for values in (first, second)]
        assert pearson[draw] == pytest.approx(statistics.correlation(*columns))
        assert spearman[draw] == pytest.approx(statistics.correlation(*map(midranks, columns)))


def test_a_difference_is_paired_and_only_on_common_cases():
    before = [row % 2 == 0 for row in range(500)]
    after = [right or row % 20 == 1 for row, right in enumerate(before)]
    [result] = score(pair_judgments("a", before[:400] + [False] * 100) + pair_judgments("b", after[:400]))
    comparison = result.comparisons["b"]
    difference, half_width = comparison.differences["pair/with_ties"], 1.96 * (0.05 * 0.95 / 400) ** 0.5
    assert difference.value == pytest.approx(0.05) and (comparison.cases, len(comparison.disagreements)) == (400, 20)
    assert difference.interval == pytest.approx((0.05 - half_width, 0.05 + half_width), abs=0.008)  # unpaired: 0.07
    assert any("in common: 400" in note for note in notes(result))


def test_judges_side_by_side_whether_run_together_or_saved_apart(tmp_path, capsys):
    with serving(by_name) as (endpoint, _):
        flags = ["--endpoint", endpoint, "--data", write_patches(tmp_path), "--bench", "perception", "audit"]
        together = evaluated(tmp_path, "--ckpt", "blind", "perfect", *flags)
        assert "+0.500 [" in capsys.readouterr().out
        evaluated(tmp_path / "a", "--ckpt", "blind", *flags)
        evaluated(tmp_path / "b", "--ckpt", "perfect", *flags)
        mixed = evaluated(tmp_path / "c", "--judgments", tmp_path / "a/out", "--ckpt", "perfect", *flags)
    apart = evaluated(tmp_path / "d", "--judgments", tmp_path / "a/out", tmp_path / "b/out/judgments.jsonl")
    for key in ("metrics", "intervals", "judges", "differences", "disagreements"):
        assert together[key] == apart[key] == mixed[key]
    assert together["differences"]["perfect"]["metrics"]["perception/mode_a"] == -0.5
    disputed = [(row["id"], row["wrong"]) for row in together["disagreements"] if row["bench"] == "perception"]
    assert disputed == [("p2", "blind"), ("p4", "blind"), ("p5", "blind")]  # where it likes the wrong colour more


def test_a_difference_in_parsing_is_no_difference_in_bias(tmp_path):
    def judge(asked):
        return "No idea." if asked.body["model"] == "b" and not (asked.colour and asked.question) else verdict(8)

    with serving(judge) as (endpoint, _):
        flags = ["--endpoint", endpoint, "--data", write_patches(tmp_path), "--bench", "audit"]
        results = evaluated(tmp_path, "--ckpt", "a", "b", *flags)
    assert [own["metrics"].get("bias/average") for own in results["judges"].values()] == [3 / 8, None]
    assert set(results["differences"]["b"]["metrics"].values()) == {0}


def test_judgments_of_other_cases_are_not_paired_and_equal_names_are_told_apart(tmp_path):
    with serving(scripted.first) as (endpoint, _):
        for name, changes in [("a", {}), ("b", {"responses": ["x", "y", "z"]})]:
            evaluated(
                tmp_path / name, "--ckpt", "j", "--endpoint", endpoint, "--data", write_patches(tmp_path, **changes)
            )
    results = evaluated(tmp_path, "--judgments", tmp_path / "a/out", tmp_path / "b/out")
    assert len(results["judges"]) == 2 and not results["differences"] and "in common: 0" in results["notes"][-1]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_stored_evaluations_are_read_whole_and_left_as_they_are(version, tmp_path):
    stored = STORED / f"evaluation-{version}"
    shutil.copytree(stored, tmp_path / "out")
    then, now = json.loads((stored / "results.json").read_text()), evaluated(tmp_path, "--judgments", tmp_path / "out")
    assert now["metrics"] == pytest.approx(
        then["metrics"] | {k: v for k, v in now["metrics"].items() if k not in then["metrics"]}
    )
    assert now["cases"] == then["cases"] and not now["skipped"]
    assert (tmp_path / "out/judgments.jsonl").read_bytes() == (stored / "judgments.jsonl").read_bytes()


@pytest.mark.parametrize(
    "change",
    [{"scores": [1]}, {"scores": "9"}, {"target": "XYZ"}, {"row": None}, {"format": "2"}, {}],
    ids=str,
)
def test_a_damaged_or_repeated_judgment_is_listed(change, tmp_path):
    rows = read_lines(STORED / "evaluation-2/judgments.jsonl")
    path = write_lines(tmp_path / "saved.jsonl", [*rows, rows[0] | ({"row": 99} | change if change else {})])
    [skipped] = evaluated(tmp_path, "--judgments", path)["skipped"]
    assert skipped["where"].endswith(f"line {len(rows) + 1}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --ckpt"),
        ("--judgments absent.jsonl", "absent.jsonl"),
        ("--judgments patches.jsonl", "none of its 6 rows"),
        ("--judgments theirs.jsonl", "<model>_<seed>_"),
        ("--judgments newer.jsonl", "upgrade"),
        ("--judgments m_0_pair.jsonl --seeds 5", "holds mllm-judge with seed 0"),
        ("--judgments m_0_pair.jsonl --limit 5", "without --limit"),
        ("--judgments m_0_pair.jsonl --out 0.png", "can't be written"),
        ("--ckpt j j", "twice"),
        ("--ckpt j --bench audit", "give --data"),
        ("--ckpt j --bench mllm-judge --data .", "found no score.jsonl"),
        ("--ckpt j --bench mllm-judge --data patches.jsonl", "none of its 6 rows"),
        ("--ckpt j --bench judgebias --data patches.jsonl", "bias_type"),
        ("--ckpt j --bench mllm-judge judgebias --data .", "say which benchmark"),
        ("--ckpt j --bench audit --data perception=patches.jsonl", "give --bench"),
    ],
)
def test_mistakes_exit_with_2_before_any_call(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_patches(tmp_path)
    for name in ("theirs", "m_0_pair"):
        write_lines(tmp_path / f"{name}.jsonl", [{"text": "", "gt": "A", "dataset": "x"}])
    write_lines(tmp_path / "newer.jsonl", [{"format": 99}])
    with serving(scripted.first) as (endpoint, log), pytest.raises(SystemExit, match="2"):
        evaluated(tmp_path, *flags.split(), "--endpoint", endpoint)
    assert message in capsys.readouterr().err and not log


def test_killed_halfway_it_repeats_no_finished_call_and_ends_the_same(tmp_path, monkeypatch):
    def judge(asked):
        return verdict(*(1 + (asked.body.get("seed", 0) >> i) % 10 for i in range(len(asked.responses))))

    flags = ["--ckpt", "j", "--data", write_patches(tmp_path), "--seeds", 0, 1, "--bench", "perception", "audit"]
    flags.append("--no-check_replies")
    with killed_after(70, judge, ["evaluate.py", *flags], tmp_path / "out", monkeypatch) as (endpoint, answered):
        with next(tmp_path.glob("out/replies/*")).open("a") as file:
            file.write('{"format": 1, "key": "torn')
        resumed, calls = evaluated(tmp_path, *flags, "--endpoint", endpoint), list(answered)
        assert resumed == evaluated(tmp_path / "unbroken", *flags, "--endpoint", endpoint)
    assert len(calls) > 140 and sorted(calls) == sorted(answered[len(calls) :])
    assert read_lines(tmp_path / "out/judgments.jsonl") == read_lines(tmp_path / "unbroken/out/judgments.jsonl")


def test_a_failed_call_is_left_out_and_a_rerun_makes_only_that_one(tmp_path, capsys):
    is_down = True

    def judge(asked):
        is_struck = is_down and "patch 2" in asked.question and not asked.responses
        return refusal(500, "out of order") if is_struck else scripted.perfect(asked)

    with serving(judge) as (endpoint, log):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--data", write_patches(tmp_path), "--retries", 0]
        flags.append("--no-check_replies")
        with pytest.raises(SystemExit, match="2"):
            evaluated(tmp_path, *flags)
        results = json.loads((tmp_path / "out/results.json").read_text())
        assert (results["cases"], results["metrics"]["perception/accuracy"], len(results["failed"])) == (5, 1, 1)
        assert (
            "1 judgments failed" in capsys.readouterr().err
            and "1 judgments failed" in (tmp_path / "out/report.html").read_text()
        )
        is_down, calls = False, len(log)
        results = evaluated(tmp_path, *flags)
    assert (results["cases"], results["failed"], len(log)) == (6, [], calls + 1)


def test_images_are_loaded_as_their_calls_are_made(tmp_path, monkeypatch):
    loaded, ahead, send = [], [], client.load_image
    monkeypatch.setattr(client, "load_image", lambda image: loaded.append(1) or send(image))
    with serving(lambda asked: ahead.append(len(loaded) - len(log)) or scripted.first(asked)) as (endpoint, log):
        flags = ["--endpoint", endpoint, "--data", write_patches(tmp_path), "--concurrency", 2]
        evaluated(tmp_path, "--ckpt", "j", *flags, "--bench", "perception", "audit")
    assert len(log) > 80 and max(ahead) <= 2


def test_the_report_stands_alone_and_shows_markup_as_text(tmp_path, monkeypatch, capsys):
    markup, key = '</pre><script>alert("x")</script><marquee>{{ 7 * 7 }}', "sk-0123456789abcdef"
    monkeypatch.setenv("OPENAI_API_KEY", key)

    def judge(asked):
        if "patch 5" in asked.question:
            return refusal(400, f"{markup} bad request with {asked.key}")
        return f"{markup} \ud83d {asked.key} " + scripted.first(asked)

    data = write_patches(tmp_path, responses=[markup, "b", "c"], id=markup)
    with serving(judge) as (endpoint, log):
        flags = ["--endpoint", f"{endpoint}?token=query-secret", "--data", data, "--bench", "perception", "audit"]
        with pytest.raises(SystemExit, match="2"):
            evaluated(tmp_path, "--ckpt", "<marquee>", "other", *flags)
    page = Page(tmp_path / "out/report.html")
    assert not page.tags & {"script", "marquee", "link"} and "svg" in page.tags and page.text.count(markup) > 10
    assert page.addresses and all(address.startswith("data:image/") for address in page.addresses)
    everything = "".join(capsys.readouterr()) + "".join(path.read_text() for path in tmp_path.glob("out/**/*.*"))
    assert log[0].key == key and key not in everything and "query-secret" not in everything


def test_a_rescored_report_shows_only_the_pictures_that_were_judged(tmp_path):
    with serving(scripted.anchored) as (endpoint, _):
        evaluated(tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--data", write_patches(tmp_path))
    shutil.copy(tmp_path / "0.png", tmp_path / "1.png")
    (tmp_path / "2.png").unlink()
    evaluated(tmp_path / "again", "--judgments", tmp_path / "out")
    assert [len(Page(folder / "out/report.html").addresses) for folder in (tmp_path, tmp_path / "again")] == [6, 4]
