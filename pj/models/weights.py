"""Read a model's weights, with any adapters merged in, and check that they fit its architecture."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from pj.models.families import name_in_memory
from pj.models.folders import has_tower, model_folder, read_model_config, refuse_quantized
from pj.models.lora import Adapter, is_adapter, stochastic_round
from pj.runtime import devices
from pj.runtime.errors import UserError, first_line
from pj.runtime.run_folder import JUDGE_FILE, read_judge_file, run_config_near

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
COMPUTED = r"\.(inv_freq|position_ids)$"  # buffers that older versions of transformers saved


class StoredWeights:
    """A model on disk, with `adapters` merged in on reading. The files are memory-mapped, so loading is lazy."""

    def __init__(self, model: str | Path, adapters: Sequence[str] = ()) -> None:
        self.folder = folder = model_folder(str(model))
        self.name = str(folder) if Path(model).expanduser().exists() else str(model)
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
        return read_judge_file(self.folder, *(adapter.folder for adapter in self.adapters))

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


def _refuse_adapter_inside(folder: Path) -> None:
    """Refuse an adapter that may or may not be merged in. Our exports' are, and a trainer's checkpoints don't count."""
    for inside in filter(is_adapter, [folder, *sorted(folder.iterdir())]):
        if not (inside / JUDGE_FILE).exists() and (inside == folder or not inside.name.startswith("checkpoint")):
            raise UserError(
                f"{folder} holds whole weights and also an adapter, in {inside}. To apply it, give --ckpt {inside} "
                f"--base {folder}, or for training base_adapter. If it is merged in already, move it elsewhere"
            )


def weights_of_ckpt(ckpt: str, base: str | None = None, base_adapter: str | None = None) -> StoredWeights:
    """Open what --ckpt names: a whole model, or an adapter on its base."""
    folder = model_folder(ckpt)
    if not is_adapter(folder):
        if base or base_adapter:
            raise UserError(f"{ckpt} is a whole model, and --base and --base_adapter are for a LoRA adapter")
        return StoredWeights(folder)
    base = base or _base_in_run(folder) or Adapter(folder, ckpt).base
    try:
        model_folder(base or "its base")
    except UserError as error:
        raise UserError(f"the base of the adapter {ckpt} was not found, so give one with --base. {error}") from None
    return StoredWeights(str(base), [base_adapter, ckpt] if base_adapter else [ckpt])


def _base_in_run(adapter: Path) -> str | None:
    """An exported adapter holds no absolute path. While it lies in its run, that says where its base is."""
    export = adapter.absolute().parent
    run = run_config_near(export) if (adapter / JUDGE_FILE).exists() else {}
    if not run:
        return None
    is_after_sft = run.get("sft_steps") and export.name != "warmup"
    base = export.parent / "warmup" if is_after_sft else Path(run["working_dir"]) / Path(run["model"]).expanduser()
    return str(base) if base.exists() else None
