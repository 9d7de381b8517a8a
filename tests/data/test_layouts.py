"""Other people's data: its layouts, its conversations, its own column names, and where it is kept."""

import re
import shlex

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scripted
import stand_in_hub
from huggingface_hub import constants
from layouts import LAYOUTS, message, pairs, rated, write_layout, write_rows
from scripted import serving
from support import checksum, evaluated, launch, noise, read_lines, shared, small_config, write_lines

import train
from pj.case import SYSTEM_MESSAGES, chat_messages
from pj.config_files import from_command_line
from pj.data.rows import RowReader, read_cases
from pj.images import load_image
from pj.runtime.errors import UnusableRow, UserError


def one_case(tmp_path, row, columns=None):
    [case], _ = read_cases(str(write_lines(tmp_path / "row.jsonl", [row])), "train", columns=columns)
    return case


def shown(case):
    return chat_messages(case, SYSTEM_MESSAGES)[-1]["content"][-1]["text"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_judge_that_knows_the_answers_scores_1_and_one_that_likes_the_first_a_half(name, tmp_path):
    with serving(scripted.by_name) as (endpoint, log):
        flags = ["--endpoint", endpoint, "--data", write_layout(tmp_path, name), "--bench", "preference", "perception"]
        results = evaluated(tmp_path, "--ckpt", "first", "perfect", *flags)
    assert (results["cases"], results["skipped"]) == (6, [])
    for judge, expected in [("first", 0.5), ("perfect", 1)]:
        metrics = results["judges"][judge]["metrics"]
        assert metrics["preference/accuracy"] == metrics["perception/accuracy"] == expected
    assert all(len(asked.images) == 1 and re.fullmatch(r"Patch \d\? Hint: \w", asked.question) for asked in log)


def test_the_sample_file_of_each_layout_gives_the_same_pairs():
    found = {}
    for path in sorted(shared("layouts").glob("*.*")):
        cases, skipped = read_cases(str(path), "judging")
        assert not skipped
        best_first = [case.best(2).select([ord(letter) - 65 for letter in case.ranking]) for case in cases]
        found[path.name] = [(c.question, c.responses, load_image(*c.images).size) for c in best_first]
    assert len(found) == 9 and all(own == found["mm-rlhf.jsonl"] for own in found.values())


def test_earlier_turns_a_rubric_and_a_reference_are_shown_and_nothing_else_changes(tmp_path):
    turns = [message("system", "Be brief."), message("user", None, "A cat?"), message("assistant", "Yes.")]
    row = {"prompt": [*turns, message("user", "And ", None, "here?")], "chosen": "No.", "rejected": "Yes."}
    case = one_case(tmp_path, row | {"images": ["a.png", "b.png"], "rubric": ["True?", "Short?"], "reference": 0})
    assert shown(case) == (
        "\n\n[Earlier Conversation]\nSystem: Be brief.\n\nUser: (image 1) A cat?\n\nAssistant: Yes.\n\n"
        "[Question]\nAnd (image 2) here?\n\n[Rubric]\nTrue?\nShort?\n\n[Reference Answer]\n0\n\n"
        "[Assistant 1's Answer]\nNo.\n\n[Assistant 2's Answer]\nYes."
    )
    assert "Reference" not in shown(case.select([]))  # the direct question
    bare = one_case(
        tmp_path, {"question": "<image> Q", "images": [], "responses": ["a"], "rubric": None, "reference": ""}
    )
    assert shown(bare) == "[Question]\n<image> Q\n\n[Assistant's Answer]\na"


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Then", "input": "what?", "history": [["Hi", "Hello"]], "chosen": "a", "rejected": "b"},
        {"query": "Then\nwhat?", "history": [["Hi", "Hello"]], "response": "a", "rejected_response": ["b"]},
        {"question": "Then\nwhat?", "history": [["Hi", "Hello"]], "responses": ["a", "b"], "ranking": "A"},
        {
            "prompt": "Then\nwhat?",
            **{
                key: [
                    message(*turn)
                    for turn in [("user", "Hi"), ("gpt", "Hello"), ("user", "Then\nwhat?"), ("gpt", text)]
                ]
                for key, text in [("chosen", "a"), ("rejected", "b")]
            },
        },
    ],
)
def test_other_ways_to_write_a_conversation(row, tmp_path):
    case = one_case(tmp_path, row)
    assert (case.history, case.question) == ((("user", "Hi"), ("assistant", "Hello")), "Then\nwhat?")
    assert (case.responses, case.ranking) == (("a", "b"), "AB")


def test_pictures_inside_messages_and_verl_rows_with_parts(tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Q"}]
    case = one_case(tmp_path, {"messages": [{"role": "user", "content": parts}], "chosen": "a", "rejected": "b"})
    assert (case.images, case.question) == ((tmp_path / "a.png",), "Q")
    case = one_case(tmp_path, {"prompt": [message("user", None, "Q")], "images": ["a.png"], "reward_model": {}})
    assert case.finished == (("user", "<image>Q"),)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Q", "video": "a.mp4"}, "`video` seems to hold"),
        ({"prompt": [{"role": "user", "content": [{"type": "video"}]}]}, "a video part"),
        ({"prompt": "<video>Q"}, "<video>"),
        ({"prompt": "<image>Q"}, "marks a picture"),
        ({"prompt": [message("user", None, None, "Q")], "images": ["a.png"]}, "marks a picture"),
        ({"prompt": "Q", "rejected": None}, "no `rejected`"),
        ({"prompt": "Q", "images": ["a.png"], "rejected_images": ["b.png"]}, "`rejected_images`"),
        ({key: [message("user", key), message("assistant", "a")] for key in ("chosen", "rejected")}, "differ before"),
    ],
)
def test_a_pair_that_cannot_be_judged_whole_is_skipped_by_name(row, reason, tmp_path):
    with pytest.raises(UserError, match=reason):
        one_case(tmp_path, {"chosen": "a", "rejected": "b"} | row)


def test_ratings_that_tie_are_kept_for_evaluation_and_untied_for_training(tmp_path):
    completions = [rated("a", "3"), rated("b", "5", "N/A"), rated("c", "2", "4"), rated("d", "1")]
    as_lists = {key: [completion[key] for completion in completions] for key in completions[0]}
    case = one_case(tmp_path, {"prompt": "Q", "completions": completions})
    assert case == one_case(tmp_path, {"prompt": "Q", "completions": as_lists})
    assert (case.ranking, case.places, case.select([3, 1, 2]).places) == ("", (1, 0, 1, 2), (2, 0, 1))
    assert (case.without_ties().responses, case.without_ties().ranking) == (("a", "b", "d"), "BAC")


@pytest.mark.parametrize("name", ["table.csv", "table.jsonl"])
@pytest.mark.parametrize(
    ("names", "label", "columns"),
    [
        (
            ["Pic File", "User Ask", "model_a_reply", "model_b_reply", "Winner"],
            "model_a",
            "'images=Pic File' 'question=User Ask' responses=model_a_reply,model_b_reply ranking=Winner",
        ),
        (["file", "task", "good", "bad", "note"], "fine", "images=file question=task chosen=good rejected=bad"),
    ],
)
def test_a_refusal_lists_the_columns_and_naming_them_works(name, names, label, columns, tmp_path):
    rows = [
        dict(zip(names, [path, q, right, wrong, label], strict=True)) for _, q, right, wrong, path, _ in pairs(tmp_path)
    ]
    with pytest.raises(UserError, match=f"Its columns are {', '.join(names)}. Name them as in --columns"):
        read_cases(str(path := write_rows(tmp_path / name, rows)), "train")
    flags = ["--columns", *shlex.split(columns)]
    with serving(scripted.perfect) as (endpoint, _):
        results = evaluated(
            tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--bench", "preference", "--data", path, *flags
        )
    assert (results["cases"], results["metrics"]["preference/accuracy"]) == (6, 1)
    assert len(read_cases(str(path), "train", columns=from_command_line(["tiny", *flags])[0].columns)[0]) == 6


def test_mistaken_columns_stop_the_reading(tmp_path):
    row = {"q": "Q", "a": "x", "b": "y", "pick": "b", "answer": "kept"}
    case = one_case(tmp_path, row, {"question": "q", "responses": ["b", "a"], "ranking": "pick"})
    assert (case.responses, case.ranking, case.answer) == (("y", "x"), "AB", "kept")  # `pick` names a column
    for columns, problem in [
        ("query=q", "a field among question"),
        ("question=a,b", "takes one column"),
        ("question=q responses=a,b ranking=pcik", "has no column pcik"),
    ]:
        with pytest.raises(UserError, match=problem):
            one_case(tmp_path, row, columns)


def test_a_few_steps_train_from_chosen_and_rejected(models, tmp_path):
    data = write_layout(tmp_path, "rlaif-v.parquet")
    train.train(small_config(models("shallow"), data, tmp_path / "run", prompts_per_step=6, epochs=3))
    lines = read_lines(tmp_path / "run/rollouts.jsonl")
    assert {line["id"] for line in lines} == {f"r{i}" for i in range(6)}
    assert {line["target"] for line in lines} == {"AB", "BA"}
    assert all(line["reward"] == checksum(line["text"], "") for line in lines)


def questions(source, purpose="judging"):
    return [case.question for case in read_cases(str(source), purpose)[0]]


def write_configs(folder, default=""):
    card = "".join(
        f"- config_name: {config}\n{'  default: true' * (config == default)}\n  data_files:\n"
        + "".join(f"  - split: {split}\n    path: {config}/{split}-*\n" for split in splits)
        for config, splits in [("en", ["train", "test"]), ("de", ["hard"])]
    )
    for name in ("en/train", "en/test", "de/hard"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / f"{name}-00000.parquet", [{"question": name, "chosen": "a", "rejected": "b"}])
    (folder / "README.md").write_text(f"---\nconfigs:\n{card}---\n")
    return folder


def test_configs_and_splits_are_named_or_the_default_or_else_listed(tmp_path):
    write_configs(tmp_path)
    assert questions(f"{tmp_path}:en") + questions(f"{tmp_path}:en:train") == ["en/test", "en/train"]
    assert questions(f"{tmp_path}:de") == ["de/hard"]
    for source, purpose, problem in [
        (tmp_path, "train", "has the configs en, de. Name one"),
        (f"{tmp_path}:de", "validation", "no split 'validation'. Its splits are hard"),
        (f"{tmp_path}:en:dev", "train", "no split 'dev'"),
    ]:
        with pytest.raises(UserError, match=problem):
            questions(source, purpose)
    assert questions(write_configs(tmp_path, default="en"), "train") == ["en/train"]

    (tmp_path / "README.md").unlink()
    (tmp_path / "de/hard-00000.parquet").rename(tmp_path / "de/test-00000.parquet")
    assert questions(f"{tmp_path}:de") == ["de/hard"]
    with pytest.raises(UserError, match=r"found de/test.*, en/test"):
        questions(tmp_path)


def test_a_set_whose_parquet_rows_name_pictures_is_fetched_with_them(tmp_path):
    (tmp_path / "set/images").mkdir(parents=True)
    (tmp_path / "set/data").mkdir()
    noise(8, 8).save(tmp_path / "set/images/1.png")
    rows = [{"question": "Q", "responses": ["a"], "image": "1.png"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "set/data/test-00000-of-00001.parquet")
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: test, path: data/test-*}\n---\n"
    (tmp_path / "set/README.md").write_text(card)
    code = "from pj.data.rows import read_cases; print(read_cases('some/set', 'test')[0][0].images[0].exists())"
    with stand_in_hub.serving({"some/set": tmp_path / "set"}) as (hub, _):
        assert launch("-c", code, env=hub | {"HF_HUB_CACHE": str(tmp_path)}).stdout == "True\n"


def test_only_the_split_in_use_is_fetched_and_then_no_network_is_needed(tmp_path, monkeypatch):
    code = "from pj.data.rows import read_cases; print(read_cases('some/set:en', 'judging')[0][0].question)"
    with stand_in_hub.serving({"some/set": write_configs(tmp_path / "set")}) as (hub, sent):
        assert launch("-c", code, env=hub | {"HF_HUB_CACHE": str(tmp_path)}).stdout == "en/test\n"
    assert sent == ["some/set/README.md", "some/set/en/test-00000.parquet"]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert questions("some/set:en") == ["en/test"]


def test_folders_that_datasets_saved_or_that_hold_images_with_metadata(tmp_path, monkeypatch):
    rows = [
        {"prompt": q, "chosen": a, "rejected": b, "image": str(tmp_path / path)}
        for _, q, a, b, path, _ in pairs(tmp_path)
    ]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    table.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=table.select([0]), test=table.select([5, 4])).save_to_disk(tmp_path / "two")
    assert questions(tmp_path / "one") == [row["prompt"] for row in rows]
    assert questions(tmp_path / "two") + questions(tmp_path / "two", "train") == [rows[i]["prompt"] for i in (5, 4, 0)]

    (folder := tmp_path / "set/pictures").mkdir(parents=True)
    write_lines(
        folder / "metadata.jsonl", [{"prompt": q, "response": a, "file_name": p} for _, q, a, _, p, _ in pairs(folder)]
    )
    (folder.parent / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: pictures/*\n---\n")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for source in (tmp_path / "one", folder.parent):
        assert load_image(*read_cases(str(source), "judging")[0][5].images).getpixel((0, 0)) == (0, 0, 205)


@pytest.mark.parametrize(
    "cells",
    [
        {"output_image": "a.png"},
        {"image_link": "https://example.com/7"},
        {"media": ["a.mp4"]},
        {"image": "a.png", "image_b": "b.png"},
        {"image": "a.png", "edited_image": "b.png"},
    ],
)
def test_a_picture_or_a_video_in_any_other_column_is_named(cells):
    with pytest.raises(UnusableRow, match=f"`{list(cells)[-1]}`"):
        RowReader().case({"question": "Q", "responses": ["a"]} | cells)


def test_an_empty_cell_never_stands_for_another_column(tmp_path):
    lines = ["Results, by question", "question,new,old,ranking,human", 'Q,"[1, 2]",b,A,', "Q,a,,A,A"]
    (path := tmp_path / "a.csv").write_text("\n".join(lines))
    [case], [skipped] = read_cases(str(path), "judging", columns="responses=new,old ranking=human")
    assert not case.places and "response 2 is missing" in skipped.reason
    assert read_cases(str(path), "judging", columns="responses=new ranking=human")[0][0].responses == ("[1, 2]",)


@pytest.mark.parametrize("other", ["test_10k.jsonl", "old/test.jsonl"])
def test_files_that_are_no_shards_of_a_split_are_not_merged_in_silence(other, tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("test.jsonl", other):
        write_lines(tmp_path / name, [{"question": "Q", "responses": ["a"]}])
    with pytest.raises(UserError, match=other):
        read_cases(str(tmp_path), "judging")


@pytest.mark.parametrize(("cell", "rating"), [("2,5", 2.5), ("2.5", 2.5), (4, 4), ("1,234", None), ("n/a", None)])
def test_a_rating_may_have_a_decimal_comma(cell, rating):
    assert RowReader().case({"question": "Q", "responses": ["a"], "rating": cell}).rating == rating
