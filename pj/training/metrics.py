"""The figures of a step: of its samples, its validation and its updates."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from pj import grpo
from pj.agreement import is_accurate, is_consistent, spearman
from pj.case import Case
from pj.config import Config
from pj.data.verdict_format import VerdictFormat
from pj.models.prompt import PromptEncoder
from pj.packing import Batch, Logprobs
from pj.policy import Policy
from pj.ranking import places_of
from pj.rollout import Rollout, by_case, target_of
from pj.runtime import devices, ranks
from pj.runtime.errors import excerpt, warn
from pj.samples import Group, Sample
from pj.training.balance import DUMMY_GROUP, micro_batches, split_by_advantage
from pj.training.logs import Line
from pj.training.sync_check import engine_gaps


def gathered(groups: Sequence[Group]) -> list[Group]:
    """Give every rank all ranks' groups, in order, without their prompts and images."""
    mine = [replace(group, prompt=DUMMY_GROUP.prompt, case=replace(group.case, images=(), row={})) for group in groups]
    return sorted(ranks.all_gather(mine), key=lambda group: group.index)


def verdict_metrics(groups: Sequence[Group], verdict_format: VerdictFormat, is_rating: bool) -> dict[str, float]:
    """Measure what training's samples and validation's have in common."""
    samples = [(group.case, sample) for group in groups for sample in group.samples]
    parts = {part for _, sample in samples for part in sample.parts}
    values = defaultdict(list)
    for case, sample in samples:
        figures = {"reward": sample.reward}
        if case.ranking and case.size > 1:
            figures["accuracy"] = is_accurate(sample.scores, case.ranking)
        if is_rating:  # an unparsed verdict counts as the score that is furthest off
            ratings = map(verdict_format.rating_for, sample.scores or verdict_format.scale)
            figures["mean_error"] = max(abs(rating - (case.rating or 0)) for rating in ratings)
        if case.source:
            figures |= {f"source/{case.source}/{name}": value for name, value in figures.items()}
        figures |= {"parsed": sample.scores is not None, "response_tokens": len(sample.tokens)}
        figures |= {f"reward/{part}": sample.parts.get(part, 0.0) for part in parts}  # so that they add up
        for name, value in figures.items():
            values[name].append(value)
    metrics = {name: fmean(values[name]) for name in sorted(values)}
    if share := commonest_share(groups):
        metrics["commonest_ranking"] = share
    return metrics | _spearman(samples, verdict_format)


def commonest_share(groups: Iterable[Group]) -> float:
    """Return the share of verdicts that give the commonest ranking of their number of positions, or 0 for none."""
    verdicts = (sample.scores for group in groups for sample in group.samples)
    counts = Counter(places_of(scores) for scores in verdicts if scores and len(scores) > 1)
    highest = {len(ranking): count for ranking, count in reversed(counts.most_common())}
    return sum(highest.values()) / max(1, counts.total())


def _spearman(samples: list[tuple[Case, Sample]], verdict_format: VerdictFormat) -> dict[str, float]:
    """Correlate single responses' scores with their ratings. An unparsed verdict counts as the middle of the scale."""
    rated = [(case, sample) for case, sample in samples if case.size == 1 and case.rating is not None]
    scores = [fmean(sample.scores or verdict_format.scale) for _, sample in rated]
    [correlation] = spearman(scores, np.array([case.rating for case, _ in rated]), [np.ones(len(rated))])
    return {} if np.isnan(correlation) else {"spearman": float(correlation)}


def describe_validation(
    step: int, groups: list[Group], config: Config, verdict_format: VerdictFormat
) -> tuple[list[Line], dict[str, float]]:
    """Turn the gathered verdicts into lines of val_verdicts.jsonl, and their metrics."""
    lines: list[Line] = []
    for group in groups:
        [sample] = group.samples
        line = {
            "step": step,
            "number": group.number,
            "id": group.case.id,
            "order": group.case.order or list(range(group.case.size)),
            "text": sample.text,
            "scores": sample.scores,
            "target": target_of(group.case, config.reward),
            "reward": sample.reward,
        }
        if callable(config.reward):  # so that a resumed run can tell whether the function has changed
            line["token_ids"] = sample.tokens
        lines.append(line)
    metrics = verdict_metrics(groups, verdict_format, config.reward == "rating")
    if config.orders > 1:
        cases = by_case([(line["order"], line["scores"]) for line in lines], config.orders)
        metrics["order_consistency"] = fmean(map(is_consistent, cases))
    return lines, {f"val/{name}": value for name, value in metrics.items()}


@devices.timed("reward")
def describe_rollout(
    step: int, rollout: Rollout, groups: list[Group], encoder: PromptEncoder, config: Config
) -> tuple[list[Line], dict[str, float]]:
    """Turn a rollout's gathered groups into lines of rollouts.jsonl, and their metrics. Every rank must call this."""
    lines = [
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
        for group in groups
        for sample in group.samples
    ]
    samples = [sample for group in groups for sample in group.samples]
    metrics = verdict_metrics(groups, encoder.verdict_format, config.reward == "rating") | {
        "truncated": fmean(not encoder.stopped(sample.tokens) for sample in samples),
        "mixed_groups": fmean(bool(group.is_mixed) for group in groups),
        "decode_passes": max(ranks.all_gather([rollout.decode_passes])),
        "stale_share": sum(sample.stale_tokens for sample in samples) / sum(len(sample.tokens) for sample in samples),
    }
    if config.skip_equal_groups:
        rewards = [metrics["reward"]] * len(groups) + [*rollout.skipped_rewards]
        metrics |= {"skipped_groups": len(rollout.skipped_rewards), "sampled_reward": fmean(rewards)}
    if not any(sample.reward for sample in samples):
        warn(
            f"every reward in step {step} is 0, so there is no learning signal. {metrics['parsed']:.0%} of the "
            f"samples have the verdict format, which sft_steps can teach, and {metrics['truncated']:.0%} were cut "
            f"off: see docs/troubleshooting.md. One completion: {excerpt(samples[0].text)!r}"
        )
    return lines, metrics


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
