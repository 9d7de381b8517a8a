"""Whole runs: the loop, the run folder, resuming and the export."""

import copy
import json
import shutil
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from statistics import mean, stdev
from unittest.mock import patch

import forked
import plain
import pytest
import torch
from safetensors.torch import save_file
from small_models import FAMILIES
from support import (
    assert_same_run,
    checksum,
    held_out,
    launch,
    noise,
    read_lines,
    small_config,
    stored_tensors,
    without_timings,
    write_cases,
    write_config,
    write_lines,
)

import train
from pj.data.rows import read_cases
from pj.engines.torch_engine import TorchEngine
from pj.fsdp import load_policy
from pj.models import features
from pj.models.families import Qwen
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights, weights_of_ckpt
from pj.policy import Policy
from pj.runtime import devices, ranks
from pj.runtime.errors import UserError
from pj.runtime.storage import lock_folder
from pj.training.inputs import load_inputs
from pj.training.run import Run


@pytest.fixture(scope="module")
def finished(models, cases_file, tmp_path_factory):
    """Two epochs of two steps, at a temperature and top-p that engine and trainer could disagree on."""
    folder = tmp_path_factory.mktemp("run")
    options = {"val_data": held_out(cases_file), "epochs": 2, "save_every": 1, "temperature": 0.6, "top_p": 0.8}
    config = small_config(models("shallow"), cases_file, folder, **options)
    train.train(config)
    return folder, config


@pytest.fixture(scope="module")
def halfway(finished, tmp_path_factory):
    """Its first epoch."""
    folder = tmp_path_factory.mktemp("halfway")
    train.train(replace(finished[1], out_dir=str(folder), max_steps=2))
    return folder


def test_the_run_folder(finished):
    folder, config = finished
    assert ({"format": 1} | config.to_json()).items() <= json.loads((folder / "config.json").read_text()).items()
    assert sorted(path.name for path in (folder / "checkpoints").iterdir())[-2:] == ["step-00000003", "step-00000004"]
    metrics, rollouts = read_lines(folder / "metrics.jsonl"), read_lines(folder / "rollouts.jsonl")
    assert [line["step"] for line in metrics] == [0, 1, 2, 3, 4]
    assert [line["step"] for line in metrics if {"val/reward", "val/accuracy"} <= line.keys()] == [0, 2, 4]
    for line in metrics[1:]:
        samples = [sample for sample in rollouts if sample["step"] == line["step"]]
        assert [sample["update"] for sample in samples] == [0] * 6 + [1] * 6
        assert line["reward"] == pytest.approx(mean(sample["reward"] for sample in samples))
        assert 0 < line["engine_gap"] < 1e-5 and line["seconds"] > 0
    for start in range(0, len(rollouts), 3):
        group = rollouts[start : start + 3]
        rewards = [checksum(sample["text"], sample["target"]) for sample in group]
        assert [sample["reward"] for sample in group] == rewards
        expected = [(reward - mean(rewards)) / (stdev(rewards) + 1e-6) for reward in rewards]
        assert [sample["advantage"] for sample in group] == pytest.approx(expected)


def test_a_plain_replay_of_the_logged_rollouts_gives_the_same_run(finished, cases_file):
    folder, config = finished
    policy, processor = plain.load(config.model)
    ref_model = copy.deepcopy(policy)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=config.lr, weight_decay=0.01)
    cases = {case.id: case for case in read_cases(str(cases_file), "train")[0]}

    def sequence(line):
        case = cases[line["id"]]
        shown = tuple(case.responses[line["target"].index(letter)] for letter in "ABC")
        return plain.encode(processor, replace(case, responses=shown)), line["token_ids"], line["advantage"]

    rollouts = read_lines(folder / "rollouts.jsonl")
    for logged in read_lines(folder / "metrics.jsonl")[1:]:
        old, metrics = copy.deepcopy(policy), []
        for update in (0, 1):
            sequences = [sequence(r) for r in rollouts if (r["step"], r["update"]) == (logged["step"], update)]
            loss, kl, _, gradients = plain.update(policy, old, ref_model, sequences, config.temperature, config.kl_coef)
            for name, parameter in policy.named_parameters():
                parameter.grad = gradients[name]
            metrics.append((loss, kl, torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item()))
            optimizer.step()
        # Adam magnifies the rounding in near-zero gradients, so two whole trainings drift apart a little.
        assert [logged[k] for k in ("loss", "kl", "grad_norm")] == pytest.approx(
            list(map(mean, zip(*metrics, strict=True))), 2e-3
        )
    start, final = dict(ref_model.named_parameters()), dict(plain.load(folder / "final")[0].named_parameters())
    moves = [
        {name: weights[name] - start[name] for name in start} for weights in (final, dict(policy.named_parameters()))
    ]
    assert plain.relative_error(*moves) < 0.02


def test_a_run_stopped_at_the_end_of_an_epoch_goes_on_to_the_same_result(finished, halfway, tmp_path):
    folder, config = finished
    shutil.copytree(halfway, tmp_path, dirs_exist_ok=True)
    train.train(replace(config, out_dir=str(tmp_path)))
    assert_same_run(folder, tmp_path)
    train.train(replace(config, out_dir=str(tmp_path)))  # nothing is left to do
    assert_same_run(folder, tmp_path)


def test_three_ranks_sample_and_learn_the_same_as_one(finished, tmp_path):
    folder, config = finished
    out = tmp_path / "run"
    forked.run("train.py", write_config(tmp_path / "config.py", replace(config, out_dir=str(out))), ranks=3)
    assert read_lines(out / "rollouts.jsonl") == read_lines(folder / "rollouts.jsonl")
    for ours, expected in zip(without_timings(out), without_timings(folder), strict=True):
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert plain.relative_error(stored_tensors(out / "final"), stored_tensors(folder / "final")) < 1e-3


def test_a_row_that_has_become_usable_stays_out_of_a_resumed_run(models, cases_file, tmp_path, capsys):
    data = shutil.copytree(cases_file.parent, tmp_path / "data") / cases_file.name
    config = small_config(models("shallow"), data, tmp_path / "whole", epochs=2)
    picture = (data.parent / "0-0.png").rename(tmp_path / "away.png")
    train.train(config)
    train.train(replace(config, out_dir=str(tmp_path / "resumed"), max_steps=1))
    picture.rename(data.parent / "0-0.png")
    train.train(replace(config, out_dir=str(tmp_path / "resumed")))
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_half_a_line_in_a_log_is_cut_off(finished, halfway, tmp_path):
    folder, config = finished
    shutil.copytree(halfway, tmp_path, dirs_exist_ok=True)
    with open(tmp_path / "metrics.jsonl", "a") as log:
        log.write('\0\0\0\n{"step": 3, "rew')
    train.train(replace(config, out_dir=str(tmp_path)))
    assert_same_run(folder, tmp_path)


@pytest.mark.usefixtures("unchecked_sync")
def test_every_sample_of_every_step_and_run_has_a_seed_of_its_own(models, cases_file, tmp_path, monkeypatch):
    used, decode = [], TorchEngine.decode
    monkeypatch.setattr(
        TorchEngine, "decode", lambda self, jobs: used.extend(j.seed for j in jobs) or decode(self, jobs)
    )
    for seed in (0, 1):
        train.train(small_config(models("shallow"), cases_file, tmp_path / str(seed), seed=seed))
    assert len(used) == 48 and min(later - earlier for earlier, later in pairwise(sorted(used))) > 1000


def test_an_extended_run_that_is_interrupted_says_so_and_goes_on(finished, tmp_path, monkeypatch, capsys):
    folder, config = finished
    config = replace(config, out_dir=str(tmp_path))
    train.train(replace(config, max_steps=0))
    for owner, stage in [(train, "update_policy"), (Run, "export")]:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(owner, stage, lambda *args, **kwargs: 1 / 0)
            train.train(config)
    weights_of_ckpt(config.out_dir)
    assert "since its final/ of step 0" in capsys.readouterr().err
    train.train(config)
    assert_same_run(folder, tmp_path)


def test_ranks_that_do_not_share_out_dir_are_refused(models, cases_file, tmp_path):
    path = write_config(tmp_path / "config.py", small_config(models("shallow"), cases_file, tmp_path / "node"))
    path.write_text(path.read_text() + "\nimport os\nout_dir += os.environ['RANK']")
    assert "put out_dir on a shared disk" in forked.run("train.py", path, ranks=2, status=2)


def test_a_folder_is_never_taken_over_by_another_run(finished, tmp_path):
    folder, config = finished
    config = replace(config, out_dir=str(shutil.copytree(folder, tmp_path / "run")))
    with pytest.raises(UserError, match=r"lr was 0\.001 and is now 0\.5"):
        train.train(replace(config, lr=0.5))
    with (
        lock_folder(tmp_path / "run"),
        pytest.raises(UserError, match="in use by another run"),
        lock_folder(tmp_path / "run"),
    ):
        pass
    inputs = load_inputs(config)
    for what, change in {
        "training rows or their images": {"data": replace(inputs.data, train=inputs.data.train[::-1])},
        "prompts": {"encoder": PromptEncoder(folder / "final", {"rank": "Edited."})},
        "starting weights": {"weights": StoredWeights(folder / "final")},
    }.items():
        with (
            patch("pj.training.run.load_inputs", return_value=replace(inputs, **change)),
            pytest.raises(UserError, match=f"{what} have changed"),
        ):
            Run(config)
    with pytest.raises(UserError, match="already at step 4"):
        train.train(replace(config, max_steps=3))
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(UserError, match="finished judge but no checkpoint"):
        train.train(config)
    (tmp_path / "metrics.jsonl").write_text("somebody else's")
    with pytest.raises(UserError, match="would overwrite"):
        train.train(replace(config, out_dir=str(tmp_path)))
    stored = json.loads((tmp_path / "run/config.json").read_text())
    (tmp_path / "run/config.json").write_text(json.dumps(stored | {"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        train.train(config)
    assert_same_run(folder, tmp_path / "run")


@pytest.mark.parametrize("name", [*FAMILIES, "qwen2.5-real"])
def test_an_export_keeps_the_sources_keys_and_stop_tokens(name, models, cases_file, tmp_path):
    source, final = models(name), tmp_path / "final"
    train.train(small_config(source, cases_file, tmp_path, max_steps=1, max_pixels=64 * 64))
    before, after = stored_tensors(source), stored_tensors(final)
    assert 0 < plain.relative_error(after, before) < 0.1
    assert {tensor.dtype for tensor in after.values()} == {torch.float32}
    assert ("visual.merger.ln_q.weight" in after) == name.startswith("qwen2.5")
    assert (final / "generation_config.json").read_text() == (source / "generation_config.json").read_text()
    assert read_lines(tmp_path / "metrics.jsonl")[0]["engine_gap"] < 1e-5

    case = read_cases(str(cases_file), "train")[0][2]
    as_trained = PromptEncoder(source, {}, 64 * 64).prompt(case).tokens
    assert plain.encode(plain.load(final)[1], case)["input_ids"][0].tolist() == as_trained
    assert as_trained != PromptEncoder(source, {}).prompt(case).tokens


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({"prompts_per_update": 4}, ["policy", "reference", "policy"]),
        ({"prompts_per_update": 4, "kl_coef": 0}, ["policy", "policy"]),
        ({}, ["old", "policy", "policy", "old", "reference", "reference", "policy", "policy"]),
    ],
)
@pytest.mark.usefixtures("unchecked_sync")
def test_no_pass_whose_result_is_known(changes, passes, models, cases_file, tmp_path, monkeypatch):
    seen, forward = [], Policy.forward

    def counted(self, batch):
        seen.append("reference" if not self.training else "policy" if torch.is_grad_enabled() else "old")
        return forward(self, batch)

    monkeypatch.setattr(Policy, "forward", counted)
    train.train(small_config(models("qwen3"), cases_file, tmp_path, **changes))
    assert seen == passes


@pytest.mark.usefixtures("unchecked_sync")
def test_a_frozen_tower_encodes_each_image_once_in_a_run_if_memory_allows(models, cases_file, tmp_path, monkeypatch):
    encoded, encode_images = [], Qwen.encode_images

    def counted(self, model, pixels):
        encoded.append(len(pixels["image_grid_thw"]))
        return encode_images(self, model, pixels)

    monkeypatch.setattr(Qwen, "encode_images", counted)
    settings = {"freeze_vision": True, "epochs": 2, "val_data": held_out(cases_file), "eval_every": 4}
    settings |= {"sft_steps": 2, "sft_batch_size": 4}
    images, counts = sum(len(row["images"]) for row in read_lines(cases_file)), {}
    for limit in (features.MAX_BYTES, 8000, 0):
        monkeypatch.setattr(features, "MAX_BYTES", limit)
        train.train(small_config(models("qwen3"), cases_file, tmp_path / str(limit), **settings))
        counts[limit], encoded[:] = sum(encoded), []
    enough, some, none = counts
    assert counts[enough] == images < counts[some] < counts[none] == 5 * images  # SFT, two epochs, two validations
    assert_same_run(tmp_path / str(enough), tmp_path / str(none))
    assert all(line["engine_gap"] < 1e-5 for line in read_lines(tmp_path / "0/metrics.jsonl")[1:])


def test_an_image_is_encoded_by_one_rank_only(models, cases_file, tmp_path):
    settings = {"freeze_vision": True, "epochs": 2, "val_data": held_out(cases_file), "sft_steps": 2}
    config = small_config(models("shallow"), cases_file, tmp_path / "run", sft_own_answers=True, **settings)
    path = write_config(tmp_path / "config.py", config)
    path.write_text(path.read_text() + f"\nimport support\nsupport.log_encoded_images({str(tmp_path / 'log')!r})")
    forked.run("train.py", path, ranks=2)
    encoded = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert len(encoded) == len({image for _, image in encoded}) == 6 and {rank for rank, _ in encoded} == {"0", "1"}


def test_with_a_frozen_tower_ranks_that_trade_groups_learn_the_same_as_one(models, cases_file, tmp_path):
    config = small_config(models("shallow"), cases_file, tmp_path / "one", freeze_vision=True, micro_batch_tokens=1)
    train.train(config)
    forked.run("train.py", write_config(tmp_path / "config.py", config), f"--out_dir={tmp_path / 'three'}", ranks=3)
    for ours, expected in zip(without_timings(tmp_path / "three"), without_timings(tmp_path / "one"), strict=True):
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("changes", [{"freeze_vision": True}, {"lora_rank": 4}])
def test_frozen_weights_stay_in_their_files_bf16_and_give_the_same_run(changes, models, cases_file, tmp_path):
    for name, dtype in [("narrow", torch.bfloat16), ("wide", torch.float32)]:
        model = shutil.copytree(models("shallow"), tmp_path / f"{name}-model")
        save_file(
            {key: t.bfloat16().to(dtype) for key, t in stored_tensors(model).items()}, model / "model.safetensors"
        )
        train.train(config := small_config(model, cases_file, tmp_path / name, **changes))
        assert {p.dtype for p in load_policy(StoredWeights(model), config).parameters() if not p.requires_grad} == {
            dtype
        }
    assert_same_run(tmp_path / "narrow", tmp_path / "wide")


def test_the_idle_share_is_the_ranks_mean_wait(monkeypatch):
    monkeypatch.setattr(devices, "now", iter([0, 0, 9, 9, 9, 9, 10, 10]).__next__)
    monkeypatch.setattr(ranks, "all_gather", lambda mine: [*mine, defaultdict(float, generate=3, idle=6, update=1)])
    devices.start_timing()
    with devices.timed("generate"):
        pass
    with devices.timed("update"), devices.timed("idle"):  # a nested phase's time is its own
        pass
    expected = {"seconds": 10, "sample_seconds": 9, "generate_seconds": 6, "idle_seconds": 3, "idle_share": 0.3}
    assert expected.items() <= devices.timing_metrics().items()


def test_all_zero_rewards_and_skipped_rows_are_reported(models, tmp_path, capsys):
    row = {"question": "Q", "responses": ["a", "b"], "ranking": "AB"}
    data = write_lines(tmp_path / "cases.jsonl", [row | {"ranking": "X"}] + [row] * 4)
    train.train(small_config(models("shallow"), data, tmp_path / "run", reward="pair"))
    output, rollouts = capsys.readouterr().err, read_lines(tmp_path / "run/rollouts.jsonl")
    assert "every reward in step 1 is 0" in output and "sft_steps" in output and repr(rollouts[0]["text"]) in output
    assert {line["id"] for line in rollouts} == {1, 2, 3, 4} and {line["target"] for line in rollouts} <= {"A", "B"}
    assert [row["where"] for row in read_lines(tmp_path / "run/skipped.jsonl")] == [f"{data}, line 1"]


def test_an_unusable_model_is_named(models, cases_file, tmp_path):
    model = shutil.copytree(models("shallow"), tmp_path / "model")
    for damage, message in [
        (lambda: (model / "model.safetensors").write_bytes(b"cut"), "weights can't be read"),
        (lambda: (model / "chat_template.jinja").write_text("{% if"), "chat template fails"),
        (lambda: (model / "chat_template.jinja").unlink(), "no chat template"),
        (lambda: (model / "generation_config.json").write_text("{"), "generation config is unusable"),
        (lambda: (model / "config.json").write_text('{"model_type": "gpt2"}'), "'gpt2'.*docs/models.md"),
        (lambda: (model / "config.json").unlink(), "not a Hugging Face model folder"),
        (lambda: shutil.rmtree(model), "no such file or folder"),
    ]:
        damage()
        with pytest.raises(UserError, match=message):
            train.train(small_config(model, cases_file, tmp_path / "run"))


def test_a_mistake_exits_with_2_and_no_traceback(tmp_path):
    assert len(forked.run("train.py", "configs/qwen3_4b.py", "--lrr=1", status=2).splitlines()) == 1


def test_one_ranks_mistake_ends_every_rank_with_one_message(models, cases_file, tmp_path):
    path = write_config(tmp_path / "config.py", small_config(models("shallow"), cases_file, tmp_path / "run"))
    path.write_text(path.read_text() + "\nimport os\ndef reward(c, t): return 1 / (1 - int(os.environ['RANK']))")
    result = launch("train.py", path, ranks=2, check=False)
    assert result.stderr.count("error: the reward function, on ") == 1
    assert "exitcode  : 2" in result.stderr and 'train.py", line' not in result.stderr


def test_ranks_wait_longer_than_the_longest_rollout():
    backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    assert backend.options._timeout > timedelta(seconds=32768)  # the paper's longest sample, at a token a second


def test_wandb_offline(models, cases_file, tmp_path, request):
    request.addfinalizer(pytest.importorskip("wandb").teardown)  # of its service, and its threads in this process
    train.train(small_config(models("shallow"), cases_file, tmp_path, wandb_project="judges", max_steps=1))
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    [line] = read_lines(tmp_path / "metrics.jsonl")
    assert b"grad_norm" in record.read_bytes() and repr(line["grad_norm"]).encode() in record.read_bytes()


def test_a_replaced_image_refuses_the_resume(models, tmp_path):
    data = write_cases(tmp_path)
    train.train(small_config(models("shallow"), data, tmp_path / "run", max_steps=1))
    noise(64, 96, seed=99).save(tmp_path / "0-0.png")
    with pytest.raises(UserError, match="training rows or their images have changed"):
        train.train(small_config(models("shallow"), data, tmp_path / "run"))


def test_a_metric_that_is_not_finite_is_logged_as_null(models, cases_file, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "clip_and_step", lambda _: float("nan"))
    train.train(small_config(models("shallow"), cases_file, tmp_path, max_steps=1))
    assert read_lines(tmp_path / "metrics.jsonl")[0]["grad_norm"] is None
