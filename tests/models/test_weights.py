"""A model is used with exactly the weights in its folder, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import write_adapter
from support import small_config

import train
from pj import Judge, UserError

UP = "model.language_model.layers.0.mlp.up_proj.weight"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    save_file((tensors := load_file(folder / "model.safetensors")) | changes(tensors), folder / "model.safetensors")


def add_an_index(folder):
    shutil.copy(folder / "model.safetensors", folder / "shard.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: "shard.safetensors"}}))


FAULTS = {
    "quantization_config": lambda folder: edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8"}
    ),
    "weight_scale": lambda folder: edit_tensors(folder, lambda _: {f"{UP}_scale": torch.ones(1)}),
    "float8": lambda folder: edit_tensors(folder, lambda old: {UP: old[UP].to(torch.float8_e4m3fn)}),
    "layers.2": lambda folder: edit_tensors(folder, lambda old: {UP.replace("0", "2"): old[UP].clone()}),
    "more than once": lambda folder: edit_tensors(folder, lambda old: {UP.replace("language_model.", ""): -old[UP]}),
    "tie_word_embeddings": lambda folder: edit_tensors(
        folder, lambda old: {"lm_head.weight": -old["model.language_model.embed_tokens.weight"]}
    ),
    "two sets": add_an_index,
    "lora_adapter": lambda folder: write_adapter(folder, folder / "lora_adapter", target_modules=["up_proj"]),
}


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models("qwen3"), tmp_path / "model")


@pytest.mark.parametrize("fault", FAULTS)
def test_weights_that_would_be_misread_are_refused(fault, folder, cases_file, tmp_path):
    FAULTS[fault](folder)
    for use in (lambda: Judge(folder), lambda: train.train(small_config(folder, cases_file, tmp_path / "run"))):
        with pytest.raises(UserError) as refusal:
            use()
        assert fault in str(refusal.value).replace(str(tmp_path), "")


def test_an_adapter_inside_is_applied_when_named_unless_its_alpha_is_0(folder):
    def text(*ckpt, **options):
        return Judge(*ckpt, max_response_tokens=8, **options).score("Q", "a").text

    edit_tensors(folder, lambda _: {"model.language_model.rotary_emb.inv_freq": torch.ones(16)})  # harmless
    before = text(folder)
    adapter = write_adapter(folder, folder / "lora_adapter", spread=0.3, target_modules=["up_proj"])
    assert text(adapter, base=str(folder)) != before
    edit_json(adapter / "adapter_config.json", lora_alpha=0)
    with pytest.raises(UserError, match="lora_alpha is 0"):
        text(adapter)


def test_max_pixels_says_that_it_cannot_raise_the_models_limit(models, capsys):
    for max_pixels, warnings in [(128 * 128, 0), (10**6, 1)]:
        Judge(models("smolvlm"), max_pixels=max_pixels)
        assert capsys.readouterr().err.count("own limit of 16,384") == warnings
