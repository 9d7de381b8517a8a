"""Supervised warm-up. A small model never gives the verdict format untaught, so GRPO would have nothing to reward."""

from dataclasses import replace
from pathlib import Path

from pj import ranks
from pj.balance import micro_batches
from pj.cases import Case, Skipped
from pj.config import Config
from pj.dataset import usable_cases
from pj.errors import UnusableRow
from pj.export import export
from pj.optimizer import clip_and_step, make_optimizer, tokens_per_rank
from pj.packing import Group, Sample
from pj.prompt import Codec
from pj.seeds import permutation
from pj.sharding import load_policy
from pj.weights import StoredWeights


def lesson(case: Case, codec: Codec, *key: int | str) -> Group:
    """The row's own completion, or else the format alone: its scores are random, so it gives no ranking away."""
    text = case.completion
    if text is None:
        case = case.shuffled(*key, "responses")
        answers = [f"<answer>{1 + score}</answer>" for score in permutation(10, *key, "scores")[: case.size]]
        text = "I check each answer against the image.\n</think>\n\n" + "".join(answers)
    return Group(codec.prompt(case), [Sample(codec.completion(text), logprobs=[])])


def warm_up(source: StoredWeights, target: Path, codec: Codec, config: Config) -> list[Skipped]:
    """Teach `source`, write it to `target`, and return the rows that could not be used."""

    def check(case: Case) -> None:
        if case.completion is None and not 1 <= case.size <= 10:
            raise UnusableRow("it has no `completion`, and no responses whose verdict's format could be taught")
        codec.require_fit(codec.prompt(case), config.max_prompt_tokens)

    cases, skipped = usable_cases(config.warmup_data or config.train_data, "train", check)
    steps, size = config.warmup_steps, config.warmup_batch_size
    epochs = range(steps * size // len(cases) + 1)
    rows = [row for epoch in epochs for row in permutation(len(cases), config.seed, "warm-up", epoch)]
    policy = load_policy(source, replace(config, temperature=1.0))
    optimizer = make_optimizer(policy, config.warmup_lr, config.offload_optimizer)

    for step in range(1, steps + 1):
        slots = ranks.my_share(range((step - 1) * size, step * size))
        groups = [lesson(cases[rows[slot]], codec, config.seed, "warm-up", slot) for slot in slots]
        policy.look([group.prompt for group in groups])
        tokens, total = tokens_per_rank(groups), 0.0
        for batch in micro_batches(groups, config.micro_batch_tokens):
            loss = -policy(batch).tempered.sum() / tokens
            loss.backward()
            total += loss.item()
        # Ramp up while Adam's moments are noisy, and down so that the last batches leave no mark of their own.
        optimizer.param_groups[0]["lr"] = config.warmup_lr * min(1, 20 * step / steps, 4 * (steps + 1 - step) / steps)
        clip_and_step(optimizer)
        if step % max(1, steps // 10) == 0:
            ranks.say(f"warm-up {step}/{steps} | loss {sum(ranks.gather([total])) / ranks.world_size():.4f}")
    export(policy, codec, source, target, config, step=0)
    return skipped
