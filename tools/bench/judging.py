"""The perception benchmark's calls in the torch engine: with each image encoded once, and again for each call."""

from pathlib import Path
from typing import Any

from pj.case import Sample
from pj.engines import EngineOptions, Job, Sampling
from pj.engines.torch_engine import TorchEngine
from pj.evals.benchmarks.perception import probes_of
from pj.models.features import RecentFeatures
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from tools.bench.measure import peak_bytes, seconds
from tools.bench.workloads import Workload


def shared(workload: Workload, folder: Path, shares_images: bool = True) -> dict[str, Any]:
    encoder = PromptEncoder(folder / workload.model, {})
    engine = TorchEngine(StoredWeights(folder / workload.model), encoder, EngineOptions())
    cases = workload.cases(folder)[: workload.prompts]
    probes = [probe for row, case in enumerate(cases) for probe in probes_of(case, row, "", in_pairs=False)]
    sampling = Sampling(workload.response_tokens)
    replies: list[list[int]] = []

    def judge() -> None:
        engine.features = RecentFeatures()
        jobs = [Job(encoder.prompt(probe.case), 0, sampling, Sample([], [])) for probe in probes]
        list(engine.stream(iter(jobs)) if shares_images else engine.decode(jobs))
        replies[:] = [job.sample.tokens for job in jobs]

    return {"seconds": seconds(judge, workload.timed_steps), "peak_bytes": peak_bytes(), "replies": replies}


def apart(workload: Workload, folder: Path) -> dict[str, Any]:
    return shared(workload, folder, shares_images=False)
