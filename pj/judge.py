"""A trained judge at work: what sample.py and evaluate.py share."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pj import checkpoint
from pj.adapters import Adapter, is_adapter
from pj.cases import Case, Skipped
from pj.config import Config
from pj.engines import Sampling, start_engine
from pj.errors import UnusableRow, UserError
from pj.messages import read_system_messages
from pj.prompt import Codec
from pj.reward import parse_scores, ranking_from
from pj.run import is_run_folder, read_run_config
from pj.weights import StoredWeights, model_folder, read_judge_file

BATCH = 128  # prompts whose pixels are held at once
MAX_PROMPT_TOKENS = 16384


@dataclass(frozen=True)
class Verdict:
    id: str | int
    scores: list[int] | None  # in the order shown; None if the text holds no verdict
    ranking: str | None
    text: str


def locate(ckpt: str, base: str | None = None, base_adapter: str | None = None) -> tuple[StoredWeights, dict[str, Any]]:
    """The model that a run folder, model folder, adapter or hub name stands for, and its run's config if any."""
    folder = model_folder(ckpt)
    if is_run_folder(folder):
        folder = _final(folder)
    run = next((read_run_config(parent) for parent in folder.absolute().parents[:2] if is_run_folder(parent)), {})
    if not is_adapter(folder):
        if base or base_adapter:
            raise UserError(f"{ckpt} is a whole model, and --base and --base_adapter are for a LoRA adapter")
        return StoredWeights(folder), run
    base = base or Adapter(folder, ckpt).base
    if not base:
        raise UserError(f"{ckpt} is a LoRA adapter that doesn't name its base: give --base")
    try:
        model_folder(base)
    except UserError as error:
        raise UserError(f"the base of {ckpt} was not found, so give another with --base. {error}") from None
    return StoredWeights(base, [base_adapter, ckpt] if base_adapter else [ckpt]), run


def _final(run: Path) -> Path:
    if not (run / "final").exists():
        raise UserError(f"{run}: this run has no final/ yet. Run its training command again to finish it")
    step = read_judge_file(run / "final").get("step", 0)
    checkpoints = checkpoint.saved_in(run / "checkpoints")
    if checkpoints and checkpoint.read_progress(checkpoints[-1])["step"] > step:
        print(f"warning: {run} has trained on, unfinished, since its final/ of step {step}", file=sys.stderr)
    return run / "final"


class Judge:
    """Decodes greedily, with the system messages and the image size that the model was trained with."""

    def __init__(
        self,
        weights: StoredWeights,
        *,
        max_images: int,
        engine: str = "auto",
        engine_memory: float = 0.8,
        prompts: str | None = None,
        max_pixels: int | None = None,
        max_prompt_tokens: int | None = None,
        max_response_tokens: int | None = None,
    ) -> None:
        remembered = weights.remembered()
        max_pixels = max_pixels or remembered.get("max_pixels")
        self.codec = Codec(weights.folder, read_system_messages(prompts), max_pixels, remembered)
        trained_with = remembered.get("max_response_tokens", Config.max_response_tokens)
        self.sampling = Sampling(min(max_response_tokens or trained_with, self.codec.context_length))
        self.max_prompt_tokens = max_prompt_tokens or MAX_PROMPT_TOKENS
        max_length = self.max_prompt_tokens + self.sampling.max_tokens
        self.engine = start_engine(engine, weights, self.codec, max_length, max_images, engine_memory)

    def judge(self, cases: Sequence[Case]) -> Iterator[Verdict | Skipped]:
        """One result per case, in order, as they become ready."""
        for start in range(0, len(cases), BATCH):
            batch = cases[start : start + BATCH]
            prompts, skipped = [], {}
            for i, case in enumerate(batch):
                try:
                    if not case.size:
                        raise UnusableRow("it has no responses to judge")
                    prompts.append(self.codec.prompt_within(case, self.max_prompt_tokens))
                except UnusableRow as reason:
                    skipped[i] = Skipped(case.where, str(reason))
            groups = iter(self.engine.generate(prompts, [[0]] * len(prompts), self.sampling))
            for i, case in enumerate(batch):
                yield skipped[i] if i in skipped else self._verdict(case, next(groups)[0].tokens)

    def _verdict(self, case: Case, tokens: list[int]) -> Verdict:
        text = self.codec.decode(tokens)
        scores = parse_scores(text, case.size)
        return Verdict(case.id, scores, ranking_from(scores) if scores else None, text)
