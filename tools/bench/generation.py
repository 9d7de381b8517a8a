"""Groups of samples from prepared prompts, all of full length: the torch engine's, and transformers.generate's."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForImageTextToText

from pj.config import Config
from pj.engines.base import EngineOptions, Job, Sampling
from pj.engines.torch_engine import TorchEngine
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime import devices
from pj.samples import Sample
from tools.bench.measure import peak_bytes, seconds
from tools.bench.workloads import Workload


def ours(workload: Workload, folder: Path) -> dict[str, Any]:
    encoder = PromptEncoder(folder / workload.model, {})
    prompts = workload.load_prompts(folder)
    counts = []
    encoder.stop_tokens = set()
    engine = TorchEngine(StoredWeights(folder / workload.model), encoder, EngineOptions())
    sampling = Sampling(workload.response_tokens, Config.temperature, Config.top_p, Config.top_k)

    def generate() -> None:
        jobs = [Job(prompt, seed, sampling, Sample([], [])) for prompt in prompts for seed in range(Config.group_size)]
        list(engine.decode(jobs))
        counts.append(sum(len(job.sample.tokens) for job in jobs))

    return {"seconds": seconds(generate, workload.timed_steps), "peak_bytes": peak_bytes(), "tokens": counts[-1]}


def plain(workload: Workload, folder: Path) -> dict[str, Any]:
    model = AutoModelForImageTextToText.from_pretrained(folder / workload.model, dtype=devices.compute_dtype())
    inputs = workload.processed(folder, range(workload.prompts))
    counts = []
    model.to(devices.device())

    def generate() -> None:
        sequences = model.generate(
            **inputs,
            do_sample=True,
            num_return_sequences=Config.group_size,
            min_new_tokens=workload.response_tokens,
            max_new_tokens=workload.response_tokens,
            temperature=Config.temperature,
            top_p=Config.top_p,
            top_k=Config.top_k,
        )
        counts.append(sequences[:, inputs["input_ids"].shape[1] :].numel())

    return {"seconds": seconds(generate, workload.timed_steps), "peak_bytes": peak_bytes(), "tokens": counts[-1]}
