"""Find what a model's name or --ckpt stands for (a run, a folder, an adapter or a hub name), and read its weights."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig, PreTrainedModel

from pj.data.files import local_or_hub
from pj.models.families import family_of, name_in_memory
from pj.models.lora import Adapter, is_adapter, stochastic_round
from pj.runtime import devices
from pj.runtime.errors import UserError, first_line, warn
from pj.runtime.storage import checkpoints_in, file_digests, is_run_folder, read_progress, read_run_config, read_stored

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
JUDGE_FILE = "judge.json"  # a trained judge's system messages, verdict format and limits
JUDGE_FORMAT = 2
COMPUTED = r"\.(inv_freq|position_ids)$"  # buffers that older versions of transformers saved
SMALL_FILES = ["*.json", "*.txt", "*.jinja"]  # config, tokenizer and processor
MODEL_FILES = [*SMALL_FILES, "*.safetensors"]


def model_folder(name: str, patterns: list[str] = MODEL_FILES) -> Path:
    """For a model on the hub, only the files that match `patterns` are fetched. A run stands for its final/."""
    folder = local_or_hub(name, "model", patterns)
    if (folder / "progress.json").exists():
        raise UserError(
            f"{name} is a checkpoint, which only its run can read. Give the run's folder, or its final/ or best/. "
            "To export its latest checkpoint, run its training command with that step as --max_steps"
        )
    return _final_export(folder) if is_run_folder(folder) else folder


def read_model_config(folder: Path) -> PretrainedConfig:
    if is_adapter(folder) and not (folder / "config.json").exists():
        raise UserError(f"{folder} is a LoRA adapter: give it as base_adapter, and its base as the model")
    try:
        return deepcopy(_parse_config(folder, (folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder} is not a Hugging Face model folder: {first_line(error)}") from None


@cache  # transformers is slow at this, and a run asks a dozen times
def _parse_config(folder: Path, content: bytes) -> PretrainedConfig:
    stored = json.loads(content)
    if "auto_map" in stored and stored.get("model_type") not in CONFIG_MAPPING:
        raise UserError(
            f"{folder}: its model_type {stored.get('model_type')!r} needs its own code, which is never run here. "
            "Use its conversion to transformers (often named -hf), or serve it with vLLM and give --endpoint"
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.update({key: getattr(config.text_config, key) for key in family_of(config).inherited if key not in stored})
    return config


def has_tower(config: PretrainedConfig) -> bool:
    return getattr(config, "vision_config", None) is not None


def tensor_parallel_sizes(folder: Path, local_ranks: int) -> list[int]:
    """The values of tensor_parallel that vLLM can split this model by. An engine never spans nodes."""
    config = read_model_config(folder)
    text = config.get_text_config()
    family = family_of(config)
    vision = family.vision if family.vllm_splits_tower else None
    names = ("num_attention_heads", "num_heads", "intermediate_size", "linear_num_key_heads", "linear_num_value_heads")
    dims = [dim for part in (text, vision) for name in names if isinstance(dim := getattr(part, name, None), int)]
    divisors = [size for size in range(1, local_ranks + 1) if all(dim % size == 0 for dim in [local_ranks, *dims])]
    kv_heads = getattr(text, "num_key_value_heads", None) or 1  # split across the ranks, or replicated
    return [tp_size for tp_size in divisors if kv_heads % tp_size == 0 or tp_size % kv_heads == 0]


def read_judge_file(folder: Path) -> dict[str, Any]:
    return read_stored(folder / JUDGE_FILE, JUDGE_FORMAT) if (folder / JUDGE_FILE).exists() else {}


def judge_config_of(folders: Sequence[Path]) -> dict[str, Any]:
    """How a model was last trained to judge: an adapter's judge.json overrides its base's."""
    return {key: value for folder in folders for key, value in read_judge_file(folder).items()}


class StoredWeights:
    """A model on disk, with `adapters` merged in on reading. The files are memory-mapped, so loading is lazy."""

    def __init__(self, model: str | Path, adapters: Sequence[str] = ()) -> None:
        self.folder = folder = model_folder(str(model))
        self.name = str(folder.resolve()) if Path(model).expanduser().exists() else str(model)  # valid from anywhere
        try:
            index = json.loads((folder / INDEX).read_bytes())["weight_map"] if (folder / INDEX).exists() else {}
            files = sorted(set(index.values())) or [SINGLE]
            mapped = {folder / file: load_file(folder / file) for file in files}
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(
                f"{model}: its safetensors weights can't be read: {first_line(error)}. "
                "Download it again, or convert it if it has only .bin weights: those are pickles, and are never loaded"
            ) from None
        self.name_of = partial(name_in_memory, has_tower=has_tower(read_model_config(folder)))
        if index and (folder / SINGLE).exists() and SINGLE not in files:  # transformers reads one, and vLLM the other
            raise UserError(f"{model} holds two sets of weights, {SINGLE} and those of {INDEX}. Remove the older")
        names = Counter(self.name_of(key) for tensors in mapped.values() for key in tensors)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise UserError(f"{model}: its files hold {repeated[0]} more than once. Export the model again")
        if not adapters:
            _refuse_adapter_inside(folder)
        self.tensors = {key: tensor for tensors in mapped.values() for key, tensor in tensors.items()}
        self._locations = {self.name_of(key): (file, key) for file, tensors in mapped.items() for key in tensors}
        self._by_name = {self.name_of(key): tensor for key, tensor in self.tensors.items()}
        self.adapters = [Adapter(model_folder(name), name, self.name_of) for name in adapters]
        self.is_bf16 = not adapters and all(tensor.dtype == torch.bfloat16 for tensor in self.tensors.values())
        for position, adapter in enumerate(self.adapters):
            self._check_fit(adapter, is_first=position == 0)

    def read(self, name: str, shape: torch.Size, rows: slice = slice(None)) -> Tensor:
        """The slice `rows` of the parameter `name`. The result may be a view of the memory-mapped file."""
        if name not in self._by_name or self._by_name[name].shape != shape:
            raise UserError(
                f"{self.name}: its weights lack {name} of shape {list(shape)}. Download or export the model again"
            )
        file, key = self._locations[name]
        with safe_open(file, "pt") as stored:  # a new mapping, so that its pages are freed with the weight
            weight = stored.get_tensor(key)[rows].to(devices.device())
        for adapter in self.adapters:
            weight = adapter.applied_to(weight, name, rows)
        return weight

    def require_fit(self, model: PreTrainedModel) -> None:
        """Every tensor in the files must be one that the model uses, or one that transformers ignores too."""
        refuse_quantized(self.folder)
        used = model.state_dict()
        ignored = "|".join([COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())])
        for name, tensor in self._by_name.items():
            if name not in used and not re.search(ignored, name):
                raise UserError(
                    f"{self.name}: its files hold {name}, which its architecture has no place for, so it wouldn't be "
                    "the model that was saved. Merge any adapter and remove any other head, or fix its config.json"
                )
            if name in used and (tensor.itemsize < 2 or not tensor.is_floating_point()):
                raise UserError(f"{self.name}: its {name} is quantized ({tensor.dtype}). Use its unquantized weights")
        tied = [name for name, weight in model.state_dict(keep_vars=True).items() if weight is model.lm_head.weight]
        stored = [self._by_name[name] for name in tied if name in self._by_name]
        if len(stored) == 2 and not torch.equal(*stored):
            raise UserError(
                f"{self.name}: its lm_head.weight differs from the embedding that its config.json ties it to. "
                "Set tie_word_embeddings to false there"
            )

    def for_engine(self, name: str, shape: torch.Size) -> Tensor:
        """The full weight, in the compute dtype."""
        weight = self.read(name, shape)
        is_adapted = any(name in adapter.updates for adapter in self.adapters)
        return stochastic_round(weight, name) if is_adapted else weight.to(devices.compute_dtype())

    def judge_config(self) -> dict[str, Any]:
        return judge_config_of([self.folder, *(adapter.folder for adapter in self.adapters)])

    def fingerprint(self, merged: bool = True) -> str:
        """A hash of the first values of each weight, independent of the model's path, file layout and dtype."""
        tensors = [tensor for name, tensor in sorted(self._by_name.items()) if name != "lm_head.weight"]  # may be tied
        adapters = self.adapters if merged else []
        for adapter in adapters:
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
        # Our adapters record their base's fingerprint, and already include any adapter that their run started from.
        expected = read_judge_file(adapter.folder).get("base_fingerprint")
        if expected and not (is_first and expected == self.fingerprint(merged=False)):
            raise UserError(
                f"{adapter.name} was trained on other weights. It needs {adapter.base} as it was in training, "
                "with no other adapter between: give that as its base"
            )


def is_quantized(folder: Path) -> bool:
    config = read_model_config(folder)
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))


def refuse_quantized(folder: Path) -> None:
    if is_quantized(folder):
        raise UserError(
            f"{folder} is quantized (see quantization_config in its config.json), and only vLLM applies its scales. "
            "Judge it alone with --engine vllm and no adapter, or use its unquantized weights"
        )


def _refuse_adapter_inside(folder: Path) -> None:
    """Refuse an adapter that may or may not be merged in. Our exports' are, and a trainer's checkpoints don't count."""
    for inside in filter(is_adapter, [folder, *sorted(folder.iterdir())]):
        if not (inside / JUDGE_FILE).exists() and (inside == folder or not inside.name.startswith("checkpoint")):
            raise UserError(
                f"{folder} holds whole weights and also an adapter, in {inside}. To apply it, give --ckpt {inside} "
                f"--base {folder}, or for training base_adapter. If it is merged in already, move it elsewhere"
            )


def find_ckpt(ckpt: str) -> tuple[Path, dict[str, Any]]:
    """The model's or adapter's own folder, and its run's config if it has a run."""
    folder = model_folder(ckpt)
    return folder, run_config(folder)


def run_config(folder: Path) -> dict[str, Any]:
    """The config of a run folder, or of the run that an export lies in. Empty for any other folder."""
    runs = filter(is_run_folder, [folder, *folder.absolute().parents[:2]])
    return next(map(read_run_config, runs), {})


def is_adapter_ckpt(ckpt: str) -> bool:
    return is_adapter(find_ckpt(ckpt)[0])


def locate(ckpt: str, base: str | None = None, base_adapter: str | None = None) -> tuple[StoredWeights, dict[str, Any]]:
    """The weights that --ckpt names, and their run's config."""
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


def content_digest(folders: Sequence[Path]) -> str:
    """Hash every byte of the files, since a small update may change only a few. Every rank must call this."""
    files = [path for folder in folders for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]
    return hashlib.sha256(repr(list(enumerate(file_digests(files)))).encode()).hexdigest()


def _final_export(run: Path) -> Path:
    if not (run / "final").exists():
        raise UserError(f"{run}: this run has no final/ yet. Run its training command again to finish it")
    step = read_judge_file(run / "final").get("step", 0)
    checkpoints = checkpoints_in(run / "checkpoints")
    if checkpoints and read_progress(checkpoints[-1])["step"] > step:
        warn(f"{run} has unfinished training since its final/ of step {step}. Run it again to export that too")
    return run / "final"
