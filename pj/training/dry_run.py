"""--dry_run: check the config and the data, and estimate the run's memory and time. It reads no weights."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from pj.config import Config
from pj.data.files import as_list
from pj.data.prompts import read_prompts
from pj.data.splits import data_files
from pj.engines import choose_engine
from pj.models.weights import SMALL_FILES, model_folder, refuse_quantized
from pj.runtime import devices
from pj.runtime.errors import HubUnreachable, UserError, warn
from pj.training import memory
from pj.training.dataset import Dataset, checked_prompt_tokens, load_dataset, usable_cases
from pj.training.duration import Sizes, seconds_by_phase
from pj.training.inputs import check_functions, make_encoder
from pj.training.sft import sft_cases

MEDIAN_RESPONSES = (1200, 2000)  # tokens: a guess at a Thinking model's verdicts, from short to long


def dry_run(config: Config) -> None:
    """Print the config on stdout and the findings on stderr. A missing or unusable input raises a UserError."""
    if int(os.environ.get("RANK", 0)):
        return
    print(json.dumps(config.to_json(), indent=2), flush=True)
    with redirect_stdout(sys.stderr):
        machine, local_ranks = _planned_machine()
        engine = _planned_engine(config)
        folder = _find_model(config, config.model)
        if folder:
            refuse_quantized(folder)
            memory.print_plan_for(config, folder, engine, machine, local_ranks)
        data = _check_data(config, folder)
        if data:
            _print_duration(config, folder, data, machine.ranks)


def _planned_machine() -> tuple[memory.Machine, int]:
    """The GPUs here, or else the paper's; and the number of ranks on a node."""
    world, local_ranks = memory.launched_ranks(default=devices.gpu_count() or memory.PAPER_MACHINE.ranks)
    if torch.cuda.is_available():
        return memory.Machine(world, torch.cuda.get_device_properties().total_memory), local_ranks
    print(f"there is no GPU here, so this plan is for GPUs like the paper's ({devices.why_no_gpu()})")
    return replace(memory.PAPER_MACHINE, ranks=world), local_ranks


def _planned_engine(config: Config) -> str:
    try:
        return choose_engine(config.engine)
    except UserError as error:  # a run may be planned on a machine without vLLM
        warn(str(error))
        return config.engine


def _is_left_to_prepare(config: Config, name: str) -> bool:
    """A `prepare` function may make any missing path, unless its attribute `makes` lists the folders that it makes."""
    folders = [Path(folder).expanduser() for folder in getattr(config.prepare, "makes", [name])]
    to_be_made = [folder for folder in folders if config.prepare and not folder.exists()]
    if is_left := any(map(Path(name).expanduser().is_relative_to, to_be_made)):
        print(f"{name} is not checked, since `prepare` has yet to make it")
    return is_left


def _find_model(config: Config, name: str) -> Path | None:
    try:
        return None if _is_left_to_prepare(config, name) else model_folder(name, SMALL_FILES)
    except HubUnreachable as error:
        warn(f"the model is not checked, so there is no memory estimate. {error}")
        return None


def _has_data(config: Config, source: str, split: str) -> bool:
    try:
        return not _is_left_to_prepare(config, source) and bool(data_files(source, split))
    except HubUnreachable as error:
        warn(f"the {split} data is not checked. {error}")
        return False


def _check_data(config: Config, folder: Path | None) -> Dataset | None:
    """Read all the data that can be had, as the run would. None if that leaves out any of the training data."""
    train_data = [source for source in as_list(config.train_data) if _has_data(config, source, "train")]
    val_data = [source for source in as_list(config.val_data) if _has_data(config, source, "validation")]
    sft_data = [
        source for source in as_list(config.sft_data) if config.sft_steps and _has_data(config, source, "train")
    ]
    has_adapter = not config.base_adapter or _find_model(config, config.base_adapter)
    verdict_format = read_prompts(config.prompts).verdict_format({})
    if train_data != as_list(config.train_data):
        for sources, split in [(train_data + sft_data, "train"), (val_data, "validation")]:
            if sources:
                usable_cases(sources, split, partial(checked_prompt_tokens, config=config, encoder=None), config)
        print("without the training data, the number of steps and the time are unknown")
        return None

    encoder = None
    if folder and has_adapter and any(folder.glob("tokenizer*")):
        encoder = make_encoder(config, folder)
        verdict_format = encoder.verdict_format
    else:
        warn("without the model's tokenizer, rows are not checked against max_prompt_tokens")
    available = replace(config, val_data=val_data or None, best_metric=Config.best_metric)
    data = load_dataset(available, encoder, verdict_format)
    check_functions(config, data)
    if config.sft_steps and (sft_data or not config.sft_data):
        sft_cases(config, encoder, data.verdict_format)
    after_sft = f", after {config.sft_steps} of SFT" if config.sft_steps else ""
    print(f"{data.steps} steps of {config.prompts_per_step} prompts{after_sft}")
    return data


def _print_duration(config: Config, folder: Path | None, data: Dataset, gpus: int) -> None:
    sizes = Sizes(gpus=gpus, steps=data.steps, validation_cases=len(data.validation))
    sizes = replace(sizes, prompt_tokens=data.prompt_tokens or sizes.prompt_tokens)
    if folder:
        arch = memory.architecture(folder, config)
        cache_bytes = 2 * arch.attention_layers * arch.kv_size * torch.bfloat16.itemsize
        sizes = replace(sizes, parameters=arch.model.total, layers=arch.text.num_hidden_layers, cache_bytes=cache_bytes)
    unknown_model = "" if folder else ", if the model is as large as Qwen3-VL-4B"
    print(f"GRPO's time on {gpus} H100s with vLLM{unknown_model}, by a rough model and not a measurement:")
    for median in sorted({min(median, config.max_response_tokens) for median in MEDIAN_RESPONSES}):
        seconds = sum(seconds_by_phase(config, replace(sizes, median_response=median)).values())
        print(f"  about {max(0.1, seconds / 3600):,.1f} hours, if the median verdict has {median:,} tokens")
