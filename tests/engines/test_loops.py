"""stop_loops: what counts as a loop, its false alarms on real responses, and the flag for judging."""

import random

import pytest
from support import held_out, read_lines, shared, small_config
from transformers import AutoTokenizer

import train
from pj import Judge, UserError
from pj.engines import torch_engine
from pj.engines.base import Job, Sampling
from pj.samples import Sample


def stopped_at(tokens):
    job = Job(None, 0, Sampling(10**6, stop_loops=True), Sample([], []))
    for token in tokens:
        job.append(token, 0.0, stop_tokens=set())
        if job.sample.finished:
            return len(job.sample.tokens)
    return None


@pytest.mark.parametrize(("period", "expected"), [(1, 256), (7, 256), (50, 352), (1024, 5248), (1025, None)])
def test_a_loop_is_stopped_at_the_first_check_after_five_repeats_and_128_tokens(period, expected):
    tokens = random.Random(0).sample(range(10**6), 100 + period)
    assert stopped_at(tokens[:100] + tokens[100:] * max(7, 400 // period)) == expected


def test_near_repeats_go_on():
    assert stopped_at([*range(200)] * 4 + [*range(199), -1] * 4) is None
    assert stopped_at([token for row in range(100) for token in (1, 2, 3, 1000 + row)]) is None  # as in a table


def test_real_responses_raise_no_false_alarm():
    tokenizer = AutoTokenizer.from_pretrained(shared("models/qwen3-vl-4b-thinking"))
    rows = read_lines(shared("mathvision/graded.jsonl"))
    responses = [(row["id"], response["text"]) for row in rows for response in row["responses"]]
    stopped = [(str(name), text) for name, text in responses if stopped_at(tokenizer.encode(text))]
    # These two do repeat themselves to their very end, and never reach an answer.
    assert len(responses) == 480 and [name for name, _ in stopped] == ["228", "237"]
    assert all(text.count(text[-60:]) > 20 and "boxed" not in text for _, text in stopped)


def test_validation_stops_a_loop_though_training_does_not(models, cases_file, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_engine, "pick_tokens", lambda logits, *_: logits.argmax(-1) * 0 + 40)
    options = {"val_data": held_out(cases_file), "max_response_tokens": 140, "max_steps": 1, "group_size": 2}
    train.train(small_config(models("shallow"), cases_file, tmp_path, **options))
    before, after = read_lines(tmp_path / "metrics.jsonl")
    assert (before["val/response_tokens"], after["val/response_tokens"], after["response_tokens"]) == (128, 128, 140)


def test_a_judge_stops_a_loop_only_if_asked_and_saves_that_reply_apart(models, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_engine, "pick_tokens", lambda logits, *_: logits.argmax(-1) * 0 + 40)
    judges = [Judge(models("qwen3"), max_response_tokens=140, replies=tmp_path, stop_loops=stop) for stop in (0, 1)]
    verdicts = [judge.score("Q", "a") for judge in judges]
    assert [(len(verdict.text), verdict.scores) for verdict in verdicts] == [(140, None), (128, None)]
    assert len({reply["key"] for path in tmp_path.iterdir() for reply in read_lines(path)}) == 2
    with pytest.raises(UserError, match="is for a local model"):
        Judge("name", endpoint="http://127.0.0.1:1/v1", stop_loops=True)
