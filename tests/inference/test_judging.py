"""The warm-up, and sample.py and evaluate.py on a judge that it taught."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import forked
import plain
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import evaluated, launch, read_lines, run_script, shared, small_config, write_lines

import evaluate
import sample
import train
from pj import Judge
from pj.balance import micro_batches
from pj.data.cases import Case
from pj.data.rows import read_cases
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.packing import Sample
from pj.reward import parse_scores
from pj.rollout import validate
from pj.training import sft
from pj.training.sft import run_sft, sft_example

RED_WINS = "red</think><answer>9</answer><answer>2</answer>"
BLACK_LOSES = "black</think><answer>2</answer><answer>9</answer>"


@pytest.fixture(scope="module")
def taught(models, tmp_path_factory):
    """A run whose warm-up teaches: on a red image the first response wins, on a black one the second."""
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
    for file in models("qwen3").iterdir():  # without its many stop tokens
        if file.name != "generation_config.json":
            (model / file.name).symlink_to(file)
    options = {"warmup_steps": 60, "warmup_batch_size": 2, "warmup_lr": 3e-3, "prompts": str(folder / "prompts.txt")}
    options |= {"prompts_per_step": 2, "max_response_tokens": 24, "val_data": data, "lr": 1e-6, "reward": "pair"}
    train.train(small_config(model, data, folder / "run", **options))
    return folder


def test_grpo_starts_from_the_warmed_model(taught):
    before, first = read_lines(taught / "run/metrics.jsonl")
    assert before["val/parsed"] == 1 and first["parsed"] > 0.5 and first["kl"] == 0


def test_the_warm_up_loss_is_the_plain_cross_entropy(models, cases_file, tmp_path, capsys):
    text, folder = "Hm.</think><answer>3</answer>", models("qwen2.5")
    rows = [
        row | {"images": [str(cases_file.parent / name) for name in row["images"]]} for row in read_lines(cases_file)
    ]
    data = write_lines(
        tmp_path / "taught.jsonl", [row | {"completion": text * (1 + i % 2)} for i, row in enumerate(rows)]
    )
    config = small_config(folder, data, tmp_path, warmup_steps=1, warmup_batch_size=8, temperature=0.5)
    run_sft(StoredWeights(folder), tmp_path / "warm", PromptEncoder(folder, {}), config)
    model, processor = plain.load(folder)
    logprobs = [
        plain.logprobs(model, plain.encode(processor, case), processor.tokenizer.encode(case.completion + "<|im_end|>"))
        for case in read_cases(str(data), "train")[0]
    ]
    assert f"loss {-torch.cat(logprobs).mean():.4f}" in capsys.readouterr().out


def test_a_format_lesson_parses_and_gives_no_ranking_away(models):
    encoder, case = PromptEncoder(models("qwen3"), {}), Case(question="Q", responses=("best", "worst"), ranking="AB")
    outcomes = Counter()
    for key in range(400):
        group = sft_example(case, encoder, key)
        first, second = parse_scores(encoder.decode(group.samples[0].tokens), 2)
        prompt = encoder.tokenizer.decode(group.prompt.tokens)
        outcomes[prompt.index("\nbest") < prompt.index("\nworst"), (first > second) - (first < second)] += 1
    assert len(outcomes) == 4 and min(outcomes.values()) > 70


def test_the_warm_up_can_teach_the_models_own_answer_and_still_no_ranking(models, cases_file, tmp_path, monkeypatch):
    folder, taught, image = models("qwen3"), [], str(cases_file.parent / "0-0.png")
    row = {"image": image, "question": "What?", "responses": ["So. Answer: good", r"\boxed{bad<answer>}"]}
    data = write_lines(tmp_path / "rows.jsonl", [row | {"ranking": "AB", "answer": "good"}])
    config = small_config(folder, data, tmp_path, warmup_steps=1, warmup_batch_size=250, warmup_own_answers=True)
    monkeypatch.setattr(sft, "micro_batches", lambda groups, _: taught.extend(groups) or micro_batches(groups[:1], 999))
    run_sft(StoredWeights(folder), tmp_path / "warm", encoder := PromptEncoder(folder, {}), config)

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


def test_one_case_from_the_command_line(taught):
    flags = ["--image", taught / "black.png", "--question", "Q", "--response", "a", "--response", "a"]
    assert (
        launch("sample.py", "--ckpt", taught / "run", *flags).stdout
        == f"{BLACK_LOSES}\n\nscores: [2, 9]\nranking: BA\n"
    )


def test_a_file_of_cases_with_the_remembered_system_message(taught, capsys):
    rows = read_lines(taught / "cases.jsonl")
    data = write_lines(taught / "more.jsonl", [rows[0], rows[0] | {"image": "gone.png"}, rows[1]])
    run_script(sample, "--ckpt", taught / "run/final", "--data", data, "--out", taught / "verdicts.jsonl")
    assert read_lines(taught / "verdicts.jsonl") == [
        {"id": "red", "scores": [9, 2], "ranking": "AB", "text": RED_WINS},
        {"id": "black", "scores": [2, 9], "ranking": "BA", "text": BLACK_LOSES},
    ]
    assert "more.jsonl, line 2" in capsys.readouterr().err
    assert PromptEncoder(taught / "run/final", {}).system_messages["pair"] == "Mine."


def test_verdicts_are_written_through_a_link(taught, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "verdicts.jsonl")
    run_script(sample, "--ckpt", taught / "run", "--data", taught / "cases.jsonl", "--out", tmp_path / "link")
    assert len(read_lines(tmp_path / "verdicts.jsonl")) == 2


def test_a_judge_of_pairs_is_shown_two_responses_of_a_triplet(taught, tmp_path):
    row = read_lines(taught / "cases.jsonl")[0] | {"responses": ["b", "a", "a"], "ranking": "CBA"}
    run_script(
        evaluate, "--ckpt", taught / "run", "--data", write_lines(taught / "three.jsonl", [row]), "--out", tmp_path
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
        (evaluate, "--ckpt run --limit 0", "1 or more"),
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


def test_validation_figures_for_a_scripted_engine(models):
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
    figures = validate(engine, policy, cases, "ranking", max_tokens=8)
    assert [figures[f"val/{name}"] for name in ("reward", "accuracy", "parsed")] == pytest.approx([0.4, 0.4, 0.8])


def test_mathvision_pairs_put_the_right_response_first(tmp_path):
    source = shared("mathvision/graded.jsonl")
    launch("data/mathvision.py", "--source", source, "--out", tmp_path)
    grades = {(row["id"], r["text"]): r["correct"] for row in read_lines(source) for r in row["responses"]}
    (train_cases, _), (validation, _) = (read_cases(str(tmp_path), split) for split in ("train", "validation"))
    assert len(train_cases) + len(validation) == 320
    assert not {case.images for case in train_cases} & {case.images for case in validation}
    for case in train_cases + validation:
        assert [grades[case.id.partition("-")[0], response] for response in case.responses] == [True, False]
        assert case.ranking == "AB" and case.images[0].exists()
