"""What a run saves: checkpoints to resume from, and exports to use.

A checkpoint holds each rank's shards of the trained weights and of Adam's moments. An export is a plain Hugging Face
folder, with the tensor names of the model that it came from.
"""

import io
import json
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from pj.case import Sample
from pj.config import Config
from pj.fsdp import full_weight
from pj.models import lora
from pj.models.prompt import THINK, PromptEncoder
from pj.models.weights import INDEX, JUDGE_FILE, JUDGE_FORMAT, StoredWeights
from pj.policy import Policy
from pj.runtime import devices, ranks
from pj.runtime.errors import UserError, first_line
from pj.runtime.storage import (
    CHECKPOINT_FORMAT,
    atomic_folder,
    atomic_write,
    checkpoints_in,
    disk_error,
    read_stored,
    write_json,
)
from pj.training.pool import Carried, Pool

SAFE_GLOBALS = {  # the only globals, besides dtypes, that a checkpoint's pickled .metadata may load
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # its module in Python 3.13
}
POOL = "pool.json"  # the groups in flight, and how many have been skipped
MAX_FILE_BYTES = 2**31  # per exported shard: the most that rank 0 holds at once, unless one tensor is larger
ENABLE_THINKING = "{% if open_thinking %}{% set enable_thinking = true %}{% endif %}"
THINK_SWITCH = "{% if open_thinking and add_generation_prompt %}" + THINK + "{% endif %}"


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}"


def save(checkpoint: Path, policy: nn.Module, optimizer: Optimizer, progress: dict[str, Any], pool: Pool) -> None:
    with atomic_folder(checkpoint) as partial:
        try:
            dcp.save(_state(policy, optimizer), checkpoint_id=partial)
        except dcp.CheckpointException as error:
            raise disk_error(checkpoint, _cause(error)) from None
        write_progress(partial, progress)
        if ranks.is_main():
            groups = [
                group._asdict() | {"samples": [_stored(sample) for sample in group.samples]} for group in pool.carried
            ]
            with atomic_write(partial / POOL) as file:
                file.write(json.dumps({"format": CHECKPOINT_FORMAT, "carried": groups, "skipped": pool.skipped}))


def _stored(sample: Sample) -> dict[str, Any]:
    return {"tokens": sample.tokens, "logprobs": sample.logprobs, "finished": sample.finished}


def read_pool(checkpoint: Path) -> Pool:
    stored = read_stored(checkpoint / POOL, CHECKPOINT_FORMAT)
    groups = [group | {"samples": [Sample(**sample) for sample in group["samples"]]} for group in stored["carried"]]
    return Pool([Carried(**group) for group in groups], stored["skipped"])


def load(checkpoint: Path, policy: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Load in place. Unlike torch's default reader and planner, this never runs code from the checkpoint."""
    try:
        dcp.load(_state(policy, optimizer), storage_reader=_Reader(checkpoint), planner=_TensorsOnly())
    except dcp.CheckpointException as error:
        raise _load_error(checkpoint, _cause(error)) from None


def write_progress(checkpoint: Path, progress: dict[str, Any]) -> None:
    if ranks.is_main():
        write_json(checkpoint / "progress.json", {"format": CHECKPOINT_FORMAT, **progress})


def prune(folder: Path, last: int, best_step: int | None) -> None:
    """Keep the `last` newest checkpoints and the best one. Delete the rest, and any partial ones."""
    if not ranks.is_main():
        return
    for old in checkpoints_in(folder)[:-last]:
        if best_step is None or old != path_for(folder, best_step):
            old.rename(folder / f".{old.name}.old")  # first, so that a kill can't leave half of it under its name
    for leftover in folder.glob(".step-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _state(policy: nn.Module, optimizer: Optimizer | None) -> dict[str, Any]:
    """Views of the live tensors, so loading fills them in place."""
    trained = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    moments = {name: optimizer.state[parameter] for name, parameter in trained.items()} if optimizer else {}
    state: dict[str, Any] = {"model": {name: parameter.detach() for name, parameter in trained.items()}}
    return state | ({"optimizer": {"state": moments}} if moments else {})


class _SafeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in SAFE_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its .metadata names {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint)
        try:  # now, as torch would log a traceback for a failure in read_metadata
            self.index = _SafeUnpickler(io.BytesIO((checkpoint / ".metadata").read_bytes())).load()
        except Exception as error:  # a damaged pickle can raise anything
            raise _load_error(checkpoint, error) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.index


class _TensorsOnly(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        raise ValueError(f"its {read_item.dest_index.fqn} is a pickle instead of a tensor, which could run code")


def _load_error(checkpoint: Path, cause: BaseException) -> UserError:
    return UserError(f"{checkpoint} can't be loaded ({first_line(cause)}). Move it away to resume from the one before")


def _cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]


def export(
    policy: Policy, encoder: PromptEncoder, source: StoredWeights, target: Path, config: Config, step: int
) -> None:
    """Save the policy with any adapter merged in. A trained adapter is also saved on its own, in adapter/."""
    judge: dict[str, Any] = {"format": JUDGE_FORMAT, "system_messages": encoder.system_messages, "step": step}
    judge |= {"max_response_tokens": config.max_response_tokens}
    if config.max_pixels and not encoder.pixel_limit:  # the processor can't store it
        judge["max_pixels"] = config.max_pixels
    with atomic_folder(target) as folder:
        _write_weights(policy, source, folder)
        trained = {name: lora.full_update(layer) for name, layer in lora.layers(policy.model).items()}
        if ranks.is_main():
            _copy_configs(source.folder, folder)
            _write_processor(encoder, folder)
            write_json(folder / JUDGE_FILE, judge)
        if ranks.is_main() and trained:
            lora.write_adapter(folder / "adapter", source.name, source.adapters, trained)
            judge |= {"max_pixels": config.max_pixels, "base_fingerprint": source.fingerprint(merged=False)}
            write_json(folder / "adapter" / JUDGE_FILE, judge)


def exported_tensor(policy: Policy, source: StoredWeights, key: str) -> Tensor:
    """The export keeps every key of the source, including a tied head and tensors that the model doesn't use."""
    name = source.name_of(key)
    return full_weight(policy, name) if name in policy.weight_names or name == "lm_head.weight" else source.tensors[key]


def _write_weights(policy: Policy, source: StoredWeights, folder: Path) -> None:
    sizes = {key: tensor.numel() * devices.compute_dtype().itemsize for key, tensor in source.tensors.items()}
    layout = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=MAX_FILE_BYTES
    )
    for name, keys in layout.filename_to_tensors.items():
        tensors = {}
        for key in keys:
            tensor = exported_tensor(policy, source, key)
            if ranks.is_main():
                tensors[key] = tensor.to("cpu", copy=True)
        if ranks.is_main():
            save_file(tensors, folder / name, metadata={"format": "pt"})
    if layout.is_sharded and ranks.is_main():
        write_json(folder / INDEX, {"metadata": layout.metadata, "weight_map": layout.tensor_to_filename})


def _write_processor(encoder: PromptEncoder, folder: Path) -> None:
    """Save the processor. A server sees only its chat template, so that gets a switch to open <think> as we do."""
    encoder.processor.save_pretrained(folder)
    if not encoder.template_opens_thinking() and "open_thinking" not in encoder.processor.chat_template:
        template = folder / "chat_template.jinja"
        text = template.read_text("utf-8").removesuffix("\n")
        has_own_switch = encoder.template_opens_thinking(if_asked=True)
        template.write_text(ENABLE_THINKING + text if has_own_switch else text + THINK_SWITCH, "utf-8")


def _copy_configs(source: Path, folder: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        section.pop("torch_dtype", None)
        section["dtype"] = str(devices.compute_dtype()).removeprefix("torch.")
    write_json(folder / "config.json", config)
    if (source / "generation_config.json").exists():
        shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
