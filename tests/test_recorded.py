"""Results that an earlier version recorded, which any redesign must still give: runs, prompts and figures."""

import json
import tarfile

import layouts
import plain
import pytest
from safetensors.torch import load_file
from support import ROOT, evaluated, read_lines, small_config, stored_tensors, without_timings, write_ppjd

import train
from pj.data.rows import read_cases
from pj.models.prompt import PromptEncoder

SHARED_SETTINGS = {"val_data": "cases.jsonl", "eval_every": 2, "epochs": 4, "max_steps": 4, "lora_rank": 1}
RUNS = {
    "pool": {"carry_over": 2, "importance_cap": 2.0, "skip_equal_groups": True, "max_response_tokens": 24}
    | {"prompts_per_step": 2, "prompts_per_update": 1, "group_size": 2},
    "sft-lora": {"sft_steps": 3, "sft_batch_size": 2, "sft_lr": 1e-2, "sft_labels": True, "orders": 2},
}
PAIR = {"question": "Which?", "responses": ["This.", "That."], "ranking": "BA", "images": ["0.png"]}
EARLIER_TURNS = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello!"}]
MORE_LAYOUTS = {
    "ours.jsonl": PAIR,
    "with guides.jsonl": PAIR | {"rubric": "Be strict.", "reference": "That.", "history": EARLIER_TURNS},
    "rated.jsonl": {"question": "Which?", "responses": ["This </think>."], "rating": 3},
    "table.csv": {"question": "007?", "response_1": "A; b", "response_2": "1.0", "ranking": "tie", "image": "0.png"},
    "rlhf-v.jsonl": {"text": json.dumps({"question": "Which?", "chosen": "a", "rejected": "b"}), "image": "0.png"},
    "hh-rlhf.jsonl": {key: f"\n\nHuman: Which?\n\nAssistant: The {key}." for key in ("chosen", "rejected")},
    "alpaca.jsonl": {"instruction": "Add these.", "input": "1 and 2", "chosen": "3", "rejected": "4"},
    "the paper's builder.jsonl": {
        "__normalized__": {"question": "Which?", "image_path": "0.png", "chosen": "a"}
        | {"rejected_perception_1": "b", "rejected_perception_2": "c"}
    },
}


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Unpack the recordings, with the model and the cases that they used, into the working directory."""
    for archive in ("format-1", "recorded"):
        with tarfile.open(ROOT / f"tests/stored/{archive}.tar.xz") as stored:
            stored.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "recorded"


def config_of(name, out_dir):
    return small_config("model", "cases.jsonl", out_dir, **SHARED_SETTINGS | RUNS[name])


def test_a_stopped_run_that_validated_on_its_training_rows_goes_on_without_that(recorded, capsys):
    run = recorded / "pool/stopped"
    train.train(config_of("pool", run))
    assert read_lines(run / "rollouts.jsonl") == read_lines(recorded / "pool/finished/rollouts.jsonl")
    assert "goes on without validation" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["stopped", "from scratch"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_ends_as_the_recorded_one_did(name, start, recorded, validates_on_anything):
    """The stopped run was saved after step 2 of 4, before that step was validated and logged."""
    run, expected = recorded / name / start, recorded / name / "finished"
    train.train(config_of(name, run))
    assert read_lines(run / "rollouts.jsonl") == read_lines(expected / "rollouts.jsonl")
    verdicts = (read_lines(folder / "val_verdicts.jsonl") for folder in (run, expected))
    assert all(ours.items() >= theirs.items() for ours, theirs in zip(*verdicts, strict=True))
    for ours, theirs in zip(without_timings(run), without_timings(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    adapter = load_file(expected / "adapter_model.safetensors")
    assert plain.relative_error(stored_tensors(run / "final/adapter"), adapter) < 1e-3


def prompts_by_layout(folder):
    """The tokens and the label of each layout's first two rows."""
    paths = [layouts.write_layout(folder, name) for name in layouts.LAYOUTS]
    paths += [layouts.write_rows(folder / name, [row]) for name, row in MORE_LAYOUTS.items()]
    paths.append(write_ppjd(folder / "verl", rows=2))
    encoder = PromptEncoder(folder / "model", {})
    return {
        path.name: [
            {"tokens": encoder.prompt(case).tokens, "ranks": list(case.places), "rating": case.rating}
            for case in read_cases(str(path), "train")[0][:2]
        ]
        for path in paths
    }


def test_every_documented_layout_gives_the_recorded_prompts(recorded):
    expected = json.loads((recorded / "prompts.json").read_text())
    assert prompts_by_layout(recorded.parent) == expected and all(expected.values())


def test_the_recorded_judgments_give_the_recorded_figures(recorded):
    """Three scripted judges with known faults, on the four benchmarks that take a user's cases."""
    then = json.loads((recorded / "evaluation/results.json").read_text())
    now = evaluated(recorded, "--judgments", recorded / "evaluation")
    for judge, figures in then["judges"].items():
        assert {name: now["judges"][judge]["metrics"][name] for name in figures["metrics"]} == pytest.approx(
            figures["metrics"]
        )
    benchmarks = {name.partition("/")[0] for name in then["metrics"]}
    assert len(then["judges"]) == 3 and benchmarks == {"perception", "preference", "compare", "bias"}
