"""The figures of a step: of its samples, its updates and its validation. Every rank must make the same calls."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pj import grpo
from pj.agreement import is_accurate, is_consistent, spearman
from pj.config import Config
from pj.data.verdict_format import VerdictFormat
from pj.models.prompt import PromptEncoder
from pj.packing import Batch, Logprobs
from pj.policy import Policy
from pj.rollout import Rollout, by_case, target_of
from pj.runtime import devices, ranks
from pj.runtime.errors import excerpt, warn
from pj.samples import Group
from pj.training import position_bias
from pj.training.balance import micro_batches, split_by_advantage
from pj.training.sync_check import engine_gaps


def verdict_metrics(groups: Sequence[Group], verdict_format: VerdictFormat, is_rating: bool) -> dict[str, float]:
    """Means over all ranks' samples. Accuracy is how often the correct response scores above the misreading one."""
    mine = []
    for case, sample in [(group.case, sample) for group in groups for sample in group.samples]:
        scores = sample.scores
        figures = {"reward": sample.reward}
        if case.ranking and case.size > 1:
            figures["accuracy"] = is_accurate(scores, case.ranking)
        if is_rating:  # an unparsed verdict counts as the score that is furthest off
            candidates = scores or verdict_format.scale
            figures["mean_error"] = max(abs(verdict_format.rating_for(s) - (case.rating or 0)) for s in candidates)
        if case.source:
            figures |= {f"source/{case.source}/{name}": value for name, value in figures.items()}
        mine.append((figures | {"parsed": scores is not None, "response_tokens": len(sample.tokens)}, sample.parts))
    everyones = ranks.all_gather(mine)
    values = defaultdict(list)
    part_names = {name for _, parts in everyones for name in parts}
    for figures, parts in everyones:  # a part that is left out counts as 0, so that the parts add up to the reward
        for name, value in (figures | {f"reward/{name}": parts.get(name, 0.0) for name in part_names}).items():
            values[name].append(value)
    means = {name: fmean(values[name]) for name in sorted(values)}
    return means | position_bias.commonest_share(position_bias.rankings_of(groups)) | _spearman(groups, verdict_format)


def _spearman(groups: Sequence[Group], verdict_format: VerdictFormat) -> dict[str, float]:
    """Correlate single responses' scores with their ratings. An unparsed verdict counts as the middle of the scale."""
    middle = [fmean(verdict_format.scale)]
    rated = [group for group in groups if group.case.size == 1 and group.case.rating is not None]
    mine = [((sample.scores or middle)[0], group.case.rating) for group in rated for sample in group.samples]
    pairs = np.array(sorted(ranks.all_gather(mine))).reshape(-1, 2)
    [correlation] = spearman(pairs[:, 0], pairs[:, 1], [np.ones(len(pairs))])
    return {} if np.isnan(correlation) else {"spearman": float(correlation)}


def describe_validation(
    step: int, verdicts: list[Group], config: Config, verdict_format: VerdictFormat
) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """All ranks' verdicts as lines of val_verdicts.jsonl, in the data's order, and their metrics."""
    mine: list[dict[str, Any]] = [
        {
            "step": step,
            "number": group.number,
            "id": group.case.id,
            "order": group.case.order or list(range(group.case.size)),
            "text": sample.text,
            "scores": sample.scores,
            "target": target_of(group.case, config.reward),
            "reward": sample.reward,
        }
        | ({"token_ids": sample.tokens} if callable(config.reward) else {})  # to reward it again on a resume
        for group in verdicts
        for sample in group.samples
    ]
    lines = sorted(ranks.all_gather(mine), key=lambda line: line["number"])
    metrics = verdict_metrics(verdicts, verdict_format, config.reward == "rating")
    if config.orders > 1:
        by_order = by_case([(line["order"], line["scores"]) for line in lines], config.orders)
        metrics["order_consistency"] = fmean(map(is_consistent, by_order))
    return lines, {f"val/{name}": value for name, value in metrics.items()}


@devices.timed("reward")
def describe_rollouts(
    step: int, rollout: Rollout, encoder: PromptEncoder, config: Config
) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """All ranks' samples as lines of rollouts.jsonl, in the step's order, and their metrics."""
    samples = [(group, sample) for group in rollout.groups for sample in group.samples]
    mine: list[dict[str, Any]] = [
        {
            "step": step,
            "first_step": group.first_step,
            "update": group.index // config.prompts_per_update,
            "group": group.index,
            "number": group.number,
            "id": group.case.id,
            "text": sample.text,
            "token_ids": sample.tokens,
            "target": target_of(group.case, config.reward),
            "reward": sample.reward,
            "advantage": sample.advantage,
        }
        | ({"reward_parts": sample.parts} if sample.parts else {})
        for group, sample in samples
    ]
    lines = sorted(ranks.all_gather(mine), key=lambda line: line["group"])
    stale_tokens = sum(ranks.all_gather([sample.stale_tokens for _, sample in samples]))
    metrics = verdict_metrics(rollout.groups, encoder.verdict_format, config.reward == "rating") | {
        "truncated": fmean(not encoder.stopped(line["token_ids"]) for line in lines),
        "mixed_groups": fmean(ranks.all_gather([bool(group.is_mixed) for group in rollout.groups])),
        "decode_passes": max(ranks.all_gather([rollout.decode_passes])),
        "stale_share": stale_tokens / sum(len(line["token_ids"]) for line in lines),
    }
    if config.skip_equal_groups:
        rewards = [metrics["reward"]] * config.prompts_per_step + [*rollout.skipped_rewards]
        metrics |= {"skipped_groups": len(rollout.skipped_rewards), "sampled_reward": fmean(rewards)}
    if not any(line["reward"] for line in lines):
        warn(
            f"every reward in step {step} is 0, so there is no learning signal. "
            f"{_why_no_reward(metrics, config)} One completion: {excerpt(lines[0]['text'])!r}"
        )
    return lines, metrics


def _why_no_reward(metrics: dict[str, float], config: Config) -> str:
    if metrics["parsed"] > 0.5 or callable(config.reward):
        return "The verdicts are wrong or tied, or the reward doesn't fit the targets."
    if metrics["truncated"] > 0.5:
        return f"{metrics['truncated']:.0%} of the samples were cut off: set sft_steps, or raise max_response_tokens."
    return "Most samples lack the verdict format: set sft_steps to teach it, or give the model's own in `prompts`."


class UpdateMetrics:
    """Collects tensors during a step's updates, and reads their values only at the end, so the GPU needn't wait."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.values: dict[str, list[Tensor]] = defaultdict(list)
        self.grad_norms: list[float] = []

    def add(self, batch: Batch, new: Logprobs, loss: grpo.Loss) -> None:
        """Call this before the backward pass, which frees the graph."""
        self.values["entropy"].append(new.entropy)
        self._add_clipping(batch, loss.logprobs_by_sample, loss.policy_losses)
        self.values["loss"].append(loss.total.detach()[None])
        self.values["kl"].append(loss.kl.detach()[None])

    def _add_clipping(self, batch: Batch, logprobs: Sequence[Tensor], policy_losses: Tensor) -> None:
        """For any policy_loss, a token is clipped if it has an advantage but no gradient."""
        if not logprobs:
            return
        # The gradient is taken at each sample's slice. At the policy's own output, it would start FSDP's backward pass.
        gradients = torch.autograd.grad(policy_losses.sum(), logprobs, retain_graph=True, materialize_grads=True)
        pairs = zip(gradients, batch.samples, strict=True)
        self.values["clipped"] += [(gradient == 0).sum()[None] for gradient, sample in pairs if sample.advantage]

    def add_gaps(self, batch: Batch, old: Logprobs) -> None:
        """Note the gap to the engine's log-probs: rounding error, unless the sync is broken."""
        self.values["gap"].append(engine_gaps(batch, old, self.config))

    def engine_gap(self) -> float:
        return ranks.all_mean(self._joined("gap"))

    def means(self, lr: float) -> dict[str, float]:
        updates = len(self.grad_norms)
        entropies = self._joined("entropy")
        return {
            "loss": ranks.all_mean(self._joined("loss").sum()) / updates,
            "kl": ranks.all_mean(self._joined("kl").sum()) / updates if self.config.kl_coef else 0.0,
            "grad_norm": fmean(self.grad_norms),
            "engine_gap": self.engine_gap(),
            "entropy": ranks.all_mean(entropies),
            "clip_fraction": ranks.all_mean(self._joined("clipped").sum())
            / ranks.all_mean(torch.tensor(len(entropies))),
            "lr": lr,
        }

    def _joined(self, name: str) -> Tensor:
        return torch.cat(self.values[name]) if self.values[name] else torch.zeros(0)


@torch.no_grad()
def skip_groups_without_gradient(
    minibatches: list[list[Group]], policy: Policy, metrics: UpdateMetrics
) -> list[list[Group]]:
    """Without a KL term, take out the groups of equal rewards. That saves passes, and gives the same update.

    They still get one forward pass. They have the least entropy, so leaving them out would hide its collapse.
    """
    if metrics.config.kl_coef or metrics.config.policy_loss is not grpo.policy_loss:
        return minibatches
    kept, skipped = split_by_advantage(minibatches)
    for batch in micro_batches(skipped, metrics.config.micro_batch_tokens):
        logprobs = policy(batch)
        metrics.add_gaps(batch, logprobs)
        metrics.values["entropy"].append(logprobs.entropy)
    return kept
