"""vLLM inside this rank's own process, so that weights reach it through memory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from pj import devices, ranks
from pj.engines import CPU_CACHE_BYTES, Job
from pj.engines.vllm_weights import load_weights, merged
from pj.errors import UserError, first_line
from pj.packing import Sample
from pj.prompt import Codec, Prompt
from pj.sampling import Sampling
from pj.watchdog import Stopped, stop_requested
from pj.weights import StoredWeights

# vLLM reads these as it is imported.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if torch.cuda.is_available() else "ERROR")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # an engine never spans nodes
os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it needs nvcc at start, and takes no seeded request
os.environ.setdefault("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")  # see ONLY_NCCL
os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
if not torch.cuda.is_available():
    os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # vLLM would take that for a GPU still to come, and use Triton
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
if not torch.distributed.is_initialized():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from pj.engines.vllm_prompts import engine_input

STEPS_BETWEEN_STOPS = 8
MAX_RUNNING = 320  # samples decoded at once: a whole step of the paper's
MAX_JOBS = 256  # of a stream, whose pixels vLLM holds at once
# vLLM's faster all-reduces share buffers between processes, and are untried beside sleep and a trainer's NCCL.
ONLY_NCCL = {"disable_custom_all_reduce": True, "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}}}


class VllmEngine:
    """An engine spans `tensor_parallel` neighbouring ranks. Each runs its own scheduler, so all must act alike."""

    def __init__(
        self,
        weights: StoredWeights,
        codec: Codec,
        max_length: int,
        max_images: int,
        memory: float,
        tensor_parallel: int,
        will_sync: bool,
    ) -> None:
        self.codec, self.asleep, self.peers, self.request_ids = codec, False, None, count()
        if tensor_parallel > 1:
            self.peers, _ = torch.distributed.new_subgroups(tensor_parallel, timeout=devices.TIMEOUT, backend="gloo")
        placement: dict[str, Any] = {"gpu_memory_utilization": memory, "enable_sleep_mode": True}
        if not torch.cuda.is_available():
            placement = {"kv_cache_memory_bytes": CPU_CACHE_BYTES, "enforce_eager": True}
            placement["enable_chunked_prefill"] = False  # on a CPU, vLLM crashes if it splits a seeded request's prompt
            placement["block_size"] = 32  # a group shares only whole blocks of its prompt, and the default is 128
        try:
            self.llm = LLM(
                str(weights.folder),
                load_format="dummy" if will_sync or weights.adapters else "safetensors",  # never a pickle
                dtype=devices.compute_dtype(),
                distributed_executor_backend="external_launcher" if ranks.world_size() > 1 else "uni",
                tensor_parallel_size=tensor_parallel,
                distributed_timeout_seconds=int(devices.TIMEOUT.total_seconds()),
                cpu_distributed_timeout_seconds=int(devices.TIMEOUT.total_seconds()),
                max_model_len=min(max_length, codec.context_length),
                max_num_seqs=MAX_RUNNING,
                limit_mm_per_prompt={"image": max(1, max_images), "video": 0},
                mm_processor_kwargs=codec.pixel_limit,
                enable_prefix_caching=True,  # this is what lets a group share its prefill
                generation_config="vllm",  # or the model's own sampling defaults would apply
                logprobs_mode="raw_logprobs",
                seed=0,
                use_tqdm_on_load=False,
                **placement,
                **(ONLY_NCCL if tensor_parallel > 1 else {}),
            )
        except ValueError as error:  # its word for too little memory, or a setting that it can't meet
            raise UserError(
                f"vLLM did not start: {first_line(error)} "
                "Change engine_memory, lower max_prompt_tokens and max_response_tokens, or use --engine=torch"
            ) from None
        devices.before_leaving_the_group.callback(self.llm.llm_engine.engine_core.shutdown)
        if weights.adapters and not will_sync:
            self.sync(merged(weights))

    def generate(self, prompts: Sequence[Prompt], seeds: Sequence[list[int]], sampling: Sampling) -> list[list[Sample]]:
        # One request per sample: vLLM's own `n` would seed them seed, seed + 1, ...
        prompts = [replace(prompt, pixels=[]) for prompt in prompts]  # not worth sending to the engine's other ranks
        asked = [(prompt, seed) for prompt, own in zip(prompts, seeds, strict=True) for seed in own]
        mine = [Job(f"{ranks.rank()}/{n}", prompt, seed) for n, (prompt, seed) in enumerate(asked)]
        jobs = self._from_all_peers(mine)
        by_name = dict(self._run(iter(jobs), sampling, room=len(jobs)))
        samples = (by_name[job.name] for job in mine)
        return [list(islice(samples, len(own))) for own in seeds]

    def stream(self, jobs: Iterator[Job], sampling: Sampling) -> Iterator[tuple[str, Sample]]:
        return self._run(jobs, sampling, room=MAX_JOBS)

    def sleep(self) -> None:
        self.llm.sleep(level=2)  # drops the weights too, since new ones are coming
        self.asleep = True

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        torch.cuda.empty_cache()  # vLLM can't use what the trainer's allocator is sitting on
        if self.asleep:
            self.llm.wake_up(["weights"])
        load_weights(self.llm, weights)
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(["kv_cache"])
        self.asleep = False
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds keys computed with the old weights")
        self.llm.llm_engine.reset_encoder_cache()

    def _run(self, jobs: Iterator[Job], sampling: Sampling, room: int) -> Iterator[tuple[str, Sample]]:
        """What LLM.generate does, but with `room` requests at a time, and looking up to see if the run should stop."""
        running: dict[str, tuple[str, list[int]]] = {}  # a request's name and tokens, by vLLM's id
        for step in count():
            for job in islice(jobs, room - len(running)):
                prompt = engine_input(job.prompt, self.codec.family, self.llm.renderer)
                request_id = str(next(self.request_ids))
                self.llm.llm_engine.add_request(request_id, prompt, self._parameters(sampling, job.seed))
                running[request_id] = job.name, job.prompt.tokens
            if not running:
                return
            if step % STEPS_BETWEEN_STOPS == 0 and any(self._from_all_peers([stop_requested()])):
                raise Stopped
            for output in self.llm.llm_engine.step():
                if output.finished and output.request_id in running:  # an interrupted call leaves its requests behind
                    name, tokens = running.pop(output.request_id)
                    yield name, _sample(tokens, output)

    def _from_all_peers(self, items: list[Any]) -> list[Any]:
        return ranks.gather(items, self.peers) if self.peers else items

    def _parameters(self, sampling: Sampling, seed: int) -> SamplingParams:
        return SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            max_tokens=sampling.max_tokens,
            seed=seed,
            ignore_eos=True,  # in favour of the same stop tokens as the torch engine's
            stop_token_ids=sorted(self.codec.stop_tokens),
            logprobs=0,  # of the sampled token alone
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            structured_outputs=StructuredOutputsParams(json=sampling.schema) if sampling.schema else None,
        )


def _sample(prompt_tokens: list[int], output: Any) -> Sample:
    if list(output.prompt_token_ids) != prompt_tokens:
        raise RuntimeError(
            f"vLLM expanded a prompt to {len(output.prompt_token_ids)} tokens that differ from the trainer's "
            f"{len(prompt_tokens)}, so its samples can't be trained on. Use --engine=torch for this model"
        )
    completion = output.outputs[0]
    logprobs = [
        options[token].logprob for token, options in zip(completion.token_ids, completion.logprobs, strict=True)
    ]
    return Sample(list(completion.token_ids), logprobs)
