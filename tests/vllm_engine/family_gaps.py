"""A short scenario.py for any family: the mean log-prob gap of a real vLLM engine, before and after syncs."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from support import generate, small_config

from pj.data.rows import read_cases
from pj.engines.base import EngineOptions, Sampling
from pj.engines.start import start_engine
from pj.fsdp import full_weights, load_policy
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.packing import pack
from pj.runtime import devices
from pj.samples import Group


@torch.no_grad()
def gaps(folder, data):
    encoder, weights = PromptEncoder(folder, {}, max_pixels=64 * 64), StoredWeights(folder)
    prompts = [
        encoder.prompt(case if encoder.sees else case.with_images([])) for case in read_cases(data, "train")[0][:3]
    ]
    full, lora = (load_policy(weights, small_config("m", "d", "o", lora_rank=n)) for n in (0, 4))
    engine = start_engine(weights, encoder, EngineOptions("vllm", memory=0.3, max_length=1024, max_images=2))

    def gap(policy):
        policy.cache_image_features(own := [replace(prompt) for prompt in prompts])
        batch = pack(list(map(Group, own, generate(engine, own, [[1, 2, 3]] * 3, Sampling(8, temperature=1.0)))))
        return (policy(batch).raw - batch.engine_logprobs).abs().mean().item()

    results = {"from disk": gap(full)}
    for name, policy in [("full", full), ("lora", lora)]:
        for parameter in (parameter for parameter in policy.parameters() if parameter.requires_grad):
            parameter.to_local().add_(0.05 * torch.randn_like(parameter.to_local()))
        results[f"{name}, no sync"] = gap(policy)
        if not torch.cuda.is_available():  # where sleep discards nothing
            engine.llm.apply_model(lambda model: [parameter.data.fill_(torch.nan) for parameter in model.parameters()])
        engine.sleep()
        engine.sync(full_weights(policy))
        results[name] = gap(policy)
    return results


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[4:] == ["bf16"]:  # our build of the CPU kernels has the plain convolution only
        devices.compute_dtype = lambda: torch.bfloat16
        import pj.vllm_engine  # noqa: F401  # first, since vLLM chooses its library by the real answer

        patch("torch.cpu._is_avx512_bf16_supported", return_value=False).start()
    with devices.process_group():
        Path(sys.argv[3]).write_text(json.dumps(gaps(Path(sys.argv[1]), sys.argv[2])))
