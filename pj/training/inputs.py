"""What a run starts from: the prompt encoder, the cases and the weights."""

import json
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pj.config import Config
from pj.data.images import digest
from pj.data.prompts import asking_for, read_prompts
from pj.engines import choose_engine
from pj.models.features import FeatureCache
from pj.models.layers import empty_model
from pj.models.prompt import PromptEncoder
from pj.models.weights import SMALL_FILES, StoredWeights, judge_config_of, model_folder, refuse_quantized
from pj.runtime import devices, ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.user_functions import lr_factor, takes
from pj.training.dataset import Dataset, fingerprint, images_fingerprint, load_dataset
from pj.training.memory import print_plan


@dataclass
class Inputs:
    encoder: PromptEncoder
    data: Dataset
    weights: StoredWeights
    feature_cache: FeatureCache = field(default_factory=FeatureCache)  # a frozen tower's, for both SFT and GRPO

    def fingerprints(self) -> dict[str, Any]:
        """What a checkpoint records of them, by the names that an error message uses. Every rank must call this."""
        cases = self.data.train
        fingerprints = {
            "training rows": fingerprint(cases),
            "training images": images_fingerprint(cases),
            **self.model_fingerprints(),
        }
        if self.data.config.reward == "rating":
            fingerprints["training ratings"] = digest(ascii([case.rating for case in cases]).encode())
        if any(case.row for case in cases):  # they count only while the reward reads them
            fingerprints["training rows' columns"] = digest(ascii([case.row for case in cases]).encode())
        return fingerprints

    def model_fingerprints(self) -> dict[str, Any]:
        """Those that the SFT stage has in common with GRPO."""
        return {
            "system messages": self.encoder.system_messages,
            "verdict format's settings": json.dumps(asdict(self.encoder.verdict_format) | {"taught": None}),
            "starting weights": self.weights.fingerprint(),
        }


def load_inputs(config: Config) -> Inputs:
    """Fetch and check them all. The weights come last, after every check that needs none."""
    if config.wandb_project and find_spec("wandb") is None:
        raise UserError("wandb_project is set, but wandb is not installed: pip install wandb")
    if config.prepare:
        config.prepare(config)
        ranks.barrier()
    folder = model_folder(config.model, SMALL_FILES)
    refuse_quantized(folder)
    architecture = empty_model(folder)  # which refuses a family that we can't train
    require_gpu(config, architecture.num_parameters())
    engine = choose_engine(config.engine)
    ranks.print0(f"engine: {engine} | ranks: {ranks.world_size()} | {devices.device().type}, {devices.compute_dtype()}")
    print_plan(config, folder, engine)

    encoder = make_encoder(config, folder)
    data = load_dataset(config, encoder, encoder.verdict_format)
    encoder.adopt_system_messages(data.train)
    encoder.verdict_format = data.verdict_format
    check_functions(config, data)

    weights = StoredWeights(config.model, [config.base_adapter] if config.base_adapter else [])
    weights.require_fit(architecture)
    return Inputs(encoder, data, weights)


def make_encoder(config: Config, folder: Path) -> PromptEncoder:
    adapters = [model_folder(config.base_adapter, SMALL_FILES)] if config.base_adapter else []
    prompts = read_prompts(config.prompts)
    encoder = PromptEncoder(folder, prompts.messages, config.max_pixels, adapters)
    encoder.verdict_format = prompts.verdict_format(judge_config_of([folder, *adapters]))
    encoder.system_messages = asking_for(encoder.verdict_format, encoder.system_messages)
    return encoder


def check_functions(config: Config, data: Dataset) -> None:
    """Look for mistakes in the config's own functions now, and not hours into the run."""
    is_other_format = data.verdict_format.patterns or not data.verdict_format.thinking
    if is_other_format and callable(config.reward) and not takes(config.reward, "parse_verdict"):
        warn(
            "the reward doesn't take `parse_verdict`, so it must read this verdict format itself: see docs/algorithm.md"
        )
    for step in range(1, data.steps + 1):
        lr_factor(config.lr_schedule, step, data.steps)


def require_gpu(config: Config, parameters: int) -> None:
    """Refuse to run a large model's recipe, which says engine = "vllm", on a CPU. A small model may run there."""
    if config.engine == "vllm" and not devices.gpu_count() and parameters >= devices.NEEDS_GPU_PARAMETERS:
        raise UserError(
            f"{config.model} needs a GPU, and torch finds none: {devices.why_no_gpu()}. "
            "Without a GPU, --dry_run plans this run, and the config `tiny` trains a small judge"
        )
