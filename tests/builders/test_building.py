"""data/ppjd.py, from its sources to files that train.py takes."""

import csv
import io
import json
import random
import shutil
from collections import Counter
from itertools import count

import forked
import pyarrow.parquet
import pytest
import scripted
from PIL import Image, ImageDraw
from scripted import DROP, completion, killed_after, refusal, serving
from support import ROOT, Page, noise, read_lines, run_script, shared, small_config, write_lines

import train
from data import ppjd
from pj import UserError
from pj.builders import summary
from pj.builders.draft import Draft
from pj.builders.duplicates import NearDuplicates
from pj.builders.ppjd import checks
from pj.builders.ppjd.generate import PARAPHRASE
from pj.builders.ppjd.sources import read_drafts
from pj.data.rows import read_cases
from pj.inference.calls import Reply
from pj.runtime.errors import UnusableRow

OUTPUTS = ("train.parquet", "validation.parquet", "summary.json", "dropped.jsonl", "samples.html")


def built(folder, *flags):
    run_script(ppjd, "--out", folder / "out", *flags)
    return json.loads((folder / "out/summary.json").read_text())


def rows_of(folder, *splits):
    tables = [
        pyarrow.parquet.read_table(folder / f"out/{split}.parquet") for split in splits or ("train", "validation")
    ]
    return [row for table in tables for row in table.to_pylist()]


def write_answers(folder, rows, images=None, **changes):
    for i in range(images or rows):
        noise(12, 12, seed=i).resize((96, 96)).save(folder / f"{i}.png")
    row = {"response": r"I count 7 dots, so \boxed{7}.", "answer": 7} | changes
    answers = [{"id": f"q{i}", "image": f"{i % (images or rows)}.png", "question": f"Q{i}"} | row for i in range(rows)]
    return write_lines(folder / "answers.jsonl", answers)


def question_of(asked):
    return json.loads(asked.text).get("question")


def test_mathvision_through_an_unreliable_server_and_on_to_training(models, tmp_path):
    public, turns = shared("mathvision/graded.jsonl"), count()
    graded = {}
    for row in read_lines(public):
        correct = [response["text"] for response in row.pop("responses") if response["correct"]]
        if correct:
            graded[row["id"]] = row | {"image": str(public.parent / row["image"]), "response": correct[0]}
    source = write_lines(tmp_path / "graded.jsonl", graded.values())
    questions = [draft.question for draft in read_drafts(str(source), None, 0)]
    faults = {3: refusal(429, "slow down", Retry_After_Ms=1), 9: refusal(500, "oops"), 15: DROP}

    def unreliable(asked):
        if question_of(asked) == questions[1]:  # it takes no turn, or it could use up a fault's
            return completion(None, "length")
        turn, reply = next(turns), scripted.generator(asked)
        fenced, unescaped = f"Here you are:\n```json\n{reply}\n```", reply.replace("\\\\boxed", "\\boxed")
        return faults.get(turn) or [reply, fenced, unescaped][turn % 3]

    with serving(unreliable) as (endpoint, log):
        summary = built(tmp_path, "--source", source, "--endpoint", endpoint, "--model", "writer", "--count", 40)
    rows = rows_of(tmp_path)
    assert (summary["rows_out"], summary["validation"], summary["dropped"]["the call to the generator failed"]) == (
        40,
        2,
        1,
    )
    assert summary["rows_in"] == 40 + len(read_lines(tmp_path / "out/dropped.jsonl"))
    counted = sum(len(asked.text) <= 2000 for asked in log) - 3  # the server gives no usage for a longer prompt
    assert summary["usage"] == {
        "calls": len(log) - 3,
        "prompt_tokens": 100 * counted,
        "completion_tokens": 10 * counted,
    }
    assert all(asked.body["response_format"]["json_schema"]["strict"] for asked in log)
    for row in rows:
        original, (correct, misread, _) = graded[row["id"]], row["responses"]
        assert correct == original["response"].strip()
        assert misread.count("\\boxed") == correct.count("\\boxed") and "9991" in misread
        assert row["images"][0]["bytes"] == (source.parent / original["image"]).read_bytes()
        assert (row["generator"], row["labelled"], row["source"]) == ("writer", "model-labelled", "graded")
        assert row["changed_facts"][0].endswith("-> 9991")

    options = {"val_data": str(tmp_path / "out"), "max_steps": 1, "max_pixels": 64 * 64, "max_prompt_tokens": 8192}
    train.train(small_config(models("shallow"), tmp_path / "out", tmp_path / "run", **options))
    assert not (tmp_path / "run/skipped.jsonl").exists()
    assert {line["id"] for line in read_lines(tmp_path / "run/rollouts.jsonl")} < {row["id"] for row in rows}


def test_killed_and_restarted_it_gives_the_same_files_and_repeats_no_call(tmp_path, monkeypatch):
    flags = ["--source", write_answers(tmp_path, 30), "--model", "a", "--paraphrase_with", "b"]
    command = ["data/ppjd.py", *flags]
    with killed_after(45, scripted.generator, command, tmp_path / "out", monkeypatch) as (endpoint, answered):
        built(tmp_path, *flags, "--endpoint", endpoint)
        calls = list(answered)
        built(tmp_path / "unbroken", *flags, "--endpoint", endpoint)
    assert len(calls) > 90 and sorted(calls) == sorted(answered[len(calls) :])
    for name in OUTPUTS:
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "unbroken/out" / name).read_bytes(), name


def test_mmpr_is_sampled_evenly_from_its_doubled_folders(tmp_path, capsys):
    meta = json.loads(shared("mmpr/meta.json").read_text())
    folder, names = tmp_path / "MMPR-v1.2", [name for name in meta if name.endswith("correctness_rules")][:3]
    (folder / "annotations/annotations").mkdir(parents=True)
    meta[names[0]] = {key: f"MMPR-v1.2/{meta[names[0]][key]}" for key in ("root", "annotation")}
    (folder / "meta.json").write_text(json.dumps(meta))
    for number, (name, size) in enumerate(
        zip([*names, names[0].replace("correctness", "format")], [2, 30, 300, 9], strict=True)
    ):
        images = folder / "images" / meta[name]["root"].removeprefix("MMPR-v1.2/")
        images.mkdir(parents=True, exist_ok=True)
        noise(30, 30, number).save(images / f"{number}.jpg")
        row = {"image": f"{number}.jpg", "chosen": "Two cats.\nFinal answer: 2", "rejected": "No.", "answer_gt": "2"}
        rows = [row | {"question": f"<image>\nHow many {i}?"} for i in range(size)]
        write_lines(folder / f"annotations/annotations/{name}.jsonl", rows)
    with serving(scripted.generator) as (endpoint, log):
        summary = built(
            tmp_path, "--source", folder, "--endpoint", endpoint, "--model", "m", "--count", 12, "--exclude", "none"
        )
    assert summary["sources"] == dict(zip(names, [2, 5, 5], strict=True)) and len(log) == 3 * 12
    numbers = [int(row["question"].removeprefix("How many ")[:-1]) for row in rows_of(tmp_path)]
    assert max(numbers) > 30 and "only 3 of the 42" in capsys.readouterr().err

    moved = (folder / "images/images").rename(tmp_path / "elsewhere")
    assert next(read_drafts(str(folder), moved, 0)).images[0].is_file()
    with pytest.raises(UserError, match="hf download"):
        next(read_drafts("OpenGVLab/MMPR-v1.2", None, 0))


def test_human_scored_responses_are_taken_if_they_have_full_marks(tmp_path):
    source = shared("mllm-judge/rows/score.jsonl")
    drafts = list(read_drafts(str(source), tmp_path, 0))
    assert [draft.dropped and draft.dropped.reason for draft in drafts].count("its score is not 5") == 5
    assert drafts[3].responses == [read_lines(source)[3]["answer"].strip()] and drafts[3].images == (
        tmp_path / "1303.jpg",
    )
    with serving(scripted.generator) as (endpoint, _):
        answers = write_answers(tmp_path, 2, response="A red barn.", answer=None, score="5")
        assert built(tmp_path, "--source", answers, "--endpoint", endpoint, "--model", "m")["rows_out"] == 2


def test_the_released_pipelines_output_is_checked_and_converted_with_no_model(tmp_path):
    write_answers(tmp_path, 3)
    texts = {
        "chosen": r"So \boxed{7}.",
        "rejected_perception_1": "So \boxed{8}.",
        "rejected_perception_2": r"Hm, \boxed{9}.",
    }
    changes = [{}, {"rejected_perception_2": r"Hm, \boxed{7}."}, {"answer": None}]
    rows = [{"image_path": f"{i}.png", "question": "Q", "answer": "7"} | texts | own for i, own in enumerate(changes)]
    summary = built(
        tmp_path, "--source", write_lines(tmp_path / "theirs.jsonl", [{"__normalized__": row} for row in rows])
    )
    assert summary["dropped"] == {"r_pr reaches the true answer": 1} and summary["usage"]["calls"] == 0
    assert [row["responses"][1] for row in rows_of(tmp_path)] == [r"So \boxed{8}."] * 2


def test_each_step_drops_for_its_own_reason_and_the_cheap_ones_cost_no_call(tmp_path):
    before = {
        "its image can't be read": {"image": "answers.jsonl"},
        "it has no true answer": {"answer": None},
        "the row can't be read": {"image": None},
        "the correct response is empty": {"response": " "},
        "the correct response holds think tags": {"response": "<think>Hm</think>7"},
        "the correct response is over 1600 characters": {"response": "7" * 1601},
        "an earlier row has the same image and question": {"question": "Q0"},
    }
    after = {
        "the correct response doesn't reach the true answer": {"response_is_right": False},
        "the generator saw fewer than 3 facts": {"facts": ["a", "b", "a"]},
        "the generator's reply is not the JSON that was asked for": {"misread": None},
        "the generator names no fact that it changed": {"changed_facts": []},
        "the generator finds that a rewrite reaches the true answer": {"second_differs": "no"},
    }
    [good] = read_lines(write_answers(tmp_path, 1))
    rows = [good, *(good | {"question": "unasked"} | change for change in before.values())]
    source = write_lines(tmp_path / "answers.jsonl", rows + [good | {"question": reason} for reason in after])

    def generator(asked):
        return json.dumps(json.loads(scripted.generator(asked)) | after.get(question_of(asked), {}))

    with serving(generator) as (endpoint, log):
        summary = built(tmp_path, "--source", source, "--endpoint", endpoint, "--model", "m")
    assert summary["dropped"] == dict.fromkeys(before | after, 1) and summary["rows_out"] == 1
    assert {question_of(asked) for asked in log} == {"Q0", *after}


@pytest.mark.parametrize(
    ("answer", "misread", "reason"),
    [
        ("12", r"The side is 5, so \boxed{15}.", None),
        ("12", r"The side is 5, so \boxed{12\text{ cm}}.", "r_p reaches the true answer"),
        ("12 cm", r"The side is 5, so \boxed{12.0}.", "r_p reaches the true answer"),
        (r"\frac{1}{2}", r"The side is 5, so \boxed{\dfrac{1}{2}}.", "r_p reaches the true answer"),
        (r"\frac{1}{2}", r"The side is 5, so \boxed{\frac{1}{3}}.", None),
        ("Red", "The side is 5.\nFinal answer: RED", "r_p reaches the true answer"),
        ("B", r"The side is 5, so \boxed{\text{(b)}}.", "r_p reaches the true answer"),
        ("B", r"The side is 5, so \boxed{square}.", "r_p reaches the true answer"),
        ("square", r"The side is 5, so \boxed{B}.", "r_p reaches the true answer"),
        ("B", r"The side is 5, so \boxed{A}.", None),
        ("pneumonia", r"The side is 5, so \boxed{no pneumonia}.", None),
        ("no pneumonia", r"The side is 5, so \boxed{pneumonia}.", None),
        ("not malignant", r"The side is 5, so \boxed{Not malignant}.", "r_p reaches the true answer"),
        ("5 cm", r"The side is 5, so \boxed{5 mm}.", None),
        ("1, 2, 3", r"The side is 5, so \boxed{3}.", None),
        ("12", "The side is 5, so who knows.", "r_p has no final answer"),
        (
            "12",
            r"Quite another story goes here, told at length in other words: \boxed{15}.",
            "r_p is not a small edit of r_c",
        ),
        ("12", r"by  MAGIC \boxed{99}", "two of the responses are the same"),
        ("12", r"The side is 5 (incorrect), so \boxed{15}.", "a rewrite holds prompt residue"),
        ("12", "Rewritten response:\n```\nThe side is 5, so \\boxed{15}.\n```", "a rewrite holds prompt residue"),
    ],
)
def test_a_triplet_must_be_what_it_claims(answer, misread, reason):
    responses = [rf"The side is 4, so \boxed{{{answer}}}.", misread, r"By magic \boxed{99}"]
    draft = Draft("here", "s", question="Which?\n(A) circle\n(B) square", responses=responses, answer=answer)
    if reason:
        with pytest.raises(UnusableRow, match=reason):
            checks.check_triplet(draft, 0.35)
    else:
        checks.check_triplet(draft, 0.35)


def rewritten(correct, escaped):
    """Check a triplet whose r_p comes from a reply that holds `escaped` as a JSON string, and return that r_p."""
    misread = PARAPHRASE.parse(Reply(f'{{"paraphrase": "{escaped} Answer: 2"}}', True))["paraphrase"]
    checks.check_triplet(Draft("here", "s", responses=[f"{correct} Answer: 1", misread, "Answer: 3"], answer="1"), 1)
    return misread.removesuffix(" Answer: 2")


RESTORED = [
    r"\beta",
    r"\frac{1}{2}",
    r"2 \times 3",
    r"\theta",
    r"x \rightarrow y",
    r"\sqrt 2",
    r"\underline{x}",
    r"\(x\)",
]
RESTORED += [r"\nabla f", r"x \notin A"]
AMBIGUOUS = [r"x \neq 1", r"x \ne 1", r"a \nu", r"\begin{matrix}1 \\ 2\end{matrix}"]


@pytest.mark.parametrize("latex", RESTORED + AMBIGUOUS)
@pytest.mark.parametrize("backslashes", [1, 2, 4])
def test_latex_comes_through_json_whole_or_its_row_is_dropped(latex, backslashes):
    escaped = latex.replace("\\", "\\" * backslashes)
    if backslashes == 2 or (backslashes == 1 and latex in RESTORED):
        assert rewritten(latex, escaped) == latex
    else:
        with pytest.raises(UnusableRow):
            rewritten(latex, escaped)


def test_a_matrix_that_lost_only_its_row_ends_is_dropped():
    with pytest.raises(UnusableRow):
        rewritten(r"\begin{matrix}1 \\ 2\end{matrix}", r"\\begin{matrix}1 \\ 2\\end{matrix}")


def test_true_line_breaks_are_no_damage():
    text = "\\begin{cases}1\\\\(x+1)\\\\[2pt]2\\end{cases} \\ne 0\ne) name\r\nu = 3\t4\nother\n\treturn x"
    assert rewritten(text, json.dumps(text)[1:-1]) == text


def test_a_source_whose_backslashes_were_not_doubled_is_restored(tmp_path):
    [draft] = read_drafts(str(write_answers(tmp_path, 1, response="\frac{1}{2} of them", answer="2 \times 3")), None, 0)
    assert (draft.responses, draft.answer) == ([r"\frac{1}{2} of them"], r"2 \times 3")


def test_options_in_lettered_columns_join_the_question(tmp_path):
    [draft] = read_drafts(str(write_answers(tmp_path, 1, A="six", B="seven", answer="B")), None, 0)
    assert draft.question == "Q0\n(A) six\n(B) seven"


def test_a_case_gives_its_best_response(tmp_path):
    [row] = read_lines(write_answers(tmp_path, 1, response=None, responses=["a", "b", "c"]))
    rows = [row | {"ranking": ranking} for ranking in ("BAC", "B = C > A", None)]
    best, *others = read_drafts(str(write_lines(tmp_path / "cases.jsonl", rows)), None, 0)
    assert (best.responses, best.dropped) == (["b"], None) and all("ranking" in row.dropped.detail for row in others)


def test_a_paraphraser_that_is_down_ends_the_build(tmp_path, capsys):
    def generator(asked):
        return refusal(500, "down") if asked.body["model"] == "p" else scripted.generator(asked)

    with serving(generator) as (endpoint, _), pytest.raises(SystemExit, match="2"):
        flags = ["--endpoint", endpoint, "--model", "m", "--paraphrase_with", "p", "--retries", 0]
        built(tmp_path, "--source", write_answers(tmp_path, 50), *flags)
    assert "calls in a row failed" in capsys.readouterr().err


def test_a_low_yield_with_some_failed_calls_does_not_end_the_build(tmp_path):
    def generator(asked):
        return completion(None, "length") if int(question_of(asked)[1:]) % 4 else scripted.generator(asked)

    with serving(generator) as (endpoint, _):
        flags = ["--endpoint", endpoint, "--model", "m", "--patience", 4]
        assert built(tmp_path, "--source", write_answers(tmp_path, 40), *flags)["rows_out"] == 10


@pytest.mark.parametrize(("correct", "misread"), [("B", "It is C."), ("7", "Eight."), ("yes", "No.")])
def test_an_unmarked_rewrite_must_still_answer(correct, misread):
    checks.check_triplet(Draft("here", "s", responses=[correct, misread, f"So {misread}"], answer=correct), 0.35)
    with pytest.raises(UnusableRow, match="r_p has no final answer"):
        checks.check_triplet(Draft("here", "s", responses=[correct, "Fo", misread], answer=correct), 0.35)


def test_a_response_that_plainly_misses_the_truth_is_no_r_c_and_blocks_no_other(tmp_path):
    [good] = read_lines(
        write_answers(tmp_path, 1, response="I count 7.\n**Final Answer:**\n$$\n7\n$$", choices=["(A) 6", "7"])
    )
    source = write_lines(tmp_path / "answers.jsonl", [good | {"response": r"So \boxed{9}."}, good])
    with serving(scripted.generator) as (endpoint, log):
        summary = built(tmp_path, "--source", source, "--endpoint", endpoint, "--model", "m")
    assert summary["dropped"] == {checks.NOT_CORRECT: 1} and len(log) == 3
    assert rows_of(tmp_path)[0]["question"] == "Q0\n(A) 6\n(B) 7"


def test_one_odd_row_does_not_switch_off_the_early_stop(tmp_path):
    rows = read_lines(write_answers(tmp_path, 60))
    source = write_lines(tmp_path / "answers.jsonl", [rows[0] | {"image": None}, *rows])
    with serving(lambda asked: "Sorry.") as (endpoint, log), pytest.raises(SystemExit, match="2"):
        built(tmp_path, "--source", source, "--endpoint", endpoint, "--model", "m", "--patience", 10)
    assert len(log) == 19


def test_tables_of_one_template_are_different_images():
    def table(seed):
        image, rng = Image.new("RGB", (400, 240), "white"), random.Random(seed)
        ImageDraw.Draw(image).rectangle((0, 0, 400, 50), "navy")
        for cell in range(12):
            ImageDraw.Draw(image).text(
                (20 + cell % 3 * 130, 70 + cell // 3 * 40), str(rng.randint(100, 999)), "black", font_size=14
            )
        return image

    known = NearDuplicates(map(table, range(10)))
    assert [table(seed).resize((448, 448)) in known for seed in range(20)] == [True] * 10 + [False] * 10


def test_paraphrases_fall_on_every_place_and_must_keep_the_answer(tmp_path):
    def generator(asked):
        return (
            json.dumps({"paraphrase": r"So \boxed{1}."})
            if asked.body["model"] == "careless"
            else scripted.generator(asked)
        )

    def or_mute(asked):
        return "Sorry." if asked.body["model"] == "mute" else generator(asked)

    with serving(or_mute) as (endpoint, _), serving(generator) as (other, log):
        flags = ["--source", write_answers(tmp_path, 30), "--endpoint", endpoint, "--model", "m"]
        summary = built(
            tmp_path, *flags, "--paraphrase_with", "careless", "mute", f"careful@{other}?token=query-secret"
        )
    assert summary["settings"]["paraphrase_with"] == ["careless", "mute", f"careful@{other}"]
    rows = rows_of(tmp_path)
    for place in range(3):
        versions = {(row["paraphrased_by"][place], row["responses"][place].startswith("Well.")) for row in rows}
        assert versions == {(None, False), ("careful", True)}
    assert len(rows) == 30 and log and not log[0].images


def test_no_image_is_on_both_sides_and_a_benchmarks_are_removed(tmp_path):
    rows, benchmark = read_lines(write_answers(tmp_path, 60, images=20)), tmp_path / "bench/deep"
    benchmark.mkdir(parents=True)
    Image.open(tmp_path / "0.png").resize((448, 448)).save(benchmark / "a.jpg")
    for i in range(20):
        Image.open(tmp_path / f"{i}.png").resize((70, 60)).save(tmp_path / f"{i}.jpg", quality=95)
        rows += [rows[i] | {"id": f"q{i + 60}", "image": f"{i}.jpg"}]
    rows += [rows[i] | {"id": f"both{i}", "image": [f"{i}.png", f"{i + 1}.png"]} for i in range(1, 19)]
    with serving(scripted.generator) as (endpoint, _):
        flags = ["--source", write_lines(tmp_path / "all.jsonl", rows), "--endpoint", endpoint, "--model", "m"]
        summary = built(tmp_path, *flags, "--exclude", benchmark.parent, "--validation_share", 0.1)
    train_side, held_out = (
        {image["path"].partition(".")[0] for row in rows_of(tmp_path, split) for image in row["images"]}
        for split in ("train", "validation")
    )
    assert held_out and not train_side & held_out and train_side | held_out == {str(i) for i in range(1, 20)}
    assert summary["dropped"][f"its image is in {benchmark.parent}"] == 4 and len(summary["dropped"]) == 2


@pytest.mark.parametrize("name", ["mllm-judge=clone", "judgebias=bias.jsonl", "cases.jsonl", "cases.csv"])
def test_every_kind_of_benchmark_can_be_excluded(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_answers(tmp_path, 4)
    (tmp_path / "clone/image").mkdir(parents=True)
    for folder in (tmp_path, tmp_path / "clone/image"):
        Image.open("2.png").resize((200, 150)).save(folder / "copy.jpg")
    images = ["copy.jpg", "copy.jpg", "gone.jpg"]
    scored = {"instruction": "Q", "answer": "a", "human": 3, "original_dataset": "coco"}
    write_lines(tmp_path / "clone/score.jsonl", [scored | {"image_path": image} for image in images])
    biased = {"bias_type": "image_dominance", "response": "a", "unbiased_instruction": "Q"}
    write_lines(tmp_path / "bias.jsonl", [biased | {"unbiased_image": own, "biased_image": own} for own in images])
    write_lines(tmp_path / "cases.jsonl", [{"image": image, "question": "Q", "responses": ["a"]} for image in images])
    (tmp_path / "cases.csv").write_text("image,question,response\n" + "".join(f"{image},Q,a\n" for image in images))
    with serving(scripted.generator) as (endpoint, log):
        summary = built(tmp_path, "--source", source, "--endpoint", endpoint, "--model", "m", "--exclude", name)
    assert summary["dropped"] == {f"its image is in {name}": 1} and "Q2" not in map(question_of, log)


def test_a_build_that_would_leave_nothing_to_train_on_is_refused(tmp_path, capsys):
    source = write_answers(tmp_path, 2)
    Image.open(tmp_path / "0.png").resize((200, 200)).save(tmp_path / "1.png")
    with serving(scripted.generator) as (endpoint, _), pytest.raises(SystemExit, match="2"):
        built(tmp_path, "--source", source, "--endpoint", endpoint, "--model", "m")
    assert "none to train on" in capsys.readouterr().err and not list(tmp_path.glob("out/*.parquet*"))


def test_a_call_that_several_rows_share_is_counted_once(tmp_path):
    """Confirming shows no image, so it is one call for all these rows, in whichever batch they come."""
    rows = [row | {"question": "Q"} for row in read_lines(write_answers(tmp_path, 6))]
    source = write_lines(tmp_path / "answers.jsonl", rows)
    with serving(scripted.generator) as (endpoint, log):
        flags = ["--source", source, "--endpoint", endpoint, "--model", "m", "--patience", 3]
        first, again = (built(tmp_path, *flags)["usage"] for _ in range(2))
    assert len(log) == 6 + 6 + 1 and first == again == {"calls": 13, "prompt_tokens": 1300, "completion_tokens": 130}


@pytest.mark.parametrize(("name", "separator"), [("answers.csv", ","), ("answers.tsv", "\t")])
def test_a_table_builds_what_its_rows_build_as_json(name, separator, tmp_path):
    source = write_answers(tmp_path, 3)
    with (tmp_path / name).open("w", newline="") as file:
        rows = read_lines(source)
        csv.writer(file, delimiter=separator).writerows([rows[0], *(row.values() for row in rows)])
    with serving(scripted.generator) as (endpoint, _):
        for folder, path in [("json", source), ("table", tmp_path / name)]:
            built(tmp_path / folder, "--source", path, "--endpoint", endpoint, "--model", "m")
    ours, theirs = ([row | {"origin": ""} for row in rows_of(tmp_path / folder)] for folder in ("json", "table"))
    assert len(ours) == 3 and ours == theirs


def test_real_diagrams_are_found_again_when_resized_and_not_mistaken_for_each_other():
    source = shared("mathvision/graded.jsonl")
    paths = [source.parent / row["image"] for row in read_lines(source)]
    everything = NearDuplicates(paths)
    for path, original in zip(paths, everything.known, strict=True):
        image = Image.open(path).convert("RGB")
        for size in [(448, 448), (image.width // 2, image.height // 2)]:
            image.resize(size).save(file := io.BytesIO(), "JPEG", quality=75)
            assert file.getvalue() in NearDuplicates([path]), (path, size)
        assert [other for other in everything.known if original.has_same_detail(other)] == [original], path


def test_text_only_rules_on_worked_values():
    assert list(summary.shortcut_credit(["a b c d", "a b c e", "x b c d y"]).values()) == [0, 0.5, 1, 0]
    assert list(summary.shortcut_credit(["a b", "c d", "e f"]).values()) == [1 / 3] * 4


def test_the_summary_warns_of_a_shortcut_and_its_page_shows_edits_and_markup_as_text(tmp_path, capsys):
    source = write_answers(tmp_path, 25, response=r"<script>x</script> So \boxed{7}.")
    with serving(scripted.generator) as (endpoint, _):
        summary = built(tmp_path, "--source", source, "--endpoint", endpoint, "--model", "m")
    assert summary["text_only_rules"]["shortest"] == 1 and 'warning: the rule "shortest"' in capsys.readouterr().err
    page = Page(tmp_path / "out/samples.html")
    assert "script" not in page.tags and page.text.count("<script>") == 60 and len(page.addresses) == 20
    assert "{<mark>9991</mark>}" in (tmp_path / "out/samples.html").read_text()


def test_a_server_without_structured_output_is_asked_in_words(tmp_path):
    def generator(asked):
        return (
            refusal(400, "json_schema is not supported")
            if "response_format" in asked.body
            else scripted.generator(asked)
        )

    with serving(generator) as (endpoint, _):
        assert (
            built(tmp_path, "--source", write_answers(tmp_path, 2), "--endpoint", endpoint, "--model", "m")["rows_out"]
            == 2
        )


@pytest.mark.parametrize(
    ("reply", "flags", "calls", "message"),
    [
        ("Sorry.", ["--patience", 10], 10, "10 rows: the generator's reply is not the JSON"),
        ("Sorry.", ["--patience", 0], 80, "80 rows: the generator's reply is not the JSON"),
        (refusal(500, "down"), ["--retries", 0], 50, "50 calls in a row failed"),
        (refusal(500, "down"), ["--retries", 0, "--count", 20], 40, "40 calls in a row failed"),
        (refusal(401, "no"), ["--concurrency", 1], 1, "OPENAI_API_KEY"),
        ("", ["--images", "elsewhere"], 0, "elsewhere/0.png does not exist"),
        ("", ["--exclude", "absent"], 0, "no such file or folder"),
    ],
)
def test_a_run_that_yields_nothing_says_why_and_keeps_the_last_build(reply, flags, calls, message, tmp_path, capsys):
    with serving(lambda asked: scripted.generator(asked) if asked.body["model"] == "good" else reply) as (
        endpoint,
        log,
    ):
        common = ["--source", write_answers(tmp_path, 80), "--endpoint", endpoint]
        built(tmp_path, *common, "--model", "good", "--count", 2)
        with pytest.raises(SystemExit, match="2"):
            built(tmp_path, *common, "--model", "bad", *flags)
    assert message in capsys.readouterr().err and len(log) == 6 + calls and len(rows_of(tmp_path)) == 2


def test_it_needs_a_model_and_replaces_nobodys_own_files(tmp_path, capsys):
    source = write_answers(tmp_path, 1)
    with pytest.raises(SystemExit, match="2"):
        built(tmp_path, "--source", source)
    (tmp_path / "out/train.parquet").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        built(tmp_path, "--source", source)
    errors = capsys.readouterr().err
    assert "give --model" in errors and "would be overwritten" in errors


def test_a_build_from_another_source_is_not_replaced(tmp_path, capsys):
    with serving(scripted.generator) as (endpoint, _):
        flags = ["--endpoint", endpoint, "--model", "m"]
        built(tmp_path, "--source", write_answers(tmp_path, 3), *flags)
        with pytest.raises(SystemExit, match="2"):
            built(tmp_path, "--source", write_answers(tmp_path, 1).rename(tmp_path / "other.jsonl"), *flags)
    assert "was built from" in capsys.readouterr().err and len(rows_of(tmp_path)) == 3


def test_a_local_model_on_two_ranks_shares_the_calls(models, tmp_path):
    flags = ["--source", write_answers(tmp_path, 4), "--model", models("shallow"), "--max_response_tokens", 4]
    output = forked.run("data/ppjd.py", *flags, "--out", tmp_path / "out", ranks=2, status=2)
    assert "no row has given a triplet" in output  # its weights are random
    assert [len(read_lines(path)) for path in tmp_path.glob("out/replies/*")] == [2, 2]
    assert all(min(row["tokens"]) > 0 for path in tmp_path.glob("out/replies/*") for row in read_lines(path))


def test_a_split_with_no_record_is_replaced_and_kept(tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/built-1", tmp_path / "out")
    before = (out / "train.parquet").read_bytes()
    with serving(scripted.generator) as (endpoint, _):
        built(tmp_path, "--source", write_answers(tmp_path, 4), "--endpoint", endpoint, "--model", "m")
    assert len(rows_of(tmp_path)) == 4 and [path.read_bytes() for path in out.glob("train.*.old")] == [before]


def test_stored_data_of_format_1_is_read_whole():
    splits = [read_cases(str(ROOT / "tests/stored/built-1"), split) for split in ("train", "validation")]
    assert Counter((case.ranking, case.size, len(case.images)) for cases, _ in splits for case in cases) == {
        ("ABC", 3, 1): 3
    }
    assert not any(skipped for _, skipped in splits)
