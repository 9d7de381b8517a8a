import math

import pytest
import torch
from support import small_config

from pj import grpo
from pj.fsdp import clip_and_step, full_weights, load_policy, make_optimizer
from pj.models.weights import StoredWeights


def test_advantages_use_the_unbiased_deviation():
    expected = [x / (math.sqrt(0.2) + 1e-6) for x in (0.8, -0.2, -0.2, -0.2, -0.2)]
    assert grpo.advantages(torch.tensor([1.0, 0, 0, 0, 0], dtype=torch.float64)).tolist() == pytest.approx(
        expected, 1e-9
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rewards_give_exactly_zero(dtype):
    for reward in (1 / 3, 2 / 3, 0.1, 0.7, 1e6 / 7):
        for size in range(2, 17):
            assert not grpo.advantages(torch.full((size,), reward, dtype=dtype)).any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "pulls"),
    [
        (1.1, 2, -2.2, True),
        (1.5, 2, -2.4, False),
        (0.5, 2, -1, True),
        (0.5, -2, 1.6, False),
        (2, -2, 4, True),
        (5, -2, 6, False),
    ],
)
def test_clipped_loss(ratio, advantage, loss, pulls):
    logprob = torch.tensor([math.log(ratio)], requires_grad=True)
    value = grpo.policy_loss(logprob, torch.zeros(1), advantage)
    value.backward()
    assert value.item() == pytest.approx(loss)
    assert logprob.grad.item() == pytest.approx(loss if pulls else 0)


def test_kl_worked_values():
    kl = grpo.kl_penalty(torch.zeros(4), torch.tensor([0.0, 1, -1, 5]))
    assert kl.tolist() == pytest.approx([0, math.e - 2, 1 / math.e, 10])


@pytest.mark.parametrize("advantage", [-1.0, 0.0, 1.0])
def test_huge_log_ratios_give_finite_gradients(advantage):
    logprobs, other = torch.tensor([-200.0, 0.0], requires_grad=True), torch.tensor([0.0, -200.0])
    loss = (grpo.policy_loss(logprobs, other, advantage) + grpo.kl_penalty(logprobs, other)).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_gradient_skips_the_update(bad, models, capsys):
    policy = load_policy(StoredWeights(models("qwen3")), small_config("m", "d", "o"))
    before = dict((name, weight.clone()) for name, weight in full_weights(policy))
    optimizer = make_optimizer(policy, lr=1.0)
    for parameter in policy.parameters():
        parameter.grad = torch.full_like(parameter, bad)
    assert not math.isfinite(clip_and_step(optimizer))
    assert all(torch.equal(weight, before[name]) for name, weight in full_weights(policy))
    assert all(parameter.grad is None for parameter in policy.parameters())
    assert "skipped" in capsys.readouterr().err
