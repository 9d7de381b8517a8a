"""Glue for vLLM 0.33: start-up settings, multimodal inputs, and workarounds for reloading weights."""

import os
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pj.engines.base import CPU_CACHE_BYTES, Job
from pj.images import digest
from pj.models.families import Family, family_of
from pj.models.folders import read_model_config
from pj.models.prompt import PromptEncoder
from pj.runtime import devices, ranks
from pj.runtime.errors import UserError
from pj.runtime.watchdog import stop_requested
from pj.samples import Prompt

# vLLM reads these as it is imported.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if torch.cuda.is_available() else "ERROR")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # an engine never spans nodes
os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it needs nvcc at start, and can't seed requests
os.environ.setdefault("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")  # see ONLY_NCCL
os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
if not torch.cuda.is_available():
    os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # vLLM would assume a GPU comes later, and use Triton
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
if not torch.distributed.is_initialized():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

from vllm import LLM
from vllm.inputs import mm_input
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalFlatField,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

# vLLM's faster all-reduces share buffers between processes, and are untested with sleep mode and FSDP.
ONLY_NCCL = {"disable_custom_all_reduce": True, "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}}}
ON_A_CPU = {
    "kv_cache_memory_bytes": CPU_CACHE_BYTES,
    "enforce_eager": True,
    "enable_chunked_prefill": False,  # vLLM crashes if it splits a seeded request's prompt
    "block_size": 32,  # a group shares only whole blocks of its prompt, and the default is 128
}

Weights = Iterable[tuple[str, Tensor]]


@contextmanager
def _keeping_random_states() -> Iterator[None]:
    """vLLM seeds every generator as it starts, alike on all ranks. A trainer that we are inside needs its own."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_available() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@_keeping_random_states()
def start_llm(folder: Path, vllm_args: dict[str, Any], **settings: Any) -> LLM:
    """Start vLLM with these settings, those that this model and this machine need, and last the user's own."""
    config = read_model_config(folder)
    is_recurrent = "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())
    if is_recurrent and devices.compute_dtype() == torch.float32:
        raise UserError(
            f"vLLM can't run {folder}'s recurrent layers in fp32, which we use on a CPU: use --engine=torch"
        )
    if settings["tensor_parallel_size"] > 1:
        settings |= ONLY_NCCL
    if not torch.cuda.is_available():
        del settings["gpu_memory_utilization"], settings["enable_sleep_mode"]
        settings |= ON_A_CPU
        rejection_sampler.expand_batch_to_tokens = _expand_batch_to_tokens
        rejection_sampler.apply_top_k_top_p = _top_k_top_p_of_drafts
        if is_recurrent:  # their states can be cached only between chunks
            settings["enable_prefix_caching"] = False
    try:
        llm = LLM(
            str(folder),
            distributed_timeout_seconds=int(devices.TIMEOUT.total_seconds()),
            cpu_distributed_timeout_seconds=int(devices.TIMEOUT.total_seconds()),
            hf_overrides={key: getattr(config, key) for key in family_of(config).inherited},
            config_format="hf",  # and not Mistral's own files, where a repository has both
            tokenizer_mode="hf",
            **_merged({"use_tqdm_on_load": False} | settings, vllm_args),
        )
    except (ValueError, TypeError) as error:  # too little memory, a setting that it can't meet, or an unknown one
        raise UserError(
            f"vLLM did not start: {' '.join(str(error).split()):.400} {'Check vllm_args. ' if vllm_args else ''}"
            "If it lacks memory, change engine_memory, or lower max_prompt_tokens and max_response_tokens"
        ) from None
    if ranks.is_main():
        capacity = llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
        print(f"each vLLM engine's KV cache holds {capacity:,} tokens", file=sys.stderr, flush=True)
    devices.shutdown_hooks.callback(llm.llm_engine.engine_core.shutdown)
    return llm


def _merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Override our settings key by key, in nested ones too. The result is a copy, since vLLM writes into it."""
    merged = deepcopy(ours | theirs)
    for key in ours.keys() & theirs.keys():
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            merged[key] = _merged(ours[key], theirs[key])
    return merged


def _expand_batch_to_tokens(
    x: Tensor, cu_num_tokens: Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """Repeat a request's temperature, top-k or top-p for each draft. vLLM's CPU version leaves the result unwritten."""
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)


def _top_k_top_p_of_drafts(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """A pass may be left with no draft, on which vLLM's CPU version of top-k alone fails."""
    return apply_top_k_top_p(logits, top_k, top_p) if len(logits) else logits


def peer_group(tensor_parallel: int) -> ProcessGroup | None:
    """The ranks of this rank's engine, or None if it has no others."""
    if tensor_parallel == 1:
        return None
    return torch.distributed.new_subgroups(tensor_parallel, timeout=devices.TIMEOUT, backend="gloo")[0]


def with_peers_jobs(jobs: list[Job], peers: ProcessGroup | None) -> list[Job]:
    """All jobs of the engine, in rank order: this rank's own, and copies of the other ranks'."""
    if peers is None:
        return jobs
    # The pixels needn't travel: vLLM processes a prompt's images itself, or takes a frozen tower's features.
    light = [replace(job, prompt=replace(job.prompt, pixels=[])) for job in jobs]
    by_rank = dict(ranks.all_gather([(ranks.rank(), light)], peers))
    by_rank[ranks.rank()] = jobs
    return [job for own in by_rank.values() for job in own]


def must_stop(peers: ProcessGroup | None) -> bool:
    """Whether a signal has reached any of the engine's ranks, which must all stop in the same pass."""
    return any(ranks.all_gather([stop_requested()], peers)) if peers else stop_requested()


def divide_logits(llm: LLM, temperature: float) -> None:
    """Apply a temperature inside the model, since vLLM can't report log-probs after it and before top-k and top-p."""
    if temperature == 1:
        return
    [heads] = llm.apply_model(lambda model: [m for m in model.modules() if isinstance(m, LogitsProcessor)])
    for head in heads:  # in fp32, as bf16 would merge logits that are close
        head.register_forward_hook(lambda _, __, logits: None if logits is None else logits.float() / temperature)


def drain(llm: LLM) -> None:
    """Finish the pass that vLLM has scheduled ahead, so that the next step's passes are the same after a resume."""
    while llm.llm_engine.engine_core.engine_core.batch_queue:
        llm.llm_engine.step()


def engine_input(prompt: Prompt, sampled: list[int], encoder: PromptEncoder, renderer: Any) -> Any:
    """`sampled` is added after the images are expanded, so that a sampled image token stays an ordinary token."""
    request = _prompt_input(prompt, encoder.family, renderer)
    if encoder.is_supported and list(request["prompt_token_ids"]) != prompt.tokens:
        raise RuntimeError(
            f"vLLM expanded a prompt to {len(request['prompt_token_ids'])} tokens that differ from the trainer's "
            f"{len(prompt.tokens)}, so its samples can't be trained on. Use --engine=torch for this model"
        )
    return request | {"prompt_token_ids": [*request["prompt_token_ids"], *sampled]}


def _prompt_input(prompt: Prompt, family: Family, renderer: Any) -> Any:
    """The prompt with its images, or with a frozen tower's cached features, so that vLLM skips its own tower."""
    if not prompt.features:
        images = {"image": prompt.images} if prompt.images else {}
        return renderer.render_cmpl([{"prompt_token_ids": prompt.unexpanded, "multi_modal_data": images}])[0]

    # To vLLM, each unbroken run of image tokens is an image: a whole one for most, a tile for SmolVLM.
    runs = [[slot for _, slot in run] for _, run in groupby(enumerate(prompt.image_slots), lambda s: s[1] - s[0])]
    features = torch.cat(prompt.features, dim=-1).split([len(run) for run in runs])  # each [run, kinds * D]
    items = []
    for run, run_features in zip(runs, features, strict=True):
        embeddings, others = family.encoded_image(run_features, prompt.positions[:, run])
        fields = {
            name: MultiModalFieldElem(value, MultiModalBatchedField(keep_on_cpu=True)) for name, value in others.items()
        }
        fields["image_embeds"] = MultiModalFieldElem(embeddings, MultiModalFlatField(slices=[slice(len(embeddings))]))
        items.append(MultiModalKwargsItem(fields))
    name = digest(" ".join(map(digest, prompt.images)).encode())  # vLLM's prefix cache tells images apart by it
    return mm_input(
        prompt.tokens,
        MultiModalKwargsItems({"image": items}),
        {"image": [f"{name}-{number}" for number in range(len(runs))]},
        {"image": [PlaceholderRange(run[0], len(run)) for run in runs]},
    )


@contextmanager
def reloading(llm: Any, weights: Weights, family: Family) -> Iterator[Weights]:
    """Prepare vLLM for a reload, and yield the weights under its names.

    vLLM warns that it "failed to load" any layer that holds a tensor and receives none, so they cover every layer.
    """
    renamed = ((family.name_in_vllm(name), weight) for name, weight in weights)
    [is_tied] = llm.apply_model(_has_tied_head)
    llm.apply_model(_skip_computed_buffers)
    yield _with_head(renamed) if is_tied else renamed
    llm.apply_model(_clear_image_buffers)


def _has_tied_head(model: nn.Module) -> bool:
    return not any(name.endswith("lm_head.weight") for name, _ in model.named_parameters())  # tied weights appear once


def _with_head(weights: Weights) -> Weights:
    """During a reload, the head and the embedding are two layers."""
    for name, weight in weights:
        if name != "lm_head.weight":
            yield name, weight
        if name.endswith("embed_tokens.weight"):
            yield "lm_head.weight", weight


def _skip_computed_buffers(model: nn.Module) -> None:
    """Exclude from reloads the layers that hold only computed buffers, such as rotary tables, which survive sleep."""
    for layer in model.modules():
        if layer._non_persistent_buffers_set and not list(layer.parameters()):
            for buffer in layer.buffers(recurse=False):
                vars(buffer)["weight_loader_numel"] = 0  # the number of elements that a reload expects
            record_metadata_for_reloading(layer)


@torch.inference_mode()
def _clear_image_buffers(model: nn.Module) -> None:
    """Qwen3-VL adds these buffers to every hidden state and assumes they are zero, but sleep discards their content."""
    for buffer in getattr(model, "deepstack_input_embeds", ()):
        buffer.zero_()
