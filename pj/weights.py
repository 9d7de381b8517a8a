"""Hugging Face model folders: find one, and read its weights a tensor at a time."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig

from pj.errors import UserError, first_line
from pj.families import FAMILIES, stored_names
from pj.files import local_or_hub
from pj.storage import read_stored

INDEX = "model.safetensors.index.json"
JUDGE_FILE = "judge.json"  # what a trained judge remembers besides its weights
JUDGE_FORMAT = 1


def model_folder(name: str) -> Path:
    return local_or_hub(name, "model", patterns=["*.safetensors", "*.json", "*.txt", "*.jinja"])


def read_model_config(folder: Path) -> PretrainedConfig:
    try:
        kind = json.loads((folder / "config.json").read_bytes()).get("model_type")
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} is not a Hugging Face model folder: {first_line(error)}") from None
    if kind not in FAMILIES:
        raise UserError(f"{folder}: its model_type is {kind!r}. Use a Qwen3-VL, Qwen2.5-VL or SmolVLM model")
    return AutoConfig.from_pretrained(folder)


def read_judge_file(folder: Path) -> dict[str, Any]:
    return read_stored(folder / JUDGE_FILE, JUDGE_FORMAT) if (folder / JUDGE_FILE).exists() else {}


class StoredWeights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            index = json.loads((folder / INDEX).read_bytes())["weight_map"] if (folder / INDEX).exists() else {}
            names = sorted(set(index.values())) or ["model.safetensors"]
            self.files = {name: safe_open(folder / name, "pt") for name in names}
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(f"{folder}: its safetensors weights can't be read: {first_line(error)}") from None
        self._file_of = {key: file for file in self.files.values() for key in file.keys()}  # noqa: SIM118

    def read(self, name: str) -> Tensor:
        """The tensor that the model in memory calls `name`."""
        for key in stored_names(name):
            if key in self._file_of:
                return self._file_of[key].get_tensor(key)
        raise UserError(f"{self.folder}: its weights lack {name}. Download or export the model again")
