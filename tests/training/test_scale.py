"""What must hold at full size: sharding, streaming, long responses, offload and the memory plan."""

import io
import json
import os
import re
import shutil
from contextlib import redirect_stderr
from dataclasses import replace
from unittest.mock import patch

import forked
import plain
import pytest
import small_models
from measured import learn_from, peak_of_tensors
from support import ROOT, assert_same_run, launch, results_in, shared, small_config, stored_tensors

import train
from pj.config_files import from_command_line
from pj.runtime.errors import UserError
from pj.training import dry_run as planner
from pj.training import memory
from pj.training.memory import GIB, Machine, architecture, estimate, resident

REAL_CONFIGS = {"qwen3_4b": "qwen3-vl-4b-thinking", "qwen3_8b": "qwen3-vl-8b", "flex_7b": "qwen2.5-vl-7b-instruct"}


def recipe(name, *overrides):
    return from_command_line([str(ROOT / f"configs/{name}.py"), *overrides])[0]


@pytest.fixture(scope="module")
def real_config(tmp_path_factory):
    """real_config(recipe) is a folder with the config.json of that recipe's model."""

    def folder(name):
        if name in REAL_CONFIGS:
            return shared(f"models/{REAL_CONFIGS[name]}")
        config = json.loads((folder("flex_7b") / "config.json").read_text())  # the 32B differs only in its sizes
        config |= {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 27648}
        config |= {"num_attention_heads": 40, "num_key_value_heads": 8}
        config["vision_config"] |= {"intermediate_size": 3456, "out_hidden_size": 5120}
        (made := tmp_path_factory.mktemp("32b")).joinpath("config.json").write_text(json.dumps(config))
        return made

    return folder


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Its memory goes where a real model's does: into many layers, whose MLPs are wide."""
    folder = tmp_path_factory.mktemp("deep") / "model"
    small_models.build("qwen3", folder, num_hidden_layers=12, hidden_size=128, intermediate_size=512, vocab_size=4096)
    return folder


@pytest.mark.parametrize(
    ("name", "model", "own"),
    [
        ("qwen3_4b", "Qwen/Qwen3-VL-4B-Thinking", {"lr": 7.5e-7, "max_response_tokens": 32768}),
        ("qwen3_8b", "Qwen/Qwen3-VL-8B-Thinking", {"lr": 7.5e-7, "max_response_tokens": 32768}),
        ("flex_7b", "jongwooko/Flex-VL-7B", {"lr": 2.5e-7, "max_response_tokens": 24576}),
        (
            "flex_32b",
            "Qwen/Qwen2.5-VL-32B-Instruct",
            {"lr": 7.5e-6, "max_response_tokens": 24576, "lora_rank": 32, "lora_alpha": 32}
            | {"base_adapter": "sungnyun/Flex-VL-32B-LoRA", "tensor_parallel": 4},
        ),
    ],
)
def test_the_recipes_are_the_papers(name, model, own):
    shared = {"engine": "vllm", "out_dir": f"runs/{name}", "benchmarks": ["mllm-judge"]}
    assert recipe(name) == train.Config(model=model, **shared, **own)


def test_full_size_models_shard_over_8_ranks_and_export_the_real_tensor_names(real_config):
    folders = [real_config(name) for name in REAL_CONFIGS]
    by_rank = results_in(forked.run("tests/measured.py", "full_size", *folders, ranks=8))
    for folder, results in zip(folders, zip(*by_rank, strict=True), strict=True):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        parameters = index["metadata"]["total_size"] // 2
        assert results[0]["exported"].keys() == index["weight_map"].keys() and not results[0]["left_out"]
        assert sum(results[0]["exported"].values()) == sum(result["mine"] for result in results) == parameters
        assert max(result["mine"] for result in results) < 1.001 * parameters / 8


def test_no_rank_holds_the_whole_model_to_load_sync_or_export_it(deep_model, tmp_path):
    results = results_in(forked.run("tests/measured.py", "load_sync_and_export", deep_model, tmp_path / "out", ranks=8))
    source, exported = stored_tensors(deep_model), stored_tensors(tmp_path / "out")
    assert max(result["peak"] for result in results) < 0.7 * sum(tensor.nbytes for tensor in source.values())
    assert plain.relative_error(exported, source) == 0 and len(list((tmp_path / "out").glob("*.safetensors"))) > 4
    assert plain.relative_error(*(plain.load(folder)[0].state_dict() for folder in (tmp_path / "out", deep_model))) == 0


@pytest.mark.slow
def test_a_response_of_32768_tokens_with_the_real_vocabulary_trains_in_under_6_gb(models):
    [long] = results_in(launch("tests/measured.py", "long_response", models("qwen3-real"), 32768).stdout)
    print(f"the peak was {long['peak'] / 1e9:.2f} GB")
    assert long["peak"] < 6e9 and 0 < long["grad_norm"] < float("inf")


def test_memory_grows_linearly_with_length(models):
    config = small_config("m", "d", "o", kl_coef=0)
    short, middle, long = (
        peak_of_tensors(lambda n=n: learn_from(models("qwen3"), config, [n]), models("qwen3"))
        for n in (2200, 4400, 8800)
    )
    assert long - middle == pytest.approx(2 * (middle - short), rel=0.1)  # it would be 4 times for a square


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"lora_rank": 8}, {"activation_checkpointing": False}], ids=str)
def test_the_estimate_is_near_the_measured_peak(changes, deep_model):
    changes = json.dumps(changes | {"max_prompt_tokens": 256, "max_response_tokens": 1024})
    [result, _] = results_in(forked.run("tests/measured.py", "estimate_and_peak", deep_model, changes, ranks=2))
    print(changes, result)
    assert 0.9 < result["estimate"] / result["peak"] < 1.35


@pytest.mark.slow
@pytest.mark.parametrize("name", [*REAL_CONFIGS, "flex_32b"])
def test_the_estimate_is_near_a_traced_update_at_full_size(name, real_config):
    result = results_in(launch("tests/traced.py", f"configs/{name}.py", real_config(name)).stdout)
    print(f"{name}: traced {result['peak'] / GIB:.1f} GiB, estimated {result['estimate'] / GIB:.1f} GiB")
    assert 0.9 < result["estimate"] / result["peak"] < 1.35


def test_offloading_changes_nothing_in_the_result(models, cases_file, tmp_path):
    """On a CPU nothing moves, but the optimizer does step a weight at a time, and FSDP takes its offloading path."""
    config = small_config(models("qwen3"), cases_file, tmp_path / "plain", epochs=2, max_steps=3)
    train.train(config)
    config = replace(config, out_dir=str(tmp_path / "offloaded"), offload_optimizer=True, offload_reference=True)
    train.train(replace(config, max_steps=2))
    train.train(config)
    assert_same_run(tmp_path / "plain", tmp_path / "offloaded")


def test_the_4b_models_share_of_each_gpu_as_worked_by_hand(real_config):
    config, machine, parameters = recipe("qwen3_4b"), Machine(8, 80e9), 8_875_631_616 / 2  # from its index
    shape = architecture(real_config("qwen3_4b"), config)
    assert resident(shape, config, machine) == parameters * (4 + 8 + 2) / 8
    assert (
        resident(shape, replace(config, offload_optimizer=True, offload_reference=True), machine) == parameters * 4 / 8
    )
    keys_and_values = 2 * 36 * 8 * 128 * 2 * (4096 + 32768)
    assert estimate(shape, config, machine).engine_minimum == 2 * parameters + keys_and_values + 3 * GIB


@pytest.mark.parametrize("name", [*REAL_CONFIGS, "flex_32b"])
def test_the_docs_give_the_plans_figures_and_each_recipe_fits_the_papers_machine(name, real_config, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    report = dry_run(recipe(name, f"--model={real_config(name)}"))
    assert "unlikely to fit" not in report
    rollout, longest = re.search(r"rollout +([\d.]+) GiB.* and ([\d.]+) GiB for the longest", report, re.S).groups()
    assert (
        f"| `{name}` | {float(rollout):.0f} GiB | {float(longest):.0f} GiB |" in (ROOT / "docs/hardware.md").read_text()
    )


@pytest.mark.parametrize(
    ("name", "overrides", "gpus", "remedy"),
    [
        ("flex_32b", ["--tensor_parallel=1"], 8, "--tensor_parallel=4"),
        ("qwen3_4b", ["--micro_batch_tokens=500000"], 8, "--micro_batch_tokens=16384"),
        ("qwen3_4b", ["--activation_checkpointing=False"], 8, "--activation_checkpointing=True"),
        ("qwen3_4b", ["--engine_memory=0.95"], 8, "--engine_memory=0.5"),
        ("qwen3_4b", [], 1, "--offload_optimizer=True"),
        ("qwen3_8b", [], 1, "--lora_rank=32"),
    ],
)
def test_what_will_not_fit_is_warned_of_and_a_listed_remedy_helps(name, overrides, gpus, remedy, real_config):
    os.environ["WORLD_SIZE"] = str(gpus)
    flags = [f"--model={real_config(name)}", *overrides]
    warning = dry_run(recipe(name, *flags)).partition("unlikely to fit")[2]
    assert remedy[2:].partition("=")[0] in warning
    assert "unlikely to fit" not in dry_run(recipe(name, *flags, remedy))


def dry_run(config):
    with redirect_stderr(io.StringIO()) as plan, patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        planner.dry_run(config)
    return plan.getvalue()


def test_an_engine_that_vllm_could_not_split_is_refused(real_config, monkeypatch, capsys):
    assert memory.tensor_parallel_sizes(real_config("flex_7b"), 8) == [1, 2, 4]  # 28 heads
    monkeypatch.setenv("WORLD_SIZE", "6")
    with pytest.raises(UserError, match=r"tensor_parallel = 4 must divide .*\(6\).* Use 1 or 2"):
        memory.print_plan(recipe("flex_32b"), real_config("flex_32b"), "vllm", memory.this_machine(1))
    memory.print_plan(recipe("flex_32b"), real_config("flex_32b"), "torch", memory.this_machine(1))
    assert "estimated" in capsys.readouterr().out


def test_too_small_a_disk_is_foreseen(real_config, monkeypatch, tmp_path):
    config, usage = (
        recipe("qwen3_4b", f"--model={real_config('qwen3_4b')}", f"--out_dir={tmp_path}/a"),
        shutil.disk_usage("/"),
    )
    for free, warned in [(200e9, True), (240e9, False)]:  # four checkpoints of 53 GB, and two exports of 9
        monkeypatch.setattr(shutil, "disk_usage", lambda path, free=free: usage._replace(free=free))
        assert ("lower keep_checkpoints" in dry_run(config)) == warned


def test_torchruns_short_patience_is_pointed_out(real_config, monkeypatch):
    config = recipe("qwen3_4b", f"--model={real_config('qwen3_4b')}")
    assert "--shutdown-timeout" not in dry_run(config)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert "--shutdown-timeout" in dry_run(config)
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")
    assert "--shutdown-timeout" not in dry_run(config)
