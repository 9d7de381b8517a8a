"""data/mathvision.py."""

import pytest
from support import launch, read_lines, shared, write_lines

from pj.data.rows import read_cases


def test_mathvision_pairs_put_the_right_response_first(tmp_path):
    source = shared("mathvision/graded.jsonl")
    launch("data/mathvision.py", "--source", source, "--out", tmp_path)
    grades = {(row["id"], r["text"]): r["correct"] for row in read_lines(source) for r in row["responses"]}
    (train_cases, _), (validation, _) = (read_cases(str(tmp_path), split) for split in ("train", "validation"))
    assert len(train_cases) + len(validation) == 320
    assert not {case.images for case in train_cases} & {case.images for case in validation}
    for case in train_cases + validation:
        assert [grades[case.id.partition("-")[0], response] for response in case.responses] == [True, False]
        assert case.ranking == "AB" and case.images[0].exists()


@pytest.mark.parametrize("grades", [[], [[True, True], [False]]], ids=["no row", "no row with both grades"])
def test_a_source_with_no_pair_is_refused_and_the_last_build_stays(tmp_path, grades):
    row = {"id": 1, "image": "1.png", "question": "How many?", "options": [], "answer": "2"}
    rows = [row | {"responses": [{"text": "2", "correct": grade} for grade in own]} for own in grades]
    write_lines(tmp_path / "graded.jsonl", rows)
    (tmp_path / "train.jsonl").write_text("earlier")
    result = launch("data/mathvision.py", "--source", tmp_path / "graded.jsonl", "--out", tmp_path, check=False)
    assert result.returncode == 2 and "gives no pair" in result.stderr
    assert (tmp_path / "train.jsonl").read_text() == "earlier"
