"""Each supported architecture, shrunk and with random weights.

The plain names need no outside file. The "-real" ones have the real model's tokenizer, chat template, image
processor, vocabulary and generation config. "shallow" is qwen3 with one layer in each part, for tests of what goes on
around the model: most of a small run's time is a fixed cost for each tensor.
"""

import json
import random
import shutil

import peft
import plain
import pyarrow.parquet
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from support import read_lines, shared, stored_tensors, write_lines, write_ppjd
from tokenizers import AddedToken
from transformers import (
    AutoConfig,
    CLIPImageProcessor,
    GenerationConfig,
    GotOcr2ImageProcessor,
    Idefics3ImageProcessor,
    Idefics3Processor,
    InternVLProcessor,
    InternVLVideoProcessor,
    LlavaOnevisionImageProcessor,
    LlavaOnevisionProcessor,
    LlavaOnevisionVideoProcessor,
    LlavaProcessor,
    Qwen2_5_VLProcessor,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from pj.case import SYSTEM_MESSAGES
from pj.config import Config
from pj.demo.random_model import CHAT_TEMPLATE, make_tokenizer
from pj.models.families import TEXT_MODELS
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.training.sft import run_sft

FAMILIES = ["qwen3", "qwen2.5", "smolvlm"]
REAL = [f"{family}-real" for family in FAMILIES]
TEXT_ONLY = [f"text-{kind}" for kind in TEXT_MODELS]
ALL = [*FAMILIES, "qwen3.5", "internvl", "llava-onevision", *TEXT_ONLY]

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
DELTA_NET = {
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128},
    "linear_value_head_dim": 128,  # on an H100, vLLM's kernel takes no other sizes
    "rope_parameters": {**MROPE, "mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
}
TILED_VISION = {**VISION, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
GRIDS = [[32, 32], [32, 64], [64, 32], [64, 64]]


def config_for(family, vocab_size, token):
    text = {**TEXT, "vocab_size": vocab_size, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if family.startswith("text-"):
        extras = {"text-qwen3_5_text": DELTA_NET, "text-mistral": {"sliding_window": None}}.get(family, {})
        return AutoConfig.for_model(family.removeprefix("text-"), **text | extras)
    if family == "internvl":
        parts = {"text_config": text | {"model_type": "qwen2"}, "vision_config": TILED_VISION | {"use_qk_norm": True}}
        options = {"image_token_id": token("<IMG_CONTEXT>"), "image_seq_length": 4, "tie_word_embeddings": False}
        return AutoConfig.for_model("internvl", **parts, **options)
    if family in ("llava-onevision", "llava"):  # the second stands for a model that only vLLM knows
        vision = TILED_VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}
        parts = {"text_config": text | {"model_type": "qwen2"}, "image_token_index": token("<image>")}
        if family == "llava":
            return AutoConfig.for_model(
                "llava", vision_config=TILED_VISION | {"model_type": "clip_vision_model"}, **parts
            )
        options = {"image_grid_pinpoints": GRIDS, "video_token_index": token("<video>")}
        return AutoConfig.for_model("llava_onevision", vision_config=vision, **parts, **options)
    if family == "smolvlm":
        vision = {**VISION, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, "patch_size": 16}
        text |= {"model_type": "llama", "max_position_embeddings": 8192}
        options = {"scale_factor": 2, "image_token_id": token("<image>"), "pad_token_id": None}
        return AutoConfig.for_model("idefics3", text_config=text, vision_config=vision, **options)
    ids = {f"{name}_token_id": token(f"<|{name}_pad|>") for name in ("image", "video")}
    ids |= {f"vision_{end}_token_id": token(f"<|vision_{end}|>") for end in ("start", "end")}
    if family == "qwen3.5":
        parts = {
            "text_config": text | DELTA_NET | {"tie_word_embeddings": True},
            "vision_config": QWEN_VISION | {"num_position_embeddings": 16},
        }
        return AutoConfig.for_model("qwen3_5", **parts, tie_word_embeddings=True, **ids)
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


def qwen35_4b_config(token):
    """Not shrunk: the sizes of Qwen/Qwen3.5-4B."""
    config = config_for("qwen3.5", 248320, token)
    text = {"num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 9216, "num_attention_heads": 16}
    text |= {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    text |= {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8, "max_position_embeddings": 262144}
    config.text_config.update(text | {"num_key_value_heads": 4, "head_dim": 256, "initializer_range": 0.02})
    config.text_config.rope_parameters |= {
        "rope_theta": 1e7,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
    }
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
    config.vision_config.update(vision | {"num_position_embeddings": 2304, "initializer_range": 0.02})
    return config


def template_with(placeholder):
    return CHAT_TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", placeholder)


def own_processor(family):
    tokenizer, tile = make_tokenizer(SYSTEM_MESSAGES.values()), {"height": 32, "width": 32}
    if family.startswith("text-"):  # as in real ones, a content that isn't a string is an error
        tokenizer.chat_template = CHAT_TEMPLATE.replace(
            "{{ message.role }}", "{{ message.role + message.content[:0] }}"
        )
        return tokenizer
    if family == "internvl":
        names = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
        tokenizer.add_tokens([AddedToken(token, special=True) for token in names.values()])
        tokenizer._set_model_specific_special_tokens({f"{name}_token": token for name, token in names.items()})
        images, videos = GotOcr2ImageProcessor(size=tile, max_patches=4), InternVLVideoProcessor(size=tile)
        return InternVLProcessor(images, tokenizer, videos, 4, template_with("<IMG_CONTEXT>"))
    if family in ("llava-onevision", "llava"):
        tokenizer.add_tokens([AddedToken(token, special=True) for token in ("<image>", "<video>")])
        if family == "llava":
            images = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=tile)
            return LlavaProcessor(
                images, tokenizer, 8, "default", template_with("<image>"), num_additional_image_tokens=1
            )
        images, videos = (
            LlavaOnevisionImageProcessor(size=tile, image_grid_pinpoints=GRIDS),
            LlavaOnevisionVideoProcessor(size=tile),
        )
        return LlavaOnevisionProcessor(images, tokenizer, videos, 16, "full", template_with("<image>"))
    if family == "smolvlm":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        markup = ["<fake_token_around_image>", "<image>", "<global-img>", *tiles]
        tokenizer.add_tokens([AddedToken(token, special=True) for token in markup])
        images = Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
        return Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template_with("<image>"))
    size = {"shortest_edge": 32 * 32, "longest_edge": 4096 * 4096}
    if family in ("qwen3", "qwen3.5"):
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
    if name == "shallow":
        return build("qwen3", folder, {"depth": 1, "deepstack_visual_indexes": []}, num_hidden_layers=1)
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
        tokenizer = getattr(processor, "tokenizer", processor)
        config = config_for(family, len(tokenizer), tokenizer.convert_tokens_to_ids)
        # Many stop tokens, so that random samples end at different lengths; and defaults that must never apply.
        stops = [tokenizer.eos_token_id, *range(140, 180)]
        generation = GenerationConfig(eos_token_id=stops, do_sample=True, temperature=1e-6, repetition_penalty=5.0)
    config.get_text_config().update(text_sizes)
    if not tied:
        config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    if vision_sizes:
        config.vision_config.update(vision_sizes)
    if family.startswith("qwen"):
        config.vision_config.out_hidden_size = config.text_config.hidden_size
    with torch.random.fork_rng(devices=[]):  # a test must draw the same numbers whether or not it is the one to build
        torch.default_generator.manual_seed(0)
        model = plain.auto_class(config).from_config(config, dtype=torch.float32)
        for key, parameter in model.named_parameters() if name not in FAMILIES + REAL else ():
            if key.endswith("A_log"):  # a slow decay, or the state would hardly matter
                parameter.data -= 5
            elif parameter.dim() == 1:  # a norm whose weights are all 0 or 1 would hide a mistake
                parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config = generation
    model.save_pretrained(folder, max_shard_size="400KB" if family == "qwen2.5" else "1GB")
    if family == "internvl":  # as published: only the language model says that its head is its own
        stored = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({k: v for k, v in stored.items() if k != "tie_word_embeddings"}))
    if family.startswith("llava"):  # as the published files name the tower
        tensors = {
            k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in stored_tensors(folder).items()
        }
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write_adapter(model, folder, spread=0.03, **options):
    """A LoRA adapter made by peft, in which all that it trains has moved."""
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=2, lora_alpha=6, **options)
    adapted = peft.get_peft_model(plain.load(model)[0], settings)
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
    config = Config(sft_data=str(data), sft_steps=80, sft_batch_size=4, sft_lr=5e-3)
    run_sft(StoredWeights(source), target, PromptEncoder(source, {}), config)
    return target


def sft_on_unsure_scores(source, cases_file, target):
    """A judge whose thinking holds a digit, and whose distribution over each of three scores is wide, 10 included."""
    rng = random.Random(0)
    rows = []
    for row in read_lines(cases_file) * 16:
        scores = [rng.choice(options) for options in ([10, 10, 10, 1, 9], [8, 8, 7, 10], [2, 2, 3, 1])]
        completion = "7</think>" + "".join(f"{name}<answer>{n}</answer>" for name, n in zip("xyz", scores, strict=True))
        rows.append(row | {"responses": rng.sample(row["responses"], 3), "ranking": None, "completion": completion})
    data = str(write_lines(cases_file.with_name("unsure.jsonl"), rows))
    config = Config(sft_data=data, sft_steps=80, sft_batch_size=4, sft_lr=5e-3, activation_checkpointing=False)
    run_sft(StoredWeights(source), target, PromptEncoder(source, {}), config)
    generation = GenerationConfig.from_pretrained(target)
    generation.eos_token_id = generation.eos_token_id[:2]  # the others would cut its verdicts short
    generation.save_pretrained(target)
    return target
