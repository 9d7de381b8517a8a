"""Each family against transformers' own forward pass.

To check another: pytest tests/models/test_families.py -k packed_logprobs --model FOLDER
"""

import json
import shutil
from pathlib import Path

import forked
import plain
import pytest
import torch
from safetensors.torch import save_file
from small_models import ALL, FAMILIES, TEXT_ONLY, qwen35_4b_config, write_adapter
from stand_in_hub import serving
from support import launch, read_lines, small_config, stored_tensors, write_lines
from test_exactness import assert_equals_plain
from two_updates import record, samples_of

import train
from pj import Judge, UserError
from pj.data.rows import read_cases
from pj.data.verdict_format import VerdictFormat
from pj.fsdp import load_policy
from pj.models.delta_net import DeltaNet
from pj.models.folders import has_tower, read_model_config
from pj.models.layers import empty_model, engine_weights
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.packing import Segments, pack
from pj.samples import Group, Sample
from pj.training import memory

# The first three have these tests, and more, in other files. One text-only model stands for the rest.
OTHERS = [name for name in ALL if name not in FAMILIES + TEXT_ONLY] + TEXT_ONLY[:1]


def pytest_generate_tests(metafunc):
    if "any_model" in metafunc.fixturenames:
        metafunc.parametrize("any_model", [given] if (given := metafunc.config.getoption("--model")) else ALL)


@pytest.fixture(scope="module")
def data_for(cases_file):
    text_alone = write_lines(
        cases_file.with_name("text.jsonl"), [row | {"images": []} for row in read_lines(cases_file)]
    )
    return lambda folder: str(cases_file if has_tower(read_model_config(folder)) else text_alone)


def policy_of(folder):
    return load_policy(StoredWeights(folder), small_config(folder, "-", "-"), trainable=False)


@torch.no_grad()
def test_packed_logprobs_equal_transformers(any_model, models, data_for):
    """Three groups in one row: with one image, none and two."""
    folder = models(any_model) if any_model in ALL else Path(any_model)
    encoder, cases = PromptEncoder(folder, plain.SYSTEM_MESSAGES), read_cases(data_for(folder), "train")[0][:3]
    encoder.verdict_format = VerdictFormat()  # an export has its own prompt, which `plain` doesn't read
    ours = policy_of(folder)(pack([Group(encoder.prompt(case), samples_of(row)) for row, case in enumerate(cases)]))
    model, processor = plain.load(folder)
    inputs = [plain.encode(processor, case) for case in cases]
    theirs = [plain.logprobs(model, inputs[row], sample.tokens) for row in range(3) for sample in samples_of(row)]
    torch.testing.assert_close(ours.tempered, torch.cat(theirs), atol=1e-4, rtol=1e-5)


@torch.no_grad()
def test_a_recurrent_layer_left_to_itself_leaks_one_sample_into_the_next(models, cases_file, monkeypatch):
    prompt = PromptEncoder(models("qwen3.5"), {}).prompt(read_cases(str(cases_file), "train")[0][0])
    policy = policy_of(models("qwen3.5"))

    def leak():
        batches = (pack([Group(prompt, [Sample(first, []), Sample([8, 9, 10], [])])]) for first in ([5] * 3, [6] * 3))
        return torch.sub(*(policy(batch).tempered[3:] for batch in batches)).abs().max()

    assert leak() == 0
    monkeypatch.setattr(Segments, "recur", lambda self, layer, scan, inputs: scan(inputs, None)[0])
    assert leak() > 0.01


def test_loss_and_gradients_equal_the_plain_ones_on_one_and_two_ranks(models, data_for, tmp_path):
    settings = [(name, {}) for name in OTHERS] + [
        (name, {"freeze_vision": True, "micro_batch_tokens": 1}) for name in OTHERS[:3]
    ]
    jobs = [(str(models(n)), data_for(models(n)), c, str(tmp_path / f"{i}.pt")) for i, (n, c) in enumerate(settings)]
    forked.run("tests/two_updates.py", json.dumps(jobs), ranks=2)
    for folder, data, changes, out in jobs:
        for result in [torch.load(out)] + ([] if changes else [record(Path(folder), data)]):
            assert_equals_plain(result, folder, data)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_it_trains_exports_and_judges(name, lora_rank, models, data_for, cases_file, tmp_path):
    source, final = shutil.copytree(models(name), tmp_path / "source"), tmp_path / "run/final"
    if name == "qwen3.5":  # the real files also hold a head for speculative decoding
        save_file(stored_tensors(source) | {"mtp.fc.weight": torch.ones(2, 2)}, source / "model.safetensors")
    start = write_adapter(source, tmp_path / "start", target_modules=["up_proj"]) if lora_rank else None
    options = {"lora_rank": lora_rank, "base_adapter": start and str(start), "max_pixels": 32 * 32}
    train.train(small_config(source, data_for(source), tmp_path / "run", **options))
    assert all(line["engine_gap"] < 1e-5 < line["grad_norm"] for line in read_lines(tmp_path / "run/metrics.jsonl"))

    assert (
        0 < plain.relative_error(stored_tensors(final), stored_tensors(source)) < 0.2
    )  # which compares their keys too
    loaded = dict(plain.load(final)[0].named_parameters())
    merged = StoredWeights(source, [str(final / "adapter")]) if lora_rank else StoredWeights(final)
    assert plain.relative_error(dict(engine_weights(merged)), loaded) < 1e-6

    case, judge = read_cases(str(cases_file), "train")[0][2], Judge(final)
    if name in TEXT_ONLY:
        assert "reads only text" in next(judge.judge([case])).error
    else:
        as_trained, whole = (PromptEncoder(source, {}, limit).prompt(case).tokens for limit in (32 * 32, None))
        assert judge.model.encoder.prompt(case).tokens == as_trained != whole and next(judge.judge([case])).text


def test_training_refuses_another_model_before_it_fetches_the_weights(models, cases_file, tmp_path):
    with serving({"someone/llava": models("llava")}) as (hub, sent):
        flags = [
            "--model=someone/llava",
            "--engine=torch",
            f"--train_data={cases_file}",
            f"--out_dir={tmp_path / 'run'}",
        ]
        result = launch("train.py", "qwen3_4b", *flags, env=hub | {"HF_HUB_CACHE": str(tmp_path)}, check=False)
    assert result.returncode == 2 and "model_type is 'llava'" in result.stderr and "docs/models.md" in result.stderr
    assert sent and "safetensors" not in str(sent)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "mistral", "sliding_window": 8}, "sliding window"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 0}, "sliding window"),
        ({"model_type": "internvl", "text_config": {"model_type": "gemma2"}}, "language model is 'gemma2'"),
        ({"model_type": "internvl_chat", "auto_map": {}}, "needs its own code"),
    ],
)
def test_a_known_name_on_another_architecture_is_refused(config, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=reason):
        empty_model(tmp_path)


def test_the_memory_plan_knows_what_a_recurrent_layer_saves():
    """At Qwen3.5-4B's heads, with transformers' own kernels."""
    (text := qwen35_4b_config(lambda token: 0).text_config).hidden_size = 64
    layer, saved, tokens = DeltaNet(text, 0).bfloat16(), {}, 256

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(torch.randn(1, tokens, 64).bfloat16(), lambda _, scan, inputs: scan(inputs, None)[0])
    print(measured := sum(saved.values()) / (4 * tokens * layer.value_dim))
    assert 1 <= memory.DELTA_RULE_TENSORS / measured < 1.3


def test_a_template_that_must_be_asked_to_think_and_line_breaks_that_are_added_tokens(models, data_for, tmp_path):
    tokenizer = plain.load(source := shutil.copytree(models("text-qwen3"), tmp_path / "source"))[1]
    asked = "{% if not enable_thinking %}{{ '\\n</think>\\n\\n' }}{% endif %}"
    tokenizer.chat_template += asked
    tokenizer.save_pretrained(source)
    train.train(small_config(source, data_for(source), tmp_path / "run", max_steps=1))
    case, exported = read_cases(data_for(source), "train")[0][0], plain.load(tmp_path / "run/final")[1]
    messages = [{"role": "user", "content": "Q"}]
    served = exported.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, open_thinking=True)
    for text in (served, tokenizer.decode(PromptEncoder(source, {}).prompt(case).tokens)):
        assert text.endswith("assistant\n<think>\n")

    tokenizer.add_tokens(["\n\n"])
    tokenizer.save_pretrained(source)
    assert PromptEncoder(source, {}).prompt(case).tokens.count(len(tokenizer) - 1) == 3  # before each response
