"""Puts one real vLLM engine through syncs, whole and broken, and prints its largest log-prob gap after each.

A script, because a process can start only one engine.
"""

import json
import logging
import random
import re
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from support import generate, small_config

from pj.data.rows import read_cases
from pj.engines.base import EngineOptions, Job, Sampling
from pj.engines.start import start_engine
from pj.fsdp import full_weights, load_policy
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.packing import pack
from pj.runtime import devices
from pj.runtime.ranks import seed_for
from pj.samples import Group, Sample


@torch.no_grad()
def scenario(folder, data, lora_rank):
    encoder, (cases, _) = PromptEncoder(folder, {}, max_pixels=80 * 80), read_cases(data, "train")
    prompts = [encoder.prompt(case) for case in cases[:3]]  # one image, none, two
    assert min(len(prompt.tokens) for prompt in prompts) > 128, "shorter prompts never reach the prefix cache"
    policy = load_policy(StoredWeights(folder), small_config(folder, data, "unused", lora_rank=lora_rank))
    limits = {"max_length": 1024, "max_images": 2, "memory": 0.3}
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    engine = start_engine(StoredWeights(folder), encoder, EngineOptions("vllm", **limits, will_sync=bool(lora_rank)))
    llm, results = engine.llm, {}
    results["seeds"] = [
        random.getstate() == random.Random(1).getstate(),
        int(np.random.get_state()[1][0]),
        torch.initial_seed(),
    ]
    settings = llm.llm_engine.vllm_config
    results["loaded"], results["most running"] = (
        settings.load_config.load_format,
        settings.scheduler_config.max_num_seqs,
    )
    loader = logging.getLogger("vllm.model_executor.model_loader")
    loader.setLevel(logging.WARNING)
    loader.addHandler(log := BufferingHandler(capacity=10**6))

    def complaints():
        return sorted(
            {text for entry in log.buffer if re.search("Failed to load|not loaded", text := entry.getMessage())}
        )

    if lora_rank:  # as a trainer starts it: with no weights
        engine.sync(full_weights(policy))

    def sample(prompts=prompts):
        seeds = [[seed_for(row, i) for i in range(4)] for row in range(len(prompts))]
        return generate(engine, prompts, seeds, Sampling(8, temperature=0.6, top_p=0.9, top_k=20))

    def gap(prompts=prompts):
        batch = pack(list(map(Group, prompts, sample(prompts))))
        return (policy(batch)[1] - batch.engine_logprobs).abs().max().item()

    def move(part=""):
        for name, parameter in policy.named_parameters():
            if part in name:
                parameter.to_local().add_(0.02 * torch.randn_like(parameter.to_local()))

    def gap_after_sync(*broken):
        with ExitStack() as patches:
            for owner, method in broken:
                patches.enter_context(patch.object(owner, method, return_value=True))
            engine.sync(full_weights(policy))
        return gap()

    results["fresh"] = gap()
    results["samples"] = [[[s.tokens for s in group] for group in sample()] for _ in range(2)]
    # More prompt tokens than one pass takes, with no prefix in common.
    crowd = [encoder.prompt(replace(cases[1], question="How many? " * 60 + str(i))) for i in range(40)]
    crowd = [replace(p, tokens=[20 + i, *p.tokens], unexpanded=[20 + i, *p.unexpanded]) for i, p in enumerate(crowd)]
    results["answered in a crowd"] = len(generate(engine, crowd, [[1]] * 40, Sampling(2, temperature=1.0)))
    results["stop_tokens"] = sorted(encoder.stop_tokens)

    # Paused, with a sampled image token among its tokens so far; and one that loops, as the judge would be stopped.
    stop_tokens, encoder.stop_tokens = encoder.stop_tokens, set()
    jobs = [Job(prompt, 7, Sampling(12, 0.6), Sample([5, encoder.image_token], [0.0] * 2)) for prompt in prompts]
    with closing(engine.decode(jobs, pausable=True)) as decoding:
        list(islice(decoding, 5))
    results["paused at"] = [len(job.sample.tokens) for job in jobs]
    list(engine.decode(jobs))
    batch = pack([Group(job.prompt, [job.sample]) for job in jobs])
    results["continued"] = (policy(batch)[1] - batch.engine_logprobs).view(3, 12)[:, 2:].abs().max().item()
    with patch("pj.engines.base.is_looping", return_value=True):
        results["stopped loop"] = len(generate(engine, prompts[:1], [[0]], Sampling(99, stop_loops=True))[0][0].tokens)
    # One stream is put aside while another call runs its requests to their end.
    streamed = [Job(prompts[1], 0, Sampling(n, stop_loops=True), Sample([], [])) for n in (2, 9)]
    next(stream := engine.stream(iter(streamed)))
    [[whole]] = generate(engine, prompts[1:2], [[0]], Sampling(9))
    results["put aside"] = [len(job.sample.tokens) for job in stream], len(whole.tokens)
    # The real scheduler must free aborted requests in our order, which all of an engine's ranks share.
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    with patch.object(scheduler, "_free_request", wraps=scheduler._free_request) as free_request:
        jobs = [Job(prompts[1], seed, Sampling(99, 1.0), Sample([], [])) for seed in range(12)]
        with closing(engine.decode(jobs, pausable=True)) as decoding:
            list(islice(decoding, 2))
    results["freed"] = [int(call.args[0].request_id.partition("-")[0]) for call in free_request.call_args_list]
    encoder.stop_tokens = stop_tokens

    move()
    results["no sync"] = gap()
    results["synced"] = gap_after_sync()
    move("vis")
    results["synced, only the tower moved"] = gap_after_sync()

    # A frozen tower's features come with the prompts, so vLLM must do without its own tower.
    with patch.object(policy, "frozen_tower", True):
        policy.cache_image_features(encoded := [replace(prompt) for prompt in prompts])
        engine.sync((name, 0 * weight if "vis" in name else weight) for name, weight in full_weights(policy))
        results["given features"], results["no tower"] = gap(encoded), gap()

    # On a CPU sleep discards nothing, so do that here: whatever the sync leaves out stays ruined.
    if not torch.cuda.is_available():
        llm.apply_model(lambda model: [parameter.data.fill_(torch.nan) for parameter in model.parameters()])
        with torch.inference_mode():
            llm.apply_model(lambda model: [b.fill_(torch.nan) for b in getattr(model, "deepstack_input_embeds", ())])
    free = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else None
    engine.sleep()
    if free is not None:
        now_free, total = torch.cuda.mem_get_info()
        results["share freed by sleep"] = (now_free - free) / total
    move()
    engine.sync(full_weights(policy))
    # First, since a prompt with an image would overwrite those buffers.
    alone = pack([Group(prompts[1], generate(engine, prompts[1:2], [[0]], Sampling(2, temperature=0))[0])])
    results["text alone, after sleep"] = (policy(alone)[1] - alone.engine_logprobs).abs().max().item()
    results["synced after sleep"] = gap()
    results["complaints"] = complaints()

    move()
    results["prefix cache kept"] = gap_after_sync((llm, "reset_prefix_cache"))
    gap_after_sync()
    move("vis")
    try:
        results["image cache kept"] = gap_after_sync((llm.llm_engine, "reset_encoder_cache"))
    except (AssertionError, RuntimeError) as error:  # vLLM's scheduler may ask for features that its worker dropped
        assert "Encoder cache miss" in str(error)
        results["image cache kept"] = float("inf")
    return results


if __name__ == "__main__":
    torch.manual_seed(0)
    lora_rank = int(sys.argv[4]) if sys.argv[4:] else 0
    with devices.process_group():
        Path(sys.argv[3]).write_text(json.dumps(scenario(Path(sys.argv[1]), sys.argv[2], lora_rank)))
