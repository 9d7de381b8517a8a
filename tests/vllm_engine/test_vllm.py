"""The real vLLM engine: `make test-vllm`."""

import json

import pytest
import torch
from forked import call, launch_ranks
from small_models import write_adapter
from support import held_out, launch, read_lines, small_config, write_config

ROUNDING = 0.3 if torch.cuda.is_available() else 1e-4  # the largest gap of any token, in bf16 and in fp32


@pytest.mark.parametrize(("name", "lora_rank"), [("qwen3", 0), ("qwen2.5", 4), ("smolvlm", 0)])
def test_a_sync_leaves_nothing_stale_and_a_broken_one_shows(name, lora_rank, models, cases_file, tmp_path):
    launch_ranks("tests/vllm_engine/scenario.py", models(name), cases_file, tmp_path / "results.json", lora_rank)
    results = json.loads((tmp_path / "results.json").read_text())
    for state in (
        "fresh",
        "continued",
        "synced",
        "synced, only the tower moved",
        "given features",
        "text alone, after sleep",
        "synced after sleep",
    ):
        assert results[state] < ROUNDING, state
    assert results["complaints"] == [] and results["most running"] == 320
    assert all(2 < length <= 7 for length in results["paused at"]) and results["stopped loop"] == 32
    assert results["put aside"] == [[9], 9]
    assert len(results["freed"]) == 12 and results["freed"] == sorted(results["freed"])
    assert results["seeds"] == [True, 1, 1]
    assert results["loaded"] == ("dummy" if lora_rank else "safetensors")
    assert results["no sync"] > ROUNDING and results["answered in a crowd"] == 40
    if not torch.cuda.is_available():  # bf16's rounding would hide these
        assert min(results["prefix cache kept"], results["image cache kept"], results["no tower"]) > 10 * ROUNDING

    first, again = results["samples"]
    samples = [tuple(tokens) for group in first for tokens in group]
    assert first == again or torch.cuda.is_available()
    assert len(set(samples)) > 8  # of 12, though the model's own defaults are greedy
    for tokens in samples:
        assert not set(tokens[:-1]) & set(results["stop_tokens"])
        assert tokens[-1] in results["stop_tokens"] or len(tokens) == 8


def test_training_on_two_ranks_and_judging_the_export(models, cases_file, tmp_path):
    options = {
        "engine": "vllm",
        "epochs": 2,
        "temperature": 0.6,
        "val_data": held_out(cases_file),
        "max_pixels": 80 * 80,
    }
    config = small_config(models("qwen3-real"), cases_file, tmp_path / "run", **options)
    path, ranks = write_config(tmp_path / "config.py", config), min(2, torch.cuda.device_count() or 2)
    assert "engine: vllm" in launch("train.py", path, "--max_steps=3", ranks=ranks).stdout
    launch_ranks("train.py", path)  # resumed, vLLM must get the checkpoint's weights in place of those that it loaded
    steps = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [line["step"] for line in steps] == [1, 2, 3, 4]
    assert all(0 < line["engine_gap"] < ROUNDING / 5 and line["kl"] > 1e-3 for line in steps)
    assert len({line["text"] for line in read_lines(tmp_path / "run/rollouts.jsonl")}) > 40  # of 48

    # An adapter on top, which vLLM has to be sent, since it reads only the base from disk.
    adapter = write_adapter(tmp_path / "run/final", tmp_path / "adapter", target_modules=["qkv", "up_proj"])
    for engine in ("vllm", "torch"):
        launch_ranks(
            "sample.py", "--ckpt", adapter, "--data", cases_file, "--engine", engine, "--out", tmp_path / engine
        )
    by_vllm, by_torch = read_lines(tmp_path / "vllm"), read_lines(tmp_path / "torch")
    assert len(by_vllm) == 8 and (by_vllm == by_torch or torch.cuda.is_available())


def uses_flashinfers_sampler():
    import pj.vllm_engine  # noqa: F401, I001
    from vllm import envs

    return envs.VLLM_USE_FLASHINFER_SAMPLER


def test_vllm_compiles_no_sampler_at_start():
    assert call(uses_flashinfers_sampler) is False


def notices_expandable_segments(variables):
    from vllm.device_allocator import alloc_conf

    return alloc_conf.expandable_segments_enabled_from_env(variables)


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_this_vllm_notices_expandable_segments(variable):
    """vLLM turns them off around its own memory pool, so we needn't. It must notice them for that."""
    assert call(notices_expandable_segments, {variable: "max_split_size_mb:512,expandable_segments:True"})
