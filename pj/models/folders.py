"""Find a model's folder, and read what its config says. No weights are needed for that."""

import hashlib
import json
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path

from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

from pj.data.files import local_or_hub
from pj.models.families import family_of
from pj.models.lora import OTHER_WEIGHTS, is_adapter
from pj.runtime.errors import UserError, first_line, warn
from pj.runtime.run_folder import is_run_folder, latest_progress, read_judge_file
from pj.runtime.storage import file_digests

SMALL_FILES = ["*.json", "*.txt", "*.jinja"]  # config, tokenizer and processor
MODEL_FILES = [*SMALL_FILES, "*.safetensors", OTHER_WEIGHTS]


def model_folder(name: str, patterns: list[str] = MODEL_FILES) -> Path:
    """For a model on the hub, only the files that match `patterns` are fetched. A run stands for its final/."""
    folder = local_or_hub(name, "model", patterns)
    if (folder / "progress.json").exists():
        raise UserError(
            f"{name} is a checkpoint, which only its run can read. Give the run's folder, or its final/ or best/. "
            "To export its latest checkpoint, run its training command with that step as --max_steps"
        )
    return _final_export(folder) if is_run_folder(folder) else folder


def read_model_config(folder: Path) -> PretrainedConfig:
    if is_adapter(folder) and not (folder / "config.json").exists():
        raise UserError(f"{folder} is a LoRA adapter: give it as base_adapter, and its base as the model")
    try:
        return deepcopy(_parse_config(folder, (folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder} is not a Hugging Face model folder: {first_line(error)}") from None


@cache  # transformers is slow at this, and a run asks a dozen times
def _parse_config(folder: Path, content: bytes) -> PretrainedConfig:
    stored = json.loads(content)
    if "auto_map" in stored and stored.get("model_type") not in CONFIG_MAPPING:
        raise UserError(
            f"{folder}: its model_type {stored.get('model_type')!r} needs its own code, which is never run here. "
            "Use its conversion to transformers (often named -hf), or serve it with vLLM and give --endpoint"
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.update({key: getattr(config.text_config, key) for key in family_of(config).inherited if key not in stored})
    return config


def has_tower(config: PretrainedConfig) -> bool:
    return getattr(config, "vision_config", None) is not None


def tensor_parallel_sizes(folder: Path, local_ranks: int) -> list[int]:
    """The values of tensor_parallel that vLLM can split this model by. An engine never spans nodes."""
    config = read_model_config(folder)
    text = config.get_text_config()
    family = family_of(config)
    vision = family.vision if family.vllm_splits_tower else None
    names = ("num_attention_heads", "num_heads", "intermediate_size", "linear_num_key_heads", "linear_num_value_heads")
    dims = [dim for part in (text, vision) for name in names if isinstance(dim := getattr(part, name, None), int)]
    divisors = [size for size in range(1, local_ranks + 1) if all(dim % size == 0 for dim in [local_ranks, *dims])]
    kv_heads = getattr(text, "num_key_value_heads", None) or 1  # split across the ranks, or replicated
    return [tp_size for tp_size in divisors if kv_heads % tp_size == 0 or tp_size % kv_heads == 0]


def is_quantized(folder: Path) -> bool:
    config = read_model_config(folder)
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))


def refuse_quantized(folder: Path) -> None:
    if is_quantized(folder):
        raise UserError(
            f"{folder} is quantized (see quantization_config in its config.json), and only vLLM applies its scales. "
            "Judge it alone with --engine vllm and no adapter, or use its unquantized weights"
        )


def content_digest(folders: Sequence[Path]) -> str:
    """Hash every byte of the files, since a small update may change only a few. Every rank must call this."""
    files = [path for folder in folders for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]
    return hashlib.sha256(repr(list(enumerate(file_digests(files)))).encode()).hexdigest()


def _final_export(run: Path) -> Path:
    if not (run / "final").exists():
        raise UserError(f"{run}: this run has no final/ yet. Run its training command again to finish it")
    step = read_judge_file(run / "final").get("step", 0)
    if latest_progress(run / "checkpoints").get("step", 0) > step:
        warn(f"{run} has unfinished training since its final/ of step {step}. Run it again to export that too")
    return run / "final"
