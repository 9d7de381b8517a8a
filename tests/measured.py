"""Parts of a run whose memory is to be measured, in a process of their own: `measured.py JOB ARGUMENT...`."""

import gc
import json
import re
import sys
from pathlib import Path

import torch
from support import noise, small_config, update_on_made_up_samples
from torch.profiler import ProfilerActivity, profile

from pj import packing
from pj.case import Case
from pj.config import Config
from pj.fsdp import apply_fsdp, full_weights, load_policy, load_ref_model, make_optimizer
from pj.models.families import name_in_memory
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.policy import empty_policy
from pj.runtime import devices, ranks
from pj.samples import Group, Sample
from pj.training import export, memory


def peak_of_tensors(work, model):
    """The most bytes that torch's allocator held at once, of those that it gave out during `work`."""
    gc.collect()  # an earlier model is a reference cycle: freed during `work`, it would be taken off the peak
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    # The profiler counts a mapped file whole, though only the pages that are read take memory.
    mapped = {file.stat().st_size for file in Path(model).glob("*.safetensors")}
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if abs(event.nbytes()) not in mapped]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return changes.cumsum(0).max().item()


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_of_process():
    return status_bytes("VmHWM")


def learn_from(folder, config, lengths, side=64, updates=1):
    """Load a policy and its ref_model, and train on one group with responses of these lengths."""
    weights = StoredWeights(folder)
    policy = load_policy(weights, config)
    ref_model = load_ref_model(weights, policy, config)
    optimizer = make_optimizer(policy, config.lr, config.offload_optimizer)
    prompt = PromptEncoder(Path(folder), {}).prompt(
        Case(question="Q", responses=("a", "b"), images=(noise(side, side),))
    )
    policy.cache_image_features([prompt])
    samples = [
        Sample(torch.randint(20, 250, [n]).tolist(), [0.0] * n, advantage=(-1) ** i) for i, n in enumerate(lengths)
    ]
    return update_on_made_up_samples(policy, ref_model, optimizer, [[Group(prompt, samples)]] * updates, config)


def long_response(folder, length):
    """The whole process's peak, libraries included."""
    metrics = learn_from(folder, small_config(folder, "d", "o"), [int(length), 9, 9, 9, 9])
    return {"peak": peak_of_process(), "grad_norm": metrics["grad_norm"]}


def estimate_and_peak(folder, changes):
    """For two passes, each over an image that fills the prompt and the longest response, so gradients accumulate."""
    config = small_config(folder, "d", "o", micro_batch_tokens=1, **json.loads(changes))
    packing.MAX_MASK_SIZE = 0  # only short samples get a mask, and only on a CPU
    side = 32 * int((config.max_prompt_tokens - 100) ** 0.5)
    peak = peak_of_tensors(lambda: learn_from(folder, config, [config.max_response_tokens] * 2, side), folder)
    machine = memory.Machine(ranks.world_size(), 0, is_gpu=torch.cuda.is_available())
    longest = config.max_prompt_tokens + config.max_response_tokens
    return {
        "peak": peak,
        "estimate": memory.update_tensors(memory.architecture(Path(folder), config), config, machine, longest),
    }


def load_sync_and_export(folder, out):
    export.MAX_FILE_BYTES = 2**21
    weights, encoder, config = StoredWeights(folder), PromptEncoder(Path(folder), {}), Config()

    def work():
        policy = load_policy(weights, config)
        for _ in full_weights(policy):
            pass
        export.export(policy, encoder, weights, Path(out), config, {"responses": 3})

    return {"peak": peak_of_tensors(work, folder)}


def full_size(*folders):
    """Nothing is allocated: the weights, their shards and what is gathered are all on the meta device."""
    results = []
    for folder in map(Path, folders):
        policy = empty_policy(folder, Config())
        apply_fsdp(policy)
        source = StoredWeights.__new__(StoredWeights)  # no weights are here, so export can take none from the source
        source.tensors, source.name_of = {}, name_in_memory
        keys = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        exported = {key: export.exported_tensor(policy, source, key) for key in keys}
        results.append(
            {
                "exported": {key: tensor.numel() for key, tensor in exported.items() if tensor.is_meta},
                "left_out": sorted(set(policy.weight_names) - set(map(name_in_memory, keys))),
                "mine": sum(parameter.to_local().numel() for parameter in policy.parameters()),
            }
        )
    return results


if __name__ == "__main__":
    with devices.process_group():
        results = ranks.all_gather([globals()[sys.argv[1]](*sys.argv[2:])])
        ranks.print0(f"\nresults: {json.dumps(results)}")
