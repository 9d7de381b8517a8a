"""What only a GPU can show: `make test-gpu`. Needs no download and no outside data."""

import copy
import json
from dataclasses import replace
from importlib.util import find_spec

import plain
import pytest
import small_models
import torch
from small_models import FAMILIES
from support import launch, noise, read_lines, results_in, small_config, write_config, write_lines
from test_exactness import assert_equals_plain
from transformers import AutoModelForImageTextToText
from two_updates import KL_COEF, REFERENCE_SCALE, TEMPERATURE, UPDATES, record, samples_of

import train
from pj import checkpoint, devices
from pj.attention import Segments
from pj.cases import read_cases
from pj.optimizer import MOMENTS, clip_and_step, make_optimizer
from pj.packing import FILLER, pack
from pj.sharding import load_policy, load_reference
from pj.weights import StoredWeights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def test_the_flash_kernel_equals_dense_attention():
    prompt, lengths, total = 300, [1, 130, 700], 1131
    owner = torch.repeat_interleave(torch.arange(4), torch.tensor([prompt, *lengths])).cuda()
    keys = [(owner == 0) | (owner == sample) for sample in range(4)]
    segments = Segments([prompt, *lengths], [int(k.sum()) for k in keys], torch.cat([k.nonzero()[:, 0] for k in keys]))
    q, k, v = (torch.randn(1, heads, total, 128, device="cuda").bfloat16().requires_grad_() for heads in (8, 2, 2))

    mask = ((owner[None] == 0) | (owner[None] == owner[:, None])).tril()
    scores = q.double() @ k.double().repeat_interleave(4, 1).mT * 0.1
    dense = (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v.double().repeat_interleave(4, 1)).transpose(1, 2)
    flash, direction = segments.attend(0, q, k, v, 0.1), torch.randn_like(dense)
    results = [(out, *torch.autograd.grad((out * direction).sum(), (q, k, v))) for out in (flash, dense)]
    for ours, expected in zip(*results, strict=True):
        assert plain.relative_error({"": ours}, {"": expected}) < 0.01


@pytest.mark.parametrize("name", FAMILIES)
def test_in_fp32_the_update_equals_the_plain_one(name, models, cases_file, monkeypatch):
    monkeypatch.setattr(devices, "compute_dtype", lambda: torch.float32)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    metrics, recorded = record(models(name), cases_file)
    recorded = [{key: on_cpu(tensors) for key, tensors in update.items()} for update in recorded]
    assert_equals_plain((metrics, recorded), models(name), cases_file)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("micro_batch_tokens", [1, 16384])
def test_in_bf16_the_gradient_is_as_close_as_transformers_own(name, micro_batch_tokens, models, cases_file):
    _, (first, second) = record(models(name), cases_file, micro_batch_tokens=micro_batch_tokens, lr=2.5e-7)
    cases, gradients = read_cases(str(cases_file), "train")[0], []
    for dtype, device in [(torch.float32, "cpu"), (torch.bfloat16, "cuda")]:
        model, processor = plain.load(models(name), dtype)
        sequences = [
            (plain.encode(processor, cases[r]), s.tokens, s.advantage) for r in UPDATES[0] for s in samples_of(r)
        ]
        model.to(device)
        reference = plain.scaled(model, REFERENCE_SCALE)
        gradients.append(
            on_cpu(plain.update(copy.deepcopy(model), model, reference, sequences, TEMPERATURE, KL_COEF)[3])
        )
    ours, theirs = (plain.relative_error(bf16, gradients[0]) for bf16 in (on_cpu(first["gradients"]), gradients[1]))
    print(f"\n{name}: error against fp32 is {ours:.4f}; plain bf16's is {theirs:.4f}")
    assert ours < 1.5 * theirs
    moved = [
        (first["weights"][key] != weight).float().mean()
        for key, weight in second["weights"].items()
        if "up_proj" in key
    ]
    assert min(moved) > 0.9, "the master weights must be fp32"


@pytest.mark.parametrize("name", FAMILIES)
def test_an_idle_ranks_filler_gives_every_weight_a_zero_gradient(name, models):
    policy = load_policy(StoredWeights(models(name)), small_config("m", "d", "o"))
    policy(pack([FILLER])).tempered.sum().backward()
    assert not any(parameter.grad.to_local().any() for parameter in policy.parameters())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_run_resumes_and_exports_in_bf16(name, models, cases_file, tmp_path):
    config = small_config(models(name), cases_file, tmp_path, epochs=2, val_data=str(cases_file), warmup_steps=2)
    train.train(replace(config, max_steps=2))
    train.train(config)
    steps = read_lines(tmp_path / "metrics.jsonl")[1:]
    assert len(steps) == 4 and all(line["engine_gap"] < 0.03 for line in steps)
    assert AutoModelForImageTextToText.from_pretrained(tmp_path / "final").dtype == torch.bfloat16


def test_torchrun_on_every_gpu_then_sample(models, cases_file, tmp_path):
    config = small_config(models("qwen3"), cases_file, tmp_path / "run", freeze_vision=True)
    launch("train.py", write_config(tmp_path / "config.py", config), ranks=torch.cuda.device_count())
    assert all(line["engine_gap"] < 0.03 for line in read_lines(tmp_path / "run/metrics.jsonl"))
    verdicts = launch("sample.py", "--ckpt", tmp_path / "run", "--data", cases_file).stdout.splitlines()
    assert [json.loads(line)["id"] for line in verdicts] == [f"q{i}" for i in range(8)]


@pytest.mark.parametrize("name", FAMILIES)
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
    reference, optimizer = load_reference(weights, policy, config), make_optimizer(policy, config.lr, offload=True)
    reference(pack([FILLER]))
    policy(pack([FILLER])).tempered.sum().backward()
    clip_and_step(optimizer)
    moments = [state[key] for state in optimizer.state.values() for key in MOMENTS]
    assert all(tensor.to_local().is_cpu for tensor in [*reference.parameters(), *moments])
    train.train(replace(config, max_steps=1))
    train.train(config)
    assert all(line["engine_gap"] < 0.03 and line["kl"] > 0 for line in read_lines(tmp_path / "metrics.jsonl"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_over_nccl_uneven_ranks_give_one_ranks_gradient(models, cases_file, tmp_path):
    job = (str(models("qwen3")), str(cases_file), {}, str(tmp_path / "result.pt"))
    launch("tests/two_updates.py", json.dumps([job]), ranks=2)
    two, one = torch.load(tmp_path / "result.pt")[1][0], record(models("qwen3"), cases_file)[1][0]
    assert plain.relative_error(two["gradients"], one["gradients"]) < 0.05


@pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")
@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_vllms_sleep_frees_its_share_and_a_sync_restores_it(variable, models, cases_file, tmp_path):
    script = ["tests/vllm_engine/scenario.py", models("qwen3"), cases_file, tmp_path / "results.json"]
    launch(*script, env={variable: "expandable_segments:True"})
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["share freed by sleep"] > 0.2  # of the 0.3 that it was given
    assert results["synced after sleep"] < 0.3 < results["no sync"]


@pytest.fixture(scope="module")
def qwen3_4b(tmp_path_factory):
    """The real architecture, with random weights."""
    if torch.cuda.mem_get_info()[1] < 75 * 2**30:
        pytest.skip("needs an 80 GB GPU")
    folder, processor = tmp_path_factory.mktemp("4b"), small_models.own_processor("qwen3")
    processor.save_pretrained(folder)
    config = small_models.qwen3_4b_config(processor.tokenizer.convert_tokens_to_ids)
    with torch.device("cuda"):
        AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


# Where eight GPUs would share them, the weights, gradients, moments and reference are 80 GB.
ON_ONE_GPU = {"offload_optimizer": True, "offload_reference": True}


@pytest.mark.parametrize("changes", [ON_ONE_GPU, {"lora_rank": 32}], ids=["full", "lora"])
def test_the_memory_estimate_beside_the_peak_at_the_papers_lengths(changes, qwen3_4b):
    changes = json.dumps(changes | {"max_prompt_tokens": 4096, "max_response_tokens": 32768})
    output = launch("tests/measured.py", "estimate_and_peak", qwen3_4b, changes, ranks=torch.cuda.device_count())
    result = results_in(output.stdout)[0]
    print(f"\n{changes}: estimated {result['estimate'] / 2**30:.1f} GiB, measured {result['peak'] / 2**30:.1f} GiB")
    assert 0.9 < result["estimate"] / result["peak"] < 1.35


@pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")
@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_the_4b_architecture_with_vllm_on_every_gpu(tensor_parallel, qwen3_4b, cases_file, tmp_path):
    """What the recipes run. LoRA keeps the checkpoint small, and lets it fit on a single GPU."""
    if (gpus := torch.cuda.device_count()) % tensor_parallel:
        pytest.skip("needs an even number of GPUs")
    options = {"engine": "vllm", "tensor_parallel": tensor_parallel, "lora_rank": 32, "max_response_tokens": 200}
    config = small_config(qwen3_4b, cases_file, tmp_path / "run", lr=1e-4, **options)
    launch("train.py", write_config(tmp_path / "config.py", config), ranks=gpus)
    assert all(0 < line["engine_gap"] < 0.1 for line in read_lines(tmp_path / "run/metrics.jsonl"))


def test_steps_of_the_full_qwen3_4b_architecture(qwen3_4b, tmp_path, monkeypatch):
    noise(1024, 1024).save(tmp_path / "a.png")
    row = {"image": "a.png", "question": "Q", "responses": ["Check the image. " * 25] * 3, "ranking": "ABC"}
    data = write_lines(tmp_path / "cases.jsonl", [row] * 8)
    monkeypatch.setattr(checkpoint, "save", lambda *arguments: None)  # it would take 53 GB of disk
    options = {"group_size": 5, "max_response_tokens": 200, "reward": lambda text, target: len(text) % 3, "lr": 7.5e-7}
    torch.cuda.reset_peak_memory_stats()
    train.train(small_config(qwen3_4b, data, tmp_path / "run", **options, **ON_ONE_GPU))
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    print(f"\n{steps}\npeak memory: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    assert all(0 < line["engine_gap"] < 0.1 and 0 < line["grad_norm"] < float("inf") for line in steps)
