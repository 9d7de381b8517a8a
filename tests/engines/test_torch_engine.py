from dataclasses import replace
from itertools import islice

import plain
import pytest
import torch
from small_models import FAMILIES
from support import generate

from pj.data.rows import read_cases
from pj.engines import torch_engine
from pj.engines.base import EngineOptions, Job, Sampling
from pj.engines.torch_engine import TorchEngine, pick_tokens
from pj.models import features
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime.ranks import seed_for
from pj.samples import Sample

SAMPLING = Sampling(max_tokens=12, temperature=0.6, top_p=0.9, top_k=50)


def engine_for(folder, cases_file):
    encoder, (cases, _) = PromptEncoder(folder, {}), read_cases(str(cases_file), "train")
    seeds = [[seed_for(row, i) for i in range(3)] for row in range(len(cases))]
    return (
        TorchEngine(StoredWeights(folder), encoder, EngineOptions()),
        cases,
        [encoder.prompt(case) for case in cases],
        seeds,
    )


def tokens_of(groups):
    return [[sample.tokens for sample in group] for group in groups]


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_equal_transformers_while_finished_samples_leave_the_batch(name, models, cases_file):
    engine, cases, prompts, seeds = engine_for(models(name), cases_file)
    passes = []
    engine.model.get_decoder().norm.register_forward_hook(lambda _, inputs, out: passes.append(out.shape[:2].numel()))
    groups = generate(engine, prompts, seeds, SAMPLING)

    model, processor = plain.load(models(name))
    for case, group in zip(cases, groups, strict=True):
        for sample in group:
            expected = plain.logprobs(model, plain.encode(processor, case), sample.tokens)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
            assert not engine.encoder.stop_tokens & set(sample.tokens[:-1])
            assert engine.encoder.stopped(sample.tokens) or len(sample.tokens) == SAMPLING.max_tokens
    lengths = [len(sample.tokens) for group in groups for sample in group]
    assert len(set(lengths)) > 4
    assert sum(passes) == sum(len(prompt.tokens) for prompt in prompts) + sum(length - 1 for length in lengths)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "smolvlm"])
def test_judging_encodes_an_image_once_within_its_memory_limit(name, models, cases_file, monkeypatch):
    monkeypatch.setattr(torch_engine, "MAX_JOBS", 5)
    engine, cases, _, _ = engine_for(models(name), cases_file)
    calls = [shown for case in cases * 2 for shown in case.in_orders(2)]
    encoded, encode_images = [], torch_engine.encode_images
    monkeypatch.setattr(torch_engine, "encode_images", lambda *given: encoded.append(1) or encode_images(*given))

    def logprobs(run):
        jobs = [Job(engine.encoder.prompt(case), 0, Sampling(3), Sample([], [])) for case in calls]
        encoded.clear()
        list(run(jobs))
        return [logprob for job in jobs for logprob in job.sample.logprobs]

    expected = pytest.approx(logprobs(engine.decode), abs=2e-5)
    assert logprobs(lambda jobs: engine.stream(iter(jobs))) == expected and len(encoded) == 6

    limit = (features.MAX_BYTES - engine.features.free_bytes) // 2
    monkeypatch.setattr(features, "MAX_BYTES", limit)
    engine.sync([])  # new weights would give other features
    assert logprobs(lambda jobs: engine.stream(iter(jobs))) == expected and len(encoded) > 6
    assert 0 < sum(level.nbytes for image in engine.features.cached.values() for level in image) <= limit

    # A cache that has been full must still take in new images.
    engine.features.cached.clear()
    engine.features.free_bytes = 0
    logprobs(lambda jobs: engine.stream(iter(jobs)))
    assert engine.features.cached


def test_a_sample_depends_on_its_seed_and_not_on_the_batch(models, cases_file, monkeypatch):
    engine, _, prompts, seeds = engine_for(models("qwen3"), cases_file)
    together = tokens_of(generate(engine, prompts, seeds, SAMPLING))
    assert len({tuple(tokens) for group in together for tokens in group}) > 18  # of 24, despite the greedy default
    assert tokens_of(generate(engine, prompts[::-1], seeds[::-1], SAMPLING)) == together[::-1]
    monkeypatch.setattr(torch_engine, "PREFILL_TOKENS", 1)
    monkeypatch.setattr(torch_engine, "MAX_ROWS", 7)
    assert tokens_of(generate(engine, prompts, seeds, SAMPLING)) == together
    monkeypatch.setattr(torch_engine, "FIRST_CHUNK_TOKENS", 2)
    assert tokens_of(generate(engine, prompts, seeds, SAMPLING)) == together
    assert generate(engine, [], [], SAMPLING) == []


def test_a_high_token_limit_costs_no_cache_until_it_is_needed(models, cases_file, monkeypatch):
    engine, _, prompts, seeds = engine_for(models("qwen3"), cases_file)
    sizes, cache = [], torch_engine.Cache
    monkeypatch.setattr(torch_engine, "Cache", lambda *args: sizes.append((len(args[1]), args[2])) or cache(*args))
    generate(engine, prompts, seeds, Sampling(max_tokens=32768, temperature=1.0))
    assert sizes == [(24, torch_engine.FIRST_CHUNK_TOKENS)]


def test_greedy_equals_transformers_generate(models, cases_file):
    engine, cases, prompts, _ = engine_for(models("qwen3"), cases_file)
    model, processor = plain.load(models("qwen3"))
    for case, prompt, [sample] in zip(cases, prompts, generate(engine, prompts, [[0]] * 8, Sampling(6)), strict=True):
        output = model.generate(
            **plain.encode(processor, case), max_new_tokens=6, do_sample=False, repetition_penalty=1.0
        )
        assert sample.tokens == output[0, len(prompt.tokens) :].tolist()


def test_sleep_frees_the_weights_and_sync_brings_them_back_tied(models, cases_file):
    engine, _, prompts, seeds = engine_for(models("qwen3"), cases_file)
    before = tokens_of(generate(engine, prompts, seeds, SAMPLING))
    engine.sleep()
    assert all(parameter.is_meta for parameter in engine.model.parameters())
    engine.sync((name, weight.detach()) for name, weight in plain.load(models("qwen3"))[0].named_parameters())
    assert tokens_of(generate(engine, prompts, seeds, SAMPLING)) == before
    assert engine.model.lm_head.weight is engine.model.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1.0, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1.0, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 1.0, "top_p": 0.75, "top_k": 3}, [0, 4, 0, 3]),
        ({"temperature": 0.0}, [0, 1, 0, 0]),
    ],
)
def test_the_sampling_distribution(options, weights):
    logits, draws = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(10000, -1), torch.arange(10000) / 10000
    shares = pick_tokens(logits, draws, Sampling(1, **options)).bincount(minlength=4) / 10000
    assert shares.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=3e-4)


def test_a_paused_sample_goes_on_as_if_it_had_not_paused_whatever_shares_its_batch(models, cases_file):
    engine, _, prompts, seeds = engine_for(models("qwen3"), cases_file)
    rules = [SAMPLING, replace(SAMPLING, max_tokens=5)] * 4
    alone = [generate(engine, [p], [row[:1]], rule)[0][0] for p, row, rule in zip(prompts, seeds, rules, strict=True)]
    jobs = [Job(p, row[0], rule, Sample([], [])) for p, row, rule in zip(prompts, seeds, rules, strict=True)]
    assert len(list(islice(engine.decode(jobs, pausable=True), 3))) == 3 == max(len(j.sample.tokens) for j in jobs)
    list(engine.decode(jobs))
    for job, expected in zip(jobs, alone, strict=True):
        assert job.sample.tokens == expected.tokens and job.sample.logprobs == pytest.approx(
            expected.logprobs, abs=2e-5
        )
