"""The check of a GPU machine, `make test-gpu`, in order: the likeliest failures come first.

It needs no download and no outside data. What needs vLLM, a second GPU or 80 GB is skipped without.
"""

import copy
import json
import re
import sys
from dataclasses import replace
from importlib.util import find_spec

import plain
import pytest
import small_models
import torch
from small_models import FAMILIES
from support import NGRAM_DRAFTS, held_out, noise, read_lines, results_in, small_config, write_config, write_lines
from test_exactness import assert_equals_plain
from transformers import AutoModelForImageTextToText
from two_updates import KL_COEF, REF_MODEL_SCALE, TEMPERATURE, UPDATES, record, samples_of

import train
from pj.data.rows import read_cases
from pj.fsdp import clip_and_step, load_policy, load_ref_model, make_optimizer
from pj.models.layers import attend_within_windows, flash_attn
from pj.models.weights import StoredWeights
from pj.packing import Segments, pack
from pj.runtime import devices
from pj.runtime.offload import MOMENTS
from pj.training.balance import DUMMY_GROUP

DEVICE, GPUS = devices.device(), devices.gpu_count()
RANKS = GPUS or 2  # without a GPU this is a rehearsal
# Where eight GPUs would share them, the weights, gradients, moments and ref_model of the 4B are 80 GB.
OFFLOAD = {"offload_optimizer": True, "offload_reference": True} if GPUS < 2 else {}
MEMORY_OF_EACH_GPU = "from torch import cuda; print([list(cuda.mem_get_info(i)) for i in range(cuda.device_count())])"

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed, and the recipes need it")
needs_two = pytest.mark.skipif(RANKS < 2, reason="there is only one GPU")


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def gaps_in(run_folder):
    return [line["engine_gap"] for line in read_lines(run_folder / "metrics.jsonl") if line["step"]]


@pytest.fixture(scope="module")
def qwen3_4b(tmp_path_factory, models):
    """The real architecture, with random weights."""
    if not GPUS:
        return models("qwen3")
    if torch.cuda.mem_get_info()[1] < 75 * 2**30:
        pytest.skip("it needs a GPU of 80 GB")
    folder, processor = tmp_path_factory.mktemp("4b"), small_models.own_processor("qwen3")
    processor.save_pretrained(folder)
    config = small_models.qwen3_4b_config(processor.tokenizer.convert_tokens_to_ids)
    with DEVICE:
        AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def test_torch_has_kernels_for_the_gpu_and_its_memory_is_free(run, record_property):
    ones = torch.ones(64, 64, dtype=torch.bfloat16, device=DEVICE)
    assert (ones @ ones).eq(64).all()
    if GPUS:
        record_property("GPUs", f"{GPUS} x {torch.cuda.get_device_name()}")
        assert torch.cuda.get_device_capability() >= (8, 0), "bf16 and flash attention need an A100 or later"
        # Asked in another process, since asking leaves a CUDA context on each GPU.
        for gpu, (free, total) in enumerate(json.loads(run("-c", MEMORY_OF_EACH_GPU).splitlines()[-1])):
            assert total - free < 4 * 2**30, f"another process is using GPU {gpu}: see nvidia-smi"


def test_flash_attn_imports_if_it_is_installed(record_property):
    record_property("kernel", "flash-attn's" if flash_attn else "torch's own")
    is_hidden = sys.modules.get("flash_attn", "absent") is None  # by devices.load_flash_attn
    assert not is_hidden, "build flash-attn again for this torch, or pip uninstall flash-attn"


@needs_vllm
def test_vllm_starts_frees_its_memory_and_takes_new_weights(models, cases_file, tmp_path, run):
    """Under the allocator setting that clashes with its sleep, which many machines have by default."""
    expandable = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], "expandable_segments:True")
    run("tests/vllm_engine/scenario.py", models("qwen3"), cases_file, tmp_path / "results.json", env=expandable)
    results = json.loads((tmp_path / "results.json").read_text())
    assert not GPUS or results["share freed by sleep"] > 0.2  # of the 0.3 that it was given
    for state in ("given features", "text alone, after sleep", "synced after sleep"):
        assert results[state] < 0.3 < results["no sync"], state


def test_torchrun_trains_on_every_gpu_and_evaluate_uses_them_all(models, cases_file, tmp_path, run, record_property):
    engine = "vllm" if find_spec("vllm") else "torch"
    record_property("engine", engine)
    config = small_config(models("qwen3"), cases_file, tmp_path / "run", engine=engine)
    run("train.py", write_config(tmp_path / "config.py", config), ranks=RANKS)
    assert max(gaps_in(tmp_path / "run")) < {"torch": 0.03, "vllm": 0.1}[engine]
    flags = ["--data", cases_file, "--engine", engine, "--out", tmp_path / "out", *([] if GPUS else ["--ranks", RANKS])]
    output = run("evaluate.py", "--ckpt", tmp_path / "run", *flags)
    assert (f"starting {RANKS} ranks" in output) == (RANKS > 1) and (tmp_path / "out/report.html").exists()


def test_the_flash_kernel_equals_dense_attention():
    prompt, lengths, total = 300, [1, 130, 700], 1131
    owner = torch.repeat_interleave(torch.arange(4), torch.tensor([prompt, *lengths])).to(DEVICE)
    keys = [(owner == 0) | (owner == sample) for sample in range(4)]
    segments = Segments([prompt, *lengths], [int(k.sum()) for k in keys], torch.cat([k.nonzero()[:, 0] for k in keys]))
    q, k, v = (torch.randn(1, heads, total, 128, device=DEVICE).bfloat16().requires_grad_() for heads in (8, 2, 2))

    mask = ((owner[None] == 0) | (owner[None] == owner[:, None])).tril()
    scores = q.double() @ k.double().repeat_interleave(4, 1).mT * 0.1
    dense = (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v.double().repeat_interleave(4, 1)).transpose(1, 2)
    flash, direction = segments.attend(0, q, k, v, 0.1), torch.randn_like(dense)
    results = [(out, *torch.autograd.grad((out * direction).sum(), (q, k, v))) for out in (flash, dense)]
    for ours, expected in zip(*results, strict=True):
        assert plain.relative_error({"": ours}, {"": expected}) < 0.01


@pytest.mark.parametrize("head_size", [64, 72, 80])  # of Qwen3-VL-4B's tower, the 8B's and Qwen2.5-VL's
def test_the_towers_flash_kernel_equals_dense_attention(head_size):
    sizes = torch.tensor([0, 64, 64, 16, 4, 700, 64], device=DEVICE)
    bounds, owner = sizes.cumsum(0).int(), torch.repeat_interleave(sizes)
    qkv = torch.randn(len(owner), 3, 4, head_size, device=DEVICE).bfloat16().requires_grad_()

    q, k, v = qkv.double().permute(1, 2, 0, 3)
    dense = ((q @ k.mT * 0.1).masked_fill(owner[None] != owner[:, None], -torch.inf).softmax(-1) @ v).transpose(0, 1)
    flash, direction = attend_within_windows(*qkv.unbind(1), bounds, 0.1), torch.randn_like(dense)
    results = [(out, *torch.autograd.grad((out * direction).sum(), qkv)) for out in (flash, dense)]
    for ours, expected in zip(*results, strict=True):
        assert plain.relative_error({"": ours}, {"": expected}) < 0.01


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3.5", "internvl", "llava-onevision"])
def test_in_bf16_the_gradient_is_as_close_as_transformers_own(name, models, cases_file, monkeypatch, record_property):
    monkeypatch.setattr(devices, "compute_dtype", lambda: torch.bfloat16)  # for a rehearsal
    _, (first, second) = record(models(name), cases_file, lr=2.5e-7)
    cases, gradients = read_cases(str(cases_file), "train")[0], []
    for dtype, device in [(torch.float32, "cpu"), (torch.bfloat16, DEVICE)]:
        model, processor = plain.load(models(name), dtype)
        sequences = [
            (plain.encode(processor, cases[r]), s.tokens, s.advantage) for r in UPDATES[0] for s in samples_of(r)
        ]
        model.to(device)
        ref_model = plain.scaled(model, REF_MODEL_SCALE)
        gradients.append(
            on_cpu(plain.update(copy.deepcopy(model), model, ref_model, sequences, TEMPERATURE, KL_COEF)[3])
        )
    whole = gradients[0] | on_cpu(first["gradients"])  # ours has none for a weight that is never used
    ours, theirs = (plain.relative_error(bf16, gradients[0]) for bf16 in (whole, gradients[1]))
    record_property("error against fp32", f"{ours:.4f}, and transformers' {theirs:.4f}")
    assert ours < 1.5 * theirs
    moved = [
        (first["weights"][key] != weight).float().mean()
        for key, weight in second["weights"].items()
        if "up_proj" in key
    ]
    assert min(moved) > 0.9, "the master weights must be fp32"


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3.5"])
def test_a_run_resumes_and_exports_in_bf16(name, models, cases_file, tmp_path):
    config = small_config(models(name), cases_file, tmp_path, epochs=2, val_data=held_out(cases_file), sft_steps=2)
    train.train(replace(config, max_steps=2))
    train.train(config)
    steps = read_lines(tmp_path / "metrics.jsonl")[1:]
    assert len(steps) == 4 and all(line["engine_gap"] < 0.03 for line in steps)
    assert AutoModelForImageTextToText.from_pretrained(tmp_path / "final").dtype == devices.compute_dtype()


@needs_vllm
def test_qwen35_syncs_with_vllm(models, cases_file, tmp_path, run, record_property):
    record_property("kernels", "flash-linear-attention's" if find_spec("fla") else "transformers' own")
    run("tests/vllm_engine/family_gaps.py", models("qwen3.5"), cases_file, tmp_path / "gaps.json", "bf16")
    gaps = json.loads((tmp_path / "gaps.json").read_text())
    assert max(gaps["from disk"], gaps["full"], gaps["lora"]) < 0.05 and gaps["full, no sync"] > 0.2


def write_4b_config(path, config, *lines):
    """Random weights sample tokens that the small tokenizer lacks, so a reward that read the text would never vary."""
    reward = ["import random", "def reward(completion, target): return random.random()"]
    path.write_text("\n".join([write_config(path, config).read_text(), *reward, *lines]))
    return path


def train_with_vllm(model, cases_file, folder, run, tensor_parallel, **changes):
    """LoRA keeps the checkpoint small, and lets the 4B fit on a single GPU."""
    options = {"engine": "vllm", "tensor_parallel": tensor_parallel, "lora_rank": 32, "max_response_tokens": 200}
    config = small_config(model, cases_file, folder / "run", lr=1e-4, **options, **changes)
    run("train.py", write_4b_config(folder / "config.py", config), ranks=RANKS - RANKS % tensor_parallel)
    assert all(0 < gap < 0.1 for gap in gaps_in(folder / "run"))


@needs_vllm
def test_the_4b_trains_with_vllm_on_every_gpu(qwen3_4b, cases_file, tmp_path, run):
    train_with_vllm(qwen3_4b, cases_file, tmp_path, run, tensor_parallel=1)


PREEMPTIONS = """
from vllm.v1.core.sched.scheduler import Scheduler

def _announced(*arguments, preempt=Scheduler._preempt_request, **options):
    print("preempted", flush=True)
    return preempt(*arguments, **options)

Scheduler._preempt_request = _announced

from pj.rollout import Sampler

def _of_full_length(self, groups, jobs=Sampler.jobs):  # or a small model would stop before the cache is full
    self.engine.encoder.stop_tokens = set()
    return jobs(self, groups)

Sampler.jobs = _of_full_length
"""
UNSAVED = ["from pj.training import checkpoint", "checkpoint.save = lambda *arguments: None"]  # the 4B's takes 53 GB


@needs_vllm
def test_the_4b_trains_in_full_with_vllm_and_a_cache_that_overflows(qwen3_4b, cases_file, tmp_path, run):
    """Under LoRA vLLM never runs its own tower. Here it does, and it has to compute preempted samples again."""
    small_cache = {"block_size": 32, "num_gpu_blocks_override": 20}
    options = {"engine": "vllm", "engine_memory": 0.25, "vllm_args": small_cache, "group_size": 5, "lr": 7.5e-7}
    options |= {"max_prompt_tokens": 400, "max_response_tokens": 200, "max_steps": 1} | OFFLOAD
    config = small_config(qwen3_4b, cases_file, tmp_path / "run", **options)
    path = write_4b_config(tmp_path / "config.py", config, "import pj.vllm_engine", PREEMPTIONS, *UNSAVED)
    output = run("train.py", path, ranks=RANKS)
    assert "preempted" in output
    assert re.search(r"KV cache holds 6\d\d tokens", output), "20 blocks of 32, less what vLLM rounds away"
    assert 0 < gaps_in(tmp_path / "run")[0] < 0.1


@needs_vllm
@pytest.mark.parametrize("name", ["drafts", "fp8 cache", "faster all-reduce"])
def test_vllm_args_survive_sleep_and_sync(name, models, cases_file, tmp_path, run, record_property):
    arguments, tensor_parallel = {
        "drafts": (NGRAM_DRAFTS, 1),
        "fp8 cache": ({"kv_cache_dtype": "fp8"}, 1),
        "faster all-reduce": ({"disable_custom_all_reduce": False}, 2),
    }[name]
    if tensor_parallel > RANKS:
        pytest.skip("there is only one GPU")
    if name == "fp8 cache" and not GPUS:
        pytest.skip("our CPU build of vLLM has no FP8 kernels")
    train_with_vllm(models("qwen2.5"), cases_file, tmp_path, run, tensor_parallel, vllm_args=arguments)
    record_property("engine_gap", f"{max(gaps_in(tmp_path / 'run')):.1e}")


def test_the_4b_fits_as_estimated_at_the_papers_lengths(qwen3_4b, run, record_property):
    lengths = {"max_prompt_tokens": 4096, "max_response_tokens": 32768} if GPUS else {"max_prompt_tokens": 164}
    output = run("tests/measured.py", "estimate_and_peak", qwen3_4b, json.dumps(OFFLOAD | lengths), ranks=RANKS)
    result = results_in(output)[0]
    record_property("GiB", f"{result['estimate'] / 2**30:.1f} estimated, {result['peak'] / 2**30:.1f} measured")
    assert not GPUS or 0.9 < result["estimate"] / result["peak"] < 1.35


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3.5"])
def test_lora_on_a_starting_adapter_in_bf16(name, models, cases_file, tmp_path):
    start = small_models.write_adapter(models(name), tmp_path / "start", target_modules=["q_proj", "up_proj"])
    options = {"base_adapter": str(start), "lora_rank": 4, "lr": 1e-2, "epochs": 2}
    config = small_config(models(name), cases_file, tmp_path / "run", **options)
    train.train(replace(config, max_steps=2))
    train.train(config)
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert all(line["engine_gap"] < 0.03 for line in steps) and steps[-1]["kl"] > 1e-3


def test_offloading_frees_the_gpu_and_survives_a_resume(models, cases_file, tmp_path):
    config = small_config(models("qwen3"), cases_file, tmp_path, offload_reference=True, offload_optimizer=True)
    weights = StoredWeights(config.model)
    policy = load_policy(weights, config)
    ref_model, optimizer = (
        load_ref_model(weights, policy, config),
        make_optimizer(policy, config.lr, offload=True),
    )
    ref_model(pack([DUMMY_GROUP]))
    policy(pack([DUMMY_GROUP])).tempered.sum().backward()
    clip_and_step(optimizer)
    moments = [state[key] for state in optimizer.state.values() for key in MOMENTS]
    assert all(tensor.to_local().is_cpu for tensor in [*ref_model.parameters(), *moments])
    train.train(replace(config, max_steps=1))
    train.train(config)
    assert all(line["engine_gap"] < 0.03 and line["kl"] > 0 for line in read_lines(tmp_path / "metrics.jsonl"))


@pytest.mark.parametrize("name", FAMILIES)
def test_in_fp32_the_update_equals_the_plain_one(name, models, cases_file, monkeypatch):
    monkeypatch.setattr(devices, "compute_dtype", lambda: torch.float32)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    metrics, recorded = record(models(name), cases_file)
    recorded = [{key: on_cpu(tensors) for key, tensors in update.items()} for update in recorded]
    assert_equals_plain((metrics, recorded), models(name), cases_file)


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3.5"])
def test_an_idle_ranks_filler_gives_every_weight_a_zero_gradient(name, models):
    policy = load_policy(StoredWeights(models(name)), small_config("m", "d", "o"))
    policy(pack([DUMMY_GROUP])).tempered.sum().backward()
    assert not any(parameter.grad.to_local().any() for parameter in policy.parameters())


def test_uneven_ranks_give_one_ranks_gradient(models, cases_file, tmp_path, run):
    job = (str(models("qwen3")), str(cases_file), {}, str(tmp_path / "result.pt"))
    run("tests/two_updates.py", json.dumps([job]), ranks=2, share_a_gpu=GPUS < 2)
    two, one = torch.load(tmp_path / "result.pt")[1][0], record(models("qwen3"), cases_file)[1][0]
    assert plain.relative_error(two["gradients"], one["gradients"]) < 0.05


def test_two_ranks_save_a_run_that_one_resumes(models, cases_file, tmp_path, run):
    options = {"val_data": held_out(cases_file), "sft_steps": 2, "carry_over": 2, "importance_cap": 2.0, "epochs": 2}
    config = small_config(models("qwen3"), cases_file, tmp_path / "run", **options)
    run("train.py", write_config(tmp_path / "config.py", config), "--max_steps=2", ranks=2, share_a_gpu=GPUS < 2)
    train.train(config)
    gaps = gaps_in(tmp_path / "run")
    assert len(gaps) == 4 and max(gaps) < 0.03


@needs_vllm
@needs_two
def test_one_vllm_engine_spans_two_gpus(models, cases_file, tmp_path, run):
    train_with_vllm(models("qwen2.5"), cases_file, tmp_path, run, tensor_parallel=2)


def test_the_4b_trains_in_full_with_the_torch_engine(qwen3_4b, tmp_path, run):
    noise(*[1024 if GPUS else 64] * 2).save(tmp_path / "a.png")
    responses = ["Check the image. " * 25 + letter for letter in "abc"]
    row = {"image": "a.png", "question": "Q", "responses": responses, "ranking": "ABC"}
    data = write_lines(tmp_path / "cases.jsonl", [row] * 8)
    config = small_config(qwen3_4b, data, tmp_path / "run", group_size=5, max_response_tokens=200, lr=7.5e-7, **OFFLOAD)
    run("train.py", write_4b_config(tmp_path / "config.py", config, *UNSAVED), ranks=RANKS)
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert all(0 < line["engine_gap"] < 0.1 and 0 < line["grad_norm"] < float("inf") for line in steps)
