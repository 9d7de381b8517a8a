"""Choose an engine and start it. Only the chosen one is imported."""

from importlib.util import find_spec

import torch

from pj.engines.base import Engine, EngineOptions
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime.errors import UserError, warn


def choose_engine(name: str) -> str:
    installed = find_spec("vllm") is not None
    if name == "vllm" and not installed:
        raise UserError("engine = 'vllm', but vLLM is not installed: pip install vllm==0.33.0, or --engine=torch")
    if name == "auto":
        return "vllm" if installed and torch.cuda.is_available() else "torch"
    return name


def start_engine(weights: StoredWeights, encoder: PromptEncoder, options: EngineOptions) -> Engine:
    if choose_engine(options.name) == "vllm":
        from pj.vllm_engine import VllmEngine

        return VllmEngine(weights, encoder, options)
    from pj.engines.torch_engine import TorchEngine

    if options.vllm_args:
        warn("vllm_args have no effect, since the engine is torch")
    return TorchEngine(weights, encoder, options)
