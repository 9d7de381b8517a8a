"""Runs that are killed, signalled, out of disk or left by a rank, and what they resume to."""

import json
import os
import random
import shutil
import signal
import subprocess
import tarfile
import time
from dataclasses import replace
from unittest.mock import patch

import forked
import plain
import pytest
from support import (
    ROOT,
    assert_same_run,
    command_for,
    environment,
    held_out,
    read_lines,
    small_config,
    stored_tensors,
    without_timings,
    write_config,
)

import train
from pj.inference.judge import Judge
from pj.runtime.errors import UserError
from pj.runtime.run_folder import checkpoints_in, read_progress
from pj.runtime.watchdog import Stopped
from pj.samples import Group, Sample
from pj.training.checkpoint import read_pool

CARRY_OVER = {"carry_over": 2, "importance_cap": 2.0, "prompts_per_step": 2, "max_response_tokens": 24}

# Config files are code, so a fault can be planted in one: on_call(owner, name, n, act) acts before the nth call.
PLANTING = """
import os, resource, signal, sys, time
import pj.training.checkpoint, pj.grpo, pj.training.run, pj.runtime.watchdog
from pj.engines import torch_engine
_Run = pj.training.run.Run

def _on_call(owner, name, nth, act, rank=1):
    original, calls = getattr(owner, name), []
    def planted(*args, **kwargs):
        calls.append(1)
        if len(calls) == nth and os.environ["RANK"] == str(rank):
            act()
        return original(*args, **kwargs)
    setattr(owner, name, planted)

def _terminate():
    os.kill(os.getpid(), signal.SIGTERM)

def _fill_disk(room):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

def _hang():
    time.sleep(3600)
"""


def config_file(config, folder, *faults, **changes):
    path = write_config(folder / "config.py", replace(config, out_dir=str(folder / "run"), **changes))
    path.write_text("\n".join([path.read_text(), PLANTING, *faults]))
    return path


def saved_steps(run):
    return [read_progress(path)["step"] for path in checkpoints_in(run / "checkpoints")]


@pytest.fixture(scope="module")
def unbroken(models, cases_file, tmp_path_factory):
    """Four steps on two ranks, validated at 0, 2 and 4. It saves each step, though its config doesn't say so."""
    folder = tmp_path_factory.mktemp("unbroken")
    config = small_config(models("shallow"), cases_file, "set later", val_data=held_out(cases_file), epochs=2)
    forked.run("train.py", config_file(config, folder, save_every=1), ranks=2)
    return folder / "run", config


@pytest.fixture(scope="module")
def halfway(unbroken, tmp_path_factory):
    """Its first two steps."""
    folder = tmp_path_factory.mktemp("halfway")
    forked.run("train.py", config_file(unbroken[1], folder), "--max_steps=2", ranks=2)
    return folder / "run"


@pytest.mark.parametrize(
    ("kills", "changes"),
    [
        (4, {}),
        pytest.param(20, {"epochs": 12}, marks=pytest.mark.slow),
        pytest.param(20, {"epochs": 8, **CARRY_OVER}, marks=pytest.mark.slow),
    ],
    ids=["4", "20", "20 with carry-over"],
)
def test_a_run_killed_at_random_moments_ends_like_the_unbroken_one(kills, changes, unbroken, tmp_path):
    config, rng = replace(unbroken[1], save_every=1, **changes), random.Random(kills)
    expected = unbroken[0]
    if changes:
        (tmp_path / "unbroken").mkdir()
        forked.run("train.py", config_file(config, tmp_path / "unbroken"), ranks=2)
        expected = tmp_path / "unbroken/run"
    step_seconds = min(line["seconds"] for line in read_lines(expected / "metrics.jsonl")[1:])
    path, run, in_a_save = config_file(config, tmp_path), tmp_path / "run", 0

    def is_saving():
        return any((run / "checkpoints").glob(".step-*.partial"))

    for kill in range(kills):
        with forked.Ranks("train.py", path, ranks=2) as ranks:
            if kill % 2:
                ranks.until(lambda ranks=ranks: "| loss" in ranks.output and is_saving())
                time.sleep(rng.uniform(0, 0.05))
            else:
                ranks.until(lambda ranks=ranks: "usable validation rows" in ranks.output)
                time.sleep(rng.uniform(0, 3 * step_seconds))
            assert ranks.is_alive(), "the run ended before it could be killed"
        in_a_save += is_saving()
    forked.run("train.py", path, ranks=2)
    print(f"{in_a_save} of {kills} kills came during a save")
    assert in_a_save
    assert_same_run(expected, run)
    assert sorted(os.listdir(run / "checkpoints")) == sorted(os.listdir(expected / "checkpoints"))


def test_a_signal_to_one_rank_saves_and_stops_in_any_phase(unbroken, tmp_path):
    def decoding(call):
        return f"_on_call(torch_engine.TorchEngine, 'decode', {call}, _terminate)"

    expected, config = unbroken
    for fault, saved, logged, validated in [
        (decoding(1), [], [], []),  # checking the sync, as every start does
        (decoding(2), [], [], []),  # validating step 0
        (decoding(3), [], [0], [0]),  # sampling step 1
        (decoding(4), [1], [0, 1], [0]),  # sampling step 2
        ("_on_call(pj.grpo, 'kl_penalty', 2, _terminate)", [1, 2], [0, 1, 2], [0]),  # between the updates of step 2
        (decoding(2), [1, 2], [0, 1, 2], [0]),  # validating step 2
    ]:
        output = forked.run("train.py", config_file(config, tmp_path, fault), ranks=2, status=128 + signal.SIGTERM)
        assert output.count("stopped by SIGTERM") == 1 and "Traceback" not in output
        assert saved_steps(tmp_path / "run") == saved
        lines = read_lines(tmp_path / "run/metrics.jsonl")
        assert [line["step"] for line in lines] == logged
        assert [line["step"] for line in lines if "val/reward" in line] == validated
    forked.run("train.py", config_file(config, tmp_path), ranks=2)
    assert_same_run(expected, tmp_path / "run")


def test_with_groups_in_flight_a_signal_or_a_kill_changes_nothing(unbroken, tmp_path):
    config = replace(unbroken[1], epochs=1, save_every=1, **CARRY_OVER)
    (tmp_path / "unbroken").mkdir()
    forked.run("train.py", config_file(config, tmp_path / "unbroken"), ranks=2)
    fault = "_on_call(torch_engine, 'pick_tokens', 1, _terminate)"  # as the carried samples get a token more
    fault = f"_on_call(_Run, 'save_if_due', 2, lambda: {fault})"
    assert "saved step 2" in forked.run("train.py", config_file(config, tmp_path, fault), ranks=2, status=143)
    carried = read_pool(checkpoints_in(tmp_path / "run/checkpoints")[-1]).carried
    assert not all(sample.finished for group in carried for sample in group.samples)
    fault = "_on_call(_Run, 'log', 2, lambda: (print('stuck', flush=True), _hang()))"
    with forked.Ranks("train.py", config_file(config, tmp_path, fault), ranks=2) as ranks:
        ranks.until(lambda: "stuck" in ranks.output)
    assert "resuming after step 3" in forked.run("train.py", config_file(config, tmp_path), ranks=2)
    assert_same_run(tmp_path / "unbroken/run", tmp_path / "run")


def test_a_signal_cuts_short_another_ranks_endless_rollout(unbroken, tmp_path):
    endless = "def _never_stop(*args): torch_engine.pick_tokens = lambda logits, *_: logits.argmax(-1) * 0 + 20"
    faults = [endless, "_on_call(torch_engine.TorchEngine, 'decode', 3, _never_stop, rank=0)"]
    faults.append("_on_call(torch_engine.TorchEngine, 'decode', 3, _terminate)")
    path = config_file(unbroken[1], tmp_path, *faults, val_data=None, max_response_tokens=10**6)
    assert "saved step 1" in forked.run("train.py", path, ranks=2, status=128 + signal.SIGTERM)


def test_before_the_first_step_a_signal_stops_at_once_even_a_rank_that_waits_in_a_collective(unbroken, tmp_path):
    fault = "_on_call(_Run, 'saving_when_stopped', 1, lambda: (time.sleep(1), print('stuck', flush=True), _hang()))"
    with forked.Ranks("train.py", config_file(unbroken[1], tmp_path, fault), ranks=2) as ranks:
        ranks.until(lambda: "stuck" in ranks.output)
        ranks.processes[0].terminate()
        assert ranks.wait(60) == [128 + signal.SIGTERM] * 2


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM], ids=["directly", "as torchrun sends it"])
def test_a_second_ctrl_c_does_not_wait(second, unbroken, tmp_path):
    fault = "_on_call(pj.grpo, 'kl_penalty', 1, lambda: (print('stuck', flush=True), _hang()), rank=0)"
    with forked.Ranks("train.py", config_file(unbroken[1], tmp_path, fault)) as ranks:
        ranks.until(lambda: "stuck" in ranks.output)
        os.kill(ranks.processes[0].pid, signal.SIGINT)
        ranks.until(lambda: "Ctrl-C again" in ranks.output)
        time.sleep(1.1)
        assert ranks.is_alive()
        os.kill(ranks.processes[0].pid, second)
        assert ranks.wait() == [128 + signal.SIGINT]


def test_ctrl_c_under_torchrun_saves_even_when_it_has_ended_the_reader_of_the_output(unbroken, tmp_path):
    path = config_file(unbroken[1], tmp_path, epochs=1000, val_data=None, save_every=1000)
    command, streams = command_for("train.py", path, ranks=2), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=environment(), text=True, **streams) as torchrun:
        next(line for line in torchrun.stdout if line.startswith("step 1/"))
        torchrun.stdout.close()
        torchrun.send_signal(signal.SIGINT)
        assert "stopped by SIGINT" in torchrun.stderr.read()
    assert saved_steps(tmp_path / "run") == [read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"]]


def test_a_reward_function_can_end_the_processes_that_it_forks(unbroken, tmp_path):
    reward = """
import multiprocessing
def reward(completion, target):
    child = multiprocessing.get_context("fork").Process(target=_hang)
    child.start(), child.terminate(), child.join()
    return len(completion)
"""
    forked.run("train.py", config_file(unbroken[1], tmp_path, reward, max_steps=1, val_data=None))


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("lambda: 1 / 0", 1, "ZeroDivisionError"),
        ("lambda: sys.exit('gave up')", 1, "SystemExit: gave up"),
        (
            "lambda: pj.runtime.run_folder.read_run_config(pj.runtime.storage.Path('absent'))",
            2,
            "error: absent/config.json",
        ),
    ],
)
def test_one_ranks_error_ends_all_ranks_on_all_nodes_with_that_error(fault, status, message, unbroken, tmp_path):
    """One of them is asleep, and the others wait in a collective."""
    faults = [
        f"_on_call(_Run, 'saving_when_stopped', 1, {act}, rank={rank})" for rank, act in [(0, "_hang"), (3, fault)]
    ]
    output = forked.run("train.py", config_file(unbroken[1], tmp_path, *faults), ranks=4, nodes=2, status=status)
    assert output.count(message) == 2, "once on each node"
    assert output.count("Traceback") == (2 if status == 1 else 0)


@pytest.mark.parametrize("lost", ["rank", "launcher"])
def test_ranks_that_are_left_alone_end(lost, unbroken, tmp_path):
    fault = (
        "_on_call(_Run, 'saving_when_stopped', 1, lambda: (print('stuck', flush=True), _hang()), os.environ['RANK'])"
    )
    path = config_file(unbroken[1], tmp_path, fault, "pj.runtime.watchdog.MAX_SILENT_SECONDS = 5")
    with forked.Ranks("train.py", path, ranks=2) as ranks:
        ranks.until(lambda: ranks.output.count("stuck") == 2)
        if lost == "rank":
            ranks.processes[1].kill()
        else:
            del ranks.store
        assert ranks.wait()[0] == 1
        assert ("rank 1 has been silent" if lost == "rank" else "lost its launcher") in ranks.output


def test_a_full_disk_costs_nothing_that_was_saved(unbroken, tmp_path):
    """The limit on a file's size stands in for the disk's: writes past it really fail."""
    expected, config = unbroken
    for fault, unwritten, saved in [
        ("_on_call(pj.training.checkpoint, 'save', 2, _fill_disk(50_000))", "step-00000002", [1]),
        ("_on_call(_Run, 'log', 2, _fill_disk(5_000), rank=0)", "rollouts.jsonl", [1, 2]),
        ("_on_call(_Run, 'export', 1, _fill_disk(50_000), rank=0)", "final", None),
    ]:
        output = forked.run("train.py", config_file(config, tmp_path, fault, save_every=1), ranks=2, status=2)
        assert output.count(f"{unwritten} can't be written") == 1 and "Traceback" not in output
        assert saved_steps(tmp_path / "run") == saved or not saved
        assert not list((tmp_path / "run").rglob("*.partial"))
    forked.run("train.py", config_file(config, tmp_path), ranks=2)
    assert_same_run(expected, tmp_path / "run")


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_run_saved_on_two_ranks_goes_on_with_another_number(ranks, unbroken, halfway, tmp_path):
    expected, config = unbroken
    shutil.copytree(halfway, tmp_path / "run")
    assert "resuming after step 2" in forked.run("train.py", config_file(config, tmp_path), ranks=ranks)
    assert read_lines(tmp_path / "run/rollouts.jsonl") == read_lines(expected / "rollouts.jsonl")
    for ours, theirs in zip(without_timings(tmp_path / "run"), without_timings(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert plain.relative_error(stored_tensors(tmp_path / "run/final"), stored_tensors(expected / "final")) < 1e-3
    model, _ = plain.load(tmp_path / "run/final")
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_the_last_few_and_the_best_are_kept_and_the_best_is_exported(models, cases_file, tmp_path, monkeypatch, capsys):
    rewards = [0.9, 0.2, 0.7, 0.5, 0.7, 0.1, 0.3]  # from step 0, which isn't saved

    def validated(run, sampler):
        if "val/reward" not in run.history.metrics_at(run.step):
            run.log_validation([Group(None, [Sample([], [], reward=rewards[run.step])])])

    monkeypatch.setattr(train, "validate_if_due", validated)
    config = small_config(models("shallow"), cases_file, tmp_path / "run", epochs=4, eval_every=1, save_every=5)
    train.train(replace(config, max_steps=3))
    train.train(replace(config, max_steps=6))
    assert saved_steps(tmp_path / "run") == [2, 5, 6]

    monkeypatch.undo()
    train.train(replace(config, out_dir=str(tmp_path / "two"), max_steps=2))
    assert plain.relative_error(stored_tensors(tmp_path / "run/best"), stored_tensors(tmp_path / "two/final")) == 0
    train.train(replace(config, max_steps=7, keep_checkpoints=1, val_data=None))
    assert saved_steps(tmp_path / "run") == [2, 7]
    train.train(
        replace(config, max_steps=8, keep_checkpoints=1, val_data=held_out(cases_file))
    )  # other rows, another scale
    assert "the best step is chosen again" in capsys.readouterr().err
    assert saved_steps(tmp_path / "run") == [8]
    assert json.loads((tmp_path / "run/best/judge.json").read_text())["step"] == 8


def test_a_kill_between_the_verdicts_and_their_metrics_repeats_no_verdict(unbroken, tmp_path):
    """The run is saved before step 2 is validated, and killed in the middle of logging that validation."""
    expected, config = unbroken
    forked.run("train.py", config_file(config, tmp_path, "_on_call(_Run, 'log', 2, _terminate)"), ranks=2, status=143)
    fault = "_on_call(pj.training.logs, 'rewrite', 2, lambda: (print('stuck', flush=True), _hang()), rank=0)"
    with forked.Ranks("train.py", config_file(config, tmp_path, fault), ranks=2) as ranks:
        ranks.until(lambda: "stuck" in ranks.output)
    assert read_lines(tmp_path / "run/val_verdicts.jsonl")[-1]["step"] == 2
    forked.run("train.py", config_file(config, tmp_path), ranks=2)
    assert read_lines(tmp_path / "run/val_verdicts.jsonl") == read_lines(expected / "val_verdicts.jsonl")
    assert_same_run(expected, tmp_path / "run")


@pytest.mark.parametrize("crashing", ["validation.check_first_tokens", "monitor.Monitor.show_validation"])
def test_a_crash_in_the_last_validation_loses_neither_the_step_nor_the_best(crashing, models, cases_file, tmp_path):
    config = small_config(models("shallow"), cases_file, tmp_path, val_data=held_out(cases_file), max_steps=1)
    with patch(f"pj.training.{crashing}", side_effect=[None, MemoryError]), pytest.raises(MemoryError):
        train.train(config)
    assert saved_steps(tmp_path) == [1]
    train.train(config)
    assert json.loads((tmp_path / "best/judge.json").read_text())["step"] == 1


def test_a_run_stored_in_format_1_judges_and_resumes(tmp_path, monkeypatch, validates_on_anything):
    with tarfile.open(ROOT / "tests/stored/format-1.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert Judge("run").max_tokens == 8
    config = small_config("model", "cases.jsonl", "run", epochs=2, val_data="cases.jsonl")
    with pytest.raises(UserError, match="lora_rank was 0 and is now 4"):
        train.train(replace(config, lora_rank=4))
    train.train(config)
    train.train(replace(config, out_dir="new"))
    for ours, theirs in zip(without_timings(tmp_path / "run"), without_timings(tmp_path / "new"), strict=True):
        assert ours == pytest.approx({key: theirs[key] for key in ours}, rel=1e-3, abs=1e-5)
    assert plain.relative_error(stored_tensors(tmp_path / "run/final"), stored_tensors(tmp_path / "new/final")) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("checkpoint-2", {}),
        ("checkpoint-3", CARRY_OVER),
        ("checkpoint-4", {}),
        ("checkpoint-5", CARRY_OVER),
        ("checkpoint-6", CARRY_OVER),
    ],
)
def test_a_later_checkpoint_format_resumes(name, changes, tmp_path, monkeypatch, validates_on_anything):
    """Each is step 2 of a LoRA run on format 1's model. Those in formats 3, 5 and 6 have groups in flight."""
    for archive in ("format-1", name):
        with tarfile.open(ROOT / f"tests/stored/{archive}.tar.xz") as stored:
            stored.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    sizes = {"prompts_per_step": 1, "prompts_per_update": 1, "max_response_tokens": 24, "lora_rank": 1}
    config = small_config("model", "cases.jsonl", name, val_data="cases.jsonl", max_steps=4, **changes | sizes)
    assert saved_steps(tmp_path / name)[-1] == 2
    with patch("train.compute_rewards", side_effect=Stopped), pytest.raises(Stopped):
        train.train(config)
    train.train(config)
    train.train(replace(config, out_dir="new"))
    ours, new = (read_lines(tmp_path / run / "rollouts.jsonl") for run in (name, "new"))
    assert [line["token_ids"] for line in ours] == [line["token_ids"] for line in new]
    assert any(line["first_step"] < 3 for line in ours if line["step"] > 2) == bool(changes)
    assert (
        plain.relative_error(stored_tensors(tmp_path / name / "final"), stored_tensors(tmp_path / "new/final")) < 1e-4
    )
