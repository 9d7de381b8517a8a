"""The benchmark's sides must do the same job. Nothing here depends on how long they take."""

import json
from dataclasses import replace

import plain
import pytest
import torch
from support import algorithm_of, run_script, update_on_made_up_samples
from transformers import TrainerCallback

import bench
import train
from pj.config_files import from_command_line
from pj.fsdp import load_policy, load_ref_model, make_optimizer
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.rollout import Sampler
from pj.runtime import devices
from pj.samples import Group, Sample
from tools.bench import generation, passes, real_runs, rows, workloads
from tools.bench.workloads import Workload

SMALL = Workload("qwen3-small", image_side=64, prompt_tokens=220, response_tokens=10, rows=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    text = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 1024}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "deepstack_visual_indexes": [0]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(workloads.QWEN3_SIZES, SMALL.model, (text, vision))
        workloads.write_inputs(SMALL, folder := tmp_path_factory.mktemp("bench"))
    return folder


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(rows, "run", lambda side, workload, folder: side(workload, folder))
    monkeypatch.setattr(devices, "process_group", torch.enable_grad)  # any context will do: the tests have a group


@pytest.fixture
def trl_step():
    pytest.importorskip("trl", reason="needs TRL: make setup-bench")
    from tools.bench import trl_step

    return trl_step


IN_TRL = {
    "the paper's": {},
    "dapo": {"epsilon_high": 0.28, "delta": None},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "delta": None},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
        "delta": None,
    },
}


@pytest.mark.parametrize("example", IN_TRL)
def test_the_loss_and_gradient_equal_trls(example, trl_step, folder, monkeypatch):
    """Two updates on one batch of uneven samples. In the second, the ratios are clipped and the KL is not 0.

    TRL does not cap a token's KL at 10, so the rate is small enough to stay below that.
    """
    config = replace(SMALL.config(folder), lr=7e-4, kl_coef=0.3, temperature=0.7)
    config = replace(config, **algorithm_of(example) if IN_TRL[example] else {}).with_checks()
    cases, encoder = SMALL.cases(folder)[:2], PromptEncoder(folder / SMALL.model, {})
    twice = {"num_iterations": 2, "max_grad_norm": 0.0, "shuffle_dataset": False}
    trainer = trl_step.make_trainer(config, cases, **twice | IN_TRL[example])
    lengths, stop = [9, 1, 4, 7, 2, 3, 10, 5, 1, 6], encoder.tokenizer.eos_token_id
    generator = torch.Generator().manual_seed(0)
    written = [[*torch.randint(20, 250, [n - 1], generator=generator).tolist(), stop] for n in lengths]
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (written, None, None))
    theirs = []

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.append({name: (p.detach().clone(), p.grad.clone()) for name, p in model.named_parameters()})

    trainer.add_callback(Record)
    trainer.train()
    logs = [line for line in trainer.state.log_history if "loss" in line]
    assert logs[1]["clip_ratio/low_mean"] > 0 < logs[1]["clip_ratio/high_mean"]
    assert not config.kl_coef or logs[1]["kl"] > 0.01

    advantages, [rewards] = list(trainer._logs["advantages"]), trainer._logs["rewards"].values()
    own_advantages = torch.cat([*map(config.advantages, torch.tensor(list(rewards)).split(5))])
    assert own_advantages.tolist() == pytest.approx(advantages, rel=1e-3, abs=1e-6)  # TRL adds 1e-4 to the deviation
    samples = [Sample(tokens, [0.0] * len(tokens), advantage=a) for tokens, a in zip(written, advantages, strict=True)]
    groups = [Group(encoder.prompt(case), samples[5 * i : 5 * i + 5]) for i, case in enumerate(cases)]
    policy = load_policy(StoredWeights(config.model), config)
    ref_model, ours = load_ref_model(StoredWeights(config.model), policy, config), []
    ref_model = ref_model if config.kl_coef else None

    def record_then_take_trls_weights(optimizer):
        named = dict(policy.model.named_parameters())
        ours.append({name: weight.grad.full_tensor().clone() for name, weight in named.items()})
        for name, weight in named.items():
            weight.detach().to_local().copy_(theirs[1][name][0])
        optimizer.zero_grad()
        return 0.0

    monkeypatch.setattr(train, "clip_and_step", record_then_take_trls_weights)
    metrics = update_on_made_up_samples(policy, ref_model, make_optimizer(policy, config.lr), [groups, groups], config)
    loss = (logs[0]["loss"] + logs[1]["loss"]) / 2
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5, abs=1e-7)  # GSPO's terms cancel
    for mine, recorded in zip(ours, theirs, strict=True):
        assert plain.relative_error(mine, {name: gradient for name, (_, gradient) in recorded.items()}) < 1e-5


@pytest.mark.parametrize("freeze_vision", [False, True])
def test_both_trainers_do_the_same_job(freeze_vision, trl_step, folder, in_this_process):
    figures = rows.against_trl(replace(SMALL, freeze_vision=freeze_vision), folder)
    ours, trl = figures["ours"], figures["peer"]
    assert (trl["prompt_tokens"], trl["response_tokens"], trl["mixed_groups"]) == (220, 10, 1)
    assert figures["speedup"] == trl["seconds"] / ours["seconds"]
    assert figures["memory_ratio"] == ours["peak_bytes"] / trl["peak_bytes"]


def test_the_gpu_rows_sides_agree(folder, in_this_process):
    assert rows.against_padding(SMALL, folder)["ours"]["mean_logprob"] < -5
    assert rows.against_generate(SMALL, folder)["ours"]["tokens"] == 2 * 5 * 10


def test_sides_that_did_different_jobs_are_not_compared(folder, in_this_process, monkeypatch):
    ours = generation.ours
    monkeypatch.setattr(generation, "ours", lambda job, folder: ours(replace(job, response_tokens=9), folder))
    with pytest.raises(RuntimeError, match="tokens is 90 for ours, and 100"):
        rows.against_generate(SMALL, folder)
    monkeypatch.setattr(passes, "ours", lambda job, folder: {"mean_logprob": -1.0})
    with pytest.raises(RuntimeError, match="different log-probs"):
        rows.against_padding(SMALL, folder)


def test_the_long_tailed_runs_train_on_the_same_lengths_in_fewer_passes(folder, monkeypatch):
    def launch(script, ranks):
        monkeypatch.setattr(Sampler, "jobs", jobs)  # the config patches it
        train.train(from_command_line()[0])

    jobs, workload = Sampler.jobs, replace(SMALL, response_tokens=2, prompts=2, rows=8)
    monkeypatch.setattr(real_runs, "launch", launch)
    monkeypatch.setattr(rows, "in_own_process", lambda work, *arguments, gpu: work(*arguments))
    figures = rows.with_carry_over(workload, folder)
    plain, ours = figures["peer"], figures["ours"]
    assert ours["tokens"] == plain["tokens"] and ours["decode_passes"] < plain["decode_passes"]
    assert plain["stale_share"] == 0 < ours["stale_share"]


def test_the_script_prints_and_stores_its_figures(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench, "find_spec", lambda name: name == "trl" or None)
    monkeypatch.setattr(bench.metadata, "version", lambda name: "1")
    figures = {"speedup": 3.4, "memory_ratio": 0.5, "settings": {"prompts": 2}}
    monkeypatch.setitem(rows.ROWS, "vs_trl", lambda folder: figures)
    run_script(bench, "--only", "vs_trl", "--json", tmp_path / "bench.json")
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["3.4", "0.5"]
    assert json.loads((tmp_path / "bench.json").read_text())["vs_trl"] == figures
    with pytest.raises(SystemExit, match="2"):
        run_script(bench, "--only", "passes")
    assert "it needs a GPU" in capsys.readouterr().err
