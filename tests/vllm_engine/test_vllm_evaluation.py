"""evaluate.py must give the same verdicts through the torch engine, vLLM in its own ranks, and `vllm serve`."""

from dataclasses import replace

import plain
import pytest
import torch
from serve import vllm_serve
from small_models import sft_on_unsure_scores
from support import evaluated, launch, read_lines, shared, small_config, write_lines

import train
from pj.config import Config
from pj.data.rows import read_cases
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.training.sft import run_sft

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="in bf16, greedy verdicts differ between engines")


def texts(folder):
    rows = read_lines(folder / "out/judgments.jsonl")
    return {(row["judge"], row["bench"], row["probe"], row["row"]): row["text"] for row in rows if not row["error"]}


def assert_expected_scores_are_plain(folder, model, data):
    """For the judgments of rows without images, whose size the flags would change."""
    reference, cases = plain.load(model), read_cases(str(data), "train")[0]
    rows = [row for row in read_lines(folder / "out/judgments.jsonl") if (row["judge"], row["row"]) == (str(model), 1)]
    rows = [row for row in rows if row["bench"] == "perception" and row["scores"]]
    for row in rows:
        case = replace(cases[1], responses=row["responses"])
        assert row["scores"] == pytest.approx(plain.expected_scores(*reference, case, row["text"]), abs=0.01)
    assert len(rows) == 4 and all(score % 1 for row in rows for score in row["scores"])


def test_two_judges_take_turns_in_one_tensor_parallel_engine(models, cases_file, tmp_path):
    """With no torchrun, and no --tensor_parallel: the second judge's run has it, and the first must follow."""
    model = sft_on_unsure_scores(models("qwen2.5"), cases_file, tmp_path / "unsure")
    train.train(small_config(model, cases_file, tmp_path / "run", max_steps=1, lora_rank=2, lr=0.3, tensor_parallel=2))
    adapter = tmp_path / "run/final/adapter"
    flags = ["--ckpt", model, adapter, "--data", cases_file, "--max_response_tokens", 24, "--expected"]
    flags += ["--max_prompt_tokens", 1024, "--max_pixels", 80 * 80]
    on_vllm = ["--engine", "vllm", "--ranks", 2, "--out", tmp_path / "out"]
    launch("evaluate.py", *flags, *on_vllm)
    assert len(list(tmp_path.glob("out/replies/*"))) == 2  # a file for each judge and engine
    evaluated(tmp_path / "torch", *flags, "--engine", "torch")
    found = texts(tmp_path)
    assert found == texts(tmp_path / "torch") and len(found) >= 24
    assert len({found[str(judge), "perception", "seen", 0] for judge in (model, adapter)}) == 2
    assert_expected_scores_are_plain(tmp_path, model, cases_file)


def test_a_served_export_judges_as_it_does_locally(models, cases_file, tmp_path):
    """Its template doesn't open the thinking unless asked, and its images are scaled down."""
    train.train(small_config(models("qwen2.5-real"), cases_file, tmp_path / "run", max_steps=1, max_pixels=80 * 80))
    flags = ["--ckpt", tmp_path / "run/final", "--data", cases_file, "--bench", "perception", "audit", "--limit", 3]
    evaluated(tmp_path / "local", *flags, "--engine", "torch")
    with vllm_serve(tmp_path / "run/final", tmp_path / "log") as endpoint:
        evaluated(tmp_path / "served", *flags, "--endpoint", endpoint)
    local = texts(tmp_path / "local")
    assert local == texts(tmp_path / "served") and len(set(local.values())) > 10


def test_a_real_server_gives_expected_scores(models, cases_file, tmp_path):
    model = sft_on_unsure_scores(models("shallow"), cases_file, tmp_path / "unsure")
    flags = ["--ckpt", model, "--data", cases_file, "--max_response_tokens", 24, "--expected"]
    with vllm_serve(model, tmp_path / "log") as endpoint:
        evaluated(tmp_path, *flags, "--endpoint", endpoint)
    assert_expected_scores_are_plain(tmp_path, model, cases_file)


@pytest.mark.slow
def test_smolvlm_is_audited_alike_locally_and_on_a_server(tmp_path):
    """Untaught it gives no verdict that parses, so it is first taught the format of one score."""
    source = shared("mathvision/graded.jsonl")
    rows = [
        {"question": row["question"], "image": str(source.parent / row["image"]), "response": min(right, key=len)}
        for row in read_lines(source)
        if (right := [response["text"] for response in row["responses"] if response["correct"]])
    ]
    shortest = sorted(rows, key=lambda row: len(row["response"]))
    write_lines(tmp_path / "train.jsonl", shortest[:64:2])
    write_lines(tmp_path / "validation.jsonl", shortest[1:64:2])
    config = Config(
        train_data=str(tmp_path), freeze_vision=True, max_response_tokens=32, activation_checkpointing=False
    )
    config = replace(config, sft_steps=16, sft_batch_size=2, sft_lr=1e-4)
    source, judge = StoredWeights("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "judge"
    run_sft(source, judge, PromptEncoder(source.folder, {}, 512 * 512), config)
    flags = ["--ckpt", judge, "--data", tmp_path, "--bench", "audit", "--limit", 8]
    results = [evaluated(tmp_path / "local", *flags, "--engine", "torch")]
    with vllm_serve(judge, tmp_path / "log") as endpoint:
        results.append(evaluated(tmp_path / "served", *flags, "--endpoint", endpoint))
    local, served = texts(tmp_path / "local"), texts(tmp_path / "served")
    print(f"{sum(served.get(key) == text for key, text in local.items())} of {len(local)} verdicts are the same")
    assert (
        local == served and results[0]["metrics"] == results[1]["metrics"] and "bias/average" in results[0]["metrics"]
    )
