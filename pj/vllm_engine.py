"""Generate, sleep, sync: vLLM inside this rank's own process, so that new weights reach it through memory.

`engine = "torch"` replaces it by pj/engines/torch_engine.py, which does the same in plain PyTorch.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor

from pj.engines import vllm_support
from pj.engines.base import EngineOptions, Job
from pj.models.layers import engine_weights
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime import devices, ranks
from pj.runtime.ranks import seed_for
from pj.runtime.watchdog import Stopped

# isort: split
# Last, since vLLM reads the environment that vllm_support sets.
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

STOP_CHECK_EVERY = 8  # decoding passes
MAX_RUNNING = 320  # samples decoded at once: a whole step of the paper's, even on one engine
MAX_JOBS = 256  # requests in flight while judging, since vLLM holds the images of all of them


class VllmEngine:
    """An engine spans `tensor_parallel` neighbouring ranks. Each has a scheduler, so all submit the same requests."""

    def __init__(self, weights: StoredWeights, encoder: PromptEncoder, options: EngineOptions) -> None:
        self.encoder = encoder
        self.logprob_temperature = options.logprob_temperature
        self.asleep = False
        self.request_ids = count()
        self.jobs: dict[str, Job] = {}  # unfinished ones by vLLM's request id, of all calls under way
        self.peers = vllm_support.peer_group(options.tensor_parallel)  # the engine's ranks; None if it has one
        needs_sync = options.will_sync or bool(weights.adapters)  # then vLLM starts with random weights
        self.llm = vllm_support.start_llm(  # vllm.LLM, with workarounds
            weights.folder,
            options.vllm_args or {},
            dtype=devices.compute_dtype(),
            # These make it colocated: it starts no workers, and takes turns with the trainer for the GPU's memory.
            distributed_executor_backend="external_launcher" if ranks.world_size() > 1 else "uni",
            tensor_parallel_size=options.tensor_parallel,
            gpu_memory_utilization=options.memory,
            enable_sleep_mode=True,
            load_format="dummy" if needs_sync else "safetensors",
            max_model_len=min(options.max_length, encoder.context_length),
            max_num_seqs=MAX_RUNNING,
            limit_mm_per_prompt={"image": max(1, options.max_images), "video": 0},
            mm_processor_kwargs=encoder.pixel_limit,
            enable_prefix_caching=True,  # this is what lets a group share its prefill
            generation_config="vllm",  # or the model's own sampling defaults would apply
            logprobs_mode="raw_logprobs",  # before the sampler's temperature, top-k and top-p
            seed=0,
        )
        vllm_support.divide_logits(self.llm, self.logprob_temperature)  # by 1, unless importance_cap is set
        if weights.adapters and not options.will_sync:
            self.sync(engine_weights(weights))

    def decode(self, jobs: Sequence[Job], pausable: bool = False) -> Generator[list[Job], None, None]:
        """Extend the jobs' samples in place, by one decoding pass per iteration. Yields the jobs that it finished."""
        unfinished = [job for job in jobs if not job.sample.finished]
        jobs = vllm_support.with_peers_jobs(unfinished, self.peers)
        yield from self._run(iter(jobs), max_in_flight=len(jobs), pausable=pausable)

    def stream(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """Take jobs as there is room, and yield each as it finishes. This is for judging, not training."""
        return chain.from_iterable(self._run(jobs, max_in_flight=MAX_JOBS, pausable=False))

    @devices.timed("sync")
    def sleep(self) -> None:
        """Free the GPU for the update."""
        vllm_support.drain(self.llm)
        self.llm.sleep(level=2)  # drops the weights too, since new ones are coming
        self.asleep = True

    @devices.timed("sync")
    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with these weights, and forget all that was computed with the old ones."""
        torch.cuda.empty_cache()  # vLLM can't use memory that the trainer's allocator still holds
        if self.asleep:
            self.llm.wake_up(["weights"])
        with vllm_support.reloading(self.llm, weights, self.encoder.family) as renamed:  # to vLLM's names
            # An ordinary call in this process. vLLM pulls the tensors one by one, as FSDP gathers them on the GPU.
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": renamed})
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(["kv_cache"])
        self.asleep = False
        self.clear_caches()

    def clear_caches(self) -> None:
        vllm_support.drain(self.llm)
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which may hold keys computed with old weights")
        self.llm.llm_engine.reset_encoder_cache()

    def _run(self, jobs: Iterator[Job], max_in_flight: int, pausable: bool) -> Generator[list[Job], None, None]:
        running: dict[str, Job] = {}  # a request per sample, since vLLM's `n` would seed them s, s + 1, ...
        try:
            for passes in count():
                for job in islice(jobs, max_in_flight - len(running)):
                    request_id = str(next(self.request_ids))
                    running[request_id] = job
                    self.jobs[request_id] = job
                    prompt = vllm_support.engine_input(job.prompt, job.sample.tokens, self.encoder, self.llm.renderer)
                    self.llm.llm_engine.add_request(request_id, prompt, self._sampling_params(job, pausable))
                if not running:
                    return
                if passes % STOP_CHECK_EVERY == 0 and vllm_support.must_stop(self.peers):
                    raise Stopped
                for output in self.llm.llm_engine.step():
                    self._extend(output)
                finished = [key for key, job in running.items() if job.sample.finished]
                yield [running.pop(key) for key in finished]
        finally:
            self._forget(list(running))

    def _extend(self, output: Any) -> None:
        job = self.jobs[output.request_id]
        [new] = output.outputs
        for token, logprobs in zip(new.token_ids, new.logprobs, strict=True):
            job.append(token, logprobs[token].logprob, self.encoder.stop_tokens)
            job.note_alternatives((other, entry.logprob) for other, entry in logprobs.items())  # only for judging
            if job.sample.finished:  # with drafts, a pass gives several tokens
                break
        job.sample.finished |= output.finished  # the context may be full
        if job.sample.finished:  # vLLM would go on with a sample that stop_loops has ended
            self._forget([output.request_id])

    def _forget(self, request_ids: list[str]) -> None:
        for key in request_ids:  # singly: vLLM would free a list in an order that differs between an engine's ranks
            if self.jobs.pop(key, None):
                self.llm.llm_engine.abort_request([key])

    def _sampling_params(self, job: Job, pausable: bool) -> SamplingParams:
        """The sampler: temperature, then top-k, then top-p. A new setting goes here, and in the Sampling dataclass."""
        sampling = job.sampling
        written = len(job.sample.tokens)  # 0, unless carry_over has paused it
        return SamplingParams(
            temperature=sampling.temperature / self.logprob_temperature,  # see divide_logits
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            max_tokens=sampling.max_tokens - written,
            seed=seed_for(job.seed, written) if written else job.seed,  # or it would draw the same numbers again
            ignore_eos=True,  # stop_token_ids alone decides
            stop_token_ids=sorted(self.encoder.stop_tokens),
            logprobs=sampling.top_logprobs,  # 0 in training: of the sampled token alone
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if pausable or sampling.stop_loops else RequestOutputKind.FINAL_ONLY,
            structured_outputs=StructuredOutputsParams(json=sampling.schema) if sampling.schema else None,
        )
