"""The demo's starting model: the Qwen3-VL architecture at a million parameters, with a tokenizer to match."""

import fcntl
import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    AutoModelForImageTextToText,
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)
from transformers.utils.logging import disable_progress_bar

from pj.case import SYSTEM_MESSAGES
from pj.config import Config
from pj.data.cells import as_list
from pj.demo.shapes import SIZE, Variant, write_ratings, write_shapes
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime import ranks
from pj.runtime.storage import atomic_folder
from pj.training.sft import run_sft

SEEING_STEPS = 120
JUDGING_STEPS = 280
SYSTEM_MESSAGE = "Score the answers."  # the real ones would be most of every prompt
CONTROL_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def make_tokenizer(corpus: Iterable[str]) -> Qwen2Tokenizer:
    """Qwen's byte-level tokenizer with merges learned from the corpus: a token per word, yet any text can be read."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(corpus, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    tokenizer = Qwen2Tokenizer(learned["vocab"], [tuple(pair) for pair in learned["merges"]], eos_token="<|im_end|>")
    tokenizer.add_tokens([AddedToken(token, special=token in CONTROL_TOKENS) for token in CONTROL_TOKENS + TAGS])
    return tokenizer


def write_random_model(folder: Path, corpus: Iterable[str], seed: int) -> None:
    tokenizer = make_tokenizer(corpus)
    token = tokenizer.convert_tokens_to_ids
    config = Qwen3VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "num_hidden_layers": 4,
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 32,
            "initializer_range": 0.05,
            "eos_token_id": tokenizer.eos_token_id,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000.0,
                "mrope_section": [6, 5, 5],
                "mrope_interleaved": True,
            },
        },
        vision_config={
            "depth": 1,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_heads": 2,
            "out_hidden_size": 128,
            "patch_size": 16,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
        },
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )
    torch.manual_seed(seed)
    disable_progress_bar()
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    size = {"shortest_edge": SIZE * SIZE, "longest_edge": SIZE * SIZE}
    images = Qwen2VLImageProcessor(patch_size=16, size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), chat_template=CHAT_TEMPLATE).save_pretrained(folder)


def prepare(config: Config, data: Path, rated: Path, model: Path) -> None:
    """Make the shapes and the starting model from the run's seed, if the run names them and they aren't there."""
    needs_model = Path(config.model) == model
    sources = [Path(name) for name in as_list(config.train_data) + as_list(config.val_data)]
    if not needs_model and not any(source.is_relative_to(data) or source == rated for source in sources):
        return
    model.parent.mkdir(exist_ok=True)
    with open(model.with_name(f".{model.name}.lock"), "w") as lock:
        if ranks.is_main():
            fcntl.flock(lock, fcntl.LOCK_EX)  # runs started side by side wait for the first to make them
        ranks.barrier()
        if not data.exists():
            ranks.print0(f"drawing the shapes into {data}")
            with atomic_folder(data) as partial:
                if ranks.is_main():
                    write_shapes(partial, config.seed, Variant())
        if rated in sources and not rated.exists():
            with atomic_folder(rated) as partial:
                if ranks.is_main():
                    write_ratings(data, partial)
        if needs_model and not model.exists():
            ranks.print0(f"training a starting model into {model}")
            make_starting_model(data, model, config.seed, SEEING_STEPS, JUDGING_STEPS)


def make_starting_model(data: Path, target: Path, seed: int, seeing_steps: int, judging_steps: int) -> None:
    """Two SFT stages. Direct questions come first, or the model learns to copy a response and ignore the image."""
    rows = [json.loads(line) for line in (data / "judging.jsonl").read_text().splitlines()]
    corpus = [text for row in rows for text in (row["question"], row["completion"], *row.get("responses", []))]
    corpus += [SYSTEM_MESSAGE, "system\nuser\nassistant\n\n[Question]\n\n[Assistant 1's Answer]\n"]
    settings = Config(seed=seed, sft_lr=1e-3, max_response_tokens=48, activation_checkpointing=False)
    seeing = replace(settings, sft_data=str(data / "seeing.jsonl"), sft_steps=seeing_steps)
    judging = replace(settings, sft_data=str(data / "judging.jsonl"), sft_steps=judging_steps)
    initial = target.with_name(f".{target.name}.untaught")
    stage_one = target.with_name(f".{target.name}.seer")
    with atomic_folder(initial) as folder:
        if ranks.is_main():
            write_random_model(folder, corpus, seed)
    encoder = PromptEncoder(initial, dict.fromkeys(SYSTEM_MESSAGES, SYSTEM_MESSAGE))
    run_sft(StoredWeights(initial), stage_one, encoder, seeing)
    run_sft(StoredWeights(stage_one), target, encoder, judging)
    if ranks.is_main():
        shutil.rmtree(initial)
        shutil.rmtree(stage_one)
