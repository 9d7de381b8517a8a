"""A case in several orders: what is shown, how runs keep the orders together, and the signs of position bias."""

import json
from collections import defaultdict
from dataclasses import replace
from itertools import permutations

import forked
import plain
import pytest
import torch
from support import checksum, held_out, read_lines, small_config, stored_tensors, write_config, write_ppjd

import train
from pj.case import Case, chat_messages
from pj.config import Config
from pj.config_files import from_command_line
from pj.data.finished_prompts import pinned_by_closing_line
from pj.data.rows import RowReader
from pj.data.verdict_format import ANSWER_TAGS
from pj.models.families import Qwen
from pj.models.prompt import PromptEncoder
from pj.rollout import compute_advantages
from pj.runtime.errors import UnusableRow, UserError
from pj.samples import Group, Prompt, Sample
from pj.training.metrics import describe_validation
from pj.training.monitor import Monitor

THREE = {"orders": 3, "prompts_per_step": 6, "prompts_per_update": 3}
TRIPLET = Case(question="Q", responses=("best", "second", "worst"), places=(0, 1, 2))


def finished_prompt(*responses, truth="AB", **fields):
    answers = "".join(f"\n\n[Assistant {i}'s Answer]\n{response}" for i, response in enumerate(responses, 1))
    prompt = [{"role": "system", "content": "Rank."}, {"role": "user", "content": f"[Question]\nQ{answers}\n"}]
    return RowReader().case({"prompt": prompt, "reward_model": {"ground_truth": truth}, **fields})


def group_of(case, *verdicts, number=0):
    return Group(
        Prompt([], torch.empty(0)), [Sample([1], [], scores=scores or None) for scores in verdicts], case, number=number
    )


def test_rotations_come_first_and_the_ranking_follows():
    shown = TRIPLET.in_orders(7)
    assert [case.responses[0] for case in shown[:3]] == ["best", "second", "worst"]
    assert {case.responses for case in shown[:6]} == set(permutations(TRIPLET.responses)) and shown[6] == shown[0]
    for case in shown:
        assert tuple(case.responses["ABC".index(letter)] for letter in case.ranking) == TRIPLET.responses


def test_in_a_finished_prompt_only_the_responses_move():
    case = finished_prompt("one\n\nmore", "two", "three", truth="B > A > C")
    assert case.in_orders(2) == [case, finished_prompt("two", "three", "one\n\nmore", truth="A > C > B")]


@pytest.mark.parametrize(
    "text", ["Q\n[Assistant 1's Answer] a \r\n\n[Assistant 2's Answer]\n\nb\\1\n ", "Is a or b better?"]
)
def test_a_finished_prompt_joins_back_byte_for_byte(text):
    case = RowReader().case({"problem": text, "answer": "AB"})
    assert chat_messages(case, {}) == [{"role": "user", "content": [{"type": "text", "text": text}]}]


def test_a_finished_prompt_whose_responses_cannot_be_told_apart_stays_as_it_is():
    def with_endings(first, last):
        return pinned_by_closing_line([finished_prompt(f"a{i}{first}", f"b{i}{last}") for i in range(5)])[0]

    closed = with_endings("", "\n\nNow judge.")
    without_headings = RowReader().case({"problem": "Is a or b better?", "answer": "AB"})
    for case in (closed, without_headings, finished_prompt("<image>", "b", images=[b"?"])):
        assert case.shuffled(1) == case and case.size == 2
        with pytest.raises(UnusableRow, match="can't be moved"):
            case.in_orders(2)
    assert chat_messages(closed, {}) == chat_messages(finished_prompt("a0", "b0\n\nNow judge."), {})
    assert with_endings("\nDone.", "\nDone.").can_move


def test_orders_must_fill_an_update():
    with pytest.raises(UserError, match="prompts_per_update = 16 is not a multiple of orders = 3"):
        Config(orders=3)


def assert_rotated_within_updates(run):
    """Each case's best response has stood once in each position."""
    updates = defaultdict(list)
    for line in read_lines(run / "rollouts.jsonl"):
        updates[line["step"], line["update"]].append(line)
    for lines in updates.values():
        assert len({line["id"] for line in lines}) == 1 and [line["target"][0] for line in lines].count("A") == 3
        assert len(lines) == 9 and {line["target"][0] for line in lines} == set("ABC")


def flat_for_some(completion, target, case):
    return checksum(completion, target) if case.id in ("q0", "q3", "q4", "q6") and target[0] == "A" else 1.0


@pytest.mark.parametrize(
    "changes",
    [{}, {"carry_over": 6, "max_response_tokens": 30, "skip_equal_groups": True, "reward": flat_for_some}],
    ids=["plain", "with the pool"],
)
def test_two_ranks_and_a_resume_give_the_same_run_as_one_rank(changes, models, cases_file, tmp_path):
    settings = THREE | {"max_steps": 3, "val_data": held_out(cases_file), "eval_every": 3} | changes
    one, resumed, two = (tmp_path / name for name in ("one", "resumed", "two"))
    train.train(config := small_config(models("shallow"), cases_file, one, **settings))
    assert_rotated_within_updates(one)
    if changes:
        assert {line["id"] for line in read_lines(one / "rollouts.jsonl")} <= {"q0", "q3", "q4", "q6"}

    train.train(replace(config, out_dir=str(resumed), max_steps=2, val_data=None))
    train.train(replace(config, out_dir=str(resumed), val_data=None))
    assert read_lines(resumed / "rollouts.jsonl") == read_lines(one / "rollouts.jsonl")
    assert plain.relative_error(stored_tensors(resumed / "final"), stored_tensors(one / "final")) == 0

    forked.run("train.py", write_config(tmp_path / "config.py", replace(config, out_dir=str(two))), ranks=2)
    for log in ("rollouts.jsonl", "val_verdicts.jsonl"):
        assert read_lines(two / log) == read_lines(one / log)
    assert plain.relative_error(stored_tensors(two / "final"), stored_tensors(one / "final")) < 1e-3
    verdicts = read_lines(one / "val_verdicts.jsonl")
    assert [line["step"] for line in verdicts] == [0] * 24 + [3] * 24
    assert all("".join("ABC"[line["order"].index(i)] for i in range(3)) == line["target"] for line in verdicts)


@pytest.mark.usefixtures("unchecked_sync")
def test_the_papers_layout_is_trained_in_orders_and_its_image_encoded_once(models, tmp_path, monkeypatch):
    encoded, prompts, encode_images, prompt = [], {}, Qwen.encode_images, PromptEncoder.prompt

    def counted(self, model, pixels):
        encoded.append(len(pixels["image_grid_thw"]))
        return encode_images(self, model, pixels)

    def noted(self, case):
        prompts[case.id, case.ranking] = "".join(part.get("text", "") for part in chat_messages(case, {})[1]["content"])
        return prompt(self, case)

    monkeypatch.setattr(Qwen, "encode_images", counted)
    monkeypatch.setattr(PromptEncoder, "prompt", noted)
    data = write_ppjd(tmp_path / "data", rows=2)
    train.train(small_config(models("shallow"), data, tmp_path / "run", kl_coef=0.0, **THREE))
    assert_rotated_within_updates(tmp_path / "run")
    assert encoded == [2, 1, 1, 1]  # the engine's pass, the old policy's, and two updates
    assert 0 < read_lines(tmp_path / "run/metrics.jsonl")[0]["engine_gap"] < 1e-5
    best = defaultdict(set)
    for (row, ranking), text in prompts.items():
        best[row].add([line for line in text.splitlines() if line.startswith("It is")]["ABC".index(ranking[0])])
    assert len(prompts) == 6 and [len(texts) for texts in best.values()] == [1, 1]


def advantages_by(example, table):
    groups = [Group(None, [Sample([], [], reward=reward) for reward in rewards]) for rewards in table]
    compute_advantages(groups, from_command_line([example])[0].with_checks().advantages, orders=len(table))
    return [sample.advantage for group in groups for sample in group.samples]


def test_eis_grpo_adds_the_z_scores_within_the_order_and_over_all_orders():
    within, overall = 0.5 / 0.5**0.5, 0.5  # the standard deviations are 0.707 for [0, 1], and 0.5 for all four
    expected = [0.25 / overall, 0.25 / overall, -within - 0.75 / overall, within + 0.25 / overall]
    assert advantages_by("eis_grpo", [[1.0, 1.0], [0.0, 1.0]]) == pytest.approx(expected, abs=1e-4)


def test_order_consistency_is_the_share_of_cases_that_are_ranked_alike():
    verdicts = [
        [(9, 5, 1), (4, 2, 7), (1, 3, 2)],  # right in every order
        [(1, 5, 9), (5, 9, 1), (9, 1, 5)],  # wrong, but alike
        [(9, 5, 1), (9, 5, 1), (9, 5, 1)],  # by position
        [(9, 5, 1), (5, 1, 9), ()],
    ]
    pairs = [pair for own in verdicts for pair in zip(TRIPLET.in_orders(3), own, strict=True)]
    groups = [group_of(case, scores, number=number) for number, (case, scores) in enumerate(pairs)]
    _, metrics = describe_validation(0, groups, Config(**THREE), ANSWER_TAGS)
    assert metrics["val/order_consistency"] == 0.5 and metrics["val/commonest_ranking"] == pytest.approx(5 / 11)


@pytest.mark.parametrize(
    ("truths", "follows_position", "warnings"),
    [(range(6), True, 1), (range(6), False, 0), ([0] * 6, True, 0)],
    ids=["collapsed", "right", "right by one ranking"],
)
def test_a_collapse_to_one_ranking_is_warned_of_once(truths, follows_position, warnings, tmp_path, capsys):
    monitor, cases = Monitor(Config(), tmp_path, "id"), [TRIPLET.in_orders(6)[i] for i in truths]
    true_scores = [[9 - 4 * rank for rank in case.places] for case in cases]
    for _ in range(20):
        pairs = zip(cases, true_scores, strict=True)
        monitor.watch_for_collapse([group_of(case, (9, 5, 1) if follows_position else own) for case, own in pairs])
    assert capsys.readouterr().err.count("collapsed to one ranking of positions") == warnings


def test_best_metric_chooses_the_best_export(models, cases_file, tmp_path):
    config = small_config(models("shallow"), cases_file, tmp_path / "run", epochs=2, best_metric="entropy")
    train.train(config)
    best = max(read_lines(tmp_path / "run/metrics.jsonl"), key=lambda line: line["entropy"])["step"]
    assert json.loads((tmp_path / "run/best/judge.json").read_text())["step"] == best
    train.train(replace(config, out_dir=str(tmp_path / "short"), max_steps=best))
    assert plain.relative_error(stored_tensors(tmp_path / "run/best"), stored_tensors(tmp_path / "short/final")) == 0
    with pytest.raises(UserError, match=r"'val/acuracy' is not among this run's metrics.*val/accuracy"):
        train.train(
            replace(config, out_dir=str(tmp_path / "typo"), best_metric="val/acuracy", val_data=held_out(cases_file))
        )
