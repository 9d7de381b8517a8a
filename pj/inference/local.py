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

from pj.case import Sample
from pj.engines import Engine, EngineOptions, Job, Sampling, choose_engine, start_engine
from pj.inference.calls import PAPER_MAX_TOKENS, Call, Reply, in_our_tags
from pj.inference.expected import Token, worth_keeping
from pj.inference.options import JudgeOptions
from pj.models.families import why_unsupported
from pj.models.layers import empty_model, engine_weights
from pj.models.prompt import PromptEncoder
from pj.models.weights import (
    StoredWeights,
    content_digest,
    find_ckpt,
    is_quantized,
    read_judge_file,
    read_model_config,
    tensor_parallel_sizes,
)
from pj.runtime import devices, ranks
from pj.runtime.errors import UnusableRow, UserError, warn
from pj.runtime.vllm_args import check_vllm_args

MAX_IMAGES = 999  # in one prompt: vLLM's own default


class LocalModel:
    def __init__(self, weights: StoredWeights, run: dict[str, Any], options: JudgeOptions) -> None:
        """`run` is the config of the training run, if that is known."""
        if options.vllm_args:
            check_vllm_args(options.vllm_args, will_sync=bool(weights.adapters))
        self.needs_vllm = bool(why_unsupported(read_model_config(weights.folder))) or is_quantized(weights.folder)
        must_be_vllm = options.engine == "auto" and self.needs_vllm and find_spec("vllm")
        self.engine_name = choose_engine("vllm" if must_be_vllm else options.engine)
        self.weights = weights
        if not self.needs_vllm or self.engine_name != "vllm" or weights.adapters:  # otherwise vLLM alone reads them
            weights.require_fit(empty_model(weights.folder))
        tensor_parallel = options.tensor_parallel
        if not tensor_parallel:  # the largest size that fits these ranks, up to the training run's
            on_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.world_size())) if ranks.distributed() else 1
            sizes = tensor_parallel_sizes(weights.folder, on_node) if self.engine_name == "vllm" else [1]
            tensor_parallel = max(size for size in sizes if size <= run.get("tensor_parallel", 1))
        if tensor_parallel > 1 and (self.engine_name != "vllm" or ranks.world_size() % tensor_parallel):
            raise UserError(
                f"--tensor_parallel {tensor_parallel} needs --engine vllm, and a multiple of that many GPUs or ranks"
            )
        is_large = sum(tensor.numel() for tensor in weights.tensors.values()) >= devices.NEEDS_GPU_PARAMETERS
        if is_large and not devices.gpu_count():
            warn(devices.slow_cpu_warning(weights.name))
        judge_config = weights.judge_config()
        longest = options.max_response_tokens or max(judge_config.get("max_response_tokens", 0), PAPER_MAX_TOKENS)
        self.options = EngineOptions(
            name=self.engine_name,
            memory=options.engine_memory,
            tensor_parallel=tensor_parallel,
            max_length=options.max_prompt_tokens + longest,
            max_images=MAX_IMAGES,
            vllm_args=options.vllm_args,
        )
        self.max_prompt_tokens = options.max_prompt_tokens
        max_pixels = options.max_pixels
        adapters = [adapter.folder for adapter in weights.adapters]
        self.encoder = PromptEncoder(weights.folder, {}, max_pixels or judge_config.get("max_pixels"), adapters)
        self._spelled = cache(self.encoder.tokenizer.decode)  # a token's own text
        self.has_judge_config = bool(judge_config)
        self.always_thinks = self.encoder.template_opens_thinking()
        self.identity = f"{content_digest([weights.folder, *adapters])} {max_pixels}"
        self.identity += " stop_loops" * options.stop_loops + " system_in_user" * self.encoder.lacks_system_turn
        if options.vllm_args:
            self.identity += json.dumps(options.vllm_args, sort_keys=True)
        self.stop_loops = options.stop_loops
        self._torch_engine: Engine | None = None
        if self.engine_name == "vllm":
            _vllm.register(self)

    def warn_if_sharing_gpu(self) -> None:
        """For a judge inside another trainer."""
        if self.engine_name == "vllm" and devices.gpu_count() and _vllm.engine is None:
            warn(
                f"this judge is about to start vLLM, which takes {self.options.memory:.0%} of the GPU for good. "
                "Beside a trainer, serve the judge on another GPU and give its `endpoint`, or lower engine_memory"
            )

    @property
    def ranks_per_engine(self) -> int:
        return _vllm.tensor_parallel if self.engine_name == "vllm" else 1

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        unusable: list[Reply] = []
        sampling = replace(
            sampling,
            max_tokens=min(sampling.max_tokens, self.encoder.context_length),
            stop_loops=self.stop_loops,
            schema=None if self.always_thinks else sampling.schema,  # constrained decoding would forbid thinking
        )
        jobs = self._jobs(calls, sampling, unusable)
        first = list(islice(jobs, 1))
        if any(ranks.all_gather([bool(first)])):  # the ranks start their engines together
            for job in self._engine().stream(chain(first, jobs)):
                tokens = job.sample.tokens
                text = self.encoder.decode(tokens)
                thinking = self._thinking(calls[job.name])
                was_opened = self.always_thinks if thinking is None else thinking
                is_thinking = was_opened and "</think>" not in in_our_tags(text)
                is_complete = self.encoder.stopped(tokens) and not is_thinking
                counts = (len(job.prompt.tokens), len(tokens))
                yield Reply(text, is_complete, tokens=counts, key=job.name, logprobs=self._logprobs(job, text))
                while unusable:
                    yield unusable.pop()
        yield from unusable

    def release(self) -> None:
        self._torch_engine = None

    def _engine(self) -> Engine:
        if self.engine_name == "vllm":
            return _vllm.engine_for(self)
        self._torch_engine = self._torch_engine or start_engine(self.weights, self.encoder, self.options)
        return self._torch_engine

    def _jobs(self, calls: dict[str, Call], sampling: Sampling, unusable: list[Reply]) -> Iterator[Job]:
        """Lazy, so that images are loaded only when the engine has room. Fills `unusable`."""
        for key, call in calls.items():
            try:
                prompt = self.encoder.encode(call.messages, call.images, self._thinking(call))
                self.encoder.check_length(prompt, self.max_prompt_tokens)
            except UnusableRow as reason:
                unusable.append(Reply(error=str(reason), key=key))
            else:
                yield Job(prompt, call.seed, sampling, Sample([], []), name=key)

    def _thinking(self, call: Call) -> bool | None:
        """Whether the prompt is to end in <think>. None leaves that to the chat template."""
        if call.skip_thinking:
            return False
        return True if call.open_thinking and self.has_judge_config else None

    def _logprobs(self, job: Job, text: str) -> list[Token]:
        tokens = []
        for token, logprob, top in zip(job.sample.tokens, job.sample.logprobs, job.top_logprobs, strict=False):
            rivals = ((self._spelled(rival), value) for rival, value in top.items())  # read only after the thinking
            tokens.append((self._spelled(token), logprob, rivals))
        return worth_keeping(tokens, text)


def describe_served(folder: str) -> tuple[dict[str, Any], dict[str, Any], str, bool]:
    """For a model that is served from this folder: its judge.json, its run's config and a digest of its weights.

    Also whether its chat template lacks a system turn, which a server would drop without a word.
    """
    found, run = find_ckpt(folder)
    lacks_system_turn = False
    with suppress(Exception):  # a server may read files that fail here, in any way
        lacks_system_turn = PromptEncoder(found, {}).lacks_system_turn
    return read_judge_file(found), run, content_digest([found]), lacks_system_turn


@dataclass
class _SharedVllm:
    """A process can start vLLM only once. So models of one architecture share the engine, by weight sync."""

    signature: Any = None
    max_length: int = 0
    tensor_parallel: int = 1  # the largest that any model requests before the engine starts
    engine: Engine | None = None
    loaded: str = ""  # the identity of the model whose weights are in the engine

    def register(self, model: LocalModel) -> None:
        config = _without_metadata(read_model_config(model.weights.folder).to_dict())
        images = model.encoder.processor.image_processor.to_json_string() if model.encoder.sees else None
        own_weights = model.identity if model.needs_vllm else None  # we can't sync such a model
        signature = (config, images, model.encoder.stop_tokens, own_weights, model.options.vllm_args or None)
        if self.signature not in (None, signature) or (self.engine and model.options.max_length > self.max_length):
            raise UserError(
                f"vLLM starts only once in a process, and {model.weights.name} differs from the judge before it in "
                "architecture, image size, length limits or vllm_args, or only vLLM can load it. Give both the same "
                "--max_pixels, or evaluate each alone and compare their --out folders with --judgments A B"
            )
        self.signature = signature
        self.max_length = max(self.max_length, model.options.max_length)
        if not self.engine:
            self.tensor_parallel = max(self.tensor_parallel, model.options.tensor_parallel)

    def engine_for(self, model: LocalModel) -> Engine:
        if self.engine is None:
            options = replace(model.options, max_length=self.max_length, tensor_parallel=self.tensor_parallel)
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
