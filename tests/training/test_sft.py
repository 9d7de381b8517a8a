"""The SFT stage: its loss, the examples that it makes of rows without a completion, and how it resumes."""

import json
import tarfile
from collections import Counter
from dataclasses import replace

import forked
import plain
import pytest
import torch
from support import ROOT, assert_same_run, read_lines, small_config, stored_tensors, write_config, write_lines

import train
from pj.case import Case, chat_messages
from pj.config import Config
from pj.data.rows import RowReader, read_cases
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.reward import pair_reward, parse_scores, ranking_reward
from pj.runtime.errors import UnusableRow, UserError
from pj.training import sft
from pj.training.balance import micro_batches
from pj.training.sft import run_sft
from pj.training.targets import require_target, with_target

LABELS = Config(sft_steps=1, sft_labels=True)
RESPONSES = {  # from best to worst
    "I see a pear. Answer: pear": "I see a pear. Pear. <answer>9</answer>",
    "Round.\nSo a b c d e f g h i j k l.\nThe answer is fig.": "a b c d e f g h i j k l. Fig. <answer>5</answer>",
    r"No </think>. \boxed{plum<answer>}": "No . Plum. <answer>1</answer>",
}


def test_the_sft_loss_is_the_plain_cross_entropy(models, cases_file, tmp_path, capsys):
    text, folder = "Hm.</think><answer>3</answer>", models("qwen2.5")
    rows = [
        row | {"images": [str(cases_file.parent / name) for name in row["images"]]} for row in read_lines(cases_file)
    ]
    data = write_lines(
        tmp_path / "taught.jsonl", [row | {"completion": text * (1 + i % 2)} for i, row in enumerate(rows)]
    )
    config = small_config(folder, data, tmp_path, sft_steps=1, sft_batch_size=8, temperature=0.5)
    run_sft(StoredWeights(folder), tmp_path / "sft", PromptEncoder(folder, {}), config)
    model, processor = plain.load(folder)
    logprobs = [
        plain.logprobs(model, plain.encode(processor, case), processor.tokenizer.encode(case.completion + "<|im_end|>"))
        for case in read_cases(str(data), "train")[0]
    ]
    assert f"loss {-torch.cat(logprobs).mean():.4f}" in capsys.readouterr().out


def test_an_example_of_the_format_parses_and_gives_no_ranking_away():
    case, outcomes = Case(question="Q", responses=("best", "worst"), places=(0, 1), answer="best"), Counter()
    for number in range(400):
        example = with_target(case, Config(sft_labels=False), number)
        first, second = parse_scores(example.completion, 2)
        outcomes[example.responses[0], (first > second) - (first < second)] += 1
    assert len(outcomes) == 4 and min(outcomes.values()) > 70


def test_with_labels_each_response_gets_its_true_score_in_every_order():
    case, orders = Case(question="Q", responses=tuple(RESPONSES), places=(0, 1, 2), answer="pear"), Counter()
    for number in range(300):
        example = with_target(case, LABELS, number)
        thinking, _, verdict = example.completion.partition("</think>\n")
        assert thinking == "Pear."
        assert verdict == ("\n".join(RESPONSES[response] for response in example.responses) or "Pear.")
        orders[example.responses] += 1
    assert orders.pop(()) == 60 and len(orders) == 6 and min(orders.values()) > 25


@pytest.mark.parametrize("size", [2, 4, 10])
def test_with_labels_a_finished_prompt_is_reordered_too(size):
    answers = "".join(f"\n\n[Assistant {i + 1}'s Answer]\nrank {i}" for i in range(size))
    case, firsts = RowReader().case({"problem": f"Judge.{answers}", "answer": "ABCDEFGHIJ"[:size]}), set()
    for number in range(10):
        example = with_target(case, LABELS, number)
        shown = [
            int(line[-1])
            for line in chat_messages(example, {})[0]["content"][0]["text"].splitlines()
            if line.startswith("rank")
        ]
        assert ranking_reward(example.completion, "".join(chr(65 + shown.index(i)) for i in range(size))) == 1
        firsts.add(shown[0])
    assert len(firsts) > 1


def test_with_labels_ties_and_pairs_follow_the_pair_reward():
    config = replace(LABELS, reward="pair")
    assert pair_reward(with_target(Case(responses=("a", "b"), places=(0, 0)), config, 0).completion, "C") == 1
    for number in range(8):
        example = with_target(Case(responses=("3", "1", "2"), places=(0, 2, 1)), config, number)
        assert pair_reward(example.completion, "A" if example.responses[0] > example.responses[1] else "B") == 1


def test_with_labels_a_completion_is_kept_and_a_row_with_neither_is_unusable():
    case = Case(responses=("a", "b"), completion="Mine.")
    assert with_target(case, LABELS, 4) == case
    with pytest.raises(UnusableRow, match="sft_labels needs a `ranking`"):
        require_target(replace(case, completion=None), LABELS)


def test_sft_can_teach_the_models_own_answer_and_still_no_ranking(models, cases_file, tmp_path, monkeypatch):
    folder, taught, image = models("shallow"), [], str(cases_file.parent / "0-0.png")
    row = {"image": image, "question": "What?", "responses": ["So. Answer: good", r"\boxed{bad<answer>}"]}
    data = write_lines(tmp_path / "rows.jsonl", [row | {"ranking": "AB", "answer": "good"}])
    config = small_config(
        folder, data, tmp_path, sft_steps=1, sft_batch_size=250, sft_own_answers=True, sft_labels=False
    )
    monkeypatch.setattr(sft, "micro_batches", lambda groups, _: taught.extend(groups) or micro_batches(groups[:1], 999))
    run_sft(StoredWeights(folder), tmp_path / "sft", encoder := PromptEncoder(folder, {}), config)

    model, processor = plain.load(folder)
    content = [{"type": "image", "image": image}, {"type": "text", "text": "[Question]\nWhat?" + sft.BRIEFLY}]
    content[1]["text"] = "\n\n" + content[1]["text"]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    output = model.generate(**inputs, do_sample=False, max_new_tokens=sft.OWN_ANSWER_TOKENS, repetition_penalty=1.0)
    own = " ".join(encoder.decode(output[0, inputs["input_ids"].shape[1] :].tolist()).split())

    outcomes = Counter()
    for group in taught:
        text, prompt = encoder.decode(group.samples[0].tokens), encoder.tokenizer.decode(group.prompt.tokens)
        thinking, _, verdict = text.partition("</think>\n")
        assert own and thinking == own
        if "Assistant 1" not in prompt:
            outcomes["direct"] += verdict == own
            continue
        scores = dict(zip([line.split()[0] for line in verdict.split("\n")], parse_scores(text, 2), strict=True))
        assert (prompt.index("good") < prompt.index("bad")) == verdict.startswith("Good. <answer>")
        assert set(scores.values()) < {1, 5, 9}
        outcomes[scores["Good."] > scores["Bad."]] += 1
    assert outcomes["direct"] == 50 and min(outcomes[True], outcomes[False]) > 80


def test_for_the_pair_reward_it_teaches_two_scores(models, cases_file, tmp_path, monkeypatch):
    targets, encoder = [], PromptEncoder(models("shallow"), {})
    monkeypatch.setattr(encoder, "completion", lambda text: targets.append(text) or [1, 2])
    config = Config(sft_data=str(cases_file), sft_steps=1, sft_batch_size=4, reward="pair")
    run_sft(StoredWeights(models("shallow")), tmp_path / "out", encoder, config)
    assert [text.count("<answer>") for text in targets] == [2] * 4


STOP_IN_STEP_3 = """
import os, signal
from pj.training import sft
_steps, _update = [], sft.clip_and_step
def _stopping(*arguments):
    _steps.append(1)
    if len(_steps) == 3 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.{})
    return _update(*arguments)
sft.clip_and_step = _stopping
"""


@pytest.fixture(scope="module")
def unbroken(models, cases_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    settings = {"sft_steps": 5, "sft_batch_size": 3, "sft_lr": 1e-3, "sft_labels": True, "sft_own_answers": True}
    config = small_config(models("shallow"), cases_file, folder / "run", save_every=2, max_steps=1, **settings)
    forked.run("train.py", write_config(folder / "config.py", config), ranks=2)
    return folder / "run", config


def sft_log(run):
    return [line | {"seconds": None} for line in read_lines(run / "sft_metrics.jsonl")]


@pytest.mark.parametrize(("signal", "saved"), [("SIGKILL", 2), ("SIGTERM", 3)])
def test_a_stopped_stage_resumes_to_the_same_run(signal, saved, unbroken, tmp_path):
    expected, config = unbroken
    run = tmp_path / "run"
    path = write_config(tmp_path / "config.py", replace(config, out_dir=str(run)))
    (stopping := tmp_path / "stopping.py").write_text(path.read_text() + STOP_IN_STEP_3.format(signal))
    with forked.Ranks("train.py", stopping, ranks=2) as ranks:
        assert 0 not in ranks.wait()
    assert [path.name for path in (run / "checkpoints/sft").iterdir()] == [f"step-{saved:08}"]
    assert "Loss of the SFT stage" in (run / "report.html").read_text()

    assert f"resuming SFT after step {saved}" in forked.run("train.py", path, ranks=2)
    assert sft_log(run) == sft_log(expected) and [line["step"] for line in sft_log(run)] == [1, 2, 3, 4, 5]
    assert_same_run(run, expected)
    assert not (run / "checkpoints/sft").exists()


def test_a_finished_stage_that_recorded_no_inputs_does_not_need_its_data(models, cases_file, tmp_path):
    sft_data = write_lines(tmp_path / "sft.jsonl", [{"question": "Q", "completion": "A"}])
    config = small_config(models("shallow"), cases_file, tmp_path / "run", sft_steps=1, sft_data=str(sft_data))
    train.train(replace(config, max_steps=0))
    judge_file = tmp_path / "run/warmup/judge.json"
    judge_file.write_text(json.dumps(json.loads(judge_file.read_text()) | {"sft_inputs": None}))
    sft_data.unlink()
    train.train(replace(config, max_steps=1))
    assert json.loads((tmp_path / "run/final/judge.json").read_text())["step"] == 1


def test_a_stored_stage_resumes_and_says_that_its_rows_are_not_checked(tmp_path, monkeypatch, capsys):
    """The archive is step 2 of 4, on format 1's model."""
    for archive in ("format-1", "sft-checkpoint-3"):
        with tarfile.open(ROOT / f"tests/stored/{archive}.tar.xz") as stored:
            stored.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    settings = {"sft_steps": 4, "sft_batch_size": 2, "sft_lr": 1e-2, "sft_labels": True, "lora_rank": 1}
    config = small_config("model", "cases.jsonl", "sft-checkpoint-3", max_steps=0, **settings)

    with pytest.raises(UserError, match="sft_lr was"):
        train.train(replace(config, sft_lr=1.0))

    train.train(config)
    assert "the rows can't be checked" in capsys.readouterr().err
    train.train(replace(config, out_dir="new"))
    ours, new = (tmp_path / name for name in (config.out_dir, "new"))
    assert json.loads((ours / "final/judge.json").read_text())["step"] == 0
    assert [line["loss"] for line in sft_log(ours)] == pytest.approx([line["loss"] for line in sft_log(new)], rel=1e-4)
    assert plain.relative_error(*(stored_tensors(run / "final") for run in (ours, new))) < 1e-4
