"""data/mathvision.py, on the real graded responses."""

from support import launch, read_lines, shared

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
