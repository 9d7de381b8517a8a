"""Each supported architecture, shrunk and with random weights.

The plain names need no outside file. The "-real" ones have the real model's tokenizer, chat template, image
processor, vocabulary and generation config.
"""

import json
import random
import shutil

import peft
import pyarrow.parquet
import pytest
import torch
from huggingface_hub import snapshot_download
from support import shared, write_ppjd
from tokenizers import AddedToken
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    GenerationConfig,
    Idefics3ImageProcessor,
    Idefics3Processor,
    Qwen2_5_VLProcessor,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from pj.config import Config
from pj.data.cases import SYSTEM_MESSAGES
from pj.demo.tiny_model import CHAT_TEMPLATE, make_tokenizer
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.training.sft import run_sft

FAMILIES = ["qwen3", "qwen2.5", "smolvlm"]
REAL = [f"{family}-real" for family in FAMILIES]

TEXT = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.1,
}
VISION = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
QWEN_VISION = {**VISION, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5]}


def config_for(family, vocab_size, token):
    text = {**TEXT, "vocab_size": vocab_size, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if family == "smolvlm":
        vision = {**VISION, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, "patch_size": 16}
        text |= {"model_type": "llama", "max_position_embeddings": 8192}
        options = {"scale_factor": 2, "image_token_id": token("<image>"), "pad_token_id": None}
        return AutoConfig.for_model("idefics3", text_config=text, vision_config=vision, **options)
    ids = {f"{name}_token_id": token(f"<|{name}_pad|>") for name in ("image", "video")}
    ids |= {f"vision_{end}_token_id": token(f"<|vision_{end}|>") for end in ("start", "end")}
    if family == "qwen3":  # tied, as the 4B is
        text |= {"rope_parameters": {**MROPE, "mrope_interleaved": True}, "tie_word_embeddings": True}
        vision = {**QWEN_VISION, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        return AutoConfig.for_model("qwen3_vl", text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)
    vision = {**QWEN_VISION, "fullatt_block_indexes": [1], "window_size": 56}
    return AutoConfig.for_model(
        "qwen2_5_vl", text_config=text | {"rope_parameters": MROPE}, vision_config=vision, **ids
    )


def qwen3_4b_config(token):
    """Not shrunk: the sizes of Qwen/Qwen3-VL-4B-Thinking."""
    config = config_for("qwen3", 151936, token)
    text = {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32}
    config.text_config.update(text | {"num_key_value_heads": 8, "head_dim": 128, "initializer_range": 0.02})
    config.text_config.rope_parameters |= {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
    vision |= {"deepstack_visual_indexes": [5, 11, 17], "num_position_embeddings": 2304, "initializer_range": 0.02}
    config.vision_config.update(vision)
    return config


def own_processor(family):
    tokenizer = make_tokenizer(SYSTEM_MESSAGES.values())
    if family == "smolvlm":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        markup = ["<fake_token_around_image>", "<image>", "<global-img>", *tiles]
        tokenizer.add_tokens([AddedToken(token, special=True) for token in markup])
        images = Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
        template = CHAT_TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<image>")
        return Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    size = {"shortest_edge": 32 * 32, "longest_edge": 4096 * 4096}
    if family == "qwen3":
        images = Qwen2VLImageProcessor(patch_size=16, size=size)
        return Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), chat_template=CHAT_TEMPLATE)
    images = Qwen2VLImageProcessor(patch_size=14, size=size)
    return Qwen2_5_VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=CHAT_TEMPLATE)


def real_files(family):
    if family != "smolvlm":
        return shared("models/" + {"qwen3": "qwen3-vl-4b-thinking", "qwen2.5": "qwen2.5-vl-7b-instruct"}[family])
    try:
        return snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"])
    except Exception as error:
        pytest.skip(f"needs SmolVLM's tokenizer, which did not download: {type(error).__name__}")


def build(name, folder, vision_sizes=None, tied=True, **text_sizes):
    family = name.removesuffix("-real")
    if name in REAL:
        skip = shutil.ignore_patterns("model*", "onnx")
        shutil.copytree(real_files(family), folder, ignore=skip, copy_function=shutil.copyfile)
        folder.chmod(0o755)
        added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
        token = {entry["content"]: int(number) for number, entry in added.items()}.get
        config = config_for(family, AutoConfig.from_pretrained(folder).text_config.vocab_size, token)
        generation = GenerationConfig.from_pretrained(folder)
        if family == "smolvlm":
            images = json.loads((folder / "preprocessor_config.json").read_text())
            images |= {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
            (folder / "preprocessor_config.json").write_text(json.dumps(images))
            (folder / "processor_config.json").write_text(
                '{"image_seq_len": 4, "processor_class": "Idefics3Processor"}'
            )
    else:
        processor = own_processor(family)
        processor.save_pretrained(folder)
        config = config_for(family, len(processor.tokenizer), processor.tokenizer.convert_tokens_to_ids)
        # Many stop tokens, so that random samples end at different lengths; and defaults that must never apply.
        stops = [processor.tokenizer.eos_token_id, *range(140, 180)]
        generation = GenerationConfig(eos_token_id=stops, do_sample=True, temperature=1e-6, repetition_penalty=5.0)
    config.text_config.update(text_sizes)
    if not tied:
        config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    config.vision_config.update(vision_sizes or {})
    if family != "smolvlm":
        config.vision_config.out_hidden_size = config.text_config.hidden_size
    with torch.random.fork_rng(devices=[]):  # a test must draw the same numbers whether or not it is the one to build
        torch.default_generator.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.generation_config = generation
    model.save_pretrained(folder, max_shard_size="400KB" if family == "qwen2.5" else "1GB")


def write_adapter(model, folder, spread=0.03, **options):
    """A LoRA adapter made by peft, in which all that it trains has moved."""
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=2, lora_alpha=6, **options)
    adapted = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32), settings)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return folder


def sft_on_the_format(source, target):
    """So that the ranking reward varies within groups, as it would for a real model."""
    rng = random.Random(0)
    verdicts = ["</think>" + "".join(f"<answer>{n}</answer>" for n in rng.sample(range(1, 10), 3)) for _ in range(128)]
    rows = pyarrow.parquet.read_table(write_ppjd(target.with_name("ppjd-for-sft")) / "train.parquet")
    pyarrow.parquet.write_table(rows.append_column("completion", [verdicts]), data := target.with_name("sft.parquet"))
    config = Config(warmup_data=str(data), warmup_steps=80, warmup_batch_size=4, warmup_lr=5e-3)
    run_sft(StoredWeights(source), target, PromptEncoder(source, {}), config)
    return target
