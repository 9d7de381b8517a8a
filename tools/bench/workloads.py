"""The models and the made-up cases that both sides of a comparison are given."""

import io
import random
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor, Qwen2VLImageProcessor

from pj.case import SYSTEM_MESSAGES, Case, chat_messages
from pj.config import Config
from pj.data.rows import read_cases
from pj.demo.random_model import make_tokenizer, write_random_model
from pj.images import load_image
from pj.models.folders import model_folder
from pj.models.prompt import THINK, PromptEncoder
from pj.runtime import devices
from pj.samples import Prompt

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = ("the", "image", "answer", "question", "claim", "detail", "number", "order", "score", "style")  # a token each

TOWER = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "deepstack_visual_indexes": [5, 11, 17],
}
# Qwen3-VL-4B-Thinking's sizes, and a hundredth of it with about the same shares in the tower, the layers and the head.
QWEN3_SIZES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "qwen3-4b": (
        {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "vocab_size": 151936}
        | {"num_attention_heads": 32, "num_key_value_heads": 8},
        TOWER,
    ),
    "qwen3-2b": (  # small enough that TRL can train all of it on one GPU
        {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936}
        | {"num_attention_heads": 16, "num_key_value_heads": 8},
        TOWER,
    ),
    "qwen3-44m": (
        {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 2048, "vocab_size": 8192}
        | {"num_attention_heads": 8, "num_key_value_heads": 2},
        {"depth": 4, "hidden_size": 192, "intermediate_size": 768, "num_heads": 3, "deepstack_visual_indexes": [1]},
    ),
}


@dataclass(frozen=True)
class Workload:
    model: str  # SMOLVLM, or one of QWEN3_SIZES with random weights
    image_side: int
    prompt_tokens: int  # the image's included
    response_tokens: int
    prompts: int = 2  # per step
    freeze_vision: bool = False
    rows: int = 16
    timed_steps: int = 1  # after one that is not timed
    on_gpu: bool = False

    def config(self, folder: Path) -> Config:
        """One update a step, a group in each micro-batch, checkpointing only on a GPU. The rest is the paper's."""
        return Config(
            model=str(folder / self.model),
            train_data=str(folder / f"{self.model}-{self.image_side}-{self.prompt_tokens}-{self.rows}.parquet"),
            val_data=None,
            out_dir=str(folder / "run"),
            engine="torch",
            max_steps=1 + self.timed_steps,
            prompts_per_step=self.prompts,
            prompts_per_update=self.prompts,
            max_response_tokens=self.response_tokens,
            micro_batch_tokens=self.prompt_tokens + Config.group_size * self.response_tokens,
            activation_checkpointing=self.on_gpu,
            freeze_vision=self.freeze_vision,
            reward=checksum,
        )

    def cases(self, folder: Path) -> list[Case]:
        return read_cases(self.config(folder).train_data, "train")[0]

    def load_prompts(self, folder: Path) -> list[Prompt]:
        """A step's worth."""
        return list(map(PromptEncoder(folder / self.model, {}).prompt, self.cases(folder)[: self.prompts]))

    def processed(self, folder: Path, rows: Iterable[int]) -> dict[str, Tensor]:
        """Those rows as transformers' own processor gives them."""
        processor = AutoProcessor.from_pretrained(folder / self.model)
        cases = self.cases(folder)
        chosen = [cases[row] for row in rows]
        chats = [chat_messages(case, SYSTEM_MESSAGES) for case in chosen]
        inputs = processor(
            text=processor.apply_chat_template(chats, add_generation_prompt=True),
            images=[list(map(load_image, case.images)) for case in chosen],
            return_tensors="pt",
        )
        if inputs["input_ids"].shape[1] != self.prompt_tokens:
            raise RuntimeError(f"the processor made prompts of {inputs['input_ids'].shape[1]} tokens for {self}")
        return dict(inputs.to(devices.device(), devices.compute_dtype()))


def checksum(completion: str, target: str) -> float:
    """A reward that varies within a group, whatever the model writes."""
    return zlib.crc32(completion.encode()) / 2**32


def write_inputs(workload: Workload, folder: Path) -> None:
    config = workload.config(folder)
    model = Path(config.model)
    data = Path(str(config.train_data))
    if not model.exists():
        write_smolvlm(model) if workload.model == SMOLVLM else write_qwen3(workload.model, model)
    if not data.exists():
        write_cases(workload, PromptEncoder(model, {}), data)
    if (lengths := {len(prompt.tokens) for prompt in workload.load_prompts(folder)}) != {workload.prompt_tokens}:
        raise RuntimeError(f"the prompts have {lengths} tokens for {workload}")


def write_smolvlm(folder: Path) -> None:
    """Its files say what we would otherwise set ourselves, so that a peer builds the very same prompts."""
    shutil.copytree(model_folder(SMOLVLM), folder)
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False, size={"longest_edge": 512})
    processor.chat_template += "{% if add_generation_prompt %}{{ " + repr(THINK) + " }}{% endif %}"
    (folder / "chat_template.json").unlink(missing_ok=True)
    processor.save_pretrained(folder)


def write_qwen3(name: str, folder: Path) -> None:
    text, vision = QWEN3_SIZES[name]
    tokenizer = make_tokenizer([*SYSTEM_MESSAGES.values(), " ".join(WORDS * 2)])
    # The model has more tokens than the tokenizer, and those would decode to nothing. So the tokenizer is padded.
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), min(text["vocab_size"], 8192))])
    images = Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 32**2, "longest_edge": 4096**2})
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    settings: dict[str, Any] = {
        "text_config": text | {"head_dim": 128, "rope_parameters": rope, "tie_word_embeddings": True},
        "vision_config": vision | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": True,
        "dtype": devices.compute_dtype(),
    }
    with devices.device():
        write_random_model(folder, tokenizer, images, seed=0, **settings)


def write_cases(workload: Workload, encoder: PromptEncoder, path: Path) -> None:
    """Prompts of one length, so that a peer loses nothing to padding them. Each has its own image, embedded."""
    rng = random.Random(0)
    side = workload.image_side

    def case(words: int) -> Case:
        coarse = Image.frombytes("RGB", (side // 8, side // 8), rng.randbytes(3 * (side // 8) ** 2))
        coarse.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=95)
        responses = (" ".join(["the", *rng.choices(WORDS, k=(words + i) // 3)]) for i in range(3))
        return Case(question="What is shown?", responses=tuple(responses), images=(file.getvalue(),))

    words = workload.prompt_tokens - len(encoder.prompt(case(0)).tokens)
    rows = [
        {"question": made.question, "responses": made.responses, "images": made.images, "ranking": "ABC"}
        for made in map(case, [words] * workload.rows)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=64)
