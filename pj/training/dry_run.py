"""--dry_run: a run's start-up, on the inputs that can be had without the weights, and then an estimate of its time."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from pj.config import Config
from pj.data.cells import as_list
from pj.data.splits import data_files
from pj.data.verdict_format import read_prompts
from pj.engines.start import choose_engine
from pj.models.folders import SMALL_FILES, model_folder, refuse_quantized
from pj.runtime import devices
from pj.runtime.errors import HubUnreachable, UserError, warn
from pj.training import memory
from pj.training.dataset import Dataset, checked_prompt_tokens, load_dataset, usable_cases
from pj.training.duration import Sizes, seconds_by_phase
from pj.training.inputs import check_functions, read_data
from pj.training.sft import sft_cases

MEDIAN_RESPONSES = (1200, 2000)  # tokens: a guess at a Thinking model's verdicts, from short to long


def dry_run(config: Config) -> None:
    """Print the config on stdout and the findings on stderr. A missing or unusable input raises a UserError."""
    if int(os.environ.get("RANK", 0)):
        return
    print(json.dumps(config.to_json(), indent=2), flush=True)
    with redirect_stdout(sys.stderr):
        machine = memory.this_machine(default_ranks=devices.gpu_count() or memory.PAPER_MACHINE.ranks)
        if not machine.is_gpu:
            print(f"there is no GPU here, so this plan is for GPUs like the paper's ({devices.why_no_gpu()})")
            machine = replace(memory.PAPER_MACHINE, ranks=machine.ranks)
        engine: str = config.engine
        try:
            engine = choose_engine(engine)
        except UserError as error:  # a run may be planned on a machine without vLLM
            warn(str(error))
        folder = model_folder(config.model, SMALL_FILES) if _is_there(config, config.model) else None
        if folder:
            refuse_quantized(folder)
            memory.print_plan(config, folder, engine, machine)
        if data := _check_data(config, folder):
            _print_duration(config, folder, data, machine.ranks)


def _is_there(config: Config, name: str, split: str | None = None) -> bool:
    """Look for a model, or for this split of a data set. `prepare` may make any path, unless its `makes` lists some."""
    folders = [Path(folder).expanduser() for folder in getattr(config.prepare, "makes", [name]) if config.prepare]
    if any(not folder.exists() and Path(name).expanduser().is_relative_to(folder) for folder in folders):
        print(f"{name} is not checked, since `prepare` has yet to make it")
        return False
    try:
        if split:
            data_files(name, split)
        else:
            model_folder(name, SMALL_FILES)
    except HubUnreachable as error:
        warn(f"{name} is not checked. {error}")
        return False
    return True


def _check_data(config: Config, folder: Path | None) -> Dataset | None:
    """Read all the data that can be had, as the run would. Return None if that leaves out any that it trains on."""
    taught = as_list(config.train_data) + as_list(config.sft_data if config.sft_steps else None)
    train_data = [name for name in taught if _is_there(config, name, "train")]
    val_data = [name for name in as_list(config.val_data) if _is_there(config, name, "validation")]
    has_adapter = not config.base_adapter or _is_there(config, config.base_adapter)
    verdict_format = read_prompts(config.prompts).verdict_format({})
    if train_data != taught:
        for sources, split in [(train_data, "train"), (val_data, "validation")]:
            if sources:
                usable_cases(sources, split, partial(checked_prompt_tokens, config=config, encoder=None), config)
        print("without the training data, the number of steps and the time are unknown")
        return None

    config = replace(config, val_data=val_data or None, best_metric=Config.best_metric)
    encoder = None
    if folder and has_adapter and any(folder.glob("tokenizer*")):
        encoder, data = read_data(config, folder)
    else:
        warn("without the model's tokenizer, rows are not checked against max_prompt_tokens")
        data = load_dataset(config, None, verdict_format)
    check_functions(config, data)
    if config.sft_steps:
        sft_cases(config, encoder, data.verdict_format)
    after_sft = f", after {config.sft_steps} of SFT" if config.sft_steps else ""
    print(f"{data.steps} steps of {config.prompts_per_step} prompts{after_sft}")
    return data


def _print_duration(config: Config, folder: Path | None, data: Dataset, gpus: int) -> None:
    sizes = Sizes(gpus=gpus, steps=data.steps, validation_cases=len(data.validation))
    sizes = replace(sizes, prompt_tokens=data.prompt_tokens or sizes.prompt_tokens)
    if folder:
        arch = memory.architecture(folder, config)
        cache_bytes = memory.PAPER_MACHINE.itemsize * arch.cached_values
        sizes = replace(sizes, parameters=arch.model.total, layers=arch.text.num_hidden_layers, cache_bytes=cache_bytes)
    unknown_model = "" if folder else ", if the model is as large as Qwen3-VL-4B"
    print(f"GRPO's time on {gpus} H100s with vLLM{unknown_model}, by a rough model and not a measurement:")
    for median in sorted({min(median, config.max_response_tokens) for median in MEDIAN_RESPONSES}):
        seconds = sum(seconds_by_phase(config, replace(sizes, median_response=median)).values())
        print(f"  about {max(0.1, seconds / 3600):,.1f} hours, if the median verdict has {median:,} tokens")
