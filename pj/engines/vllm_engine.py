"""Generate, sleep, sync: vLLM inside this rank's own process, so that new weights reach it through memory.

`engine = "torch"` replaces it by torch_engine.py, which does the same in plain PyTorch.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from pj.engines import Job, Sampling
from pj.engines.vllm_support import engine_input, load_weights, start_llm
from pj.models.layers import engine_weights
from pj.models.prompt import Prompt, PromptEncoder
from pj.models.weights import StoredWeights
from pj.packing import Sample
from pj.runtime import devices, ranks
from pj.runtime.watchdog import Stopped, stop_requested

# isort: split
# Last, since vLLM reads the environment that vllm_support sets.
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

STOP_CHECK_EVERY = 8  # decoding passes
MAX_RUNNING = 320  # samples decoded at once: a whole step of the paper's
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
    ) -> None:
        self.encoder, self.asleep, self.peers, self.request_ids = encoder, False, None, count()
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
        if weights.adapters and not will_sync:
            self.sync(engine_weights(weights))

    @devices.timed("generate")
    def generate(self, prompts: Sequence[Prompt], seeds: Sequence[list[int]], sampling: Sampling) -> list[list[Sample]]:
        """For each prompt, one sample per seed."""
        # vLLM takes a prompt's images and runs the same processor itself, or else takes a frozen tower's features.
        prompts = [replace(prompt, pixels=[]) for prompt in prompts]  # so the engine's other ranks aren't sent these
        # One request per sample: vLLM's own `n` would seed them seed, seed + 1, ...
        requests = [(prompt, seed) for prompt, group in zip(prompts, seeds, strict=True) for seed in group]
        mine = [Job(f"{ranks.rank()}/{n}", prompt, seed) for n, (prompt, seed) in enumerate(requests)]
        jobs = self._gather_from_peers(mine)
        by_name = dict(self._run(iter(jobs), sampling, max_in_flight=len(jobs)))
        samples = (by_name[job.name] for job in mine)
        return [list(islice(samples, len(group))) for group in seeds]

    def stream(self, jobs: Iterator[Job], sampling: Sampling) -> Iterator[tuple[str, Sample]]:
        """For judging, not training: takes jobs as there is room, and yields each sample as it ends."""
        return self._run(jobs, sampling, max_in_flight=MAX_JOBS)

    @devices.timed("sync")
    def sleep(self) -> None:
        """Free the GPU for the update."""
        self.llm.sleep(level=2)  # drops the weights too, since new ones are coming
        self.asleep = True

    @devices.timed("sync")
    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with these weights, and forget all that was computed with the old ones."""
        torch.cuda.empty_cache()  # vLLM can't use memory that the trainer's allocator still holds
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

    def _run(self, jobs: Iterator[Job], sampling: Sampling, max_in_flight: int) -> Iterator[tuple[str, Sample]]:
        """What LLM.generate does, but with a limit on the requests in flight, and a signal can stop it."""
        running: dict[str, tuple[str, list[int]]] = {}  # a request's name and tokens, by vLLM's id
        for step in count():
            for job in islice(jobs, max_in_flight - len(running)):
                prompt = engine_input(job.prompt, self.encoder.family, self.llm.renderer)
                request_id = str(next(self.request_ids))
                self.llm.llm_engine.add_request(request_id, prompt, self._sampling_params(sampling, job.seed))
                running[request_id] = job.name, job.prompt.tokens
            if not running:
                return
            if step % STOP_CHECK_EVERY == 0 and any(self._gather_from_peers([stop_requested()])):
                raise Stopped
            for output in self.llm.llm_engine.step():
                if output.finished and output.request_id in running:  # an interrupted call leaves its requests behind
                    name, tokens = running.pop(output.request_id)
                    yield name, _to_sample(tokens, output)

    def _gather_from_peers(self, items: list[Any]) -> list[Any]:
        return ranks.all_gather(items, self.peers) if self.peers else items

    def _sampling_params(self, sampling: Sampling, seed: int) -> SamplingParams:
        """The sampler: temperature, then top-k, then top-p. A new setting goes here, and in the Sampling dataclass."""
        return SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            max_tokens=sampling.max_tokens,
            seed=seed,
            ignore_eos=True,  # for the stop tokens below: those of the tokenizer and the generation config
            stop_token_ids=sorted(self.encoder.stop_tokens),
            logprobs=0,  # of the sampled token alone
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            structured_outputs=StructuredOutputsParams(json=sampling.schema) if sampling.schema else None,
        )


def _to_sample(prompt_tokens: list[int], output: Any) -> Sample:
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
