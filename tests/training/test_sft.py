"""The SFT stage: its loss, and the examples that it makes of rows without a completion."""

from collections import Counter

import plain
import torch
from support import read_lines, small_config, write_lines

from pj.balance import micro_batches
from pj.config import Config
from pj.data.cases import Case
from pj.data.rows import read_cases
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.reward import parse_scores
from pj.training import sft
from pj.training.sft import run_sft, sft_example


def test_the_sft_loss_is_the_plain_cross_entropy(models, cases_file, tmp_path, capsys):
    text, folder = "Hm.</think><answer>3</answer>", models("qwen2.5")
    rows = [
        row | {"images": [str(cases_file.parent / name) for name in row["images"]]} for row in read_lines(cases_file)
    ]
    data = write_lines(
        tmp_path / "taught.jsonl", [row | {"completion": text * (1 + i % 2)} for i, row in enumerate(rows)]
    )
    config = small_config(folder, data, tmp_path, warmup_steps=1, warmup_batch_size=8, temperature=0.5)
    run_sft(StoredWeights(folder), tmp_path / "sft", PromptEncoder(folder, {}), config)
    model, processor = plain.load(folder)
    logprobs = [
        plain.logprobs(model, plain.encode(processor, case), processor.tokenizer.encode(case.completion + "<|im_end|>"))
        for case in read_cases(str(data), "train")[0]
    ]
    assert f"loss {-torch.cat(logprobs).mean():.4f}" in capsys.readouterr().out


def test_an_example_of_the_format_parses_and_gives_no_ranking_away(models):
    encoder, case = PromptEncoder(models("qwen3"), {}), Case(question="Q", responses=("best", "worst"), ranking="AB")
    outcomes = Counter()
    for key in range(400):
        group = sft_example(case, encoder, key)
        first, second = parse_scores(encoder.decode(group.samples[0].tokens), 2)
        prompt = encoder.tokenizer.decode(group.prompt.tokens)
        outcomes[prompt.index("\nbest") < prompt.index("\nworst"), (first > second) - (first < second)] += 1
    assert len(outcomes) == 4 and min(outcomes.values()) > 70


def test_sft_can_teach_the_models_own_answer_and_still_no_ranking(models, cases_file, tmp_path, monkeypatch):
    folder, taught, image = models("qwen3"), [], str(cases_file.parent / "0-0.png")
    row = {"image": image, "question": "What?", "responses": ["So. Answer: good", r"\boxed{bad<answer>}"]}
    data = write_lines(tmp_path / "rows.jsonl", [row | {"ranking": "AB", "answer": "good"}])
    config = small_config(folder, data, tmp_path, warmup_steps=1, warmup_batch_size=250, warmup_own_answers=True)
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
    targets, encoder = [], PromptEncoder(models("qwen3"), {})
    monkeypatch.setattr(encoder, "completion", lambda text: targets.append(text) or [1, 2])
    config = Config(warmup_data=str(cases_file), warmup_steps=1, warmup_batch_size=4, reward="pair")
    run_sft(StoredWeights(models("qwen3")), tmp_path / "out", encoder, config)
    assert [text.count("<answer>") for text in targets] == [2] * 4
