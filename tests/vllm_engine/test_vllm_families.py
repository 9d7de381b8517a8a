"""Real vLLM with the other families, and with a model that only it knows."""

import json

import plain
import pytest
import torch
from forked import launch_ranks
from support import read_lines

from pj.data.rows import read_cases


@pytest.mark.parametrize("name", ["qwen3.5", "internvl", "llava-onevision", "text-llama"])
def test_the_gap_is_rounding_from_disk_and_after_a_sync(name, models, cases_file, tmp_path):
    is_bf16 = name == "qwen3.5" or torch.cuda.is_available()  # vLLM has its recurrent kernels in no other precision
    flags = ["bf16"] if is_bf16 else []
    launch_ranks("tests/vllm_engine/family_gaps.py", models(name), cases_file, tmp_path / "gaps.json", *flags)
    print(gaps := json.loads((tmp_path / "gaps.json").read_text()))
    rounding = 0.05 if is_bf16 else 1e-5
    assert all(gaps[state] < rounding for state in ("from disk", "full", "lora"))
    assert min(gaps["full, no sync"], gaps["lora, no sync"]) > 4 * rounding


@pytest.mark.skipif(torch.cuda.is_available(), reason="in bf16, greedy verdicts differ between engines")
def test_another_model_judges_as_transformers_would(models, cases_file, tmp_path):
    flags = ["--data", cases_file, "--max_response_tokens", 6, "--max_prompt_tokens", 1024, "--no-shuffle"]
    launch_ranks("sample.py", "--ckpt", models("llava"), *flags, "--out", tmp_path / "out.jsonl")
    model, processor = plain.load(models("llava"))
    for case, verdict in zip(read_cases(str(cases_file), "train")[0], read_lines(tmp_path / "out.jsonl"), strict=True):
        inputs = plain.encode(processor, case)
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False, repetition_penalty=1.0)
        tokens = [
            t
            for t in tokens[0, inputs["input_ids"].shape[1] :].tolist()
            if t not in model.generation_config.eos_token_id
        ]
        assert verdict["text"] == processor.decode(tokens)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it runs there")
def test_qwen35_in_fp32_is_sent_to_the_torch_engine(models):
    flags = ["--ckpt", models("qwen3.5"), "--engine", "vllm", "--question", "Q", "--response", "a"]
    assert "--engine=torch" in launch_ranks("sample.py", *flags, status=2)
