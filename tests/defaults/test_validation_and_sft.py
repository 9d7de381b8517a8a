"""Validation is clean and says what it is, and training teaches what the user meant."""

import json
import shutil

import pytest
import scripted
from scripted import serving
from support import Page, checksum, evaluated, read_lines, small_config, stored_tensors, write_lines

import train
from pj import UserError
from pj.case import chat_messages
from pj.config_files import from_command_line
from pj.data.verdict_format import ANSWER_TAGS
from pj.models.prompt import PromptEncoder
from pj.ranking import places_of
from pj.runtime.errors import HubUnreachable
from pj.training.dataset import load_dataset
from pj.training.inputs import load_inputs
from pj.training.sft import sft_cases
from pj.training.targets import with_target


def write_rows(path, numbers, **changes):
    rows = [{"question": f"Which {i}?", "responses": ["a", "b", "c"], "ranking": "BCA"} | changes for i in numbers]
    path.parent.mkdir(exist_ok=True)
    return str(write_lines(path, rows))


def test_other_training_data_is_validated_on_its_own_split_or_not_at_all(tmp_path):
    def val_data(*flags):
        return from_command_line(["qwen3_4b", *flags])[0].val_data

    file = write_rows(tmp_path / "mine/train.jsonl", range(4))
    folder = str(tmp_path / "mine")
    assert val_data() == val_data("--train_data=sjpark5800/PPJD_3k") == "sjpark5800/PPJD_3k"
    assert val_data(f"--train_data={file}") is val_data(f"--train_data={folder}") is None
    write_rows(tmp_path / "mine/val.jsonl", range(4, 6))
    assert val_data(f"--train_data={folder}") == folder and val_data(f"--train_data={file}", "--val_data=x") == "x"
    (tmp_path / "config.py").write_text(f"train_data = {file!r}")
    assert from_command_line([str(tmp_path / "config.py")])[0].val_data is None


def test_validation_leaves_out_what_was_taught(tmp_path):
    def validated(numbers):
        held_out = write_rows(tmp_path / "val.jsonl", numbers, responses=["c", "a", "b"])
        sft = {"sft_data": write_rows(tmp_path / "sft.jsonl", [4]), "sft_steps": 1}
        config = small_config("model", write_rows(tmp_path / "train.jsonl", range(4)), "out", val_data=held_out, **sft)
        data = load_dataset(config, None, ANSWER_TAGS)
        return [case.question for case in data.validation], len(data.skipped)

    assert validated([3, 4, 5]) == (["Which 5?"], 2)
    with pytest.raises(UserError, match="all 2 validation cases"):
        validated([3, 4])


def test_the_split_is_named_in_the_log_the_card_and_the_reports(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "mine/train.jsonl", range(4))
    with serving(scripted.first) as (endpoint, _):
        evaluated(tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--bench", "preference", "--data", "mine")
    assert "mine:train" in capsys.readouterr().out and "mine:train" in Page(tmp_path / "out/report.html").text
    write_rows(tmp_path / "mine/test.jsonl", range(4, 6))
    train.train(small_config(models("shallow"), "mine", "run", val_data="mine"))
    texts = (
        capsys.readouterr().out,
        (tmp_path / "run/best/README.md").read_text(),
        Page(tmp_path / "run/report.html").text,
    )
    assert all("mine:test" in text for text in texts)


@pytest.mark.parametrize("change", ["nothing", "other rows", "a label", "the reward"])
def test_figures_stay_with_what_they_were_measured_on(change, models, tmp_path):
    def reward(completion, target):
        return checksum(completion, target) + float((tmp_path / "bonus").read_text())

    def run(val_data):
        train.train(
            small_config(models("shallow"), data, tmp_path / "run", val_data=val_data, reward=reward, eval_every=1)
        )
        best = json.loads((tmp_path / "run/best/judge.json").read_text())["best"]
        return read_lines(tmp_path / "run/metrics.jsonl"), best

    (tmp_path / "bonus").write_text("0")
    data = write_rows(tmp_path / "train.jsonl", range(8))
    val_data = write_rows(tmp_path / "first.jsonl", range(8, 11))
    before, old_best = run(val_data)
    if change == "other rows":
        val_data = write_rows(tmp_path / "second.jsonl", range(11, 14))
    elif change == "a label":
        write_rows(tmp_path / "first.jsonl", range(8, 11), ranking="ABC")
    elif change == "the reward":
        (tmp_path / "bonus").write_text("-5")
    after, best = run(val_data)
    assert run(val_data) == (after, best)
    if change == "nothing":
        assert (after, best) == (before, old_best)
        return
    assert after[:-1] == before[:-1] and after[-1]["val_0/reward"] == before[-1]["val/reward"]
    assert (best["step"], best["reward"], after[-1]["val_version"]) == (2, after[-1]["val/reward"], 1)
    assert (best["reward"] < 0) == (change == "the reward") and (
        tmp_path / f"run/best-step-{old_best['step']}"
    ).exists()
    assert f"{best['reward']:.3f}" in (tmp_path / "run/final/README.md").read_text()


def test_a_damaged_run_is_refused_or_mended(models, tmp_path):
    val_data = write_rows(tmp_path / "val.jsonl", [9])
    config = small_config(
        models("shallow"), write_rows(tmp_path / "t.jsonl", range(4)), tmp_path / "run", val_data=val_data
    )
    train.train(config)
    weights = tmp_path / "run/best/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1000])
    train.train(config)
    assert weights.read_bytes() == whole and stored_tensors(tmp_path / "run/best")
    progress = tmp_path / "run/checkpoints/step-00000001/progress.json"
    progress.write_text(progress.read_text().replace('"step": 1', '"step": 7'))
    with pytest.raises(UserError, match="has another step"):
        train.train(config)


@pytest.mark.parametrize(("sft_labels", "are_true"), [(None, True), (False, False)])
def test_sft_teaches_the_labels_unless_told_not_to(sft_labels, are_true, tmp_path):
    config = small_config(
        "model", write_rows(tmp_path / "t.jsonl", range(20)), "out", sft_steps=1, sft_labels=sft_labels
    )
    examples = [with_target(case, config, i) for i, case in enumerate(sft_cases(config, None, ANSWER_TAGS)[0])]
    assert all(places_of(ANSWER_TAGS.parse(case.completion, 3)) == case.places for case in examples) == are_true


def test_a_run_that_began_without_sft_labels_keeps_that(models, tmp_path):
    data = write_rows(tmp_path / "t.jsonl", range(4))
    for given in (False, None):
        train.train(small_config(models("shallow"), data, tmp_path / "run", sft_steps=1, sft_labels=given, max_steps=0))
        assert json.loads((tmp_path / "run/config.json").read_text())["sft_labels"] is False


def test_a_conversations_last_turn_is_its_sft_target(tmp_path):
    turns = [{"from": "human", "value": "Rate this answer: four."}, {"from": "gpt", "value": "Too short. [RESULT] 2"}]
    data = str(write_lines(tmp_path / "talk.jsonl", [{"conversations": turns}]))
    config = small_config("model", "unused", "out", sft_steps=1, sft_data=data)
    [case], _ = sft_cases(config, None, ANSWER_TAGS)
    assert with_target(case, config, 0).completion == "\n</think>\n\nToo short. [RESULT] 2"
    assert chat_messages(case, {}) == [{"role": "user", "content": [{"type": "text", "text": turns[0]["value"]}]}]


@pytest.mark.parametrize(
    ("usual", "odd", "stops"), [(range(1, 6), 99, True), (range(1, 6), -99, True), (range(90, 96), 0, False)]
)
def test_a_rating_far_off_the_others_scale_stops_the_run(usual, odd, stops, tmp_path):
    ratings = [*usual] * 20 + [odd] + [*usual] * 20
    data = write_lines(
        tmp_path / "t.jsonl", [{"question": i, "response": "a", "rating": r} for i, r in enumerate(ratings)]
    )
    config = small_config("model", data, "out", reward="rating")
    if stops:
        with pytest.raises(UserError, match=f"line 101: its rating is {odd}"):
            load_dataset(config, None, ANSWER_TAGS)
    else:
        assert load_dataset(config, None, ANSWER_TAGS).verdict_format.ratings == [0, 95]


def test_an_export_lists_the_tokens_that_end_its_turn(models, cases_file, tmp_path):
    """A base model's configs name the end of a document, and its template another token."""
    base = shutil.copytree(models("shallow"), tmp_path / "base")
    encoder = PromptEncoder(base, {})
    end_of_turn, other = encoder.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": other}))
    train.train(small_config(base, cases_file, tmp_path / "run", sft_steps=1, sft_batch_size=1, max_steps=0))
    assert end_of_turn in json.loads((tmp_path / "run/final/generation_config.json").read_text())["eos_token_id"]
    settings = base / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"eos_token": "<|endoftext|>"}))
    assert PromptEncoder(base, {}).stop_tokens == {end_of_turn, other}


def test_without_a_gpu_or_a_hub_the_gpu_is_named(monkeypatch):
    def unreachable(*arguments):
        raise HubUnreachable("the hub gave no model")

    monkeypatch.setattr("pj.training.inputs.model_folder", unreachable)
    with pytest.raises(UserError, match="needs a GPU"):
        load_inputs(from_command_line(["qwen3_4b"])[0])
