"""Find what a model's name or --ckpt stands for (a run, a folder, an adapter or a hub name), and read its weights."""

import hashlib
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig

from pj.data.files import local_or_hub
from pj.models.families import FAMILIES, name_in_memory
from pj.models.lora import Adapter, is_adapter, stochastic_round
from pj.runtime import devices, ranks
from pj.runtime.errors import UserError, first_line
from pj.runtime.storage import checkpoints_in, is_run_folder, read_progress, read_run_config, read_stored

INDEX = "model.safetensors.index.json"
JUDGE_FILE = "judge.json"  # what a trained judge remembers besides its weights
JUDGE_FORMAT = 1
SMALL_FILES = ["*.json", "*.txt", "*.jinja"]  # config, tokenizer and processor


def model_folder(name: str, patterns: Sequence[str] = (*SMALL_FILES, "*.safetensors")) -> Path:
    """Of a model on the hub, only the files that match `patterns` are fetched."""
    return local_or_hub(name, "model", list(patterns))


def read_model_config(folder: Path) -> PretrainedConfig:
    if is_adapter(folder) and not (folder / "config.json").exists():
        raise UserError(f"{folder} is a LoRA adapter: give it as base_adapter, and what it sits on as the model")
    try:
        kind = json.loads((folder / "config.json").read_bytes()).get("model_type")
        if kind not in FAMILIES:
            raise UserError(f"{folder}: its model_type is {kind!r}. Use a Qwen3-VL, Qwen2.5-VL or SmolVLM model")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder} is not a Hugging Face model folder: {first_line(error)}") from None


def tensor_parallel_sizes(folder: Path, local_ranks: int) -> list[int]:
    """The values of tensor_parallel that vLLM can split this model by. An engine never spans nodes."""
    config = read_model_config(folder)
    text, vision = config.text_config, config.vision_config
    tower_heads = getattr(vision, "num_heads", None) or vision.num_attention_heads
    split = (local_ranks, text.num_attention_heads, text.intermediate_size, tower_heads, vision.intermediate_size)
    return [
        width
        for width in range(1, local_ranks + 1)
        if all(size % width == 0 for size in split)
        and 0 in (text.num_key_value_heads % width, width % text.num_key_value_heads)
    ]


def read_judge_file(folder: Path) -> dict[str, Any]:
    return read_stored(folder / JUDGE_FILE, JUDGE_FORMAT) if (folder / JUDGE_FILE).exists() else {}


class StoredWeights:
    """A model on disk, as it is once `adapters` are merged in. Its files are mapped, so only what is read is loaded."""

    def __init__(self, model: str | Path, adapters: Sequence[str] = ()) -> None:
        self.folder = folder = model_folder(str(model))
        self.name = str(folder.resolve()) if folder == Path(model).expanduser() else str(model)  # valid from anywhere
        try:
            index = json.loads((folder / INDEX).read_bytes())["weight_map"] if (folder / INDEX).exists() else {}
            files = sorted(set(index.values())) or ["model.safetensors"]
            mapped = {folder / file: load_file(folder / file) for file in files}
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(
                f"{model}: its safetensors weights can't be read: {first_line(error)}. "
                "Download it again, or convert it if it has only .bin weights: those are pickles, and are never loaded"
            ) from None
        self.tensors = {key: tensor for tensors in mapped.values() for key, tensor in tensors.items()}
        self._places = {name_in_memory(key): (file, key) for file, tensors in mapped.items() for key in tensors}
        self._by_name = {name_in_memory(key): tensor for key, tensor in self.tensors.items()}
        self.adapters = [Adapter(model_folder(name), name) for name in adapters]
        self.is_bf16 = not adapters and all(tensor.dtype == torch.bfloat16 for tensor in self.tensors.values())
        for position, adapter in enumerate(self.adapters):
            self._check_fit(adapter, is_first=position == 0)

    def read(self, name: str, shape: torch.Size, rows: slice = slice(None)) -> Tensor:
        """These rows of the weight that the model in memory calls `name`. The result may still be the file's memory."""
        if name not in self._by_name or self._by_name[name].shape != shape:
            raise UserError(
                f"{self.name}: its weights lack {name} of shape {list(shape)}. Download or export the model again"
            )
        file, key = self._places[name]
        with safe_open(file, "pt") as stored:  # mapped afresh, so that the pages go when the weight does
            weight = stored.get_tensor(key)[rows].to(devices.device())
        for adapter in self.adapters:
            weight = adapter.applied_to(weight, name, rows)
        return weight

    def for_engine(self, name: str, shape: torch.Size) -> Tensor:
        """Whole, and in the compute precision."""
        weight, is_adapted = self.read(name, shape), any(name in adapter.updates for adapter in self.adapters)
        return stochastic_round(weight, name) if is_adapted else weight.to(devices.compute_dtype())

    def judge_config(self) -> dict[str, Any]:
        """How the model was last trained to judge: an adapter's judge.json overrides its base's."""
        folders = [self.folder, *(adapter.folder for adapter in self.adapters)]
        return {key: value for folder in folders for key, value in read_judge_file(folder).items()}

    def fingerprint(self, merged: bool = True) -> str:
        """Tells models apart by the first numbers of each weight, whatever their place, file layout or precision."""
        tensors = [tensor for name, tensor in sorted(self._by_name.items()) if name != "lm_head.weight"]  # may be tied
        for adapter in self.adapters if merged else ():
            tensors += [torch.tensor(update.scale) * update.b[:64] for _, update in sorted(adapter.updates.items())]
            tensors += [tensor for _, tensor in sorted(adapter.replaced.items())]
        return hashlib.sha256(repr([t.flatten()[:64].bfloat16().tolist() for t in tensors]).encode()).hexdigest()

    def _check_fit(self, adapter: Adapter, is_first: bool) -> None:
        is_tied = read_model_config(self.folder).tie_word_embeddings
        for name, shape in adapter.shapes().items():
            if is_tied and name.endswith(("embed_tokens.weight", "lm_head.weight")):
                raise UserError(f"{adapter.name} changes {name}, which {self.name} ties to another: it can't be merged")
            if name not in self._by_name or self._by_name[name].shape != shape:
                raise UserError(
                    f"{adapter.name} doesn't fit {self.name}, which has no {name} of shape {list(shape)}. "
                    f"It names {adapter.base} as its base; use that, or merge it with peft"
                )
        # Our own adapters know their base, and already hold any adapter that their run started from.
        expected = read_judge_file(adapter.folder).get("base_fingerprint")
        if expected and not (is_first and expected == self.fingerprint(merged=False)):
            raise UserError(
                f"{adapter.name} was trained on other weights. It sits on {adapter.base} as it was then, "
                "with no other adapter between: give that as its base"
            )


def find_ckpt(ckpt: str) -> tuple[Path, dict[str, Any]]:
    """The model's or adapter's own folder, and its run's config if it has a run."""
    folder = model_folder(ckpt)
    if is_run_folder(folder):
        folder = _final(folder)
    return folder, run_config(folder)


def run_config(folder: Path) -> dict[str, Any]:
    """Of the run that the folder is, or holds an export of. Empty for any other."""
    runs = filter(is_run_folder, [folder, *folder.absolute().parents[:2]])
    return next(map(read_run_config, runs), {})


def is_adapter_ckpt(ckpt: str) -> bool:
    return is_adapter(find_ckpt(ckpt)[0])


def locate(ckpt: str, base: str | None = None, base_adapter: str | None = None) -> tuple[StoredWeights, dict[str, Any]]:
    """Its weights, and its run's config."""
    folder, run = find_ckpt(ckpt)
    if not is_adapter(folder):
        if base or base_adapter:
            raise UserError(f"{ckpt} is a whole model, and --base and --base_adapter are for a LoRA adapter")
        return StoredWeights(folder), run
    base = base or Adapter(folder, ckpt).base
    if not base:
        raise UserError(f"{ckpt} is a LoRA adapter that doesn't name its base: give --base")
    try:
        model_folder(base)
    except UserError as error:
        raise UserError(f"the base of {ckpt} was not found, so give another with --base. {error}") from None
    return StoredWeights(base, [base_adapter, ckpt] if base_adapter else [ckpt]), run


def describe_served(folder: str) -> tuple[dict[str, Any], dict[str, Any], str]:
    """For a model that is served from this folder: its judge.json, its run's config, and a digest of its weights."""
    found, run = find_ckpt(folder)
    return read_judge_file(found), run, content_digest([found])


def content_digest(folders: Sequence[Path]) -> str:
    """Of every byte, since a few small updates may leave any sample of the weights as it was. The ranks share it."""
    patterns = [*SMALL_FILES, "*.safetensors"]
    files = [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
    with ThreadPoolExecutor(4) as pool:
        mine = list(pool.map(_numbered_digest, ranks.shard(list(enumerate(files)))))
    return hashlib.sha256(repr(sorted(ranks.all_gather(mine))).encode()).hexdigest()


def _numbered_digest(numbered: tuple[int, Path]) -> tuple[int, str]:
    with numbered[1].open("rb") as file:
        return numbered[0], hashlib.file_digest(file, "sha256").hexdigest()


def _final(run: Path) -> Path:
    if not (run / "final").exists():
        raise UserError(f"{run}: this run has no final/ yet. Run its training command again to finish it")
    step = read_judge_file(run / "final").get("step", 0)
    checkpoints = checkpoints_in(run / "checkpoints")
    if checkpoints and read_progress(checkpoints[-1])["step"] > step:
        print(f"warning: {run} has trained on, unfinished, since its final/ of step {step}", file=sys.stderr)
    return run / "final"
