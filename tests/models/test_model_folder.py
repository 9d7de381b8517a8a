"""What a model's folder may do to a prompt: its template, its tokenizer, its stop tokens and its adapter's."""

import json
import shutil

import plain
import pytest
from scripted import refusal, serving, verdict
from small_models import write_adapter
from support import small_config
from tokenizers import AddedToken
from transformers import GenerationConfig

import train
from pj import Judge, UserError
from pj.case import Case
from pj.demo.random_model import CHAT_TEMPLATE
from pj.models.prompt import PromptEncoder

CASE = Case(question="Q", responses=("a", "b"))
LOOP = "{% for message in messages %}"
WITHOUT_SYSTEM = CHAT_TEMPLATE.replace(LOOP, "{% for message in messages if message.role != 'system' %}")
NO_CUE = CHAT_TEMPLATE.partition("{% if add_generation_prompt")[0]


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models("shallow"), tmp_path / "model")


def text_of(encoder):
    return encoder.tokenizer.decode(encoder.prompt(CASE).tokens)


@pytest.mark.parametrize(
    "template",
    [WITHOUT_SYSTEM, CHAT_TEMPLATE.replace(LOOP, LOOP + "{{ raise_exception('No') if message.role == 'system' }}")],
    ids=["dropped", "refused"],
)
def test_without_a_system_turn_the_instructions_begin_the_users(template, folder):
    (folder / "chat_template.jinja").write_text(template)
    assert text_of(PromptEncoder(folder, {"pair": "Mine."})).startswith("<|im_start|>user\nMine.\n\n[Question]")
    with serving(lambda asked: verdict(1, 2)) as (endpoint, log):
        Judge(folder, endpoint=endpoint).compare("Q", "a", "b")
    assert log[0].system is None and log[0].text.startswith("You judge two")


@pytest.mark.parametrize("said", ["System role not supported", "Conversation roles must alternate user/assistant"])
def test_a_server_that_refuses_a_system_turn_gets_the_instructions_in_the_users(said):
    with serving(lambda asked: refusal(400, said) if asked.system else verdict(1, 2)) as (endpoint, log):
        judge = Judge("j", endpoint=endpoint)
        assert [judge.compare(question, "a", "b", shuffle=False).winner for question in "PQ"] == ["B", "B"]
    assert [asked.text.startswith("You judge two") for asked in log] == [False, True, True]
    assert [log[-1].body[name] for name in ("min_p", "presence_penalty", "frequency_penalty")] == [0] * 3


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (NO_CUE, "no generation prompt"),
        (CHAT_TEMPLATE.replace("<|image_pad|>", ""), "loses its image"),
        (CHAT_TEMPLATE.replace("part.text", "part.text[:40]"), "loses its response 1, response 2"),
    ],
    ids=["cue", "image", "responses"],
)
def test_a_template_that_loses_something_is_refused(template, message, folder):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match=message):
        PromptEncoder(folder, {})


def test_a_template_may_cue_the_reply_by_ending_the_users_turn(folder):
    template = NO_CUE.replace("<|im_start|>{{ message.role }}\n", "{{ '[INST]' if message.role != 'assistant' }}")
    (folder / "chat_template.jinja").write_text(template)
    assert text_of(PromptEncoder(folder, {})).endswith("b<|im_end|><think>\n")


def test_a_tokenizer_without_its_vocabulary_is_refused(models, tmp_path):
    folder = shutil.copytree(models("text-qwen3"), tmp_path / "model")
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"] |= {"vocab": {"<|im_end|>": 0}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"loses its instructions, question, response 1, response 2 .* of \d\d? tokens"):
        Judge(folder)


def test_tags_that_are_special_tokens_are_the_models_own_in_a_target_but_not_in_a_response(folder):
    processor = plain.load(folder)[1]
    tags = ["<think>", "</think>", "<answer>", "</answer>"]
    processor.tokenizer.add_tokens([AddedToken(tag, special=True) for tag in tags], special_tokens=True)
    processor.save_pretrained(folder)
    encoder, target = PromptEncoder(folder, {"score": "-"}), "Hm.</think><answer>1</answer>"
    assert encoder.completion(target)[:-1] == processor.tokenizer.encode(target, add_special_tokens=False)
    assert processor.tokenizer.convert_tokens_to_ids("<answer>") not in encoder.prompt(Case(responses=(target,))).tokens


def test_stop_tokens_that_only_the_config_declares(folder):
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = [7, 8]
    (folder / "config.json").write_text(json.dumps(config))
    model, processor = plain.load(folder)
    assert PromptEncoder(folder, {}).stop_tokens == {
        *model.generation_config.eos_token_id,
        processor.tokenizer.eos_token_id,
    }


def test_an_adapters_own_template_and_stop_token_are_used_and_exported(folder, cases_file, tmp_path):
    adapter = write_adapter(folder, tmp_path / "adapter", target_modules=["up_proj"])
    processor = plain.load(folder)[1]
    processor.chat_template = "Mine. " + CHAT_TEMPLATE
    processor.tokenizer.eos_token = "<|video_pad|>"
    processor.save_pretrained(adapter)
    train.train(small_config(folder, cases_file, tmp_path / "run", base_adapter=str(adapter), max_steps=0, lora_rank=2))
    for encoder in (
        Judge(own).model.encoder for own in (adapter, tmp_path / "run/final", tmp_path / "run/final/adapter")
    ):
        assert text_of(encoder).startswith("Mine. ")
        assert encoder.completion("a")[-1] == processor.tokenizer.eos_token_id in encoder.stop_tokens
    assert processor.tokenizer.eos_token_id in GenerationConfig.from_pretrained(tmp_path / "run/final").eos_token_id
