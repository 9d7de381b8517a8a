"""Loading weights into a running vLLM, with what version 0.33 leaves undone."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pj.model import empty_model
from pj.weights import StoredWeights


def merged(weights: StoredWeights) -> Iterator[tuple[str, Tensor]]:
    """By the architecture's names, so that one which the files lack is refused: vLLM would leave it random."""
    expected = empty_model(weights.folder).named_parameters()
    return ((name, weights.for_engine(name, empty.shape)) for name, empty in expected)


def load_weights(llm: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """vLLM warns that it "failed to load" any layer that holds a tensor and is sent none, so none is left out."""
    [is_tied] = llm.apply_model(_has_tied_head)
    llm.apply_model(_expect_no_tables)
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": _with_head(weights) if is_tied else iter(weights)})
    llm.apply_model(_clear_image_buffers)


def _has_tied_head(model: nn.Module) -> bool:
    return not any(name.endswith("lm_head.weight") for name, _ in model.named_parameters())  # it lists each only once


def _with_head(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """During a reload, the head and the embedding are two layers."""
    for name, weight in weights:
        if name != "lm_head.weight":
            yield name, weight
        if name.endswith("embed_tokens.weight"):
            yield "lm_head.weight", weight


def _expect_no_tables(model: nn.Module) -> None:
    """Some layers hold only what is computed, such as rotary tables, and vLLM keeps that through its sleep."""
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    for layer in model.modules():
        if layer._non_persistent_buffers_set and not list(layer.parameters()):
            for table in layer.buffers(recurse=False):
                vars(table)["weight_loader_numel"] = 0  # how much of it a reload should bring
            record_metadata_for_reloading(layer)


@torch.inference_mode()
def _clear_image_buffers(model: nn.Module) -> None:
    """Qwen3-VL adds these to every token's state, trusting them to be zero. Sleep discards them with the weights."""
    for buffer in getattr(model, "deepstack_input_embeds", ()):
        buffer.zero_()
