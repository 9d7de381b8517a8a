"""Validation, on verdicts whose rewards are known."""

from types import SimpleNamespace

import pytest

from pj.data.cases import Case
from pj.models.prompt import PromptEncoder
from pj.packing import Sample
from pj.rollout import validate


def test_validation_metrics_for_a_scripted_engine(models):
    encoder = PromptEncoder(models("qwen3"), {})
    scores = [(9, 5, 1), (5, 4, 9), (5, 9, 1), (9, 9, 1), ()]  # rewards 1, 1/3, 2/3, 0, 0; the first two are accurate
    texts = ["</think>" + "".join(f"<answer>{score}</answer>" for score in verdict) for verdict in scores]

    class Scripted:
        def generate(self, prompts, seeds, sampling):
            assert sampling.temperature == 0
            return [[Sample(encoder.completion(text), [])] for text in texts]

    cases = [Case(question="Q", responses=("a", "b", "c"), ranking="ABC")] * 5
    engine, policy = Scripted(), SimpleNamespace(cache_image_features=lambda prompts: None)
    engine.encoder = encoder
    metrics = validate(engine, policy, cases, "ranking", max_tokens=8)
    assert [metrics[f"val/{name}"] for name in ("reward", "accuracy", "parsed")] == pytest.approx([0.4, 0.4, 0.8])
