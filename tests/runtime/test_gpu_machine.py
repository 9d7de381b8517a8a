"""What a GPU machine needs of us, as far as a CPU can show: refusals, the launcher, and the check itself."""

import argparse
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import small_models
import torch
from stand_in_hub import serving
from support import PYTHONPATH, ROOT, command_for, environment, evaluated, launch, small_config

import train
from pj import Judge
from pj.config_files import from_command_line
from pj.engines import start
from pj.inference import local
from pj.runtime import devices, ranks
from pj.runtime.errors import UserError
from pj.scripts import launcher
from pj.training import memory
from pj.training.inputs import require_gpu

RECIPES = ["qwen3_4b", "qwen3_8b", "flex_7b", "flex_32b"]


def recipe(*arguments):
    return from_command_line(list(arguments))[0]


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_recipe_stops_before_it_fetches_any_weights(count, tmp_path):
    small_models.qwen3_4b_config(lambda token: 0).save_pretrained(tmp_path / "4b")
    (tmp_path / "4b/model.safetensors").write_text("never fetched")
    flags = ["configs/qwen3_4b.py", f"--out_dir={tmp_path / 'run'}"]
    with serving({"Qwen/Qwen3-VL-4B-Thinking": tmp_path / "4b"}) as (hub, sent):
        env = hub | {"HF_HUB_CACHE": str(tmp_path / "cache")}
        result = launch("train.py", *flags, ranks=count if count > 1 else None, env=env, check=False)
    assert result.stderr.count("needs a GPU") == 1 and "config.json" in str(sent) and "safetensors" not in str(sent)
    assert result.returncode == 2 if count == 1 else re.search(r"exitcode\s*: 2", result.stderr)


@pytest.mark.parametrize("name", RECIPES)
def test_only_a_large_model_needs_the_gpu(name):
    with pytest.raises(UserError, match="needs a GPU"):
        require_gpu(recipe(name), parameters=4e9)
    require_gpu(recipe(name), parameters=256e6)
    require_gpu(recipe(name, "--engine=torch"), parameters=4e9)


def test_with_the_torch_engine_a_large_model_is_only_warned_of(tmp_path, capsys):
    small_models.qwen3_4b_config(lambda token: 0).save_pretrained(tmp_path)
    memory.print_plan(recipe("qwen3_4b"), tmp_path, "torch", memory.this_machine(1))
    assert "very slow on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("built_for", "driver", "visible", "causes"),
    [
        ("13.0", None, None, ["no NVIDIA device"]),
        ("13.0", (12, 8), None, ["too old: it runs CUDA 12.8.*driver 580"]),
        ("13.0", (12, 8), "0,1", ["too old"]),
        (None, (13, 0), None, ["CPU build"]),
        ("13.0", (13, 0), "", ["CUDA_VISIBLE_DEVICES=''"]),
        ("12.8", (12, 4), "9", ["CUDA_VISIBLE_DEVICES='9'"]),
        ("13.0", (13, 2), None, ["no device that works"]),
        (None, None, "-1", ["CPU build", "no NVIDIA device", "CUDA_VISIBLE_DEVICES"]),
    ],
)
def test_each_cause_of_a_missing_gpu_is_named(built_for, driver, visible, causes, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(devices, "_cuda_of_driver", lambda: driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for cause, named in zip(causes, devices.why_no_gpu().split(". Also, "), strict=True):
        assert re.search(cause, named)


def test_sdpa_never_chooses_cudnn():
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_broken_flash_attn_is_reported_and_looks_absent_to_vllm(tmp_path, monkeypatch, capsys):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    try:
        assert devices.load_flash_attn() is None and "undefined symbol" in capsys.readouterr().err
        with pytest.raises(ModuleNotFoundError):  # the only error that vLLM's rotary layer passes over
            importlib.import_module("flash_attn.ops.triton.rotary")
    finally:
        sys.modules.pop("flash_attn", None)


def test_the_gpu_check_fails_here_and_needs_no_optional_package(tmp_path):
    absent = [
        "vllm",
        "datasets",
        "Levenshtein",
        "rapidfuzz",
        "openai",
        "trl",
        "wandb",
        "math_verify",
        "python_calamine",
    ]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    env = environment(PYTHONPATH=f"{tmp_path}:{PYTHONPATH}", HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    make = ["make", "--silent", "test-gpu", f"PYTHON={sys.executable}"]
    result = subprocess.run(make, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode and re.search("FAILED .*no GPU: .*CUDA_VISIBLE_DEVICES", result.stdout), result
    assert re.search(r"skipped:\n  all \d\d checks: they need a GPU\n$", result.stdout)


@pytest.fixture(scope="module")
def run(models, cases_file, tmp_path_factory):
    """It says tensor_parallel = 4, which the torch engine ignored, and which its model's two heads don't allow."""
    folder = tmp_path_factory.mktemp("run")
    train.train(small_config(models("shallow"), cases_file, folder, max_steps=1, tensor_parallel=4))
    return folder


@pytest.mark.parametrize(
    ("gpus", "flags", "is_one_case", "expected"),
    [
        (8, {}, False, 8),
        (6, {}, False, 4),
        (3, {}, False, 2),
        (1, {}, False, 1),
        (0, {}, False, 1),
        (8, {}, True, 4),
        (8, {"engine": "torch"}, True, 1),
        (7, {"engine": "torch"}, False, 7),
        (7, {"tensor_parallel": 1}, False, 7),
        (8, {"ranks": 1}, False, 1),
        (8, {"endpoint": "http://127.0.0.1:1/v1"}, False, 1),
    ],
)
def test_how_many_ranks_a_command_starts(gpus, flags, is_one_case, expected, run, monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
    monkeypatch.setattr(start, "choose_engine", lambda name: name)
    monkeypatch.setattr(ranks, "distributed", lambda: None)
    defaults = {"endpoint": None, "ranks": None, "engine": "vllm", "tensor_parallel": None}
    arguments = argparse.Namespace(**defaults | flags)
    for ckpts in ([str(run)], ["some/base", str(run / "final")]):
        assert launcher.ranks_to_start(arguments, ckpts, is_one_case) == expected
    assert launcher.ranks_to_start(arguments, []) == 1  # only --judgments
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert launcher.ranks_to_start(arguments, [str(run)]) == 1


@pytest.mark.parametrize(
    ("engine", "count", "width"), [("vllm", 4, 2), ("vllm", 3, 1), ("vllm", 1, 1), ("torch", 4, 1)]
)
def test_judges_take_as_much_of_the_runs_tensor_parallel_as_fits(engine, count, width, run, models, monkeypatch):
    """Nothing is asked, so no engine starts. The base has no run, and must share the trained judge's engine."""
    monkeypatch.setattr(local, "choose_engine", lambda name: name)
    monkeypatch.setattr(local, "_vllm", local._SharedVllm())
    monkeypatch.setattr(local, "ranks", argparse.Namespace(world_size=lambda: count, distributed=ranks.distributed))
    judges = [Judge(ckpt, engine=engine) for ckpt in (models("shallow"), run)]
    assert [judge.model.ranks_per_engine for judge in judges] == [width, width]


def test_evaluate_starts_a_rank_for_each_gpu(run, cases_file, tmp_path):
    """As pj-evaluate, in another folder. Only the launcher is told of two GPUs, so its ranks use the CPU."""
    code = "from pj import scripts\nfrom pj.runtime import devices\ndevices.gpu_count = lambda: 2\nscripts.evaluate()"
    flags = ["--ckpt", run, "--data", cases_file, "--limit", 3]
    result = launch("-c", code, *flags, "--out", "out", cwd=tmp_path)
    assert result.stdout.count("the report is") == 1 and len(list(tmp_path.glob("out/replies/*"))) == 2
    assert json.loads((tmp_path / "out/results.json").read_text()) == evaluated(tmp_path / "alone", *flags)


def test_a_mistake_on_the_ranks_is_one_short_message(run, tmp_path):
    result = launch("sample.py", "--ckpt", run, "--data", tmp_path / "absent.jsonl", "--ranks", 2, check=False)
    assert result.returncode == 2 and re.fullmatch(r"starting 2 ranks.*\nerror: .*absent.jsonl.*\n", result.stderr)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


@pytest.mark.parametrize(
    ("target", "number", "status", "message"),
    [
        ("terminal", signal.SIGINT, 130, "stopped by Ctrl-C\n"),
        ("launcher", signal.SIGKILL, -9, ""),
        ("rank", signal.SIGKILL, 137, "rank 1 was ended by SIGKILL.*\n"),
    ],
)
def test_no_rank_is_left_behind(target, number, status, message, run, cases_file, tmp_path):
    command = command_for("evaluate.py", "--ckpt", run, "--data", cases_file, "--out", tmp_path, "--ranks", 2)
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment(), **options) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while len(pids := list(map(int, children.read_text().split()))) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        environ = Path(f"/proc/{pids[1]}/environ")
        while b"MASTER_ADDR=127.0.0.1\0" not in environ.read_bytes():
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.3)
        os.kill({"terminal": -process.pid, "launcher": process.pid, "rank": pids[1]}[target], number)
        assert re.fullmatch(f"starting 2 ranks.*\n{message}", process.communicate(timeout=60)[1])
    time.sleep(0.2)
    assert process.returncode == status and not any(map(is_running, pids))


@pytest.mark.slow
def test_the_gpu_check_fails_if_it_is_cut_short():
    result = launch("-m", "pytest", "tests/gpu", "-k", "torchrun_trains", "--rehearse", "--minutes", 1.4, check=False)
    assert result.returncode == 1 and "INCOMPLETE" in result.stdout and "out of time" in result.stdout
