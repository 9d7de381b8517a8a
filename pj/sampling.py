"""How a model picks its tokens."""

from dataclasses import dataclass

PAPER_MAX_TOKENS = 32768


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    schema: str | None = None  # a JSON Schema for the reply, which vLLM and many servers enforce


def judging_at(temperature: float, max_tokens: int) -> Sampling:
    """Greedy, or else with the top-p and top-k that the paper judges with."""
    return Sampling(max_tokens, float(temperature), top_p=0.95, top_k=20) if temperature else Sampling(max_tokens)
