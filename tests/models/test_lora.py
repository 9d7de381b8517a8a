"""LoRA against peft's own models: training, the starting adapter, the sync and the exports."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import forked
import peft
import plain
import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import FAMILIES, write_adapter
from support import assert_same_run, evaluated, read_lines, small_config, stored_tensors, write_config
from transformers import AutoModelForImageTextToText
from two_updates import KL_COEF, TEMPERATURE, UPDATES, record, samples_of

import train
from pj.data.rows import read_cases
from pj.engines.base import EngineOptions
from pj.engines.start import start_engine
from pj.fsdp import full_weights, load_policy
from pj.inference.judge import Judge
from pj.models.layers import engine_weights
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights, weights_of_ckpt
from pj.runtime import devices
from pj.runtime.errors import UserError

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTER = {"lora_rank": 3, "lora_alpha": 12, "lr": 3e-3}


def merged(model, *adapters):
    result = plain.load(model)[0]
    for adapter in adapters:
        result = peft.PeftModel.from_pretrained(result, adapter).merge_and_unload()
    return result.state_dict()


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        torch.testing.assert_close(weight, theirs[name], atol=1e-6, rtol=1e-5, msg=name)


def assert_equals_peft(result, folder, data):
    (metrics, recorded), (base, processor) = result, plain.load(folder)
    targets = rf"model\.(language|text)_model\..*\.({'|'.join(PROJECTIONS)})"
    settings = peft.LoraConfig(r=3, lora_alpha=12, target_modules=targets)
    adapted, cases, kls = peft.inject_adapter_in_model(settings, copy.deepcopy(base)), read_cases(data, "train")[0], []
    for rows, ours in zip(UPDATES, recorded, strict=True):
        assert not adapted.load_state_dict(ours["weights"], strict=False).unexpected_keys
        sequences = [(plain.encode(processor, cases[r]), s.tokens, s.advantage) for r in rows for s in samples_of(r)]
        _, kl, _, gradients = plain.update(adapted, base, base, sequences, TEMPERATURE, KL_COEF)
        assert plain.relative_error(ours["gradients"], {n: g for n, g in gradients.items() if "lora_" in n}) < 1e-5
        kls.append(kl)
    assert kls[1] > 1e-3 and metrics["kl"] == pytest.approx(sum(kls) / 2, rel=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_update_equals_pefts_with_the_bare_model_as_ref_model(name, models, cases_file):
    assert_equals_peft(record(models(name), cases_file, **ADAPTER), models(name), str(cases_file))


def test_two_ranks_start_and_learn_as_one(models, cases_file, tmp_path):
    folder = models("qwen3")
    job = (str(folder), str(cases_file), ADAPTER, str(tmp_path / "result.pt"))
    forked.run(
        "tests/two_updates.py",
        json.dumps([job, (*job[:2], ADAPTER | {"bf16": True}, str(tmp_path / "bf16.pt"))]),
        ranks=2,
    )
    assert_equals_peft(result := torch.load(tmp_path / "result.pt"), folder, str(cases_file))
    assert plain.relative_error(result[1][0]["weights"], record(folder, cases_file, **ADAPTER)[1][0]["weights"]) == 0
    # As on a GPU: frozen bf16 weights and trained fp32 ones are gathered together.
    assert (
        0 < plain.relative_error(torch.load(tmp_path / "bf16.pt")[1][0]["gradients"], result[1][0]["gradients"]) < 0.1
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "proj"], "use_rslora": True},  # the second is also the tower's convolution
        {"target_modules": PROJECTIONS, "rank_pattern": {"up_proj": 5}, "alpha_pattern": {r"layers\.1\..*": 3}},
        {"target_modules": ["v_proj", "lm_head"], "modules_to_save": ["embed_tokens"], "bias": "lora_only"},
    ],
)
def test_a_starting_adapter_is_merged_as_peft_merges_it_and_travels_in_the_export(
    options, models, cases_file, tmp_path
):
    model, start = models("qwen2.5"), write_adapter(models("qwen2.5"), tmp_path / "start", **options)
    assert_same_weights(dict(engine_weights(StoredWeights(model, [str(start)]))), merged(model, start))
    assert plain.relative_error(merged(model, start), merged(model)) > 0.01

    train.train(small_config(model, cases_file, tmp_path, base_adapter=str(start), lora_rank=4, max_steps=1))
    assert_same_weights(merged(model, tmp_path / "final/adapter"), merged(tmp_path / "final"))
    assert 0 < plain.relative_error(merged(tmp_path / "final"), merged(model, start)) < 0.01


def test_an_adapter_with_the_module_names_of_older_transformers(models, tmp_path):
    model, start = models("qwen2.5"), write_adapter(models("qwen2.5"), tmp_path / "start", target_modules=PROJECTIONS)
    expected, tensors = merged(model, start), load_file(start / "adapter_model.safetensors")
    old = {
        k.replace("model.language_model.", "model.").replace("model.visual.", "visual."): t for k, t in tensors.items()
    }
    assert {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"} < old.keys()
    assert {"base_model.model.visual.blocks.0.mlp.up_proj.lora_A.weight"} < old.keys()
    save_file({key: tensor.clone() for key, tensor in old.items()}, tmp_path / "old.safetensors")
    (tmp_path / "old.safetensors").replace(start / "adapter_model.safetensors")
    assert_same_weights(dict(engine_weights(StoredWeights(model, [str(start)]))), expected)


@pytest.fixture(scope="module")
def finished(models, cases_file, tmp_path_factory):
    """As flex_32b: a new adapter on top of a starting one that also changes the tower."""
    folder, model = tmp_path_factory.mktemp("lora"), models("qwen2.5")
    start = write_adapter(model, folder / "start", target_modules=PROJECTIONS)
    (folder / "prompts.txt").write_text("Mine.")
    options = {"lora_rank": 4, "lora_alpha": 8, "lr": 1e-2, "prompts_per_update": 4, "max_pixels": 64 * 64}
    options |= {"base_adapter": str(start), "prompts": str(folder / "prompts.txt")}
    config = small_config(model, cases_file, folder / "run", **options)
    train.train(config)
    return folder / "run", config


def test_the_engine_follows_and_only_the_language_models_linear_layers_move(finished):
    folder, config = finished
    steps = read_lines(folder / "metrics.jsonl")
    assert all(0 < line["engine_gap"] < 1e-5 for line in steps) and steps[-1]["kl"] > 1e-3
    assert stored_tensors(folder / "final").keys() == stored_tensors(Path(config.model)).keys()
    before = merged(config.model, config.base_adapter)
    for name, weight in merged(folder / "final").items():
        is_adapted = "language_model" in name and name.endswith("_proj.weight")
        assert torch.allclose(weight, before[name], atol=1e-6) != is_adapted, name
    assert sum(file.stat().st_size for file in folder.glob("checkpoints/*/*.distcp")) < 400_000  # no frozen weights


def test_a_resume_whose_first_pass_is_the_ref_models(finished, tmp_path):
    folder, config = finished
    train.train(replace(config, out_dir=str(tmp_path), max_steps=1))
    train.train(replace(config, out_dir=str(tmp_path)))
    assert_same_run(folder, tmp_path)


def test_three_ranks_merge_and_export_the_same(finished, tmp_path):
    folder, config = finished
    forked.run("train.py", write_config(tmp_path / "config.py", replace(config, out_dir=str(tmp_path))), ranks=3)
    for part in ("final", "final/adapter"):
        assert plain.relative_error(stored_tensors(tmp_path / part), stored_tensors(folder / part)) < 1e-3


def test_the_exported_adapter_finds_its_base_and_judges_as_the_merged_model(finished, cases_file, monkeypatch):
    folder, config = finished
    monkeypatch.chdir(Path(config.model).parent)  # it names a base outside the working directory by its last part
    cases, (whole, processor) = read_cases(str(cases_file), "train")[0], plain.load(folder / "final")
    by_transformers, inputs = (
        AutoModelForImageTextToText.from_pretrained(folder / "final/adapter"),
        plain.encode(processor, cases[0]),
    )
    torch.testing.assert_close(*(plain.logprobs(model, inputs, [30, 31, 32]) for model in (by_transformers, whole)))

    judges = [Judge(ckpt, engine="torch") for ckpt in (folder / "final/adapter", folder)]
    prompts = [
        judge.model.encoder.encode(judge.call(cases[2]).messages, cases[2].images, True).tokens for judge in judges
    ]
    assert judges[0].run["lora_rank"] == 4 and prompts[0] == prompts[1]
    assert list(judges[0].judge(cases)) == list(judges[1].judge(cases))


def test_an_adapter_is_refused_on_the_wrong_base(finished, models, tmp_path):
    folder, config = finished
    adapter = str(folder / "final/adapter")
    weights_of_ckpt(adapter, base=str(shutil.copytree(config.model, tmp_path / "moved")))
    for flags, message in [
        ({"base": str(folder / "final")}, "trained on other weights"),
        ({"base_adapter": config.base_adapter}, "no other adapter between"),
        ({"base": str(models("smolvlm"))}, "doesn't fit"),
        ({"base": "absent"}, "give one with --base"),
    ]:
        with pytest.raises(UserError, match=message):
            weights_of_ckpt(adapter, **flags)
    with pytest.raises(UserError, match="is a whole model"):
        weights_of_ckpt(str(folder), base=config.model)


def test_another_trainers_adapter_sits_on_what_the_flags_say(finished, tmp_path):
    _, config = finished
    theirs = write_adapter(config.model, tmp_path / "theirs", target_modules=["o_proj"])
    weights = weights_of_ckpt(str(theirs), config.model, config.base_adapter)
    assert_same_weights(dict(engine_weights(weights)), merged(config.model, config.base_adapter, theirs))


def test_a_base_is_evaluated_beside_an_adapter_that_needs_the_flag(finished, cases_file, tmp_path):
    _, config = finished
    theirs = write_adapter(config.model, tmp_path / "theirs", target_modules=["o_proj"])
    flags = ["--base", config.model, "--data", cases_file, "--limit", 1, "--max_response_tokens", 2]
    assert evaluated(tmp_path, "--ckpt", config.model, theirs, *flags)["differences"][str(theirs)]["cases"]


def test_after_sft_the_adapter_sits_on_the_sft_model(finished, tmp_path):
    train.train(replace(finished[1], out_dir=str(tmp_path), sft_steps=2, sft_batch_size=2, max_steps=1))
    assert_same_weights(
        dict(engine_weights(weights_of_ckpt(str(tmp_path / "final/adapter")))), merged(tmp_path / "final")
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2.5", {"target_modules": ["q_proj"], "use_dora": True}, r"not plain LoRA \(use_dora"),
        ("qwen2.5", {"target_modules": ["q_proj"], "init_lora_weights": "olora"}, "not plain LoRA"),
        ("qwen2.5", {"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
        ("qwen3", {"target_modules": ["lm_head"]}, "ties to another"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_can_not_wholly_reach_the_engine_is_refused(name, options, message, models, tmp_path):
    with pytest.raises(UserError, match=message):
        StoredWeights(models(name), [str(write_adapter(models(name), tmp_path, **options))])


def test_a_damaged_or_misplaced_adapter_is_named(finished, tmp_path):
    config = replace(finished[1], out_dir=str(tmp_path / "run"))
    with pytest.raises(UserError, match="give it as base_adapter"):
        train.train(replace(config, model=config.base_adapter))
    with pytest.raises(UserError, match=r"needs peft's adapter_config\.json"):
        train.train(replace(config, base_adapter=config.model))
    start = shutil.copytree(config.base_adapter, tmp_path / "start")
    (start / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="not a LoRA adapter that can be read"):
        train.train(replace(config, base_adapter=str(start)))


def test_in_bf16_the_base_is_bit_identical_after_100_syncs(finished, monkeypatch):
    monkeypatch.setattr(devices, "compute_dtype", lambda: torch.bfloat16)
    weights = StoredWeights(finished[1].model)
    policy = load_policy(weights, finished[1])
    engine = start_engine(weights, PromptEncoder(weights.folder, {}), EngineOptions("torch"))
    for parameter in policy.parameters():
        assert parameter.dtype == (torch.float32 if parameter.requires_grad else torch.bfloat16)
        if parameter.requires_grad:
            parameter.detach().to_local().normal_(std=0.1)
    before, sent = [p.to_local().clone() for p in policy.parameters()], {n: w.clone() for n, w in full_weights(policy)}
    for _ in range(100):
        engine.sleep()
        engine.sync(full_weights(policy))
    assert all(map(torch.equal, before, (parameter.to_local() for parameter in policy.parameters())))
    assert plain.relative_error(dict(engine.model.named_parameters()), sent) == 0
    assert plain.relative_error(sent, dict(engine_weights(weights))) > 0.1


@pytest.mark.parametrize("route", ["sync", "adapter on disk"])
def test_an_update_far_below_bf16s_resolution_still_reaches_the_engine(route, models, tmp_path, monkeypatch):
    """As the paper's is."""
    plain.load(models("qwen2.5"), torch.bfloat16)[0].save_pretrained(model := tmp_path / "model")
    plain.load(models("qwen2.5"))[1].save_pretrained(model)
    adapter = write_adapter(model, tmp_path / "adapter", spread=3e-4, target_modules=PROJECTIONS)
    base, adapted = merged(model), merged(model, adapter)
    monkeypatch.setattr(devices, "compute_dtype", lambda: torch.bfloat16)
    sent = dict(engine_weights(StoredWeights(model, [str(adapter)])))
    if route == "sync":
        policy = load_policy(StoredWeights(model), small_config(model, "d", "o", lora_rank=2, lora_alpha=6))
        factors = load_file(adapter / "adapter_model.safetensors")
        for name, parameter in policy.model.named_parameters():
            if parameter.requires_grad:
                parameter.detach().to_local().copy_(factors[f"base_model.model.{name.replace('.default', '')}"])
        sent = dict(full_weights(policy))
    names = [name for name in base if "language_model" in name]
    wanted, got = (torch.cat([(after[n].float() - base[n]).flatten() for n in names]) for after in (adapted, sent))
    nearest = torch.cat([(adapted[n].bfloat16().float() - base[n]).flatten() for n in names])
    assert nearest @ wanted / (wanted @ wanted) < 0.7
    assert got @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.05)
    assert not got[wanted == 0].any()
