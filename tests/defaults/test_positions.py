"""A position never decides: a judge that looks only at positions gets chance, and a perfect one its exact order."""

import json
import random
from itertools import combinations
from statistics import fmean

import pytest
import scripted
from layouts import write_rows
from scripted import serving, verdict
from support import evaluated, read_lines, run_script, small_config, write_lines

import sample
from pj import Judge, UserError
from pj.data.rows import read_cases
from pj.data.verdict_format import ANSWER_TAGS
from pj.rollout import cases_at
from pj.training.dataset import load_dataset

ROWS = 32


def finished(question, *responses, truth="AB", closing=""):
    text = f"[Question]\n{question}"
    text += "".join(f"\n\n[Assistant {i}'s Answer]\n{response}" for i, response in enumerate(responses, 1))
    return {"prompt": [{"role": "user", "content": text + closing}], "reward_model": {"ground_truth": truth}}


def turns(*texts):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


def rated(response, rating):
    return {"response": response, "annotations": {"Helpfulness": {"Rating": rating}}}


BEST_FIRST = {  # each layout's row for a question, its better response and its worse one
    "ours.jsonl": lambda q, a, b: {"question": q, "responses": [a, b], "ranking": "AB"},
    "table.csv": lambda q, a, b: {"prompt": q, "response_1": a, "response_2": b, "ranking": "A"},
    "rlaif-v.jsonl": lambda q, a, b: {"question": q, "chosen": a, "rejected": b},
    "rlhf-v.jsonl": lambda q, a, b: {"text": json.dumps({"question": q, "chosen": a, "rejected": b})},
    "trl.jsonl": lambda q, a, b: {"chosen": turns(q, a), "rejected": turns(q, b)},
    "hh.jsonl": lambda q, a, b: {k: f"\n\nHuman: {q}\n\nAssistant: {t}" for k, t in [("chosen", a), ("rejected", b)]},
    "swift.jsonl": lambda q, a, b: {"messages": turns(q, a), "rejected_response": b},
    "vlfeedback.jsonl": lambda q, a, b: {"prompt": q, "completions": [rated(a, "5"), rated(b, "1")]},
    "vl-rewardbench.jsonl": lambda q, a, b: {"query": q, "response": [a, b], "human_ranking": [0, 1]},
    "mm-rewardbench.jsonl": lambda q, a, b: {"Text": q, "Output1": a, "Output2": b, "Better": "Output1"},
    "verl.jsonl": finished,
    "easy-r1.jsonl": lambda q, a, b: {"problem": finished(q, a, b)["prompt"][0]["content"], "answer": "AB"},
    "builder.jsonl": lambda q, a, b: {
        "__normalized__": {"question": q, "chosen": a, "rejected_perception_1": b, "rejected_perception_2": "No."}
    },
}


def by_position(seed):
    """A judge with a fixed, random score for each position."""
    scores = random.Random(seed).sample(range(1, 11), 10)
    return lambda asked: verdict(*scores[: len(asked.responses)])


def is_chance(wins, chance):
    """Within three and a half standard errors."""
    return abs(fmean(wins) - chance) < 3.5 * (chance * (1 - chance) / len(wins)) ** 0.5


@pytest.mark.parametrize("layout", BEST_FIRST)
def test_a_judge_of_positions_gets_chance_from_every_command(layout, tmp_path):
    rows = [BEST_FIRST[layout](f"Which is {i}?", f"Good {i}.", f"Bad {i}.") for i in range(ROWS)]
    data = write_rows(tmp_path / layout, rows)
    size = read_cases(str(data), "train")[0][0].size
    with serving(by_position(layout)) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--data", data]
        run_script(sample, *flags, "--out", tmp_path / "verdicts.jsonl")
        metrics = evaluated(tmp_path, *flags, "--bench", "preference", "perception", *["compare"] * (size == 2))[
            "metrics"
        ]
        called = list(Judge("j", endpoint=endpoint).judge(rows)) if layout.endswith("jsonl") else []
    assert is_chance([line["winner"] == "A" for line in read_lines(tmp_path / "verdicts.jsonl")], 1 / size)
    assert not called or is_chance([verdict.winner == "A" for verdict in called], 1 / size)
    figures = [metrics["preference/accuracy"], metrics["perception/accuracy"], metrics.get("compare/win_rate", 0.5)]
    assert figures == pytest.approx([0.5] * 3, abs=0 if size == 2 else 0.15)

    dataset = load_dataset(small_config("model", data, "out"), None, ANSWER_TAGS)
    shown = cases_at(dataset.train, range(ROWS), dataset.config)
    assert is_chance([case.places[0] == 0 for case in shown], 1 / size)


@pytest.mark.parametrize("seed", range(2))
def test_a_judge_of_positions_gets_chance_from_every_call(seed):
    rng = random.Random(seed)
    with serving(by_position(seed)) as (endpoint, _):
        judge = Judge("j", endpoint=endpoint)
        questions = [f"Which is {rng.random()}?" for _ in range(30)]
        assert is_chance([judge.compare(question, "Good.", "Bad.").winner == "A" for question in questions], 1 / 2)
        assert is_chance([judge.rank(question, list("abc")).winner == "A" for question in questions], 1 / 3)
        assert is_chance([judge.best(question, list("abcd")) == 0 for question in questions[:12]], 1 / 4)
        for count in range(2, 10):
            rewards = judge.reward(["Q"] * count, list(map(str, range(count))), at_once=rng.randint(2, 4))
            assert rewards == pytest.approx([rewards[0]] * count)


def ranks_numbers(asked):
    """A perfect judge that only ranks, and knows only triplets."""
    numbers = list(map(int, asked.responses))
    places = sorted(range(len(numbers)), key=numbers.__getitem__)
    return verdict(*(1 + 4 * places.index(i) for i in range(3))) if len(numbers) == 3 else "Eh?"


def test_a_ranker_of_triplets_orders_any_number_exactly(tmp_path, monkeypatch):
    trained = {"format": 3, "responses": 3}
    monkeypatch.setattr("pj.inference.local.describe_served", lambda name: (trained, {}, "", False))
    rng = random.Random(0)
    with serving(ranks_numbers) as (endpoint, log):
        judge = Judge(tmp_path, endpoint=endpoint)
        for count in [2, 3, 4, 5, 6, 7, 13, *[8] * 4]:
            numbers = rng.sample(range(1000), count)
            texts = list(map(str, numbers))
            assert judge.best("Q", texts) == numbers.index(max(numbers))
            log.clear()
            rewards = judge.reward(["Q"] * count, texts)
            assert all((numbers[a] > numbers[b]) == (rewards[a] > rewards[b]) for a, b in combinations(range(count), 2))
            assert len(set(rewards)) == count
            assert all(any({a, b} <= set(asked.responses) for asked in log) for a, b in combinations(texts, 2))


def test_finished_prompts_that_cannot_be_shuffled_must_have_mixed_labels(tmp_path):
    def rows(truths):
        closing = "\nNow judge them."
        made = [
            finished(f"{i}?", "This.", f"That {i}.", truth=truth, closing=closing) for i, truth in enumerate(truths)
        ]
        return write_lines(tmp_path / f"{len(set(truths))}.jsonl", made)

    assert len(load_dataset(small_config("model", rows(["AB", "BA"] * 6), "out"), None, ANSWER_TAGS).train) == 12
    with pytest.raises(UserError, match="same position"):
        load_dataset(small_config("model", rows(["AB"] * 12), "out"), None, ANSWER_TAGS)
    with serving(scripted.first) as (endpoint, log), pytest.raises(SystemExit, match="2"):
        evaluated(tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--bench", "preference", "--data", rows(["AB"] * 12))
    assert not log


def test_mixed_finished_prompts_stay_verbatim_and_lopsided_validation_is_shuffled(tmp_path):
    truths = ["".join(random.Random(i).sample("ABC", 3)) for i in range(300)]
    mixed = write_lines(tmp_path / "mixed.jsonl", [finished(i, *"xyz", truth=t) for i, t in enumerate(truths)])
    lopsided = write_lines(tmp_path / "abc.jsonl", [finished(i, *"uvw", truth="ABC") for i in range(60)])
    data = load_dataset(small_config("model", mixed, "out", val_data=str(lopsided)), None, ANSWER_TAGS)
    assert [(case.responses, case.ground_truth) for case in data.train] == [(tuple("xyz"), t) for t in truths]
    assert is_chance([case.ranking[0] == "A" for case in data.validation], 1 / 3)
    assert {case.responses["ABC".index(case.ground_truth[0])] for case in data.validation} == {"u"}
