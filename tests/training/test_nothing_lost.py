"""A run's folder that has been tidied, damaged or given other inputs; and what a run says about its data."""

import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
from support import assert_same_run, checksum, evaluated, held_out, read_lines, small_config, write_lines

import train
from pj import Judge, UserError
from pj.config_files import from_command_line
from pj.reward import pair_reward
from pj.training.run import Run


@pytest.fixture
def config(models, cases_file, tmp_path):
    data = shutil.copytree(cases_file.parent, tmp_path / "data") / cases_file.name
    return small_config(models("shallow"), data, tmp_path / "run", epochs=4, max_steps=2, save_every=1)


def step_of(export):
    return json.loads((export / "judge.json").read_text())["step"]


@pytest.mark.parametrize("is_older_export", [False, True])
def test_best_is_kept_when_its_checkpoint_has_been_deleted(is_older_export, config, tmp_path):
    config = replace(config, best_metric="lr", lr_schedule=lambda step, steps: {1: 3, 4: 4}.get(step, 1))
    train.train(config)
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000001")
    if is_older_export:
        (tmp_path / "run/best/judge.json").write_text('{"format": 1, "step": 1}')
    train.train(replace(config, max_steps=3))
    assert step_of(tmp_path / "run/best") == 1
    train.train(replace(config, max_steps=4))
    assert step_of(tmp_path / "run/best") == 4 and not list(tmp_path.glob("run/best-*"))
    train.train(replace(config, max_steps=5, best_metric="reward"))
    best = max(read_lines(tmp_path / "run/metrics.jsonl")[2:], key=lambda line: line["reward"])
    assert [step_of(tmp_path / "run" / name) for name in ("best", "best-step-4")] == [best["step"], 4]


def test_a_finished_run_chooses_its_best_again_among_its_checkpoints(config, tmp_path):
    config = replace(config, max_steps=3, keep_checkpoints=3, lr_schedule=lambda step, steps: 2 if step == 2 else 1)
    train.train(replace(config, best_metric="decode_passes"))  # which is the same in every step
    train.train(replace(config, best_metric="lr"))
    assert [step_of(tmp_path / "run" / name) for name in ("best", "best-step-1")] == [2, 1]


def test_a_mistyped_best_metric_does_not_cost_the_best_checkpoint(config, tmp_path):
    config = replace(config, keep_checkpoints=1, best_metric="lr", lr_schedule=lambda step, steps: 1 / step)
    with patch.object(Run, "export", side_effect=MemoryError), pytest.raises(MemoryError):
        train.train(config)
    with pytest.raises(UserError, match="not among this run's metrics"):
        train.train(replace(config, max_steps=3, best_metric="rl"))
    train.train(replace(config, max_steps=3))
    assert step_of(tmp_path / "run/best") == 1


def test_a_run_with_a_pool_goes_on_from_a_checkpoint_of_sft(config, tmp_path):
    config = replace(config, sft_steps=2, sft_batch_size=2, carry_over=2)
    with patch("pj.training.sft.export", side_effect=MemoryError), pytest.raises(MemoryError):
        train.train(config)
    train.train(config)
    assert step_of(tmp_path / "run/final") == 2


def test_metrics_that_an_older_checkpoint_holds_are_logged_only_once(config, tmp_path):
    """Format 4 kept a step's metrics in its checkpoint until the step was validated."""
    config = replace(config, val_data=held_out(config.train_data))
    train.train(config)
    before = read_lines(tmp_path / "run/metrics.jsonl")
    progress = tmp_path / "run/checkpoints/step-00000002/progress.json"
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"format": 4, "unlogged": {"reward": 0.5}}))
    train.train(replace(config, max_steps=3))
    assert read_lines(tmp_path / "run/metrics.jsonl")[: len(before)] == before


def test_best_is_kept_when_its_metric_comes_back_after_an_unfinished_change(config, tmp_path):
    config = replace(config, best_metric="lr", lr_schedule=lambda step, steps: 1 / step)
    train.train(config)
    with patch.object(Run, "export", side_effect=MemoryError), pytest.raises(MemoryError):
        train.train(replace(config, max_steps=3, best_metric="reward"))
    train.train(replace(config, max_steps=4))
    assert step_of(tmp_path / "run/best") == 1


def test_the_sft_stage_is_reused_only_for_the_same_inputs(config, tmp_path):
    rows = read_lines(tmp_path / "data/cases.jsonl")
    sft_data = write_lines(tmp_path / "data/sft.jsonl", rows)
    config = replace(config, sft_steps=1, sft_batch_size=2, sft_data=str(sft_data))
    train.train(replace(config, max_steps=0))
    write_lines(sft_data, [row | {"completion": "Mended."} for row in rows])
    with pytest.raises(UserError, match=r"SFT rows have changed since .*warmup"):
        train.train(config)
    write_lines(sft_data, rows)
    train.train(config)

    away = (tmp_path / "run/warmup").rename(tmp_path / "away")
    with pytest.raises(UserError, match="warmup is gone"):
        train.train(replace(config, max_steps=3))
    shutil.copytree(tmp_path / "run/final", tmp_path / "run/warmup")
    with pytest.raises(UserError, match="weights in warmup/ have changed"):
        train.train(replace(config, max_steps=3))
    shutil.rmtree(tmp_path / "run/warmup")
    away.rename(tmp_path / "run/warmup")
    train.train(replace(config, max_steps=3))


def test_logs_that_were_deleted_and_begun_anew_are_cut_by_step(config, tmp_path):
    config = replace(config, save_every=100)
    train.train(config)
    for name in ("rollouts.jsonl", "metrics.jsonl"):
        (tmp_path / "run" / name).unlink()
    with patch.object(Run, "save", side_effect=MemoryError), pytest.raises(MemoryError):
        train.train(replace(config, max_steps=6))
    train.train(replace(config, max_steps=3))
    assert [line["step"] for line in read_lines(tmp_path / "run/rollouts.jsonl")] == [3] * 12
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [3]


def test_zeros_inside_a_checkpoint_are_refused_and_the_one_before_is_named(config, tmp_path):
    train.train(config)
    [file] = tmp_path.glob("run/checkpoints/step-00000002/*.distcp")
    with file.open("r+b") as content:
        content.seek(file.stat().st_size // 2)
        content.write(bytes(4096))
    with pytest.raises(UserError, match=r"has changed since it was saved.*resume from step-00000001"):
        train.train(config)
    with pytest.raises(UserError, match="is a checkpoint, which only its run can read"):
        Judge(file.parent)


def test_a_run_folder_as_the_model_means_its_export(config, tmp_path):
    train.train(config)
    for name in ("run", "run/final"):
        train.train(
            replace(config, model=str(tmp_path / name), out_dir=str(tmp_path / f"from {len(name)}"), max_steps=1)
        )
    assert_same_run(tmp_path / "from 3", tmp_path / "from 9")


def test_the_steps_that_skip_equal_groups_advises_end_with_validation_and_a_best(config, tmp_path):
    def reward(completion, target):
        return 0 if (tmp_path / "run/checkpoints").exists() else checksum(completion, target)

    config = replace(
        config, reward=reward, skip_equal_groups=True, val_data=held_out(config.train_data), eval_every=5, max_steps=4
    )
    with pytest.raises(UserError, match="--max_steps=1"):
        train.train(config)
    before = read_lines(tmp_path / "run/metrics.jsonl")
    for _ in range(2):
        train.train(replace(config, max_steps=1))
        first, last = read_lines(tmp_path / "run/metrics.jsonl")
        assert first == before[0] and last.items() > before[1].items() and "val/reward" in last
    assert step_of(tmp_path / "run/best") == 1


def test_the_pair_reward_as_a_function_is_the_same_run_as_by_name(config):
    assert replace(config, reward=pair_reward) == replace(config, reward="pair")


def test_a_label_that_prefers_one_of_two_identical_responses_is_skipped(config, tmp_path):
    rows = [{"question": i, "chosen": "a", "rejected": "ab"[i > 0]} for i in range(9)]
    train.train(replace(config, train_data=str(write_lines(tmp_path / "pairs.jsonl", rows)), max_steps=0))
    [skipped] = read_lines(tmp_path / "run/skipped.jsonl")
    assert skipped["where"].endswith("line 1") and "identical responses" in skipped["reason"]


def test_validation_cases_that_are_trained_on_are_counted(config, tmp_path, capsys):
    first, second, third, *_ = read_lines(tmp_path / "data/cases.jsonl")
    rows = [first | {"images": third["images"]}, second | {"responses": second["responses"][::-1]}, third]
    train.train(replace(config, val_data=str(write_lines(tmp_path / "data/val.jsonl", rows)), max_steps=0))
    assert "2 validation cases are also trained on" in capsys.readouterr().out


def test_a_configs_columns_function_reads_its_rows_and_evaluation_asks_for_it(config, tmp_path, capsys):
    data = write_lines(tmp_path / "mine.jsonl", [{"q": i, "pair": ["a", "b"], "label": i % 3} for i in range(6)])
    lines = [f"model = {config.model!r}", f"train_data = {str(data)!r}", f"out_dir = {config.out_dir!r}"]
    others = write_lines(tmp_path / "others.jsonl", [row | {"q": row["q"] + 6} for row in read_lines(data)])
    lines += [f"val_data = {str(others)!r}"]
    lines += ["prompts_per_step = prompts_per_update = max_response_tokens = 4", "def columns(row):"]
    lines += ["    case = {'question': row['q'], 'responses': row['pair'], 'ranking': ' AB'[row['label']]}"]
    lines += ["    return case if row['label'] else None"]
    (path := tmp_path / "mine.py").write_text("\n".join(lines))
    train.train(from_command_line([str(path), "--max_steps=1"])[0])
    assert {line["id"] for line in read_lines(tmp_path / "run/rollouts.jsonl")} == {1, 2, 4, 5}
    with pytest.raises(SystemExit):
        evaluated(tmp_path, "--ckpt", tmp_path / "run")
    assert "--columns FILE.py" in capsys.readouterr().err
    assert evaluated(tmp_path, "--ckpt", tmp_path / "run", "--columns", path)["cases"] == 4
