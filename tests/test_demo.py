"""The demo's data must leave GRPO, and the image, as the only way to tell r_c from r_p."""

from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image
from support import ROOT, launch, read_lines

import train
from pj.config import from_command_line
from pj.demo import tiny_model
from pj.demo.scenes import COLOURS
from pj.demo.shapes import FILES
from pj.reward import parse_scores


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


def test_validation_scenes_are_unseen(shapes):
    pictures = [path.read_bytes() for path in (shapes / "images").iterdir()]
    rows = [row for path in shapes.glob("*.jsonl") for row in read_lines(path)]
    assert len(set(pictures)) == len({row["images"][0] for row in rows}) == len(rows)


def test_the_lessons_order_r_c_and_r_p_by_chance(shapes):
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
    assert capsys.readouterr().out.count("teaching a starting model") == 1
    assert read_lines("one/rollouts.jsonl") == read_lines("two/rollouts.jsonl") != []
    assert [path.name for path in (tmp_path / "runs").iterdir() if path.is_dir()] == ["tiny-start"]


def test_prepare_makes_nothing_for_a_run_on_other_data_and_another_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, _ = from_command_line([str(ROOT / "configs/tiny.py")])
    tiny_model.prepare(replace(config, model="someone/judge", train_data="mine.jsonl", val_data=None))
    assert not list(tmp_path.iterdir())
