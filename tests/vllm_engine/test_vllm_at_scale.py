"""Real vLLM engines that span ranks, and the paper's recipes on them."""

import signal
from collections import Counter

import pytest
import small_models
import torch
from forked import launch_ranks
from support import (
    assert_same_run,
    assert_whole_steps,
    held_out,
    read_lines,
    shortened,
    small_config,
    write_config,
    write_ppjd,
)

GPUS = torch.cuda.device_count()
ROUNDING = 0.06 if GPUS else 1e-5  # of the mean gap, in bf16 and in fp32


def test_four_ranks_as_two_engines_with_lora_until_a_signal(models, cases_file, tmp_path):
    """Six prompts on four ranks, with and without images. The signal reaches one rank, in the third rollout."""
    model = models("qwen2.5")
    start = small_models.write_adapter(model, tmp_path / "start", target_modules="all-linear")
    options = {"engine": "vllm", "tensor_parallel": 2, "base_adapter": str(start), "lora_rank": 4, "lr": 1e-2}
    options |= {"prompts_per_step": 6, "prompts_per_update": 3, "epochs": 9, "max_pixels": 80 * 80}
    path = write_config(tmp_path / "config.py", small_config(model, cases_file, tmp_path / "run", **options))
    path.write_text(f"""{path.read_text()}
import os, signal
from dataclasses import replace
from pj import vllm_engine
from pj.engines.base import Sampling

def _counted(self, jobs, max_in_flight, pausable, run=vllm_engine.VllmEngine._run, calls=[]):
    calls.append(1)
    print(f"rollout {{len(calls) - 1}} has {{max_in_flight}} requests\\n", end="", flush=True)  # 0 checks the sync
    if len(calls) == 4:
        jobs, self.encoder.stop_tokens = (replace(job, sampling=Sampling(3000)) for job in jobs), set()
        if os.environ["RANK"] == "3":
            os.kill(os.getpid(), signal.SIGTERM)
    outputs = list(run(self, jobs, max_in_flight, pausable))
    assert len(calls) < 4, "the signal did not cut the rollout short"
    return outputs

vllm_engine.VllmEngine._run = _counted
""")
    output = launch_ranks("train.py", path, ranks=4, status=128 + signal.SIGTERM)
    assert "saved step 2" in output
    # Ranks 0 and 1 have two prompts each, and ranks 2 and 3 one: no engine samples the other's.
    assert output.count("rollout 1 has 12 requests") == output.count("rollout 1 has 6 requests") == 2
    steps, rollouts = read_lines(tmp_path / "run/metrics.jsonl"), read_lines(tmp_path / "run/rollouts.jsonl")
    assert len(steps) == 2 and all(0 < line["engine_gap"] < ROUNDING for line in steps) and steps[1]["kl"] > 1e-3
    assert list(Counter((line["step"], line["id"]) for line in rollouts).values()) == [3] * 12


CARRY_OVER = {"engine": "vllm", "carry_over": 2, "importance_cap": 2.0, "prompts_per_step": 2, "temperature": 0.6}
CARRY_OVER |= {"max_response_tokens": 40, "max_pixels": 80 * 80, "lr": 3e-3}


def test_carry_over_on_an_engine_of_two_ranks(models, cases_file, tmp_path):
    options = CARRY_OVER | {"tensor_parallel": 2, "freeze_vision": True, "val_data": held_out(cases_file)}
    path = write_config(tmp_path / "config.py", small_config(models("qwen2.5"), cases_file, tmp_path, **options))
    launch_ranks("train.py", path, ranks=2)
    (_, *steps), rollouts = read_lines(tmp_path / "metrics.jsonl"), read_lines(tmp_path / "rollouts.jsonl")
    # The gap is at the sampling temperature here, so it also shows that the importance weights are right.
    assert 0 < max(line["engine_gap"] for line in steps) < ROUNDING and max(s["stale_share"] for s in steps) > 0.2
    assert Counter(line["id"] for line in rollouts) == {f"q{i}": 3 for i in range(8)}
    assert ["val/reward" in line for line in steps] == [False, True] * 2


@pytest.mark.slow
@pytest.mark.skipif(GPUS, reason="a GPU's kernels don't repeat bit for bit")
def test_carry_over_resumes_exactly(models, cases_file, tmp_path):
    config = small_config(models("qwen3"), cases_file, "set later", val_data=held_out(cases_file), **CARRY_OVER)
    path = write_config(tmp_path / "config.py", config)
    for run, steps in [("unbroken", 4), ("resumed", 2), ("resumed", 4)]:
        launch_ranks("train.py", path, f"--out_dir={tmp_path / run}", f"--max_steps={steps}", ranks=2)
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "ranks"),
    [
        ("qwen3_4b", "qwen3-real", 8),
        ("qwen3_8b", "qwen3-real", 2),
        ("flex_7b", "qwen2.5-real", 2),
        ("flex_32b", "qwen2.5", 4),  # with the real vocabulary, four CPU ranks spend minutes exchanging logits
    ],
)
def test_a_recipe_with_only_its_model_shrunk(name, family, ranks, tmp_path):
    untaught, flags = tmp_path / "untaught", []
    text = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128} if name == "flex_32b" else {}
    tower = {"num_heads": 4, "hidden_size": 128} if text else {}  # an engine of four ranks needs four heads
    small_models.build(family, untaught, tower, tied=name == "qwen3_4b", **text)
    model = small_models.sft_on_the_format(untaught, tmp_path / "model")
    if name == "flex_32b":
        start = small_models.write_adapter(model, tmp_path / "start", spread=0.003, target_modules="all-linear")
        flags = [f"--base_adapter={start}"]
    flags += shortened(model, write_ppjd(tmp_path / "ppjd"), tmp_path / "run")
    assert "engine: vllm" in launch_ranks("train.py", f"configs/{name}.py", *flags, ranks=ranks)
    assert_whole_steps(tmp_path / "run", ROUNDING)
