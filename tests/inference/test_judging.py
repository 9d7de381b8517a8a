"""sample.py and evaluate.py, on a judge whose verdicts are known because SFT taught them."""

import json
import shutil
from types import SimpleNamespace

import forked
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from support import evaluated, held_out, read_lines, run_script, small_config, write_lines

import evaluate
import sample
import train
from pj import Judge, UserError
from pj.engines.base import Sampling
from pj.inference.calls import Call, Caller
from pj.models.prompt import PromptEncoder
from pj.runtime import ranks

RED_WINS = "red</think><answer>9</answer><answer>2</answer>"
BLACK_LOSES = "black</think><answer>2</answer><answer>9</answer>"


@pytest.fixture(scope="module")
def taught(models, tmp_path_factory):
    """A run whose SFT stage teaches: on a red image the first response wins, on a black one the second."""
    folder = tmp_path_factory.mktemp("taught")
    rows = []
    for colour, ranking, completion in [("red", "AB", RED_WINS), ("black", "BA", BLACK_LOSES)]:
        Image.new("RGB", (64, 64), colour).save(folder / f"{colour}.png")
        case = {"id": colour, "image": f"{colour}.png", "question": "Q", "responses": ["a", "a"], "ranking": ranking}
        rows.append(case | {"completion": completion})
    data = str(write_lines(folder / "cases.jsonl", rows))
    (folder / "prompts.txt").write_text("Mine.")
    model = folder / "model"
    model.mkdir()
    for file in models("shallow").iterdir():  # without its many stop tokens
        if file.name != "generation_config.json":
            (model / file.name).symlink_to(file)
    options = {"sft_steps": 60, "sft_batch_size": 2, "sft_lr": 3e-3, "prompts": str(folder / "prompts.txt")}
    options |= {
        "prompts_per_step": 2,
        "max_response_tokens": 24,
        "val_data": held_out(data),
        "lr": 1e-6,
        "reward": "pair",
    }
    ties = write_lines(folder / "ties.jsonl", [row | {"ranking": "tie"} for row in rows])  # as the responses are alike
    train.train(small_config(model, ties, folder / "run", **options))
    return folder


@pytest.fixture
def rows(taught):
    """For a test's own files, which stay out of the shared folder."""
    return [row | {"image": str(taught / row["image"])} for row in read_lines(taught / "cases.jsonl")]


def test_grpo_starts_from_the_sft_model(taught):
    before, first = read_lines(taught / "run/metrics.jsonl")
    assert before["val/parsed"] == 1 and first["parsed"] > 0.5 and first["kl"] == 0


def test_one_case_from_the_command_line(taught, capsys):
    flags = ["--image", taught / "black.png", "--question", "Q", "--response", "a", "--response", "a"]
    run_script(sample, "--ckpt", taught / "run", "--no-shuffle", *flags)
    assert capsys.readouterr().out == f"{BLACK_LOSES}\n\nwinner: B\nscores: [2, 9]\nranking: BA\n"


def test_a_file_of_cases_with_the_remembered_system_message(taught, rows, tmp_path, capsys):
    data = write_lines(tmp_path / "more.jsonl", [rows[0], rows[0] | {"image": "gone.png"}, rows[1]])
    run_script(
        sample, "--ckpt", taught / "run/final", "--data", data, "--no-shuffle", "--out", tmp_path / "verdicts.jsonl"
    )
    assert [
        [line[key] for key in ("id", "scores", "ranking", "winner", "text")]
        for line in read_lines(tmp_path / "verdicts.jsonl")
    ] == [
        ["red", [9, 2], "AB", "A", RED_WINS],
        ["black", [2, 9], "BA", "B", BLACK_LOSES],
    ]
    assert "more.jsonl, line 2" in capsys.readouterr().err
    assert PromptEncoder(taught / "run/final", {}).system_messages["pair"] == "Mine."


def test_verdicts_are_written_through_a_link(taught, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "verdicts.jsonl")
    run_script(sample, "--ckpt", taught / "run", "--data", taught / "cases.jsonl", "--out", tmp_path / "link")
    assert len(read_lines(tmp_path / "verdicts.jsonl")) == 2


def test_a_judge_of_pairs_is_shown_two_responses_of_a_triplet(taught, rows, tmp_path):
    row = rows[0] | {"responses": ["b", "a", "a"], "ranking": "CBA"}
    run_script(
        evaluate, "--ckpt", taught / "run", "--data", write_lines(tmp_path / "three.jsonl", [row]), "--out", tmp_path
    )
    shown = {row["probe"]: sorted(row["responses"]) for row in read_lines(tmp_path / "judgments.jsonl")}
    assert shown["seen"] == shown["blind_reversed"] == ["a", "a"] and shown["easy"] == ["a", "b"]


def test_an_unparsed_verdict_has_no_scores(taught, capsys):
    run_script(sample, "--ckpt", taught / "run", "--data", taught / "cases.jsonl", "--max_response_tokens", 3)
    verdicts = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(verdict["scores"], verdict["ranking"]) for verdict in verdicts] == [(None, None)] * 2


def test_evaluate_takes_the_runs_validation_data_and_blanks_its_images(taught, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_script(evaluate, "--ckpt", taught / "run")
    judgments = read_lines(tmp_path / "results/run/judgments.jsonl")
    texts = {(row["id"], row["blind"]): row["text"] for row in judgments}
    assert texts == {("red", False): RED_WINS} | dict.fromkeys(
        [("red", True), ("black", False), ("black", True)], BLACK_LOSES
    )
    metrics = json.loads((tmp_path / "results/run/results.json").read_text())["metrics"]
    for name, blind in [("perception/accuracy", False), ("perception/blind_accuracy", True)]:
        right = [(row["text"] == RED_WINS) == (row["target"] == "AB") for row in judgments if row["blind"] == blind]
        assert metrics[name] == sum(right) / 4


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (sample, "--ckpt absent --question Q --response a", "absent: no such file or folder"),
        (sample, "--ckpt run --question Q --response a --image gone.png", "gone.png does not exist"),
        (sample, "--ckpt run --question Q", "at least one --response"),
        (sample, "--ckpt run --data cases.jsonl --out cases.jsonl", "would overwrite"),
        (sample, "--ckpt run --data cases.jsonl --out cases.jsonl/verdicts", "can't be written"),
        (sample, "--ckpt run --data cases.jsonl --max_prompt_tokens 5", "none of its 2 rows"),
        (sample, "--ckpt run --data cases.jsonl --out run", "not an ordinary file"),
        (evaluate, "--ckpt model --bench perception", "give --data"),
        (evaluate, "--ckpt run --limit 0", "greater than or equal to 1"),
    ],
)
def test_mistakes_exit_with_2(script, flags, message, taught, monkeypatch, capsys):
    monkeypatch.chdir(taught)
    with pytest.raises(SystemExit, match="2"):
        run_script(script, *flags.split())
    assert message in capsys.readouterr().err


def test_two_ranks_share_an_evaluation_and_one_finishes_it(taught, cases_file, tmp_path):
    flags = ["--ckpt", taught / "run", "--data", cases_file, "--bench", "perception", "audit", "--seeds", 0, 1]
    forked.run("evaluate.py", *flags, "--limit", 2, "--out", tmp_path / "out", ranks=2)
    assert len(list(tmp_path.glob("out/replies/*"))) == 2
    assert evaluated(tmp_path, *flags, "--limit", 3) == evaluated(tmp_path / "alone", *flags, "--limit", 3)
    assert read_lines(tmp_path / "out/judgments.jsonl") == read_lines(tmp_path / "alone/out/judgments.jsonl")


def test_saved_replies_follow_the_weights_and_not_the_folders_name(taught, tmp_path):
    def saved_by(folder):
        Judge(folder, replies=tmp_path / "replies").compare("Q", "a", "a", taught / "red.png")
        return len(list(tmp_path.glob("replies/*")))

    copy = shutil.copytree(taught / "run/final", tmp_path / "copy")
    assert saved_by(taught / "run") == saved_by(copy) == 1
    tensors = load_file(weights := next(copy.glob("*.safetensors")))
    tensors[max(tensors)].view(-1)[-1] += 1e-3
    save_file(tensors, weights)
    assert saved_by(copy) == 2


@pytest.mark.parametrize(("rows", "rows_per_engine"), [(6, 2), (1, 1)])
def test_engines_share_the_calls_evenly_and_a_rows_calls_stay_together(rows, rows_per_engine, monkeypatch):
    calls = {str(number): Call([], where=f"line {number % rows}") for number in range(24)}
    shares = []
    model = SimpleNamespace(ranks_per_engine=2, complete=lambda share, sampling: shares.append(share) or ())
    monkeypatch.setattr(ranks, "world_size", lambda: 6)
    for rank in range(6):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        list(Caller(model, None, must_check=False)._make_share(calls, Sampling(1), ""))
    assert shares[::2] == shares[1::2] and sorted(key for share in shares[::2] for key in share) == sorted(calls)
    assert {(len(share), len({call.where for call in share.values()})) for share in shares} == {(8, rows_per_engine)}


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"engine": "sglang"}, {"max_pixel": 100}, {"retries": 0.5}])
def test_a_mistaken_option_is_named(options):
    with pytest.raises(UserError, match=f"{next(iter(options))} = "):
        Judge("name", endpoint="http://127.0.0.1:1/v1", **options)


def test_a_whole_number_may_be_given_as_a_float():
    assert Judge("name", endpoint="http://127.0.0.1:1/v1", max_response_tokens=1e3).max_tokens == 1000
