"""TRL's GRPOTrainer, set up to do what a Config tells train.py to do."""

from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from pj.case import SYSTEM_MESSAGES, Case, chat_messages
from pj.config import Config
from pj.fsdp import MAX_GRAD_NORM
from pj.images import load_image
from pj.runtime import devices
from tools.bench.measure import median_gap, now, peak_bytes
from tools.bench.workloads import Workload


def make_trainer(config: Config, cases: list[Case], **changes: Any) -> GRPOTrainer:
    def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        assert callable(config.reward)
        return [config.reward(message["content"], "") for [message] in completions]

    settings = {
        "output_dir": f"{config.out_dir}-trl",
        "use_cpu": not devices.gpu_count(),
        "bf16": devices.compute_dtype() == torch.bfloat16,
        "model_init_kwargs": {"dtype": devices.compute_dtype()},  # for the reference
        "gradient_checkpointing": config.activation_checkpointing,
        "max_steps": config.max_steps,
        "num_generations": config.group_size,
        "per_device_train_batch_size": config.group_size,
        "gradient_accumulation_steps": config.prompts_per_step,
        "max_completion_length": config.max_response_tokens,
        "generation_kwargs": {"min_new_tokens": config.max_response_tokens},
        "pad_to_multiple_of": None,
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "loss_type": "dapo",  # the mean over an update's tokens
        "epsilon": 0.2,
        "delta": 3.0,  # our dual clip
        "beta": config.kl_coef,
        "use_bias_correction_kl": False,
        "optim": "adamw_torch_fused",
        "learning_rate": config.lr,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.01,
        "max_grad_norm": MAX_GRAD_NORM,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    model = AutoModelForImageTextToText.from_pretrained(config.model, dtype=torch.float32)
    model.requires_grad_(not config.freeze_vision)
    for module in (model.get_decoder(), model.lm_head):
        module.requires_grad_(True)
    rows = [
        {"prompt": chat_messages(case, SYSTEM_MESSAGES), "images": [load_image(image) for image in case.images]}
        for case in cases
    ]
    processor = AutoProcessor.from_pretrained(config.model, padding_side="left")
    return GRPOTrainer(model, reward, GRPOConfig(**settings | changes), Dataset.from_list(rows), None, processor)


def steps(workload: Workload, folder: Path) -> dict[str, Any]:
    config = workload.config(folder)
    stamps = []

    class Stamp(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stamps.append(now())

    trainer = make_trainer(config, workload.cases(folder))
    assert (trainer.model.dtype, trainer.ref_model.dtype) == (torch.float32, devices.compute_dtype())  # as ours are
    trainer.add_callback(Stamp)
    trainer.train()
    first, *_, last = (line for line in trainer.state.log_history if "reward" in line)
    return {
        "seconds": median_gap(stamps),
        "peak_bytes": peak_bytes(),
        "prompt_tokens": first["num_tokens"] / (workload.prompts * config.group_size) - workload.response_tokens,
        "response_tokens": last["completions/mean_length"],
        "mixed_groups": 1 - last["frac_reward_zero_std"],
        "trained_parameters": trainer.get_num_trainable_parameters(),
    }
