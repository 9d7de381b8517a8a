"""A model in this process, behind either of the trainer's engines. The engine starts only if there is work for it."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any

from pj.data.verdict_format import in_our_tags
from pj.engines.base import Engine, EngineOptions, Job, Sampling
from pj.engines.start import choose_engine, start_engine
from pj.inference.calls import PAPER_MAX_TOKENS, Call, Reply
from pj.inference.expected import worth_keeping
from pj.inference.options import JudgeOptions
from pj.models.families import why_unsupported
from pj.models.folders import content_digest, is_quantized, model_folder, read_model_config, tensor_parallel_sizes
from pj.models.layers import empty_model, engine_weights
from pj.models.prompt import PromptEncoder
from pj.models.weights import weights_of_ckpt
from pj.runtime import devices, ranks
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.run_folder import read_judge_file, run_config_near
from pj.runtime.vllm_args import check_vllm_args
from pj.samples import Sample

MAX_IMAGES = 999  # in one prompt: vLLM's own default


class LocalModel:
    def __init__(self, ckpt: str, options: JudgeOptions) -> None:
        self.options = options
        self.weights = weights = weights_of_ckpt(ckpt, options.base, options.base_adapter)
        self.run = run_config_near(model_folder(ckpt))
        check_vllm_args(options.vllm_args or {}, will_sync=bool(weights.adapters))
        self.needs_vllm = bool(why_unsupported(read_model_config(weights.folder))) or is_quantized(weights.folder)
        must_be_vllm = options.engine == "auto" and self.needs_vllm and find_spec("vllm")
        self.engine_name = choose_engine("vllm" if must_be_vllm else options.engine)
        if not self.needs_vllm or self.engine_name != "vllm" or weights.adapters:  # otherwise vLLM alone reads them
            weights.require_fit(empty_model(weights.folder))
        devices.warn_if_too_large_for_cpu(ckpt, sum(tensor.numel() for tensor in weights.tensors.values()))

        self.trained = trained = weights.judge_config()
        longest = options.max_response_tokens or max(trained.get("max_response_tokens", 0), PAPER_MAX_TOKENS)
        self.engine_options = EngineOptions(
            name=self.engine_name,
            memory=options.engine_memory,
            tensor_parallel=self._tensor_parallel(),
            max_length=options.max_prompt_tokens + longest,
            max_images=MAX_IMAGES,
            vllm_args=options.vllm_args,
        )
        adapters = [adapter.folder for adapter in weights.adapters]
        self.encoder = PromptEncoder(weights.folder, {}, options.max_pixels or trained.get("max_pixels"), adapters)
        self.always_thinks = self.encoder.template_opens_thinking()
        self.identity = f"{content_digest([weights.folder, *adapters])} {options.max_pixels}"
        self.identity += " stop_loops" * options.stop_loops + " system_in_user" * self.encoder.lacks_system_turn
        self.identity += json.dumps(options.vllm_args, sort_keys=True) if options.vllm_args else ""
        self._spelled = cache(self.encoder.tokenizer.decode)  # a token's own text
        self._torch_engine: Engine | None = None
        if self.engine_name == "vllm":
            _vllm.register(self)

    @property
    def ranks_per_engine(self) -> int:
        return _vllm.tensor_parallel if self.engine_name == "vllm" else 1

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        sampling = replace(
            sampling,
            max_tokens=min(sampling.max_tokens, self.encoder.context_length),
            stop_loops=self.options.stop_loops,
            schema=None if self.always_thinks else sampling.schema,  # constrained decoding would forbid thinking
        )
        unusable: list[Reply] = []
        jobs = self._jobs(calls, sampling, unusable)
        first = list(islice(jobs, 1))
        if any(ranks.all_gather([bool(first)])):  # the ranks start their engines together
            for job in self._engine().stream(chain(first, jobs)):
                yield self._reply(job, calls[job.name])
                while unusable:
                    yield unusable.pop()
        yield from unusable

    def release(self) -> None:
        self._torch_engine = None

    def _tensor_parallel(self) -> int:
        """Take the size that was asked for, or else the largest that fits these ranks, up to the training run's."""
        on_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.world_size())) if ranks.distributed() else 1
        sizes = tensor_parallel_sizes(self.weights.folder, on_node) if self.engine_name == "vllm" else [1]
        size = self.options.tensor_parallel or max(n for n in sizes if n <= self.run.get("tensor_parallel", 1))
        if size not in sizes:
            raise UserError(f"--tensor_parallel {size} needs --engine vllm, and must divide the ranks and the heads")
        return size

    def _engine(self) -> Engine:
        if self.engine_name == "vllm":
            return _vllm.engine_for(self)
        self._torch_engine = self._torch_engine or start_engine(self.weights, self.encoder, self.engine_options)
        return self._torch_engine

    def _jobs(self, calls: dict[str, Call], sampling: Sampling, unusable: list[Reply]) -> Iterator[Job]:
        """Load each call's images only when the engine has room for it. Calls that can't be made go to `unusable`."""
        for key, call in calls.items():
            try:
                prompt = self.encoder.encode(call.messages, call.images, self._thinking(call))
                self.encoder.check_length(prompt, self.options.max_prompt_tokens)
            except UnusableRow as reason:
                unusable.append(Reply(error=str(reason), key=key))
            else:
                yield Job(prompt, call.seed, sampling, Sample([], []), name=key)

    def _thinking(self, call: Call) -> bool | None:
        """Whether the prompt is to end in <think>. For a model that we didn't train, its chat template decides."""
        return None if call.thinking and not self.trained else call.thinking

    def _reply(self, job: Job, call: Call) -> Reply:
        tokens = job.sample.tokens
        text = self.encoder.decode(tokens)
        thinking = self._thinking(call)
        was_opened = self.always_thinks if thinking is None else thinking
        is_complete = self.encoder.stopped(tokens) and (not was_opened or "</think>" in in_our_tags(text))
        logprobs = [
            (self._spelled(token), logprob, ((self._spelled(other), value) for other, value in top.items()))
            for token, logprob, top in zip(tokens, job.sample.logprobs, job.top_logprobs, strict=False)
        ]
        counts = (len(job.prompt.tokens), len(tokens))
        return Reply(text, is_complete, tokens=counts, key=job.name, logprobs=worth_keeping(logprobs, text))


def describe_served(name: str) -> tuple[dict[str, Any], dict[str, Any], str, bool]:
    """For a model that is served from this folder, return its judge.json, its run's config and its weights' digest.

    Last comes whether its chat template lacks a system turn, which a server would drop in silence.
    """
    folder = model_folder(name)
    lacks_system_turn = False
    with suppress(Exception):  # a server may read files that fail here, in any way
        lacks_system_turn = PromptEncoder(folder, {}).lacks_system_turn
    return read_judge_file(folder), run_config_near(folder), content_digest([folder]), lacks_system_turn


@dataclass
class _SharedVllm:
    """A process can start vLLM only once. So models of one architecture share the engine, by weight sync."""

    signature: Any = None
    max_length: int = 0
    tensor_parallel: int = 1  # the largest that any model requests before the engine starts
    engine: Engine | None = None
    loaded: str = ""  # the identity of the model whose weights are in the engine

    def register(self, model: LocalModel) -> None:
        options = model.engine_options
        config = _without_metadata(read_model_config(model.weights.folder).to_dict())
        images = model.encoder.processor.image_processor.to_json_string() if model.encoder.sees else None
        own_weights = model.identity if model.needs_vllm else None  # we can't sync such a model
        signature = (config, images, model.encoder.stop_tokens, own_weights, options.vllm_args or None)
        if self.signature not in (None, signature) or (self.engine and options.max_length > self.max_length):
            raise UserError(
                f"vLLM starts only once in a process, and {model.weights.name} differs from the judge before it in "
                "architecture, image size, length limits or vllm_args, or only vLLM can load it. Give both the same "
                "--max_pixels, or evaluate each alone and compare their --out folders with --judgments A B"
            )
        self.signature = signature
        self.max_length = max(self.max_length, options.max_length)
        if not self.engine:
            self.tensor_parallel = max(self.tensor_parallel, options.tensor_parallel)

    def engine_for(self, model: LocalModel) -> Engine:
        if self.engine is None:
            options = replace(model.engine_options, max_length=self.max_length, tensor_parallel=self.tensor_parallel)
            self.engine = start_engine(model.weights, model.encoder, options)
        elif self.loaded != model.identity:
            self.loaded = ""  # in case the sync is interrupted
            self.engine.sync(engine_weights(model.weights))
        self.loaded = model.identity
        return self.engine


_vllm = _SharedVllm()


def _without_metadata(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that differ between an export and its source model but don't affect the engine."""
    ignored = ("dtype", "_name_or_path", "transformers_version")
    return {key: _without_metadata(v) if isinstance(v, dict) else v for key, v in config.items() if key not in ignored}
