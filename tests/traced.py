"""One rank of eight in a full-size update on the longest sample, with tensors that have shapes but no data.

`traced.py CONFIG MODEL` prints the most bytes that were alive at once, beside the estimate of the same things. It
runs the GPU's path: bf16 and the flash kernel's signature. It leaves out the tower, whose shapes depend on data.
"""

import json
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from pj import fsdp
from pj.config_files import from_command_line
from pj.models.families import Qwen
from pj.models.layers import flash_attention
from pj.packing import Segments, pack
from pj.policy import empty_policy
from pj.runtime import devices
from pj.samples import Group, Prompt, Sample
from pj.training import memory


class Peak(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.alive, self.bytes = weakref.WeakSet(tensor.untyped_storage() for tensor in tensors), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() not in self.alive:
                self.alive.add(tensor.untyped_storage())
                if tensor.nbytes > 2**26:  # adding up takes long, and the peak comes with a large tensor
                    self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.alive))
        return result


def flash(self, layer, q, k, v, scale):
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    k, v = k.index_select(0, self.key_index), v.index_select(0, self.key_index)
    layout = (*self.cu_seqlens, max(self.query_lengths), max(self.key_lengths))
    return flash_attention(q, k, v, layout, scale, causal=True)[None]


def trace(config, folder):
    prompt, response = config.max_prompt_tokens, config.max_response_tokens
    batch = pack([Group(Prompt([5] * prompt, torch.arange(prompt).expand(3, -1)), [Sample([5] * response, [])])])
    policy, mesh = empty_policy(folder, config), init_device_mesh("cpu", (8,))
    Qwen.encode_images = lambda self, model, pixels: [torch.zeros(1, model.lm_head.in_features, dtype=torch.bfloat16)]
    with FakeTensorMode(allow_non_fake_inputs=True), patch.object(fsdp, "init_device_mesh", return_value=mesh):
        fakes = {
            p: torch.nn.Parameter(torch.empty(p.shape, dtype=p.dtype), p.requires_grad) for p in policy.parameters()
        }
        for module in policy.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, fakes[parameter])
        fsdp.apply_fsdp(policy)
        with Peak(parameter.detach().to_local() for parameter in policy.parameters()) as peak:
            for _ in range(2):  # the second pass begins with the first one's gradients
                policy(batch).tempered.sum().backward()
    shape = replace(memory.architecture(folder, config), tower_is_trained=False)
    alone = replace(config, offload_optimizer=True, offload_reference=True)
    return {
        "peak": peak.bytes,
        "estimate": memory.update_tensors(shape, alone, memory.Machine(8, 0), prompt + response),
    }


if __name__ == "__main__":
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    devices.compute_dtype, Segments.attend = lambda: torch.bfloat16, flash
    print(f"\nresults: {json.dumps(trace(from_command_line([sys.argv[1]])[0], Path(sys.argv[2])))}")
