"""Generate, sleep, sync: vLLM inside this rank's own process, so that new weights reach it through memory.

`engine = "torch"` replaces it by torch_engine.py, which does the same in plain PyTorch.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor

from pj.engines import Job
from pj.engines.vllm_support import divide_logits, drain, engine_input, load_weights, start_llm
from pj.models.layers import engine_weights
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime import devices, ranks
from pj.runtime.ranks import seed_for
from pj.runtime.watchdog import Stopped, stop_requested

# isort: split
# Last, since vLLM reads the environment that vllm_support sets.
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

STOP_CHECK_EVERY = 8  # decoding passes
MAX_RUNNING = 320  # samples decoded at once: a whole step of the paper's, even on one engine
MAX_JOBS = 256  # requests in flight while judging, since vLLM holds the images of all of them


class VllmEngine:
    """An engine spans `tensor_parallel` neighbouring ranks. Each has a scheduler, so all submit the same requests."""

    def __init__(
        self,
        weights: StoredWeights,
        encoder: PromptEncoder,
        max_length: int,
        max_images: int,
        memory: float,
        tensor_parallel: int,
        will_sync: bool,
        logprob_temperature: float,
    ) -> None:
        self.encoder, self.asleep, self.peers, self.request_ids = encoder, False, None, count()
        self.jobs: dict[str, Job] = {}  # unfinished ones by vLLM's request id, of all calls under way
        if tensor_parallel > 1:
            self.peers, _ = torch.distributed.new_subgroups(tensor_parallel, timeout=devices.TIMEOUT, backend="gloo")
        self.llm = start_llm(
            weights.folder,
            memory,
            tensor_parallel,
            load_format="dummy" if will_sync or weights.adapters else "safetensors",  # never a pickle
            max_model_len=min(max_length, encoder.context_length),
            max_num_seqs=MAX_RUNNING,
            limit_mm_per_prompt={"image": max(1, max_images), "video": 0},
            mm_processor_kwargs=encoder.pixel_limit,
            enable_prefix_caching=True,  # this is what lets a group share its prefill
            generation_config="vllm",  # or the model's own sampling defaults would apply
            logprobs_mode="raw_logprobs",  # before temperature, top-k and top-p
            seed=0,
        )
        self.logprob_temperature = logprob_temperature
        divide_logits(self.llm, logprob_temperature)  # so that "raw" log-probs are at that temperature
        if weights.adapters and not will_sync:
            self.sync(engine_weights(weights))

    def decode(self, jobs: Sequence[Job], pausable: bool = False) -> Generator[list[Job], None, None]:
        """Extend the jobs' samples in place, by one decoding pass per iteration. Yields the jobs that it finished."""
        jobs = [job for job in jobs if not job.sample.finished]
        # vLLM takes a prompt's images and runs the same processor itself, or else takes a frozen tower's features.
        sent = [(ranks.rank(), [replace(job, prompt=replace(job.prompt, pixels=[])) for job in jobs])]
        # Of the engine's other ranks' jobs, this one decodes copies. Its own must be the originals.
        jobs = [job for rank, its in self._gather_from_peers(sent) for job in (jobs if rank == ranks.rank() else its)]
        yield from self._run(iter(jobs), max_in_flight=len(jobs), pausable=pausable)

    def stream(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """For judging, not training: takes jobs as there is room, and yields each as it finishes."""
        return chain.from_iterable(self._run(jobs, max_in_flight=MAX_JOBS, pausable=False))

    @devices.timed("sync")
    def sleep(self) -> None:
        """Free the GPU for the update."""
        drain(self.llm)
        self.llm.sleep(level=2)  # drops the weights too, since new ones are coming
        self.asleep = True

    @devices.timed("sync")
    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with these weights, and forget all that was computed with the old ones."""
        torch.cuda.empty_cache()  # vLLM can't use memory that the trainer's allocator still holds
        if self.asleep:
            self.llm.wake_up(["weights"])
        load_weights(self.llm, weights, self.encoder.family)
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(["kv_cache"])
        self.asleep = False
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds keys computed with the old weights")
        self.llm.llm_engine.reset_encoder_cache()

    def _run(self, jobs: Iterator[Job], max_in_flight: int, pausable: bool) -> Generator[list[Job], None, None]:
        running: dict[str, Job] = {}  # one request per sample: `n` would seed them s, s + 1, ...
        try:
            for step in count():
                for job in islice(jobs, max_in_flight - len(running)):
                    request_id = str(next(self.request_ids))
                    running[request_id] = self.jobs[request_id] = job
                    prompt = engine_input(job.prompt, job.sample.tokens, self.encoder, self.llm.renderer)
                    self.llm.llm_engine.add_request(request_id, prompt, self._sampling_params(job, pausable))
                if not running:
                    return
                if step % STOP_CHECK_EVERY == 0 and any(self._gather_from_peers([stop_requested()])):
                    raise Stopped
                for output in self.llm.llm_engine.step():
                    self._extend(output)
                yield [running.pop(key) for key, job in list(running.items()) if job.sample.finished]
        finally:
            self._forget(list(running))

    def _extend(self, output: Any) -> None:
        job, [new] = self.jobs[output.request_id], output.outputs
        for token, logprobs in zip(new.token_ids, new.logprobs, strict=True):
            job.append(token, logprobs[token].logprob, self.encoder.stop_tokens)
        job.sample.finished |= output.finished  # the context may be full
        if job.sample.finished:  # vLLM doesn't know, if stop_loops has ended it
            self._forget([output.request_id])

    def _forget(self, request_ids: list[str]) -> None:
        self.llm.llm_engine.abort_request([key for key in request_ids if self.jobs.pop(key, None)])

    def _gather_from_peers(self, items: list[Any]) -> list[Any]:
        return ranks.all_gather(items, self.peers) if self.peers else items

    def _sampling_params(self, job: Job, pausable: bool) -> SamplingParams:
        """The sampler: temperature, then top-k, then top-p. A new setting goes here, and in the Sampling dataclass."""
        sampling, written = job.sampling, len(job.sample.tokens)
        return SamplingParams(
            temperature=sampling.temperature / self.logprob_temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            max_tokens=sampling.max_tokens - written,
            seed=seed_for(job.seed, written) if written else job.seed,  # or it would draw the same numbers again
            ignore_eos=True,  # for the stop tokens below: those of the tokenizer and the generation config
            stop_token_ids=sorted(self.encoder.stop_tokens),
            logprobs=0,  # of the sampled token alone
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if pausable or sampling.stop_loops else RequestOutputKind.FINAL_ONLY,
            structured_outputs=StructuredOutputsParams(json=sampling.schema) if sampling.schema else None,
        )
