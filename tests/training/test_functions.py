"""A config's own functions: what they get, what is logged of them, their mistakes, and resuming after an edit."""

import math
import re
import sys
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import forked
import plain
import pytest
import torch
from support import (
    Page,
    assert_same_run,
    checksum,
    held_out,
    read_lines,
    small_config,
    stored_tensors,
    write_config,
    write_lines,
)

import train
from pj.config_files import from_command_line
from pj.runtime.errors import UserError

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def mixed(models, cases_file, tmp_path_factory):
    """A run on two files, one of which names its rows' source, with a reward that reads the rows. And its calls."""
    folder, calls = tmp_path_factory.mktemp("mixed"), []
    rows = [
        row | {"images": [str(cases_file.parent / name) for name in row["images"]], "bonus": i}
        for i, row in enumerate(read_lines(cases_file))
    ]
    rows = [row | {"question": row["question"] + HOSTILE} for row in rows]
    named = write_lines(folder / "named.jsonl", [row | {"source": HOSTILE} for row in rows[:3]])
    files = [str(named), str(write_lines(folder / "other.jsonl", rows[3:]))]

    def reward(completion, target, case, tokens):
        calls.append((case, target, tokens))
        return {"text": checksum(completion, target)} | ({"bonus": case.row["bonus"]} if case.row["bonus"] else {})

    settings = {
        "train_data": files,
        "val_data": list(map(held_out, files)),
        "reward": reward,
        "lr_schedule": lambda n, steps: n / steps,
    }
    train.train(small_config(models("shallow"), "unused", folder / "run", **settings))
    return folder / "run", files, rows, calls


def test_a_reward_sees_its_row_and_tokens_and_its_parts_are_logged(mixed):
    run, _, rows, calls = mixed
    for case, target, _ in calls:
        assert case.row["id"] == case.id and case.ranking == target
        assert list(case.responses) == [case.row["responses"][i] for i in case.order]
    lines = read_lines(run / "rollouts.jsonl")
    assert all(line["token_ids"] in [tokens for *_, tokens in calls] for line in lines)
    assert all(line["reward"] == checksum(line["text"], "") + int(line["id"][1]) for line in lines)
    for logged in read_lines(run / "metrics.jsonl")[1:]:
        bonus = fmean(int(line["id"][1]) for line in lines if line["step"] == logged["step"])
        assert (logged["reward/bonus"], logged["reward/text"]) == pytest.approx((bonus, logged["reward"] - bonus))
    assert logged["val/reward/bonus"] == fmean(row["bonus"] for row in rows)


def test_rewards_are_logged_by_the_rows_source_or_else_its_file(mixed):
    run, files, *_ = mixed
    rewards, metrics = defaultdict(list), read_lines(run / "metrics.jsonl")
    for line in read_lines(run / "rollouts.jsonl"):
        rewards[line["step"], HOSTILE if line["id"] < "q3" else files[1]].append(line["reward"])
    for (step, source), values in rewards.items():
        assert metrics[step][f"source/{source}/reward"] == pytest.approx(fmean(values))
        assert metrics[step][f"source/{source}/accuracy"] == 0
        assert metrics[0][f"val/source/{source.replace('/other', '/held-out-other')}/accuracy"] == 0


def test_the_report_has_the_curves_and_the_last_groups_as_text(mixed):
    run, *_ = mixed
    page, last = Page(run / "report.html"), [line for line in read_lines(run / "rollouts.jsonl") if line["step"] == 2]
    assert {"polyline", "img"} <= page.tags and "script" not in page.tags and HOSTILE in page.text
    assert all(address.startswith("data:image/") for address in page.addresses)
    assert f"entropy {read_lines(run / 'metrics.jsonl')[-1]['entropy']:.3g}" in page.text and "Step 2 of 2" in page.text
    groups = {part.partition(" case ")[2][:2]: part for part in page.text.replace("Groups of", "").split("\nThe ")[1:]}
    for line in last:
        group, row = groups[line["id"]], line["id"][1]
        assert f"advantage {line['advantage']:+.2f}" in group and f"How many {row}?" in group
        assert f"response {line['target'][0]}It is {row}." in group, "the responses must be in the order shown"


def test_the_schedule_sets_each_steps_rate(mixed, models, cases_file, tmp_path):
    assert [line["lr"] for line in read_lines(mixed[0] / "metrics.jsonl")[1:]] == [5e-4, 1e-3]
    config = small_config(models("shallow"), cases_file, tmp_path / "half", lr=5e-4, max_steps=1)
    train.train(config)
    settings = {"lr": 1e-3, "max_steps": 2, "lr_schedule": lambda step, steps: torch.tensor(0.5 * (step == 1))}
    train.train(replace(config, out_dir=str(tmp_path / "scheduled"), **settings))
    assert plain.relative_error(*(stored_tensors(tmp_path / run / "final") for run in ("half", "scheduled"))) == 0


def test_a_configs_own_advantages_are_used_and_may_work_in_place(models, cases_file, tmp_path):
    train.train(small_config(models("shallow"), cases_file, tmp_path, max_steps=1, advantages=lambda r: r.sub_(0.25)))
    assert all(line["advantage"] == line["reward"] - 0.25 for line in read_lines(tmp_path / "rollouts.jsonl"))


def test_a_configs_own_loss_is_given_groups_of_no_advantage_too(models, cases_file, tmp_path):
    settings = {"kl_coef": 0, "reward": lambda *_: 1, "max_steps": 1, "policy_loss": lambda new, *_: 2 + new}
    train.train(small_config(models("shallow"), cases_file, tmp_path, **settings | {"prompts_per_update": 4}))
    [line] = read_lines(tmp_path / "metrics.jsonl")
    assert line["grad_norm"] > 0 and line["loss"] < -2  # 2, and a log-prob of about -log(vocabulary)


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("reward", lambda c, t: math.nan, r"on .*cases\.jsonl, line \d.*returned nan"),
        ("reward", lambda c, tokens: 1, "multiple values for argument 'tokens'"),
        ("reward", lambda c, t: None, "returned None"),
        ("reward", lambda c, t: {"fine": 1, "broken": math.inf}, "returned inf"),
        ("reward", lambda c, t: 1 / 0, r"Traceback.*test_functions\.py., line.*ZeroDivisionError"),
        ("reward", lambda c, t: sys.exit(0), "SystemExit: 0"),
        ("reward", lambda c, t: 1e308, r"returned 1e\+308, and must"),
        ("policy_loss", lambda new, old, advantage: -advantage * new.detach(), "no gradient"),
        ("advantages", lambda rewards: rewards[1:], r"of shape \[3\]"),
        ("advantages", lambda rewards: rewards.tolist(), "must return a tensor"),
        ("advantages", lambda rewards: rewards * 0 / 0, "returned nan"),
        ("policy_loss", lambda new, old, advantage: new.mean(), "a tensor of shape"),
        ("policy_loss", lambda new, old, advantage: new.log(), "returned nan"),
        ("policy_loss", lambda new, old, advantage: (new - old).sqrt(), "gradient that is not finite"),
        ("policy_loss", lambda new: new, "takes 1 positional argument"),
        ("lr_schedule", lambda step, steps: 1 - step, "step 2.*negative"),
    ],
)
def test_a_broken_function_is_named_with_the_cause(key, function, message, models, cases_file, tmp_path):
    with pytest.raises(UserError, match=f"(?s)the {key} function.*{message}"):
        train.train(small_config(models("shallow"), cases_file, tmp_path, **{key: function}))


def failing_in_step_2_on_rank_1(key):
    """Source for a config. The function does what the usual one does, until then."""
    return f"""
import os, pathlib
from pj import grpo
from support import checksum
def {key}(*arguments):
    if os.environ["RANK"] == "1" and pathlib.Path(out_dir, "rollouts.jsonl").stat().st_size:
        raise KeyError("oops")
    return {"checksum" if key == "reward" else f"grpo.{key}"}(*arguments)
"""


@pytest.fixture(scope="module")
def unbroken(models, cases_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    config = small_config(models("shallow"), cases_file, folder / "run")
    forked.run("train.py", write_config(folder / "config.py", config), ranks=2)
    return folder / "run", config


@pytest.mark.parametrize("key", ["reward", "advantages", "policy_loss"])
def test_one_ranks_failure_stops_all_and_the_mended_function_resumes(key, unbroken, tmp_path):
    """A loss fails amid the updates, so the run goes on from the last checkpoint. The others save the run first."""
    expected, config = unbroken
    config = replace(config, out_dir=str(tmp_path / "run"), save_every=1 if key == "policy_loss" else 30)
    path = write_config(tmp_path / "config.py", config)
    path.write_text(path.read_text() + failing_in_step_2_on_rank_1(key))
    output = forked.run("train.py", path, ranks=2, status=2)
    assert output.count(f"error: the {key} function") == 1 and output.count("KeyError: 'oops'") == 1
    path.write_text(path.read_text().replace('raise KeyError("oops")', "pass"))
    output = forked.run("train.py", path, ranks=2)
    assert "resuming after step 1" in output and f"{path} has changed" in output
    assert_same_run(expected, tmp_path / "run")


def test_an_edit_to_the_config_is_named_on_a_resume(models, cases_file, tmp_path, capsys):
    path = write_config(tmp_path / "idea.py", small_config(models("shallow"), cases_file, tmp_path / "run", epochs=3))
    path.write_text(source := path.read_text() + "\ndef reward(c, t): return len(c)")

    def warned_of(steps):
        train.train(from_command_line([str(path), f"--max_steps={steps}"])[0])
        return re.findall(r"warning: .*/(.*) has changed since step", capsys.readouterr().err)

    assert warned_of(1) == warned_of(2) == []
    path.write_text(edited := source.replace("len(c)", "len(t)"))
    assert warned_of(3) == ["idea.py"] and warned_of(4) == []
    assert {copy.read_text() for copy in (tmp_path / "run/sources").glob("idea-*.py")} == {source, edited}
