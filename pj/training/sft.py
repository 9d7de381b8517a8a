"""The SFT stage before GRPO. It teaches the verdict format, without which there is nothing to reward, or the labels."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.optim import AdamW

from pj.case import Case, Group, Sample, chat_messages
from pj.config import Config
from pj.data.cases import Skipped, split_prompt, untied
from pj.data.images import digest
from pj.data.verdict_format import VerdictFormat
from pj.engines import EngineOptions, Job, Sampling
from pj.engines.torch_engine import TorchEngine
from pj.fsdp import clip_and_step, load_policy, make_optimizer, size_per_rank
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights, read_judge_file
from pj.policy import Policy, PolicyOptions
from pj.runtime import devices, ranks
from pj.runtime.ranks import permutation
from pj.runtime.storage import checkpoints_in, read_progress
from pj.runtime.watchdog import Stopped, deferred_signals, stop_requested
from pj.training import checkpoint
from pj.training.balance import micro_batches
from pj.training.dataset import (
    checked_prompt_tokens,
    fingerprint,
    images_fingerprint,
    refuse_closing_line,
    responses_shown,
    targets_fingerprint,
    usable_cases,
)
from pj.training.distillation import describe_distillation, distilled
from pj.training.export import export
from pj.training.folder import RunFolder, require_unchanged
from pj.training.inputs import Inputs
from pj.training.logs import SFT_METRICS
from pj.training.pool import Pool
from pj.training.targets import as_plain_text, require_target, with_target

BRIEFLY = "\nGive a very brief answer."
OWN_ANSWER_TOKENS = 32
GENERATION_BATCH = 32  # on each rank


def sft_stage(inputs: Inputs, folder: RunFolder, config: Config) -> StoredWeights:
    """Run or resume a run's SFT stage, unless it is finished, and return the weights that it gave."""
    if folder.sft_export.exists():
        made_from = read_judge_file(folder.sft_export).get("sft_inputs")
        if made_from:  # which older versions didn't record
            cases, _ = sft_cases(config, inputs.encoder, inputs.encoder.verdict_format)
            require_unchanged(made_from, _fingerprints(cases, inputs), folder.sft_export)
    else:
        run_sft(inputs.weights, folder.sft_export, inputs.encoder, config, SftRun(folder, inputs))
    if ranks.is_main():
        shutil.rmtree(folder.sft_checkpoints, ignore_errors=True)
    weights = StoredWeights(folder.sft_export)
    inputs.encoder.verdict_format = VerdictFormat(**weights.judge_config().get("verdict_format", {}))  # has `taught`
    folder.require_same_reference(weights)
    return weights


def sft_cases(
    config: Config, encoder: PromptEncoder | None, verdict_format: VerdictFormat
) -> tuple[list[Case], list[Skipped]]:
    def check(case: Case) -> None:
        require_target(case, config, verdict_format)
        checked_prompt_tokens(case, config, encoder)

    data = config.sft_data or config.train_data
    prepare = untied if config.sft_labels else partial(distilled, verdict_format=verdict_format)
    cases, skipped = usable_cases(data, "train", check, config, prepare)
    if config.sft_labels:
        refuse_closing_line([case for case in cases if case.completion is None], data)
    else:
        describe_distillation(cases, skipped, data)
    return cases, skipped


def _fingerprints(cases: list[Case], inputs: Inputs) -> dict[str, Any]:
    return {
        "SFT rows": fingerprint(cases),
        "SFT targets": targets_fingerprint(cases),
        "SFT ratings": digest(ascii([case.rating for case in cases]).encode()),
        "SFT images": images_fingerprint(cases),
        **inputs.model_fingerprints(),
    }


def run_sft(
    source: StoredWeights, target: Path, encoder: PromptEncoder, config: Config, run: "SftRun | None" = None
) -> None:
    """Fine-tune `source`, and export it to `target`. Without a `run`, nothing else is written."""
    cases, skipped = sft_cases(config, encoder, encoder.verdict_format)
    steps = config.sft_steps
    size = config.sft_batch_size
    epochs = range(steps * size // len(cases) + 1)
    rows = [row for epoch in epochs for row in permutation(len(cases), config.seed, "warm-up", epoch)][: steps * size]

    policy = load_policy(source, replace(config, temperature=1.0).subset(PolicyOptions))
    if run:
        run.logs.add_skipped(skipped)
        run.check_inputs(cases)
        policy.feature_cache = run.inputs.feature_cache
    answers: dict[int, str] = {}
    if config.sft_own_answers:
        asked = {row: cases[row] for row in rows if cases[row].completion is None}
        answers = own_answers(asked, TorchEngine(source, encoder, EngineOptions(memory=config.engine_memory)), policy)
    optimizer = make_optimizer(policy, config.sft_lr, config.offload_optimizer)
    done = run.restore(policy, optimizer) if run else 0

    def example(number: int) -> Case:
        return with_target(cases[rows[number]], config, number, answers.get(rows[number]), encoder.verdict_format)

    with deferred_signals() if run else nullcontext():
        for step in range(done + 1, steps + 1):
            began = devices.now()
            numbers = ranks.shard(range((step - 1) * size, step * size))
            examples = [example(number) for number in numbers]
            # Linear warm-up while Adam's moments are noisy, and linear decay so that the last batches don't dominate.
            lr = config.sft_lr * min(1, 20 * step / steps, 4 * (steps + 1 - step) / steps)
            optimizer.param_groups[0]["lr"] = lr
            metrics = sft_update(policy, optimizer, examples, encoder, config.micro_batch_tokens)
            if step % max(1, steps // 10) == 0:
                ranks.print0(f"sft {step}/{steps} | loss {metrics['loss']:.4f}")
            if run:
                run.logs.add_sft_metrics(step, metrics | {"lr": lr, "seconds": devices.now() - began})
                run.save_if_due(step, policy, optimizer, config.save_every)
        targets = map(example, range(len(rows)))
        verdicts = (encoder.verdict_format.parse(str(case.completion), case.size) for case in targets if case.size)
        taught = sorted({score for scores in verdicts for score in scores or ()})
        encoder.verdict_format = replace(encoder.verdict_format, taught=taught)
        record = {"responses": responses_shown(cases, config), "sft_inputs": run and run.fingerprints}
        export(policy, encoder, source, target, config, record)


def sft_update(
    policy: Policy, optimizer: AdamW, examples: list[Case], encoder: PromptEncoder, micro_batch_tokens: int
) -> dict[str, float]:
    """One optimizer step on the cross-entropy of the completions, as a mean over all ranks' tokens."""
    groups = [Group(encoder.prompt(case), [Sample(encoder.completion(case.completion or ""), [])]) for case in examples]
    policy.cache_image_features([group.prompt for group in groups])
    tokens = size_per_rank(groups).tokens
    total = 0.0
    for batch in micro_batches(groups, micro_batch_tokens):
        loss = -policy(batch).tempered.sum() / tokens
        loss.backward()
        total += loss.item()
    return {"loss": sum(ranks.all_gather([total])) / ranks.world_size(), "grad_norm": clip_and_step(optimizer)}


def own_answers(cases: dict[int, Case], engine: TorchEngine, policy: Policy) -> dict[int, str]:
    """By row, what the model says when it is asked the question directly. It is shown no response and no label."""
    encoder = engine.encoder
    rows = list(cases)
    size = GENERATION_BATCH * ranks.world_size()
    answers: list[tuple[int, str]] = []
    for start in range(0, len(rows), size):
        mine = ranks.shard(rows[start : start + size])
        asked = [Case(question=split_prompt(cases[row]).question + BRIEFLY, images=cases[row].images) for row in mine]
        prompts = [encoder.encode(chat_messages(case, {}), case.images, thinking=None) for case in asked]
        policy.cache_image_features(prompts)
        jobs = [Job(prompt, 0, Sampling(OWN_ANSWER_TOKENS), Sample([], [])) for prompt in prompts]
        list(engine.decode(jobs))
        answers += zip(mine, (as_plain_text(encoder.decode(job.sample.tokens)) for job in jobs), strict=True)
    return dict(ranks.all_gather(answers))


class SftRun:
    """What a run's folder keeps of the stage while it lasts: a log of its loss, and one checkpoint to resume from."""

    def __init__(self, folder: RunFolder, inputs: Inputs) -> None:
        self.folder = folder
        self.logs = folder.logs
        self.inputs = inputs
        self.fingerprints: dict[str, Any] = {}
        self.latest = next(reversed(checkpoints_in(folder.sft_checkpoints)), None)
        self.progress = read_progress(self.latest) if self.latest else {}

    def check_inputs(self, cases: list[Case]) -> None:
        """Refuse to go on from a checkpoint that was trained on anything else."""
        self.fingerprints = _fingerprints(cases, self.inputs)
        require_unchanged(self.progress.get("inputs", {}), self.fingerprints, self.latest or Path())

    def restore(self, policy: Policy, optimizer: AdamW) -> int:
        """Load the checkpoint, if there is one, and return its step."""
        if self.latest:
            checkpoint.load(self.latest, policy, optimizer)
            ranks.print0(f"resuming SFT after step {self.progress['step']}")
        step = self.progress.get("step", 0)
        self.logs.truncate(SFT_METRICS, self.progress.get("log_bytes", {}).get(SFT_METRICS, 0), step)
        return step

    def save_if_due(self, step: int, policy: Policy, optimizer: AdamW, save_every: int) -> None:
        """Also saves, and then stops, if a signal has reached any rank."""
        must_stop = any(ranks.all_gather([stop_requested()]))
        if must_stop or step % save_every == 0:
            progress = {"step": step, "log_bytes": self.logs.sizes([SFT_METRICS]), "inputs": self.fingerprints}
            self.latest = checkpoint.path_for(self.folder.sft_checkpoints, step)
            checkpoint.save(self.latest, policy, optimizer, progress, Pool())
            checkpoint.prune(self.folder.sft_checkpoints, 1, None)
            self.folder.write_report(self.inputs)
        if must_stop:
            ranks.print0(f"saved SFT step {step} in {self.latest}")
            self.logs.close()
            raise Stopped
