"""`vllm_args`: further arguments for vllm.LLM. They are checked without vLLM, so that a dry run can do it."""

import json
from typing import Any

from pj.runtime.errors import UserError

HAVE_A_KEY = {  # vLLM's name: ours
    "gpu_memory_utilization": "engine_memory",
    "tensor_parallel_size": "tensor_parallel",
    "max_model_len": "max_prompt_tokens and max_response_tokens",
    "mm_processor_kwargs": "max_pixels",
}
FOR_COLOCATION = {
    *("distributed_executor_backend", "pipeline_parallel_size", "data_parallel_size", "nnodes", "device_ids"),
    *("enable_sleep_mode", "load_format", "worker_cls", "distributed_timeout_seconds"),
    "cpu_distributed_timeout_seconds",
}
FOR_LOGPROBS = {
    *("model", "revision", "hf_overrides", "hf_config_path", "config_format", "trust_remote_code", "dtype"),
    *("tokenizer", "tokenizer_mode", "skip_tokenizer_init", "limit_mm_per_prompt", "language_model_only"),
    *("generation_config", "override_generation_config", "logits_processors", "logprobs_mode", "max_logprobs", "seed"),
    "watermark_config",
}
EXACT_REJECTION_SAMPLERS = ("standard", "block")  # the others accept drafts that the model would not have sampled
DRAFTS_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")


def check_vllm_args(arguments: Any, will_sync: bool) -> None:
    """`will_sync` is whether the engine gets its weights from this process, and not from the model's files."""
    try:
        given = arguments.get("speculative_config") or {}
        drafts = {name.replace("-", "_"): value for name, value in given.items()}  # as vLLM reads them
        json.dumps(arguments)
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"vllm_args = {arguments!r}: expected a dict that JSON can hold") from None
    for name in arguments:
        if name in HAVE_A_KEY:
            raise UserError(f"vllm_args can't set {name}: use {HAVE_A_KEY[name]}")
        if name in FOR_COLOCATION:
            raise UserError(f"vllm_args can't set {name}, since running vLLM inside this process depends on it")
        if name in FOR_LOGPROBS:
            raise UserError(f"vllm_args can't set {name}, since the prompts and the log-probs depend on it")
    if drafts.get("rejection_sample_method", "standard") not in EXACT_REJECTION_SAMPLERS:
        raise UserError("vllm_args: that rejection_sample_method would change what is sampled. Leave it out")
    has_drafts = drafts or arguments.keys() & {"spec_method", "spec_model"}
    if has_drafts and will_sync and drafts.get("method", arguments.get("spec_method")) not in DRAFTS_WITHOUT_WEIGHTS:
        raise UserError(
            "vllm_args: a draft model's weights are not synced in training or with an adapter, so they would be "
            "random. Give a `method` that has none, such as ngram"
        )
