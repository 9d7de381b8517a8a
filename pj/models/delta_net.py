"""Qwen3.5's recurrent layer, Gated DeltaNet, with its state in the caller's hands.

transformers' own would run straight through a packed row, so each sample would read the one before it, with no error.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

State = tuple[Tensor, ...]  # each [B, ...]
Scan = Callable[[Tensor, State | None], tuple[Tensor, State]]  # ([B, T, C], the state before) -> ([B, T, C'], after)
Recur = Callable[[int, Scan, Tensor], Tensor]  # (layer, its scan, [B, T, C]) -> [B, T, C']


class DeltaNet(qwen3_5.Qwen3_5GatedDeltaNet):
    def forward(self, hidden_states: Tensor, recur: Recur, **_: Any) -> Tensor:
        """`recur` is Segments.recur, or an engine's cache. It decides which tokens follow which state."""
        inputs = [project(hidden_states) for project in (self.in_proj_qkv, self.in_proj_b, self.in_proj_a)]
        output = recur(self.layer_idx, self.scan, torch.cat(inputs, dim=-1))
        by_head = (
            rearrange(x, "B T (heads d) -> B T heads d", d=self.head_v_dim)
            for x in (output, self.in_proj_z(hidden_states))
        )
        return self.out_proj(rearrange(self.norm(*by_head), "B T heads d -> B T (heads d)"))

    def scan(self, inputs: Tensor, state: State | None) -> tuple[Tensor, State]:
        """The state is the convolution's last inputs, [B, kernel - 1, channels], and the memory, [B, heads, d, d]."""
        qkv, b, a = inputs.split([self.conv_dim, self.num_v_heads, self.num_v_heads], dim=-1)
        reach = self.conv_kernel_size - 1
        last_inputs, memory = state or (qkv.new_zeros(len(qkv), reach, self.conv_dim), None)
        window = torch.cat([last_inputs, qkv], dim=1)
        convolve = _kernel(qwen3_5.causal_conv1d_fn, inputs)
        qkv = convolve(window.mT, self.conv1d.weight.squeeze(1), activation=self.activation).mT[:, reach:]

        q, k, v = qkv.split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        sizes = {"d": self.head_k_dim, "shared": self.num_v_heads // self.num_k_heads}
        q, k = (repeat(x, "B T (heads d) -> B T (heads shared) d", **sizes) for x in (q, k))
        v = rearrange(v, "B T (heads d) -> B T heads d", d=self.head_v_dim)
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        is_decoding = inputs.shape[1] == 1 and not torch.is_grad_enabled()  # the kernel for that has no backward pass
        rule = qwen3_5.torch_recurrent_gated_delta_rule if is_decoding else qwen3_5.torch_chunk_gated_delta_rule
        output, memory = _kernel(rule, inputs)(
            q,
            k,
            v,
            g=log_decay,
            beta=b.sigmoid(),
            initial_state=memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return rearrange(output, "B T heads d -> B T (heads d)"), (window[:, -reach:], memory)

    @property
    def state_bytes(self) -> int:
        """Of one sequence, counted in fp32."""
        return 4 * ((self.conv_kernel_size - 1) * self.conv_dim + self.head_k_dim * self.value_dim)


def _kernel(function: Any, inputs: Tensor) -> Any:
    """transformers wraps its own code in flash-linear-attention's or causal-conv1d's, which need bf16 on a GPU."""
    return function if inputs.is_cuda and inputs.dtype != torch.float32 else inspect.unwrap(function)
