"""The demo's data must leave GRPO, and the image, as the only way to tell r_c from r_p."""

from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image
from support import ROOT, launch, read_lines

import train
from pj.config_files import from_command_line
from pj.data.rows import read_cases
from pj.demo import tiny_model
from pj.demo.shapes import COLOURS, CORNERS, COUNTS, FILES, Variant, write_shapes
from pj.reward import parse_scores
from tools.ablation import pair_of


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    launch("data/shapes.py", "--out", folder)
    return folder


def test_only_r_c_matches_the_picture_and_no_colour_gives_it_away(shapes):
    rows = read_lines(shapes / "train.jsonl")
    for row in rows:
        areas = sorted(Image.open(shapes / row["images"][0]).getcolors(), reverse=True)
        largest = next(name for _, rgb in areas for name in COLOURS if COLOURS[name] == rgb)
        assert [largest in response for response in row["responses"]] == [True, False, False]
    correct, perturbed = (Counter(row["responses"][i] for row in rows) for i in (0, 1))
    assert correct.keys() == perturbed.keys()
    assert all(0.4 < correct[text] / (correct[text] + perturbed[text]) < 0.6 for text in correct)


def read_off(path, question):
    """The answer by the pixels alone: the large shape is the corner with the most of them."""
    image, found = Image.open(path), {}
    for corner, (left, top) in CORNERS.items():
        areas = image.crop((left, top, left + 32, top + 32)).getcolors()
        area, name = max([(area, name) for area, rgb in areas for name in COLOURS if COLOURS[name] == rgb] or [(0, "")])
        if area > 20:  # not just the edge of a neighbour's
            found[corner] = area, name
    large = max(found, key=found.get)
    return {"What": found[large][1], "Where": large, "How": COUNTS[len(found) - 1]}[question.split()[0]]


@pytest.mark.parametrize("hard", [False, True])
def test_twins_differ_only_in_picture_and_truth_so_no_text_rule_beats_chance(hard, tmp_path, monkeypatch):
    for name, (make_rows, _) in FILES.items():
        monkeypatch.setitem(FILES, name, (make_rows, 200))
    write_shapes(tmp_path, 0, Variant(hard=hard, shortcut=True, twins=True))
    for split in ("train", "validation"):
        rows = read_lines(tmp_path / f"{split}.jsonl")
        for one, twin in zip(rows[::2], rows[1::2], strict=True):
            assert (one["question"], one["responses"]) == (twin["question"], twin["responses"])
            assert (one["ranking"], twin["ranking"]) == ("ABC", "BAC") and "Surely" in one["responses"][0]
        for row in rows:
            path = tmp_path / row["images"][0]
            largest = next(
                n for _, rgb in sorted(Image.open(path).getcolors())[::-1] for n in COLOURS if COLOURS[n] == rgb
            )
            seen = read_off(path, row["question"]) if hard else largest
            assert seen == row["answer"] and [f"looks {seen}," in text for text in row["responses"]].count(True) == 1
            assert f"looks {seen}," in row["responses"]["ABC".index(row["ranking"][0])]
        assert len({row["question"] for row in rows}) == (3 if hard else 1)
    pictures = [path.read_bytes() for path in (tmp_path / "images").iterdir()]
    assert len(set(pictures)) == len(pictures)


def test_the_ablations_pairs_follow_the_ranking():
    twin = {"responses": ["r_p", "r_c", "r_pr"], "ranking": "BAC"}
    assert [pair_of(twin, place)["responses"] for place in (1, 2)] == [["r_c", "r_p"], ["r_c", "r_pr"]]


def test_validation_scenes_are_unseen(shapes):
    pictures = [path.read_bytes() for path in (shapes / "images").iterdir()]
    rows = [row for path in shapes.glob("*.jsonl") for row in read_lines(path)]
    assert len(set(pictures)) == len({row["images"][0] for row in rows}) == len(rows)


def test_the_sft_rows_order_r_c_and_r_p_by_chance(shapes):
    wins = []
    for row in read_lines(shapes / "judging.jsonl"):
        if "responses" in row:
            scores = parse_scores(row["completion"], 3)
            seen = row["completion"].split()[2].rstrip(".")
            wins.append(seen in row["responses"][scores.index(max(scores))])
    assert sum(wins) / len(wins) == pytest.approx(0.5, abs=0.03)


def test_the_tiny_config_makes_its_data_and_model_once(tmp_path, monkeypatch, capsys):
    """Cut short, so it shows that the parts fit. `make demo` shows that it learns."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tiny_model, "SEEING_STEPS", 2)
    monkeypatch.setattr(tiny_model, "JUDGING_STEPS", 2)
    for name, (make_row, _) in FILES.items():
        monkeypatch.setitem(FILES, name, (make_row, 16))
    for out_dir in ("one", "two"):
        train.train(from_command_line([str(ROOT / "configs/tiny.py"), "--max_steps=1", f"--out_dir={out_dir}"])[0])
    assert capsys.readouterr().out.count("training a starting model") == 1
    assert read_lines("one/rollouts.jsonl") == read_lines("two/rollouts.jsonl") != []
    assert [path.name for path in (tmp_path / "runs").iterdir() if path.is_dir()] == ["tiny-start"]


@pytest.mark.parametrize("name", ["tiny_pairwise", "tiny_rating"])
def test_the_configs_for_other_formats_find_their_data_and_train(name, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file, (make_row, _) in FILES.items():
        monkeypatch.setitem(FILES, file, (make_row, 16))
    flags = [f"--model={models('shallow')}", "--sft_steps=1", "--max_steps=1", "--max_response_tokens=2"]
    train.train(from_command_line([name, *flags])[0])
    assert len(read_cases("data/shapes", "train")[0]) == 16 and not list(tmp_path.glob("runs/*/skipped.jsonl"))


def test_prepare_makes_nothing_for_a_run_on_other_data_and_another_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, _ = from_command_line([str(ROOT / "configs/tiny.py")])
    config.prepare(replace(config, model="someone/judge", train_data="mine.jsonl", val_data=None))
    assert not list(tmp_path.iterdir())
