"""The demo's starting model: the Qwen3-VL architecture at a million parameters, with a tokenizer to match."""

import fcntl
import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from transformers import Qwen2VLImageProcessor

from pj.case import SYSTEM_MESSAGES
from pj.config import Config
from pj.data.cells import as_list
from pj.demo.random_model import make_tokenizer, write_random_model
from pj.demo.shapes import SIZE, Variant, write_ratings, write_shapes
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime import ranks
from pj.runtime.storage import atomic_folder
from pj.training.sft import run_sft

SEEING_STEPS = 120
JUDGING_STEPS = 280
SYSTEM_MESSAGE = "Score the answers."  # the real ones would be most of every prompt
TEXT_MODEL = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "initializer_range": 0.05,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
TOWER = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 16,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}


def write_untaught_model(folder: Path, corpus: Iterable[str], seed: int) -> None:
    tokenizer = make_tokenizer(corpus)
    text = TEXT_MODEL | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    size = {"shortest_edge": SIZE * SIZE, "longest_edge": SIZE * SIZE}
    images = Qwen2VLImageProcessor(patch_size=16, size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    write_random_model(folder, tokenizer, images, seed, text_config=text, vision_config=TOWER)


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
            write_untaught_model(folder, corpus, seed)
    encoder = PromptEncoder(initial, dict.fromkeys(SYSTEM_MESSAGES, SYSTEM_MESSAGE))
    run_sft(StoredWeights(initial), stage_one, encoder, seeing)
    run_sft(StoredWeights(stage_one), target, encoder, judging)
    if ranks.is_main():
        shutil.rmtree(initial)
        shutil.rmtree(stage_one)
