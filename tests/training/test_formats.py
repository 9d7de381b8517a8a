"""Runs in a verdict format of the user's own, on ratings, and on wrong labels."""

import json
import shutil
from dataclasses import replace
from statistics import fmean

import numpy as np
import plain
import pytest
from huggingface_hub import ModelCard
from scripted import serving
from support import ROOT, Page, checksum, evaluated, held_out, read_lines, small_config, write_lines

import train
from pj import Judge, UserError
from pj.data.rows import read_cases
from pj.models.prompt import PromptEncoder

SFT = {"sft_steps": 60, "sft_batch_size": 4, "sft_lr": 5e-3, "sft_labels": True}


def config_for(models, folder, rows, prompts, **changes):
    model = shutil.copytree(
        models("shallow"), folder / "model", ignore=shutil.ignore_patterns("generation_config.json")
    )
    (folder / "prompts.json").write_text(json.dumps(prompts))
    data = str(write_lines(folder / "cases.jsonl", rows))
    settings = {"prompts": str(folder / "prompts.json"), "val_data": held_out(data), "max_steps": 1, "lr": 1e-6}
    return small_config(model, data, folder / "run", **settings | {"max_response_tokens": 16} | changes)


def test_a_judge_of_winners_is_trained_exported_and_used_with_no_flag(models, tmp_path):
    rows = [{"question": "Q", "chosen": "yes", "rejected": "no"}] * 4
    prompts = {"score": "-", "pair": "Choose.", "rank": "-", "pattern": r"\[\[([AB])]]", "thinking": False}
    config = config_for(models, tmp_path, rows, prompts, reward="ranking", **SFT)
    train.train(config)
    rollouts, last = read_lines(tmp_path / "run/rollouts.jsonl"), read_lines(tmp_path / "run/metrics.jsonl")[-1]
    right = [line["text"] == f"[[{line['target'][0]}]]" for line in rollouts]
    assert [line["reward"] for line in rollouts] == right and last["accuracy"] == fmean(right) > 0
    assert last["val/parsed"] == 1 and "val/spearman" not in last

    away = shutil.copytree(tmp_path / "run/final", tmp_path / "away")
    judge = Judge(away)
    assert judge.at_once == 2 and judge.compare("Q", "yes", "no").text in ("[[A]]", "[[B]]")
    assert judge.best("Q", ["a", "b", "c"]) in range(3)
    assert evaluated(tmp_path, "--ckpt", tmp_path / "run")["metrics"]["perception/unparsed"] == 0
    card = ModelCard.load(away / "README.md").text
    assert all(fact in card for fact in ("`model`", "`cases.jsonl`", prompts["pattern"], "`val/parsed` | 1.000"))

    # A server is told not to think, and its template then ends the prompt as training did.
    with serving(lambda asked: "[[A]]") as (endpoint, log):
        assert Judge(away, endpoint=endpoint).compare("Q", "yes", "no").winner == "A"
        finished = [{"role": "system", "content": "The row's own."}, {"role": "user", "content": "Which?"}]
        list(Judge(away, endpoint=endpoint).judge([{"prompt": finished, "reward_model": {"ground_truth": "AB"}}]))
    assert log[1].system == "Choose."
    messages, switches = log[0].body["messages"], log[0].body["chat_template_kwargs"]
    processor = plain.load(away)[1]
    served = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **switches)
    ours = PromptEncoder(tmp_path / "model", {"pair": "Choose."})
    ours.verdict_format = judge.verdict_format
    [case, *_] = read_cases(config.train_data, "train")[0]
    assert served == processor.decode(ours.prompt(case).tokens) and served.endswith("<think>\n\n</think>\n\n")

    (tmp_path / "prompts.json").write_text(json.dumps(prompts | {"pattern": r"\[\[(A|B)]]"}))
    with pytest.raises(UserError, match="prompts have changed"):
        train.train(replace(config, max_steps=2, epochs=2))


def test_a_judge_of_ratings_on_another_scale(models, tmp_path):
    rated = [("no", 0), ("no", 10), ("so so", 50), ("yes", 100), ("yes", 90), ("no", 20)]
    rows = [{"question": "Q", "response": response, "rating": rating} for response, rating in rated]
    prompts = {"score": "Rate.", "pattern": r"=(\d)", "scale": [1, 5], "thinking": False}
    train.train(config_for(models, tmp_path, rows, prompts, reward="rating", **SFT))
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    scores = np.array([line["scores"][0] for line in read_lines(tmp_path / "run/val_verdicts.jsonl")[-6:]])
    ratings = np.array([rating for _, rating in rated])
    ranks = [[(own < value).sum() + (own == value).sum() / 2 for value in own] for own in (scores, ratings)]
    assert last["val/spearman"] == pytest.approx(np.corrcoef(ranks)[0, 1]) and last["val/spearman"] > 0.5
    assert last["val/mean_error"] == pytest.approx(abs(25 * (scores - 1) - ratings).mean())
    assert last["val/reward"] == pytest.approx(1 - last["val/mean_error"] / 100)
    assert not [name for name in last if "accuracy" in name or "ranking" in name]

    metrics = evaluated(tmp_path, "--ckpt", tmp_path / "run")["metrics"]
    assert metrics["preference/spearman"] == pytest.approx(last["val/spearman"])
    judge = Judge(tmp_path / "run/final")
    assert judge.best("Q", ["no", "yes"]) == 1 and judge.reward(["Q", "Q"], ["no", "yes"]) == [scores[0], scores[3]]


@pytest.mark.parametrize(
    ("row", "pattern", "reward", "message"),
    [
        ({"responses": ["a", "b", "c"], "ranking": "ABC"}, r"\[\[([ABC])]]", "ranking", "can't rank its 3 responses"),
        ({"responses": ["a"], "rating": 3}, None, "ranking", "needs reward = 'rating'"),
        ({"responses": ["a", "b"], "ranking": "AB"}, None, "rating", "needs one response"),
        ({"responses": ["a"], "rating": 3}, None, "rating", "every training row has the rating 3"),
    ],
)
def test_a_reward_that_cannot_be_earned_is_refused(row, pattern, reward, message, models, tmp_path):
    with pytest.raises(UserError, match=message):
        train.train(config_for(models, tmp_path, [row | {"question": "Q"}] * 4, {"pattern": pattern}, reward=reward))


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_judge_file_is_followed(version, models, tmp_path):
    folder = shutil.copytree(models("shallow"), tmp_path / "judge")
    shutil.copy(ROOT / f"tests/stored/judge-{version}.json", folder / "judge.json")
    with serving(lambda asked: "Rating: 4") as (endpoint, log):
        assert Judge(folder, endpoint=endpoint).reward(["Q", "Q"], ["a", "b"]) == [4, 4]
    assert [(asked.system, len(asked.responses)) for asked in log] == [("Rate the answer from 1 to 5.", 1)] * 2


def test_the_report_lists_the_cases_that_keep_getting_the_lowest_reward(models, cases_file, tmp_path):
    def reward(completion, target, case):
        return checksum(completion, target) / 10 + {"q2": 0, "q6": 0.4}.get(case.id, 1)

    config = small_config(models("shallow"), cases_file, tmp_path, epochs=2, reward=reward)
    train.train(replace(config, max_steps=2))
    train.train(config)
    first, second, *_ = Page(tmp_path / "report.html").text.partition("keep getting")[2].split("Case q")[1:]
    assert first.startswith("2 ") and second.startswith("6 ") and "in 2 groups" in first and "How many 2?" in first
    assert (tmp_path / "report.html").read_text().partition("Case q2")[2].partition("Case q6")[0].count("<img") == 2
