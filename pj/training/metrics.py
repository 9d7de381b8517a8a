"""The figures of a step: of its samples, its updates and its validation. Every rank must make the same calls."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from pj.balance import micro_batches
from pj.config import Config
from pj.models.prompt import PromptEncoder
from pj.packing import Batch, Group
from pj.policy import Logprobs, Policy
from pj.reward import best_wins, parse_scores
from pj.rollout import Rollout, Verdicts, by_case, target_of
from pj.runtime import devices, ranks
from pj.runtime.errors import excerpt
from pj.training import position_bias


def verdict_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means over all ranks' samples. Accuracy is how often the correct response scores above the misreading one."""
    mine = []
    for case, sample in [(group.case, sample) for group in groups for sample in group.samples]:
        scores = parse_scores(sample.text, case.size)
        figures = {"reward": sample.reward, "accuracy": best_wins(scores, case.ranking)}
        if case.source:
            figures |= {f"source/{case.source}/{name}": value for name, value in figures.items()}
        mine.append((figures | {"parsed": scores is not None, "response_tokens": len(sample.tokens)}, sample.parts))
    everyones, values = ranks.all_gather(mine), defaultdict(list)
    part_names = {name for _, parts in everyones for name in parts}
    for figures, parts in everyones:  # a part that is left out counts as 0, so that the parts add up to the reward
        for name, value in (figures | {f"reward/{name}": parts.get(name, 0.0) for name in part_names}).items():
            values[name].append(value)
    means = {name: fmean(values[name]) for name in sorted(values)}
    return means | position_bias.commonest_share(position_bias.rankings_of(groups))


def describe_validation(step: int, verdicts: Verdicts, config: Config) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """All ranks' verdicts as lines of val_verdicts.jsonl, in the data's order, and their metrics."""
    mine: list[dict[str, Any]] = [
        {
            "step": step,
            "number": group.number,
            "id": group.case.id,
            "order": group.case.order or list(range(group.case.size)),
            "text": sample.text,
            "scores": parse_scores(sample.text, group.case.size),
            "target": target_of(group.case, config.reward),
            "reward": sample.reward,
        }
        for group in verdicts
        for sample in group.samples
    ]
    lines = sorted(ranks.all_gather(mine), key=lambda line: line["number"])
    metrics = verdict_metrics(verdicts)
    if config.orders > 1:
        consistent = [position_bias.is_consistent(case) for case in by_case(verdicts, config.orders)]
        metrics["order_consistency"] = fmean(ranks.all_gather(consistent))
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
    metrics = verdict_metrics(rollout.groups) | {
        "truncated": fmean(not encoder.stopped(line["token_ids"]) for line in lines),
        "mixed_groups": fmean(ranks.all_gather([bool(group.is_mixed) for group in rollout.groups])),
        "decode_passes": max(ranks.all_gather([rollout.decode_passes])),
        "stale_share": stale_tokens / sum(len(line["token_ids"]) for line in lines),
    }
    if config.skip_equal_groups:
        rewards = [metrics["reward"]] * config.prompts_per_step + [*rollout.skipped_rewards]
        metrics |= {"skipped_groups": len(rollout.skipped_rewards), "sampled_reward": fmean(rewards)}
    if not any(line["reward"] for line in lines):
        ranks.print0(
            f"warning: every reward in step {step} is 0, so there is no learning signal. "
            f"{_why_no_reward(metrics, config)} One completion: {excerpt(lines[0]['text'])!r}"
        )
    return lines, metrics


def _why_no_reward(metrics: dict[str, float], config: Config) -> str:
    if metrics["parsed"] > 0.5 or callable(config.reward):
        return "The verdicts are wrong or tied, or the reward doesn't fit the targets."
    if (truncated := metrics["truncated"]) > 0.5:
        return f"{truncated:.0%} of the samples were cut off: raise max_response_tokens, or set sft_steps."
    return "Most samples lack the format (</think>, then an <answer> per response): set sft_steps to run SFT first."


class UpdateMetrics:
    """Collects tensors during a step's updates, and reads their values only at the end, so the GPU needn't wait."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.values: dict[str, list[Tensor]] = defaultdict(list)
        self.grad_norms: list[float] = []

    def add(
        self,
        batch: Batch,
        new: Logprobs,
        old: Logprobs,
        by_sample: Sequence[Tensor],
        pg_losses: Tensor,
        kl: Tensor,
        loss: Tensor,
    ) -> None:
        """Before the backward pass, which frees the graph."""
        self._add_logprobs(batch, new, old)
        self._add_clipping(batch, by_sample, pg_losses)
        self.values["loss"].append(loss.detach()[None])
        self.values["kl"].append(kl.detach()[None])

    def _add_clipping(self, batch: Batch, logprobs: Sequence[Tensor], policy_losses: Tensor) -> None:
        """For any policy_loss, a token is clipped if it has an advantage but no gradient."""
        if not logprobs:
            return
        # Of each sample's own tensor: a gradient of the policy's whole output would start FSDP's backward pass.
        gradients = torch.autograd.grad(policy_losses.sum(), logprobs, retain_graph=True, materialize_grads=True)
        pairs = zip(gradients, batch.samples, strict=True)
        self.values["clipped"] += [(gradient == 0).sum()[None] for gradient, sample in pairs if sample.advantage]

    def _add_logprobs(self, batch: Batch, new: Logprobs, old: Logprobs) -> None:
        """The gap is rounding error, unless the sync is broken. It is reported on the scale of temperature 1."""
        ours, scale = (old.tempered, self.config.temperature) if self.config.importance_cap else (old.raw, 1.0)
        gaps = (scale * (ours - batch.engine_logprobs).abs()).split(batch.lengths)
        self.values["gap"] += [gap[sample.stale_tokens :] for gap, sample in zip(gaps, batch.samples, strict=True)]
        self.values["entropy"].append(new.entropy)

    @torch.no_grad()
    def add_untrained(self, policy: Policy, groups: list[Group]) -> None:
        """Groups of equal rewards have the least entropy, so leaving them out would hide its collapse."""
        for batch in micro_batches(groups, self.config.micro_batch_tokens):
            self._add_logprobs(batch, logprobs := policy(batch), logprobs)

    def means(self, lr: float) -> dict[str, float]:
        def joined(name: str) -> Tensor:
            return torch.cat(self.values[name]) if self.values[name] else torch.zeros(0)

        updates, entropies = len(self.grad_norms), joined("entropy")
        return {
            "loss": ranks.all_mean(joined("loss").sum()) / updates,
            "kl": ranks.all_mean(joined("kl").sum()) / updates if self.config.kl_coef else 0.0,
            "grad_norm": fmean(self.grad_norms),
            "engine_gap": ranks.all_mean(joined("gap")),
            "entropy": ranks.all_mean(entropies),
            "clip_fraction": ranks.all_mean(joined("clipped").sum()) / ranks.all_mean(torch.tensor(len(entropies))),
            "lr": lr,
        }
