"""The SFT stage before GRPO. It teaches the verdict format, without which there is nothing to reward, or the labels."""

import shutil
from dataclasses import replace
from pathlib import Path

from pj.case import Case, chat_messages
from pj.config import Config
from pj.data.verdict_format import VerdictFormat
from pj.engines.base import EngineOptions, Job, Sampling
from pj.engines.torch_engine import TorchEngine
from pj.fsdp import clip_and_step, load_policy, make_optimizer, size_per_rank
from pj.models.features import FeatureCache
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime import devices, ranks
from pj.runtime.errors import Skipped
from pj.runtime.ranks import permutation
from pj.runtime.run_folder import read_judge_file
from pj.runtime.watchdog import interruptible
from pj.samples import Group, Sample
from pj.training import logs
from pj.training.balance import micro_batches
from pj.training.dataset import checked_prompt_tokens, most_responses, usable_cases
from pj.training.distillation import describe_distillation, distilled, require_fair_completions
from pj.training.export import export
from pj.training.folder import SFT_CHECKPOINTS, SFT_EXPORT, require_unchanged
from pj.training.logs import SFT_METRICS
from pj.training.monitor import print_sft_step
from pj.training.run import Run, Stage
from pj.training.targets import as_plain_text, last_turn_as_target, require_target, with_closed_thinking, with_target

BRIEFLY = "\nGive a very brief answer."
OWN_ANSWER_TOKENS = 32
GENERATION_BATCH = 32  # on each rank


def sft_stage(run: Run) -> StoredWeights:
    """Run or resume a run's SFT stage, unless it is finished, and return the weights that it gave."""
    inputs = run.inputs
    target = run.path / SFT_EXPORT
    if not target.exists():
        _train(run)
    elif made_from := read_judge_file(target).get("sft_inputs"):
        cases, _ = sft_cases(run.config, inputs.encoder, inputs.data.verdict_format, has_begun=True)
        require_unchanged(made_from, inputs.fingerprints("SFT rows", cases), target)
    if ranks.is_main():
        shutil.rmtree(run.path / SFT_CHECKPOINTS, ignore_errors=True)
    weights = StoredWeights(target)
    run.grpo_stage.fingerprints[f"weights in {SFT_EXPORT}/"] = weights.fingerprint()  # they are GRPO's reference model
    return weights


def _train(run: Run) -> None:
    config = run.config
    inputs = run.inputs
    has_begun = any((run.path / SFT_CHECKPOINTS).glob("*"))
    cases, skipped = sft_cases(config, inputs.encoder, inputs.data.verdict_format, has_begun)
    run.log_skipped(skipped)
    fingerprints = inputs.fingerprints("SFT rows", cases)
    stage = Stage(config.sft_steps, run.path / SFT_CHECKPOINTS, keep_checkpoints=1, fingerprints=fingerprints)
    trainer = SftTrainer(inputs.weights, cases, inputs.encoder, config, inputs.feature_cache)
    run.enter(stage, trainer.policy, trainer.optimizer)
    if run.step:
        ranks.print0(f"resuming SFT after step {run.step}")
    logs.truncate(run.path / SFT_METRICS, run.step)
    with run.saving_when_stopped():
        for step in range(run.step + 1, config.sft_steps + 1):
            run.log_sft(step, trainer.train_step(step))
            if step % config.save_every == 0:
                run.save()
        trainer.export(run.path / SFT_EXPORT, fingerprints)


def run_sft(source: StoredWeights, target: Path, encoder: PromptEncoder, config: Config) -> None:
    """Fine-tune `source` and export it to `target`, with no run folder, log or checkpoint."""
    cases, _ = sft_cases(config, encoder, encoder.verdict_format)
    trainer = SftTrainer(source, cases, encoder, config, FeatureCache())
    for step in range(1, config.sft_steps + 1):
        print_sft_step(step, config.sft_steps, trainer.train_step(step))
    trainer.export(target, None)


def sft_cases(
    config: Config, encoder: PromptEncoder | None, verdict_format: VerdictFormat, has_begun: bool = False
) -> tuple[list[Case], list[Skipped]]:
    """A stage that `has_begun` with these rows must be able to finish."""

    def check(case: Case) -> None:
        require_target(case, config, verdict_format)
        checked_prompt_tokens(case, config, encoder)

    def convert(case: Case) -> Case:
        if case.verdict and not config.sft_labels:
            return distilled(case, verdict_format)
        case = with_closed_thinking(case, verdict_format)
        return last_turn_as_target(case, verdict_format).without_ties() if config.sft_data else case.without_ties()

    data = config.sft_data or config.train_data
    cases, skipped = usable_cases(data, "train", check, config, convert)
    if not config.sft_labels:
        describe_distillation(cases, skipped, data)
    if not has_begun:
        require_fair_completions(cases, data)
    return cases, skipped


class SftTrainer:
    def __init__(
        self, source: StoredWeights, cases: list[Case], encoder: PromptEncoder, config: Config, features: FeatureCache
    ) -> None:
        self.source = source
        self.encoder = encoder
        self.config = config
        self.responses = most_responses(cases, config)
        self.policy = load_policy(source, replace(config, temperature=1.0))
        self.policy.feature_cache = features

        count = config.sft_steps * config.sft_batch_size
        epochs = range(count // len(cases) + 1)
        rows = [row for epoch in epochs for row in permutation(len(cases), config.seed, "warm-up", epoch)][:count]
        answers = self._own_answers(cases, rows) if config.sft_own_answers else {}
        self.examples = [
            with_target(cases[row], config, number, answers.get(row), encoder.verdict_format)
            for number, row in enumerate(rows)
        ]
        self.optimizer = make_optimizer(self.policy, config.sft_lr, config.offload_optimizer)

    def train_step(self, step: int) -> dict[str, float]:
        """Make one optimizer step on the cross-entropy of the completions, as a mean over all ranks' tokens."""
        config = self.config
        began = devices.now()
        groups = []
        with interruptible():
            for case in ranks.shard(self.examples[(step - 1) * config.sft_batch_size : step * config.sft_batch_size]):
                target = Sample(self.encoder.completion(case.completion or ""), [])
                groups.append(Group(self.encoder.prompt(case), [target]))
        self.policy.cache_image_features([group.prompt for group in groups])

        # Linear warm-up while Adam's moments are noisy, and linear decay so that the last batches don't dominate.
        steps = config.sft_steps
        lr = config.sft_lr * min(1, 20 * step / steps, 4 * (steps + 1 - step) / steps)
        self.optimizer.param_groups[0]["lr"] = lr

        tokens = size_per_rank(groups).tokens
        total = 0.0
        for batch in micro_batches(groups, config.micro_batch_tokens):
            loss = -self.policy(batch).tempered.sum() / tokens
            loss.backward()
            total += loss.item()
        mean_loss = sum(ranks.all_gather([total])) / ranks.world_size()
        grad_norm = clip_and_step(self.optimizer)
        return {"loss": mean_loss, "grad_norm": grad_norm, "lr": lr, "seconds": devices.now() - began}

    def export(self, target: Path, fingerprints: dict[str, str] | None) -> None:
        parse = self.encoder.verdict_format.parse
        verdicts = (parse(str(case.completion), case.size) for case in self.examples if case.size)
        taught = sorted({score for scores in verdicts for score in scores or ()})
        record = {"responses": self.responses, "sft_inputs": fingerprints}
        export(self.policy, self.encoder, self.source, target, self.config, record, taught=taught)

    def _own_answers(self, cases: list[Case], rows: list[int]) -> dict[int, str]:
        """By row, what the model says when it is asked the question directly. It is shown no response and no label."""
        encoder = self.encoder
        engine = TorchEngine(self.source, encoder, EngineOptions(memory=self.config.engine_memory))
        rows = [row for row in dict.fromkeys(rows) if cases[row].completion is None]
        size = GENERATION_BATCH * ranks.world_size()
        answers: list[tuple[int, str]] = []
        for start in range(0, len(rows), size):
            mine = ranks.shard(rows[start : start + size])
            asked = [Case(question=cases[row].question + BRIEFLY, images=cases[row].images) for row in mine]
            prompts = [encoder.encode(chat_messages(case, {}), case.images, thinking=None) for case in asked]
            self.policy.cache_image_features(prompts)
            jobs = [Job(prompt, 0, Sampling(OWN_ANSWER_TOKENS), Sample([], [])) for prompt in prompts]
            list(engine.decode(jobs))
            answers += zip(mine, (as_plain_text(encoder.decode(job.sample.tokens)) for job in jobs), strict=True)
        return dict(ranks.all_gather(answers))
