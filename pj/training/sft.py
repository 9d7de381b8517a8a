"""SFT. Without it a small model never produces the verdict format, so GRPO would have nothing to reward."""

import re
from dataclasses import replace
from pathlib import Path

from pj.balance import micro_batches
from pj.config import Config
from pj.data.answers import final_answer
from pj.data.cases import Case, Skipped, chat_messages
from pj.engines import Job, Sampling
from pj.engines.torch_engine import TorchEngine
from pj.fsdp import clip_and_step, load_policy, make_optimizer, size_per_rank
from pj.models.features import FeatureCache
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.packing import Group, Sample
from pj.policy import Policy, PolicyOptions
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow
from pj.runtime.ranks import permutation
from pj.training.checkpoint import export
from pj.training.dataset import check_size, usable_cases

BRIEFLY = "\nGive a very brief answer."
OWN_ANSWER_TOKENS = 32
DIRECT_EVERY = 5  # every 5th example is the bare question with no verdict, as evaluation also asks it directly
GENERATION_BATCH = 32  # on each rank


def sft_example(case: Case, encoder: PromptEncoder, *key: int | str, own_answer: str | None = None) -> Group:
    """The target is the row's `completion`, or else the bare format with random scores, which leak no ranking."""
    text = case.completion
    if text is None:
        case = case.shuffled(*key, "responses")
        text = _format_only_target(case, *key) if own_answer is None else _own_answer_target(own_answer, case, *key)
    return Group(encoder.prompt(case), [Sample(encoder.completion(text), logprobs=[])])


def _format_only_target(case: Case, *key: int | str) -> str:
    scores = [f"<answer>{1 + score}</answer>" for score in permutation(10, *key, "scores")[: case.size]]
    return "I check each answer against the image.\n</think>\n\n" + "".join(scores)


def _own_answer_target(own_answer: str, case: Case, *key: int | str) -> str:
    """Easy for a small model to learn: each score follows its response's final answer, and takes few values."""
    claims = [_as_plain_text(final_answer(response) or "") for response in case.split_prompt().responses]
    levels = max(case.size, 3)
    scores = [1 + level * max(8 // (levels - 1), 1) for level in permutation(levels, *key, "scores")]  # as 5, 9, 1
    # Capitalize and punctuate as models do, so that a claim that agrees with `own_answer` has the same tokens.
    claims = [claim and f"{claim[0].upper()}{claim[1:].rstrip('.')}. " for claim in claims]
    lines = [f"{claim}<answer>{score}</answer>" for claim, score in zip(claims, scores, strict=False)]
    return f"{own_answer}</think>\n" + ("\n".join(lines) or own_answer)


def own_answers(cases: dict[int, Case], engine: TorchEngine, policy: Policy) -> dict[int, str]:
    """By row, what the model says when it is asked the question directly. It is shown no response and no label."""
    encoder, rows, answers = engine.encoder, list(cases), list[tuple[int, str]]()
    for start in range(0, len(rows), size := GENERATION_BATCH * ranks.world_size()):
        mine = ranks.shard(rows[start : start + size])
        asked = [Case(question=cases[row].split_prompt().question + BRIEFLY, images=cases[row].images) for row in mine]
        prompts = [encoder.encode(chat_messages(case, {}), case.images, open_thinking=False) for case in asked]
        policy.cache_image_features(prompts)
        jobs = [Job(prompt, 0, Sampling(OWN_ANSWER_TOKENS), Sample([], [])) for prompt in prompts]
        list(engine.decode(jobs))
        answers += zip(mine, (_as_plain_text(encoder.decode(job.sample.tokens)) for job in jobs), strict=True)
    return dict(ranks.all_gather(answers))


def _as_plain_text(text: str) -> str:
    return " ".join(re.sub("</?(think|answer)>", " ", text).split())


def run_sft(
    source: StoredWeights,
    target: Path,
    encoder: PromptEncoder,
    config: Config,
    feature_cache: FeatureCache | None = None,
) -> list[Skipped]:
    """Fine-tune `source`, export it to `target`, and return the rows that could not be used."""

    def check(case: Case) -> None:
        if case.completion is None and not 1 <= case.size <= 10:
            raise UnusableRow("it has no `completion`, and needs 1 to 10 responses to build an SFT target from")
        if case.completion is None:
            check_size(case, config)
        if case.completion is None and config.warmup_own_answers:
            case.split_prompt()
        encoder.check_length(encoder.prompt(case), config.max_prompt_tokens)

    cases, skipped = usable_cases(config.warmup_data or config.train_data, "train", check, config)
    steps, size = config.warmup_steps, config.warmup_batch_size
    epochs = range(steps * size // len(cases) + 1)
    rows = [row for epoch in epochs for row in permutation(len(cases), config.seed, "warm-up", epoch)]
    policy = load_policy(source, replace(config, temperature=1.0).subset(PolicyOptions))
    policy.feature_cache = feature_cache or policy.feature_cache
    answers: dict[int, str] = {}
    if config.warmup_own_answers:
        asked = {row: cases[row] for row in rows[: steps * size] if cases[row].completion is None}
        answers = own_answers(asked, TorchEngine(source, encoder, config.engine_memory), policy)
    optimizer = make_optimizer(policy, config.warmup_lr, config.offload_optimizer)

    for step in range(1, steps + 1):
        slots = ranks.shard(range((step - 1) * size, step * size))
        groups = []
        for slot in slots:
            case, answer = cases[rows[slot]], answers.get(rows[slot])
            if config.reward == "pair" and case.size > 2 and case.completion is None:  # as GRPO will show it
                case = case.shuffled(config.seed, "warm-up", slot, "pair").select([0, 1])
            if answer is not None and slot % DIRECT_EVERY == DIRECT_EVERY - 1:
                case = replace(case.split_prompt(), responses=(), ranking=None)
            groups.append(sft_example(case, encoder, config.seed, "warm-up", slot, own_answer=answer))
        policy.cache_image_features([group.prompt for group in groups])
        (_, tokens), total = size_per_rank(groups), 0.0
        for batch in micro_batches(groups, config.micro_batch_tokens):
            loss = -policy(batch).tempered.sum() / tokens
            loss.backward()
            total += loss.item()
        # Linear warm-up while Adam's moments are noisy, and linear decay so that the last batches don't dominate.
        optimizer.param_groups[0]["lr"] = config.warmup_lr * min(1, 20 * step / steps, 4 * (steps + 1 - step) / steps)
        clip_and_step(optimizer)
        if step % max(1, steps // 10) == 0:
            ranks.print0(f"sft {step}/{steps} | loss {sum(ranks.all_gather([total])) / ranks.world_size():.4f}")
    export(policy, encoder, source, target, config, step=0)
    return skipped
