"""Validation, and carry-over: which groups a step trains on, and the gradient that their stale tokens give."""

import copy
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import forked
import plain
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import checksum, held_out, read_lines, small_config, stored_tensors, without_timings, write_config

import train
from pj.case import Case
from pj.config import Config
from pj.data.verdict_format import ANSWER_TAGS
from pj.engines.torch_engine import TorchEngine
from pj.models.prompt import PromptEncoder
from pj.rollout import Sampler
from pj.runtime.errors import UserError
from pj.training.checkpoint import read_pool
from pj.training.metrics import verdict_metrics
from pj.training.pool import fresh_numbers, groups_to_train
from pj.training.run import Run
from pj.training.validation import validate

CARRY_OVER = {"prompts_per_step": 2, "carry_over": 3, "max_staleness": 2, "max_response_tokens": 40}


def test_validation_metrics_for_a_scripted_engine(models, monkeypatch):
    monkeypatch.setattr("pj.training.validation.check_first_tokens", lambda *_: None)
    encoder = PromptEncoder(models("shallow"), {})
    scores = [(9, 5, 1), (5, 4, 9), (5, 9, 1), (9, 9, 1), ()]  # rewards 1, 1/3, 2/3, 0, 0; the first two are accurate
    texts = ["</think>" + "".join(f"<answer>{score}</answer>" for score in verdict) for verdict in scores]

    def decode(jobs):
        for job, text in zip(jobs, texts, strict=True):
            assert job.sampling.temperature == 0
            job.sample.tokens = encoder.completion(text)
        yield jobs

    engine, policy = SimpleNamespace(decode=decode, encoder=encoder), SimpleNamespace(cache_image_features=len)
    sampler = Sampler(engine, policy, [], Config())
    metrics = verdict_metrics(
        validate(sampler, [Case(question="Q", responses=("a", "b", "c"), places=(0, 1, 2))] * 5), ANSWER_TAGS, False
    )
    assert [metrics[name] for name in ("reward", "accuracy", "parsed")] == pytest.approx([0.4, 0.4, 0.8])


@pytest.mark.parametrize("changes", [{}, CARRY_OVER], ids=["plain", "carry-over"])
@pytest.mark.usefixtures("unchecked_sync")
def test_validation_in_several_batches_changes_nothing(changes, models, cases_file, tmp_path, monkeypatch):
    config = small_config(models("shallow"), cases_file, tmp_path / "run", max_steps=2, eval_every=1, **changes)
    train.train(replace(config, out_dir=str(tmp_path / "unvalidated")))
    train.train(replace(config, out_dir=str(tmp_path / "alone"), val_data=held_out(cases_file), max_steps=1))

    batches, decode = [], TorchEngine.decode

    def recorded(self, jobs, **options):
        batches.append(Counter(job.sampling.temperature for job in jobs))
        return decode(self, jobs, **options)

    monkeypatch.setattr(TorchEngine, "decode", recorded)
    monkeypatch.setattr("pj.training.validation.BATCH_SIZE", 5)  # of 8, so that three are left for a batch of their own
    train.train(replace(config, val_data=held_out(cases_file)))
    assert [batch[0.0] for batch in batches if batch[0.0]] == [5, 3] * 3
    assert read_lines(tmp_path / "run/rollouts.jsonl") == read_lines(tmp_path / "unvalidated/rollouts.jsonl")
    assert without_timings(tmp_path / "run")[1] == pytest.approx(without_timings(tmp_path / "alone")[1], abs=1e-6)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers())
def test_every_group_is_trained_once_in_its_epoch_and_none_waits_too_long(seed):
    rng = random.Random(seed)
    size, staleness, steps = rng.randint(1, 4), rng.randint(1, 4), rng.randint(1, 12)
    carry_over = rng.randint(1, staleness * size)
    options = Config(prompts_per_step=size, prompts_per_update=size, carry_over=carry_over, max_staleness=staleness)
    cases, first_step, left, trained = steps * size + rng.randrange(size), {}, {}, []
    for step in range(1, 2 * steps + 1):
        numbers = [*left, *fresh_numbers(step, len(left), 0, 0, cases, options)]
        assert len(numbers) <= size + options.carry_over
        left = {number: left.get(number, rng.choice([1, 2, 3, 50])) for number in numbers}
        began = {number: first_step.setdefault(number, step) for number in numbers}
        while (chosen := groups_to_train(step, began, {n for n in numbers if not left[n]}, options)) is None:
            assert any(left.values()), "it would wait for ever"
            left = {number: max(0, passes - 1) for number, passes in left.items()}
        assert len(chosen) == size and all(step - began[i] <= staleness for i in chosen)
        assert not any(left.pop(i) for i in chosen)
        trained += chosen
        assert step % steps or sorted(trained) == list(range(step * size))


def test_more_groups_than_can_be_trained_in_time_are_refused():
    with pytest.raises(UserError, match="lower carry_over, or raise max_staleness"):
        Config(carry_over=65, max_staleness=1)


def test_with_fixed_weights_carry_over_gives_the_same_samples_in_fewer_passes(models, cases_file, tmp_path):
    config, samples, steps = (
        small_config(models("shallow"), cases_file, tmp_path, lr=0.0, epochs=2, **CARRY_OVER),
        [],
        [],
    )
    for carry_over in (0, 3):
        train.train(replace(config, out_dir=str(run := tmp_path / str(carry_over)), carry_over=carry_over))
        lines = read_lines(run / "rollouts.jsonl")
        samples.append(sorted(((s["step"] - 1) // 4, s["id"], s["target"], s["token_ids"]) for s in lines))
        steps.append(read_lines(run / "metrics.jsonl"))
        assert {line["step"] - line["first_step"] for line in lines} == ({0, 1, 2} if carry_over else {0})
        for step in steps[-1] if not carry_over else ():
            longest = max(len(line["token_ids"]) for line in lines if line["step"] == step["step"])
            assert (step["decode_passes"], step["stale_share"]) == (longest, 0)
    assert samples[0] == samples[1]
    plain_passes, passes = (sum(line["decode_passes"] for line in lines) for lines in steps)
    assert passes < 0.7 * plain_passes


def test_the_oldest_groups_go_to_any_minibatch(models, cases_file, tmp_path):
    train.train(small_config(models("shallow"), cases_file, tmp_path, epochs=2, prompts_per_update=1, **CARRY_OVER))
    began = {(line["step"], line["update"]): line["number"] for line in read_lines(tmp_path / "rollouts.jsonl")}
    differences = [began[step, 0] - began[step, 1] for step in range(1, 9)]
    assert min(differences) < 0 < max(differences)


def test_three_ranks_carry_over_and_learn_the_same_as_one(models, cases_file, tmp_path):
    config = small_config(models("shallow"), cases_file, tmp_path / "one", importance_cap=2.0, **CARRY_OVER)
    train.train(config)
    path = write_config(tmp_path / "config.py", replace(config, out_dir=str(tmp_path / "three")))
    forked.run("train.py", path, "--max_steps=3", ranks=3)
    train.train(replace(config, out_dir=str(tmp_path / "three")))  # and one rank takes over their groups in flight
    assert read_lines(tmp_path / "one/rollouts.jsonl") == read_lines(tmp_path / "three/rollouts.jsonl")
    assert plain.relative_error(stored_tensors(tmp_path / "one/final"), stored_tensors(tmp_path / "three/final")) < 1e-3


def flat_for_some(completion, target, case):
    return checksum(completion, target) if case.id in ("q0", "q3", "q4") else 1.0


@pytest.mark.parametrize("changes", [{}, CARRY_OVER], ids=["alone", "with carry-over"])
def test_equal_groups_are_replaced_in_order_on_any_ranks_and_across_a_resume(changes, models, cases_file, tmp_path):
    settings = {"prompts_per_step": 2, "reward": flat_for_some, "skip_equal_groups": True, "max_steps": 4} | changes
    config = small_config(models("shallow"), cases_file, tmp_path / "one", **settings)
    train.train(config)
    lines, steps = read_lines(tmp_path / "one/rollouts.jsonl"), read_lines(tmp_path / "one/metrics.jsonl")
    groups = [lines[i : i + 3] for i in range(0, len(lines), 3)]
    assert [group[0]["step"] for group in groups] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert all(len({line["reward"] for line in group}) > 1 for group in groups)
    numbers, pool = {line["number"] for line in lines}, read_pool(tmp_path / "one/checkpoints/step-00000004")
    assert pool.skipped == sum(step["skipped_groups"] for step in steps) > 8
    assert len(numbers) == 8 and max(numbers) < 8 + pool.skipped + len(pool.carried)
    assert changes or max(numbers) == 8 + pool.skipped - 1, "no case is passed over without being sampled"
    assert steps[-1]["sampled_reward"] != steps[-1]["reward"] or not steps[-1]["skipped_groups"]

    path = write_config(tmp_path / "config.py", replace(config, out_dir=str(tmp_path / "two")))
    forked.run("train.py", path, "--max_steps=2", ranks=2)
    forked.run("train.py", path, ranks=2)
    assert read_lines(tmp_path / "two/rollouts.jsonl") == lines


def test_with_no_mixed_group_left_the_run_saves_and_says_how_to_finish(models, cases_file, tmp_path, monkeypatch):
    config = small_config(models("shallow"), cases_file, tmp_path, skip_equal_groups=True, max_response_tokens=4)
    record = Run.log

    def solved_after(run, *arguments):
        monkeypatch.setattr("pj.rollout.reward_for", lambda *_: (1.0, {}))
        record(run, *arguments)

    monkeypatch.setattr(Run, "log", solved_after)
    with pytest.raises(UserError, match=r"step 2.*mean of 1\..*--max_steps=1"):
        train.train(config)
    train.train(replace(config, max_steps=1))
    assert [line["step"] for line in read_lines(tmp_path / "metrics.jsonl")] == [1]
    assert stored_tensors(tmp_path / "final")


@pytest.mark.usefixtures("unchecked_sync")
def test_the_gradient_with_stale_tokens_equals_the_plain_computation(models, cases_file, tmp_path, monkeypatch):
    """Each token's sampler is found by watching the engine, and its probability by running those weights again."""
    cap, temperature, kl_coef = 1.3, 0.7, 0.3
    updates, rollouts, sampled_in = [], [], {}
    decode, record, clip_and_step = TorchEngine.decode, Run.log, train.clip_and_step

    def watched(self, jobs, pausable):
        """Gives each sample `steps`: for each of its tokens, how many updates came before it."""

        def note(ended):
            for job in jobs:
                job.sample.steps = sampled_in.setdefault(job.seed, [])
                job.sample.steps += [len(updates)] * (len(job.sample.tokens) - len(job.sample.steps))
            return ended

        note([])
        return (note(ended) for ended in decode(self, jobs, pausable))

    def keep_gradients(optimizer):
        updates.append([(p.detach().full_tensor().clone(), p.grad.full_tensor().clone()) for p in optimizer.state])
        return clip_and_step(optimizer)

    monkeypatch.setattr(TorchEngine, "decode", watched)
    monkeypatch.setattr(train, "clip_and_step", keep_gradients)
    monkeypatch.setattr(Run, "log", lambda run, *a: rollouts.append((run.policy, a[1])) or record(run, *a))
    changes = {"importance_cap": cap, "temperature": temperature, "kl_coef": kl_coef, "max_steps": 3}
    train.train(small_config(models("shallow"), cases_file, tmp_path, **CARRY_OVER | changes))

    start, processor = plain.load(models("shallow"))
    names, policies = rollouts[0][0].weight_names, [copy.deepcopy(start) for _ in updates]
    for policy, update in zip(policies, updates, strict=True):
        policy.load_state_dict({name: weight for name, (weight, _) in zip(names, update, strict=True)}, strict=False)
    all_weights = []
    for step, line in enumerate(read_lines(tmp_path / "metrics.jsonl")):
        policy, losses, ages = policies[step], [], []
        for group in rollouts[step][1].groups:
            inputs = plain.encode(processor, group.case)
            for sample in group.samples:
                with torch.no_grad():
                    by_step = torch.stack([plain.logprobs(p, inputs, sample.tokens, temperature) for p in policies])
                weights = (by_step[step] - by_step[sample.steps, range(len(sample.tokens))]).exp().clamp(max=cap)
                new = plain.logprobs(policy, inputs, sample.tokens, temperature)
                loss, kl, _ = plain.token_loss(new, by_step[step], by_step[0], sample.advantage, kl_coef=0)
                losses.append(weights * loss + kl_coef * kl)
                all_weights.append(weights)
                ages += [step - sampled for sampled in sample.steps]
        torch.cat(losses).mean().backward()
        ours = {name: gradient for name, (_, gradient) in zip(names, updates[step], strict=True)}
        theirs = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in policy.named_parameters()}
        assert plain.relative_error(ours, theirs) < 1e-5
        assert line["stale_share"] == pytest.approx(1 - ages.count(0) / len(ages)) and line["engine_gap"] < 1e-5
    assert torch.cat(all_weights).max() == cap and torch.cat(all_weights).min() < 0.7 and max(ages) == 2
