"""The Judge's options. The scripts make their flags from these, and show each field's docstring in --help."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from pj.runtime.settings import Count, Natural, Seconds, Share


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class VerdictOptions(_Options):
    prompts: str | None = None
    """a file of system messages in place of the judge's own, and their verdict format or scale"""
    expected: bool = False
    """give mean scores from the log-probs, and a confidence"""


class SizeOptions(_Options):
    max_pixels: Count | None = None
    """scale larger images down to this area (default: as in training)"""
    max_response_tokens: Count | None = None
    """cut a reply off here (default: as in training, or else 32768)"""


class LocalOptions(_Options):
    base: str | None = None
    """the adapter's base model (default: the one in its config)"""
    base_adapter: str | None = None
    """an adapter to merge into that model first"""
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """vllm, torch, or auto for vLLM where there is a GPU"""
    engine_memory: Share = 0.8
    """the engine's share of each GPU's memory"""
    tensor_parallel: Count | None = None
    """GPUs per vLLM engine (default: as in training, or else 1)"""
    vllm_args: dict[str, Any] | None = None
    """further arguments for vllm.LLM, as JSON"""
    max_prompt_tokens: Count = 16384
    """skip longer cases"""
    stop_loops: bool = False
    """cut off a reply that keeps repeating itself"""


class ServerOptions(_Options):
    endpoint: str | None = None
    """its address, such as http://localhost:8000/v1"""
    concurrency: Count = 16
    """requests under way at once"""
    timeout: Seconds = 1800
    """seconds to wait for a reply"""
    retries: Natural = 5
    """further tries of a failed request"""
    check_replies: bool = True
    """before saved replies are reused, repeat up to five calls to see that the model is the same"""


class JudgeOptions(VerdictOptions, SizeOptions, LocalOptions, ServerOptions):
    pass
