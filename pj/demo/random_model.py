"""A Qwen3-VL of any size with random weights, and a tokenizer to match. The demo and the benchmark start from one."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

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


def write_random_model(
    folder: Path, tokenizer: Qwen2Tokenizer, images: Qwen2VLImageProcessor, seed: int, **settings: Any
) -> None:
    """`settings` are those of a Qwen3VLConfig, without the ids of the special tokens."""
    token = tokenizer.convert_tokens_to_ids
    config = Qwen3VLConfig(
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
        **settings,
    )
    torch.manual_seed(seed)
    disable_progress_bar()
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), chat_template=CHAT_TEMPLATE).save_pretrained(folder)
