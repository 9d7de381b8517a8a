"""What a run starts from: the prompt encoder, the cases and the weights. A dry run takes the same steps."""

import json
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path

from pj.case import Case
from pj.config import Config
from pj.data.verdict_format import read_prompts
from pj.engines.start import choose_engine
from pj.models.features import FeatureCache
from pj.models.folders import SMALL_FILES, model_folder, refuse_quantized
from pj.models.layers import empty_model
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime import devices, ranks
from pj.runtime.errors import HubUnreachable, UserError, warn
from pj.runtime.run_folder import read_judge_file
from pj.runtime.user_functions import as_finite, call, parameters_of
from pj.training.dataset import Dataset, fingerprint, load_dataset
from pj.training.memory import print_plan, this_machine


@dataclass(frozen=True)
class Inputs:
    encoder: PromptEncoder
    data: Dataset
    weights: StoredWeights
    feature_cache: FeatureCache = field(default_factory=FeatureCache)  # a frozen tower's, for both SFT and GRPO

    def fingerprints(self, name: str, cases: list[Case]) -> dict[str, str]:
        """Describe what a stage starts from, by the names that an error uses. Every rank must call this."""
        prompts = [self.encoder.system_messages, asdict(self.encoder.verdict_format) | {"taught": None}]
        return {
            name: fingerprint(cases),
            "prompts": json.dumps(prompts),
            "starting weights": self.weights.fingerprint(),
        }


def load_inputs(config: Config, keeps_val_data: bool = False) -> Inputs:
    """Fetch and check them all. The weights come last, after every check that needs none."""
    if config.wandb_project and find_spec("wandb") is None:
        raise UserError("wandb_project is set, but wandb is not installed: pip install wandb")
    if config.prepare:
        config.prepare(config)
        ranks.barrier()
    try:
        folder = model_folder(config.model, SMALL_FILES)
    except HubUnreachable:
        require_gpu(config, devices.NEEDS_GPU_PARAMETERS)  # its size is unknown, and a GPU is the greater lack
        raise
    refuse_quantized(folder)
    architecture = empty_model(folder)  # which refuses a family that we can't train
    require_gpu(config, architecture.num_parameters())
    engine = choose_engine(config.engine)
    ranks.print0(f"engine: {engine} | ranks: {ranks.world_size()} | {devices.device().type}, {devices.compute_dtype()}")
    print_plan(config, folder, engine, this_machine(default_ranks=1))

    encoder, data = read_data(config, folder, keeps_val_data)
    check_functions(config, data)
    weights = StoredWeights(config.model, [config.base_adapter] if config.base_adapter else [])
    weights.require_fit(architecture)
    return Inputs(encoder, data, weights)


def read_data(config: Config, folder: Path, keeps_val_data: bool = False) -> tuple[PromptEncoder, Dataset]:
    """Settle the verdict format and the system messages, which depend on the data. Neither changes afterwards."""
    adapters = [model_folder(config.base_adapter, SMALL_FILES)] if config.base_adapter else []
    prompts = read_prompts(config.prompts)
    encoder = PromptEncoder(folder, prompts.messages, config.max_pixels, adapters)
    encoder.verdict_format = prompts.verdict_format(read_judge_file(folder, *adapters))
    encoder.system_messages = encoder.verdict_format.reworded(encoder.system_messages)

    data = load_dataset(config, encoder, encoder.verdict_format, keeps_val_data)
    encoder.verdict_format = data.verdict_format  # the same, but for the range of any ratings
    encoder.adopt_system_messages(data.train)
    return encoder, data


def check_functions(config: Config, data: Dataset) -> None:
    """Look for mistakes in the config's own functions now, and not hours into the run."""
    is_other_format = data.verdict_format.patterns or not data.verdict_format.thinking
    if is_other_format and callable(config.reward) and "parse_verdict" not in parameters_of(config.reward):
        warn("the reward doesn't take `parse_verdict`, so it must read this verdict format itself")
    for step in range(1, data.steps + 1):
        name = f"the lr_schedule function, at step {step},"
        if as_finite(name, call(name, config.lr_schedule, step, data.steps)) < 0:
            raise UserError(f"{name} returned a negative factor")


def require_gpu(config: Config, parameters: float) -> None:
    """Refuse to run a large model's recipe, which says engine = "vllm", on a CPU. A small model may run there."""
    if config.engine == "vllm" and not devices.gpu_count() and parameters >= devices.NEEDS_GPU_PARAMETERS:
        raise UserError(
            f"{config.model} needs a GPU, and torch finds none: {devices.why_no_gpu()}. "
            "Without a GPU, --dry_run plans this run, and the config `tiny` trains a small judge"
        )
