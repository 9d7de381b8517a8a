"""--dry_run finds what would stop a run, counts its steps, and models its time."""

import json
import re
from dataclasses import replace

import pytest
from stand_in_hub import serving
from support import ROOT, launch, read_lines, run_script, small_config, write_config, write_lines

import train
from pj.config import Config
from pj.training import duration
from pj.training.duration import Sizes, seconds_by_phase

PAIR = {"question": "Q", "responses": ["a", "b"], "ranking": "AB"}


@pytest.fixture
def dry_run(capsys, monkeypatch, tmp_path):
    """Gives the exit status and stderr, with no hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("WORLD_SIZE", raising=False)

    def run(*arguments):
        status = 0
        try:
            run_script(train, *arguments, "--dry_run")
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert "model" in json.loads(printed.out)
        return status, printed.err

    return run


def test_it_counts_the_rows_and_steps_that_the_run_then_has(dry_run, models, tmp_path):
    unusable = [PAIR | {"question": "Why? " * 500}, PAIR | {"image": "absent.png"}, PAIR | {"ranking": None}]
    data = write_lines(tmp_path / "rows.jsonl", [PAIR | {"id": i} for i in range(9)] + unusable)
    options = {"reward": "ranking", "max_prompt_tokens": 400, "sft_steps": 1, "sft_batch_size": 2, "max_skipped": 0.3}
    config = small_config(models("shallow"), data, tmp_path / "run", **options)
    status, report = dry_run(write_config(tmp_path / "config.py", config))
    assert status == 0 and "9 usable train rows, 3 skipped" in report and "absent.png" in report
    assert re.findall(r"(\d+) steps", report) == ["2"] and "not a measurement" in report and " hours" in report
    assert not (tmp_path / "run").exists()
    train.train(config)
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 2 and len(read_lines(tmp_path / "run/skipped.jsonl")) >= 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["qwen3_4b", "--train_data=absent.jsonl"], "absent.jsonl: no such file"),
        (["qwen3_4b", "--train_data=data/typo"], "data/typo: no such file"),
        (["qwen3_4b", "--val_data=absent.csv"], "absent.csv: no such file"),
        (["qwen3_4b", "--sft_steps=1", "--sft_data=absent.jsonl"], "absent.jsonl: no such file"),
        (["qwen3_4b", "--prompts=absent.txt"], "absent.txt"),
        (["qwen3_4b", "--model=data/typo"], "data/typo: no such file"),
        (["qwen3_4b", "--train_data=data/blind.jsonl"], "none of its 64 rows is usable"),
        (["qwen3_4b", "--train_data=data/few.jsonl"], "can't fill a step"),
        (["qwen3_4b", "--val_data=data/blind.jsonl"], "none of its 64 rows is usable"),
        (["qwen3_4b", "--train_data=data/blind.jsonl,a/b"], "none of its 64 rows is usable"),
        (["qwen3_4b", "--sft_steps=1", "--sft_data=data/blind.jsonl"], "none of its 64 rows is usable"),
        (["tiny", "--train_data=data/shapes/trian.jsonl"], "trian.jsonl: no such file"),
        (["tiny", "--train_data=absent.jsonl"], "absent.jsonl: no such file"),
    ],
)
def test_what_would_stop_the_run_stops_the_dry_run(flags, cause, dry_run, tmp_path):
    (tmp_path / "data/shapes").mkdir(parents=True)
    write_lines(tmp_path / "data/few.jsonl", [PAIR] * 3)
    (tmp_path / "data/cut.png").write_bytes(b"\x89PNG")
    write_lines(tmp_path / "data/blind.jsonl", [PAIR | {"image": "cut.png"}] * 64)
    status, report = dry_run(*flags)
    assert status == 2 and cause in report.partition("error:")[2]


@pytest.mark.parametrize("name", ["qwen3_4b", "flex_32b", "tiny", "tiny_rating"])
def test_no_hub_and_unprepared_data_are_no_error(name, dry_run, tmp_path):
    status, report = dry_run(name)
    assert status == 0 and "is not checked" in report and not (tmp_path / "data").exists()


def test_local_data_is_checked_without_the_model(dry_run, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [PAIR] * 200)
    status, report = dry_run("qwen3_4b", f"--train_data={data}", "--epochs=2")
    assert status == 0 and "6 steps" in report and "as large as Qwen3-VL-4B" in report


def test_a_name_that_the_hub_denies_is_an_error(models, tmp_path):
    with serving({"Qwen/Qwen3-VL-4B-Thinking": models("qwen3")}) as (hub, sent):
        env = hub | {"HF_HUB_CACHE": str(tmp_path)}
        result = launch(ROOT / "train.py", "qwen3_4b", "--dry_run", env=env, check=False)
    assert result.returncode == 2 and "PPJD_3k: no such file" in result.stderr
    assert "estimated peak memory per GPU, on 8 x" in result.stderr
    assert sent and not any(name.endswith(".safetensors") for name in sent)


@pytest.mark.parametrize("tensor_parallel", [1, 4])
def test_the_time_of_equal_lengths_as_worked_by_hand(tensor_parallel, monkeypatch):
    monkeypatch.setattr(duration, "LENGTH_SPREAD", 0.0)
    phases = seconds_by_phase(Config(tensor_parallel=tensor_parallel), Sizes(steps=1000, validation_cases=0))
    latency = 36 * 30e-6 + (72 * 20e-6 if tensor_parallel > 1 else 0)
    reading = (2000 * 8.8e9 / tensor_parallel + 40 * 2000 * 2500 * 147456) / 2.68e12
    prefill = 8 * 1500 * 8.8e9 / (0.35 * 989e12)
    assert phases["sampling"] == pytest.approx(1000 * (2000 * latency + reading + prefill))
    assert phases["training"] == pytest.approx(1000 * (5.75 * 8 * 11500 * 8.8e9 / (0.35 * 989e12) + 3))


def test_in_the_model_carry_over_gains_only_if_groups_may_wait():
    plain = Config()
    carried = replace(plain, carry_over=64)
    hurried = replace(carried, max_staleness=1)
    times = [seconds_by_phase(config, Sizes())["sampling"] for config in (carried, hurried, plain)]
    assert times == sorted(times) and times[0] < 0.8 * times[2]
    assert seconds_by_phase(plain, Sizes(steps=0)).keys() == {"validation"}
