import io
import json
import re
from base64 import b64encode

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from support import held_out, noise, shared, small_config, write_lines

from pj.case import Case
from pj.data.rows import read_cases
from pj.images import encoded, file_content
from pj.models.prompt import PromptEncoder
from pj.rollout import cases_at
from pj.runtime.errors import UserError
from pj.training.dataset import load_dataset

ROW = {"question": "Wie viele?\u2028", "responses": ["三", "four", "five"], "ranking": "BAC"}


def png():
    noise(64, 64).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def verl_row(truth="BAC", **changes):
    prompt = [{"role": "system", "content": "Their wording."}, {"role": "user", "content": "<image>\n[Question]\nQ"}]
    return {
        "prompt": prompt,
        "images": [{"bytes": png(), "path": None}],
        "reward_model": {"ground_truth": truth},
    } | changes


def cases_for(data, step):
    size = data.config.prompts_per_step
    return cases_at(data.train, range((step - 1) * size, step * size), data.config)


def dataset(models, path, **changes):
    config = small_config(models("shallow"), path, "unused", **{"reward": "ranking", "prompts_per_step": 2, **changes})
    encoder = PromptEncoder(models("shallow"), {}, config.max_pixels)
    return load_dataset(config, encoder, encoder.verdict_format), encoder


def test_every_container_gives_the_same_case(tmp_path):
    text = json.dumps(ROW, ensure_ascii=False)
    (tmp_path / "a.jsonl").write_text(f"\r\n{text}\r\n\r\n", "utf-8-sig")
    (tmp_path / "b.jsonl").write_text(text, "utf-16")
    (tmp_path / "c.json").write_text(f" [{text}]")
    pq.write_table(pa.Table.from_pylist([ROW]), tmp_path / "d.parquet")
    for path in tmp_path.iterdir():
        [case], skipped = read_cases(str(path), "train")
        assert (case.id, case.question, case.responses) == (0, ROW["question"], ("三", "four", "five"))
        assert (case.ranking, skipped) == ("BAC", [])


def test_images_are_paths_beside_the_file_or_bytes(tmp_path):
    rows = [ROW | {"image": "a.png"}, ROW | {"images": [{"path": "b.png"}, {"image": "file:///c.png"}]}, ROW]
    cases, _ = read_cases(str(write_lines(tmp_path / "cases.jsonl", rows)), "train")
    assert [[str(i) for i in case.images] for case in cases] == [
        [f"{tmp_path}/a.png"],
        [f"{tmp_path}/b.png", "/c.png"],
        [],
    ]
    pq.write_table(pa.Table.from_pylist([ROW | {"images": [png()]}]), tmp_path / "cases.parquet")
    assert file_content(*read_cases(str(tmp_path / "cases.parquet"), "train")[0][0].images) == png()


def test_an_image_embedded_in_json(tmp_path):
    path = write_lines(
        tmp_path / "cases.jsonl", [ROW | {"image": f"data:image/png;base64,{b64encode(png()).decode()}"}]
    )
    assert file_content(*read_cases(str(path), "train")[0][0].images) == png()


@pytest.mark.parametrize(
    ("responses", "truth", "ranking"),
    [(3, "BAC", "BAC"), (3, "BA", ""), (3, "C", ""), (2, "B", "BA"), (2, "C", "C")],
)
def test_a_verl_ground_truth_must_fit_the_prompts_responses(responses, truth, ranking, tmp_path):
    text = "\n".join(f"[Assistant {i + 1}'s Answer]\nYes" for i in range(responses))
    row = verl_row(truth, prompt=[{"role": "user", "content": text}], images=[])
    [case], _ = read_cases(str(write_lines(tmp_path / "rows.jsonl", [row])), "train")
    assert (case.size, case.ranking, case.ground_truth) == (responses, ranking, truth)


def test_the_released_pipelines_rows(tmp_path):
    row = {"question": "Q", "image_path": "a.png", "answer": 4, "chosen": "c"}
    row |= {"rejected_perception_1": "p", "rejected_perception_2": "pr"}
    [case], _ = read_cases(str(write_lines(tmp_path / "ppjd.jsonl", [{"__normalized__": row}])), "train")
    assert (case.responses, case.ranking, case.answer, case.images) == (
        ("c", "p", "pr"),
        "ABC",
        "4",
        (tmp_path / "a.png",),
    )


def test_unusable_rows_are_listed_with_their_reasons(tmp_path, models):
    (tmp_path / "cut.png").write_bytes(png()[:200])
    (tmp_path / "text.png").write_text("hello")
    noise(1000, 2).save(tmp_path / "thin.png")
    noise(1024, 1024).save(tmp_path / "large.png")
    bad = {
        "`question` is missing": {"question": None},
        "must be a list of 1 to 10": {"responses": "one"},
        "response 2 must be text": {"responses": ["a", {"text": "b"}, "c"]},
        "each of ABC once": {"ranking": "ABB"},
        "no `ranking`": {"ranking": None},
        "two responses or more": {"responses": ["a"], "ranking": "A"},
        "reward = 'pair'": {"responses": ["a", "b"], "ranking": "C"},
        "response 1 is missing": {"responses": [float("nan"), "b", "c"]},
        "too long to be a path": {"image": "iVBOR" * 1000},
        "surrogate": {"question": "\ud83d"},
        "never fetched": {"image": "http://127.0.0.1/a.png"},
        "does not exist": {"image": "gone.png"},
        "truncated": {"image": "cut.png"},
        "known image format": {"image": "text.png"},
        "1000x2 image": {"image": "thin.png"},
        "1024 of them for images": {"image": "large.png"},
    }
    path = write_lines(tmp_path / "cases.jsonl", [*(ROW | change for change in bad.values()), ROW, ROW, 7])
    path.write_text(path.read_text() + '{"question": "cut of')
    data, _ = dataset(models, path, max_prompt_tokens=500, max_skipped=1)
    assert [case.id for case in data.train] == [len(bad), len(bad) + 1]
    reasons = {int(row.where.rpartition("line ")[2]): row.reason for row in data.skipped}
    expected = dict(enumerate(bad, 1)) | {len(bad) + 3: "expected an object", len(bad) + 4: "not valid JSON"}
    assert reasons.keys() == expected.keys()
    assert all(expected[line] in reason for line, reason in reasons.items()), reasons


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.jsonl", None, "no such file"),
        ("empty.jsonl", b"", "none of its 0 rows"),
        ("other.jsonl", b'{"text": "hi"}', "line 1: `question` is missing"),
        ("cut.json", b"[{", "can't be read"),
        ("latin.jsonl", b'{"question": "\xe9"}', "UTF-8"),
        ("cut.parquet", b"PAR1", "can't be read"),
        ("cases.docx", b"PK", "file ending in"),
        ("cases.xlsx", b"PK", "not a workbook"),
    ],
)
def test_an_unusable_file_is_an_error(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"(?s){name}.*{re.escape(message)}"):
        read_cases(str(tmp_path / name), "train")


def test_verl_data_from_the_hub_is_used_verbatim(tmp_path, models, monkeypatch):
    repository = tmp_path / "datasets--someone--triplets"  # the hub client's own cache layout
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist([verl_row("BAC"), verl_row("CBA")]), snapshot / "train.parquet")
    pq.write_table(
        pa.Table.from_pylist([verl_row("ACB") | {"images": [{"bytes": encoded(noise(64, 64, seed=5), "PNG")}]}]),
        snapshot / "validation.parquet",
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    data, encoder = dataset(models, "someone/triplets", val_data="someone/triplets")
    assert sorted(case.ranking for case in cases_for(data, 1)) == ["BAC", "CBA"]
    assert [case.ranking for case in data.validation] == ["ACB"]
    assert encoder.tokenizer.decode(encoder.prompt(data.train[0]).unexpanded) == (
        "<|im_start|>system\nTheir wording.<|im_end|><|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>"
        "\n[Question]\nQ<|im_end|><|im_start|>assistant\n<think>\n"
    )
    encoder.adopt_system_messages(data.train)
    assert encoder.system_messages["rank"] == "Their wording."
    mine = PromptEncoder(models("shallow"), {"rank": "Mine."})
    mine.adopt_system_messages(data.train)
    assert mine.system_messages["rank"] == "Mine."
    assert mine.tokenizer.decode(mine.prompt(data.train[0]).tokens).startswith("<|im_start|>system\nMine.<|im_end|>")
    with pytest.raises(UserError, match="someone/absent: no such file or folder, and the hub"):
        read_cases("someone/absent", "train")


def test_real_verl_rows_that_are_no_rankings(models):
    path = shared("verl/not_a_judge_task.parquet")
    with pytest.raises(UserError, match=r"(?s)none of its 10 rows.*is not a ranking"):
        dataset(models, path)
    data, _ = dataset(models, path, reward=lambda completion, target: 0, max_pixels=4096)
    assert len(data.train) == 10


def test_a_folder_never_validates_on_its_training_file(tmp_path):
    for name in ("train_val", "train_old", "cases"):
        write_lines(tmp_path / f"{name}.jsonl", [ROW])
    (tmp_path / "data").mkdir()
    write_lines(tmp_path / "data/train-00000-of-00001.jsonl", [ROW, ROW])
    assert len(read_cases(str(tmp_path), "train")[0]) == 2
    with pytest.raises(UserError, match="has no split 'validation'"):
        read_cases(str(tmp_path), "validation")
    assert len(read_cases(str(tmp_path), "judging")[0]) == 2


def best_to_worst(case):
    return [case.responses["ABC".index(letter)] for letter in case.ranking]


def test_shuffling_keeps_the_ranking_true():
    case = Case(responses=("middle", "best", "worst"), places=(1, 0, 2))
    shuffles = [case.shuffled(seed) for seed in range(60)]
    assert len({shuffle.responses for shuffle in shuffles}) == 6
    assert all(best_to_worst(shuffle) == ["best", "middle", "worst"] for shuffle in shuffles)


def test_each_epoch_has_every_row_once_in_a_new_order(models, cases_file):
    data, _ = dataset(models, cases_file, epochs=2)
    first, second = ([case for step in steps for case in cases_for(data, step)] for steps in (range(1, 5), range(5, 9)))
    assert data.steps == 8
    assert sorted(case.id for case in first) == sorted(case.id for case in second) == [f"q{i}" for i in range(8)]
    assert [case.id for case in first] != [case.id for case in second]
    assert {case.id: case.ranking for case in first} != {case.id: case.ranking for case in second}
    assert dataset(models, cases_file, prompts_per_step=6)[0].steps == 1
    with pytest.raises(UserError, match="8 usable rows can't fill a step of 10"):
        dataset(models, cases_file, prompts_per_step=10)


def test_the_pair_reward_draws_pairs_from_triplets(tmp_path, models):
    path = write_lines(tmp_path / "cases.jsonl", [ROW | {"responses": ["2", "1", "3"]}] * 2)
    data, _ = dataset(models, path, reward="pair", val_data=held_out(path))
    drawn = {tuple(best_to_worst(case)) for step in range(1, 30) for case in cases_for(data, step)}
    assert drawn == {("1", "2"), ("1", "3"), ("2", "3")}
    assert all(best_to_worst(case) == ["1", "2"] for case in data.validation)
