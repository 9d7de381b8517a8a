"""The packed, sharded, chunked update against the plain computation."""

import copy
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import forked
import plain
import pytest
import torch
import torch.nn.functional as F
from small_models import FAMILIES, REAL
from support import noise, small_config
from torch.utils._python_dispatch import TorchDispatchMode
from two_updates import KL_COEF, REF_MODEL_SCALE, TEMPERATURE, UPDATES, record, samples_of

from pj import packing
from pj.data.rows import read_cases
from pj.fsdp import load_policy
from pj.models.layers import use_fast_layers
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.packing import pack
from pj.policy import HEAD_CHUNK
from pj.runtime import devices
from pj.samples import Group, Sample

TOLERANCE = 1e-5


@cache
def plain_start(folder, data, orders=1):
    """The starting model, and each update's sequences. A case's first three orders are its rotations."""
    model, processor = plain.load(folder)
    cases, _ = read_cases(data, "train")

    def sequences(row, order):
        responses = cases[row].responses
        inputs = plain.encode(processor, replace(cases[row], responses=responses[order:] + responses[:order]))
        return [(inputs, sample.tokens, sample.advantage) for sample in samples_of(row, order)]

    return model, [[s for row in rows for order in range(orders) for s in sequences(row, order)] for rows in UPDATES]


def plain_update(number, weights, folder, data, frozen_tower, temperature, kl_coef, orders):
    start, sequences = plain_start(folder, data, orders)
    policy, ref_model = copy.deepcopy(start), plain.scaled(start, REF_MODEL_SCALE, but_the_tower=frozen_tower)
    policy.load_state_dict(weights, strict=False)
    return plain.update(policy, start, ref_model, sequences[number], temperature, kl_coef)


@cache
def first_plain_update(*settings):
    """It takes no weights from the run under test, so all ranks and batch sizes are held to the same one."""
    return plain_update(0, {}, *settings)


def assert_equals_plain(result, folder, data, temperature=TEMPERATURE, kl_coef=KL_COEF, orders=1):
    metrics, recorded = result
    frozen_tower = not any(map(plain.in_tower, recorded[0]["gradients"]))
    settings = (str(folder), str(data), frozen_tower, temperature, kl_coef, orders)
    expected = [first_plain_update(*settings), plain_update(1, recorded[1]["weights"], *settings)]
    losses, kls, norms = [], [], []
    for number, (ours, (loss, kl, ratios, gradients)) in enumerate(zip(recorded, expected, strict=True)):
        gradients = {name: gradients[name] for name in ours["gradients"]}
        assert plain.relative_error(ours["gradients"], gradients) < TOLERANCE
        # The tower's share of the whole is small enough to hide a fault in it.
        if tower := [name for name in gradients if plain.in_tower(name)]:
            parts = [{name: whole[name] for name in tower} for whole in (ours["gradients"], gradients)]
            assert plain.relative_error(*parts) < TOLERANCE
        if number:
            assert kl > 1e-3 and (ratios - 1).abs().max() > 0.2, "the second update must exercise the clip and the KL"
        losses.append(loss)
        kls.append(kl)
        norms.append(torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm().item())
    assert metrics["loss"] == pytest.approx(sum(losses) / 2, rel=TOLERANCE)
    assert metrics["kl"] == pytest.approx(sum(kls) / 2 if kl_coef else 0, rel=1e-4)
    assert metrics["grad_norm"] == pytest.approx(sum(norms) / 2, rel=1e-4)


@pytest.mark.parametrize("name", FAMILIES + REAL)
def test_one_rank(name, models, cases_file):
    assert_equals_plain(record(models(name), cases_file), models(name), cases_file)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("micro_batch_tokens", [1, 260, 600])
def test_any_micro_batch_size(name, micro_batch_tokens, models, cases_file):
    result = record(models(name), cases_file, micro_batch_tokens=micro_batch_tokens)
    assert_equals_plain(result, models(name), cases_file)


@pytest.mark.parametrize("names", [FAMILIES, REAL], ids=["own", "real"])
def test_two_ranks_with_uneven_work(names, models, cases_file, tmp_path):
    variants = [{}, {"micro_batch_tokens": 1}, {"freeze_vision": True}] if names == FAMILIES else [{}]
    settings = [(name, changes) for name in names for changes in variants]
    jobs = [(str(models(n)), str(cases_file), c, str(tmp_path / f"{i}.pt")) for i, (n, c) in enumerate(settings)]
    forked.run("tests/two_updates.py", json.dumps(jobs), ranks=2)
    for folder, data, _, out in jobs:
        assert_equals_plain(torch.load(out), folder, data)


def test_orders_that_share_their_start_on_one_rank_and_two(models, cases_file, tmp_path):
    settings = [(name, {}) for name in ("qwen3", "qwen3.5", "smolvlm")]
    settings += [("qwen3", {"micro_batch_tokens": 300}), ("qwen3", {"freeze_vision": True})]
    jobs = [
        (str(models(name)), str(cases_file), changes | {"orders": 3}, str(tmp_path / f"{i}.pt"))
        for i, (name, changes) in enumerate(settings)
    ]
    forked.run("tests/two_updates.py", json.dumps(jobs), ranks=2)
    for folder, data, changes, out in jobs:
        for result in (record(Path(folder), data, **changes), torch.load(out)):
            assert_equals_plain(result, folder, data, orders=3)


def example_loss(example, new, old, advantages, longest):
    """Each paper's objective, from lists with an entry per sample. Also returns how many tokens are clipped."""
    low, high = {"dapo": (0.8, 1.28), "dr_grpo": (0.8, 1.2), "gspo": (0.9997, 1.0004)}[example]
    terms, clipped = [], 0
    for logprobs, old_logprobs, advantage in zip(new, old, advantages, strict=True):
        ratio = (logprobs - old_logprobs).exp()
        ratio = ratio.prod() ** (1 / len(ratio)) if example == "gspo" else ratio
        terms.append(torch.min(ratio * advantage, ratio.clamp(low, high) * advantage).sum())
        clipped += (ratio.clamp(low, high) * advantage < ratio * advantage).expand(len(logprobs)).sum().item()
    divisor = {"dapo": sum(map(len, new)), "dr_grpo": len(new) * longest, "gspo": len(new)}[example]
    return -sum(terms) / divisor, clipped


def assert_equals_the_paper(example, result, folder, data):
    (metrics, recorded), (start, updates) = result, plain_start(str(folder), str(data))
    losses, entropies, clipped = [], [], 0
    for ours, sequences in zip(recorded, updates, strict=True):
        (policy := copy.deepcopy(start)).load_state_dict(ours["weights"], strict=False)
        with torch.no_grad():
            old = [plain.logprobs(start, inputs, tokens, TEMPERATURE) for inputs, tokens, _ in sequences]
        whole = [(plain.distributions(policy, inputs, tokens, TEMPERATURE), tokens) for inputs, tokens, _ in sequences]
        new = [logprobs[range(len(tokens)), tokens] for logprobs, tokens in whole]
        loss, count = example_loss(example, new, old, [advantage for *_, advantage in sequences], longest=8)
        loss.backward()
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in policy.named_parameters()}
        assert plain.relative_error(ours["gradients"], gradients) < TOLERANCE
        losses.append(loss.item())
        clipped += count
        entropies += [torch.distributions.Categorical(logits=logprobs).entropy() for logprobs, _ in whole]
    assert metrics["loss"] == pytest.approx(sum(losses) / 2, rel=TOLERANCE, abs=1e-7)
    assert metrics["entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=TOLERANCE)
    assert 0 < metrics["clip_fraction"] == pytest.approx(clipped / len(torch.cat(entropies)))


def test_the_example_configs_give_their_papers_update_for_any_batch_size_and_ranks(models, cases_file, tmp_path):
    folder, examples = models("qwen3"), ("dapo", "dr_grpo", "gspo")
    variants = [{"example": example, "micro_batch_tokens": tokens} for example in examples for tokens in (1, 16384)]
    jobs = [(str(folder), str(cases_file), changes, str(tmp_path / f"{i}.pt")) for i, changes in enumerate(variants)]
    forked.run("tests/two_updates.py", json.dumps(jobs), ranks=2)
    for *_, changes, out in jobs:
        for result in (record(folder, cases_file, **changes), torch.load(out)):
            assert_equals_the_paper(changes["example"], result, folder, cases_file)


def test_the_paths_for_long_samples(models, cases_file, monkeypatch):
    monkeypatch.setattr(packing, "MAX_MASK_SIZE", 0)
    monkeypatch.setattr("pj.policy.HEAD_CHUNK", 7)
    assert_equals_plain(record(models("qwen3"), cases_file), models("qwen3"), cases_file)


def test_without_kl_checkpointing_or_temperature(models, cases_file):
    result = record(models("qwen3"), cases_file, kl_coef=0.0, temperature=1.0, activation_checkpointing=False)
    assert_equals_plain(result, models("qwen3"), cases_file, temperature=1.0, kl_coef=0.0)


@pytest.mark.parametrize("name", FAMILIES)
def test_freeze_vision_moves_the_language_model_alone(name, models, cases_file):
    _, (first, second) = record(models(name), cases_file, freeze_vision=True)
    for key, weight in first["weights"].items():
        assert torch.equal(weight, second["weights"][key]) == plain.in_tower(key), key


def test_the_papers_smallest_rate_moves_the_master_weights_under_bf16(models, cases_file, monkeypatch):
    monkeypatch.setattr(devices, "compute_dtype", lambda: torch.bfloat16)
    _, (first, second) = record(models("qwen3"), cases_file, lr=2.5e-7)
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    assert (first["weights"][name] != second["weights"][name]).float().mean() > 0.95


@pytest.fixture
def policy_and_prompt(models, cases_file):
    folder = models("qwen3")
    prompt = PromptEncoder(folder, {}).prompt(read_cases(str(cases_file), "train")[0][0])
    return load_policy(StoredWeights(folder), small_config(folder, cases_file, "unused")), prompt


def test_editing_a_sample_leaves_its_neighbours_unchanged(policy_and_prompt):
    policy, prompt = policy_and_prompt
    with torch.no_grad():
        before, after = (
            policy(pack([Group(prompt, [Sample(tokens, []) for tokens in ([5, 6, 7], middle, [8, 9, 10])])]))[0]
            for middle in ([20, 21, 22], [30, 31, 22])
        )
    assert torch.equal(before[:3], after[:3]) and torch.equal(before[6:], after[6:])
    assert before[5] != after[5]


def test_a_sampled_image_token_is_an_ordinary_token(policy_and_prompt):
    policy, prompt = policy_and_prompt
    logprobs = policy(pack([Group(prompt, [Sample([5, prompt.tokens[prompt.image_slots[0]], 7], [])])])).tempered
    logprobs.sum().backward()
    assert logprobs.isfinite().all()


def test_no_tensor_of_tokens_by_vocabulary(policy_and_prompt):
    policy, prompt = policy_and_prompt
    vocabulary, rows = policy.model.config.text_config.vocab_size, []

    class WatchShapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dim() > 1 and result.shape[-1] == vocabulary:
                rows.append(result.numel() // vocabulary)
            return result

    def keep(tensor):
        assert tensor.shape[-1:] != (vocabulary,), "logits were kept for the backward pass"
        return tensor

    batch = pack([Group(prompt, [Sample([5] * 900, []) for _ in range(3)])])
    with WatchShapes(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        policy(batch)[0].sum().backward()
    assert max(rows) == HEAD_CHUNK < len(batch.targets)


def test_a_group_costs_one_prompt_and_no_padding(policy_and_prompt):
    _, prompt = policy_and_prompt
    batch = pack([Group(prompt, [Sample([5] * length, []) for length in (1, 4, 10)])])
    assert len(batch.tokens) == len(prompt.tokens) + 0 + 3 + 9
    assert len(batch.pixels["image_grid_thw"]) == 1


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"])
def test_the_tower_attends_once_for_each_size_of_window(name, models):
    """Qwen2.5-VL's windows are whole, on an edge or in the corner. Qwen3-VL's are the images."""
    theirs, processor = plain.load(models(name))
    use_fast_layers(ours := copy.deepcopy(theirs.model.visual))
    ours.load_state_dict(theirs.model.visual.state_dict(), assign=True)
    images = processor.image_processor([noise(308, 308, seed) for seed in range(3)], return_tensors="pt")
    results = []
    for tower in (ours, theirs.model.visual):
        with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
            features = tower(images["pixel_values"], grid_thw=images["image_grid_thw"]).pooler_output
        results.append(({"": features}, sdpa.call_count))
    (features, calls), (expected, their_calls) = results
    assert plain.relative_error(features, expected) < TOLERANCE
    assert (calls, their_calls) == {"qwen2.5": (3 + 1, 3 * 36 + 3), "qwen3": (2, 6)}[name]
