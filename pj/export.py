"""Write a policy as a plain Hugging Face folder, with the tensor names of the model that it came from."""

import json
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub.serialization import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from pj import devices, lora, ranks
from pj.adapters import write_adapter
from pj.config import Config
from pj.families import name_in_memory
from pj.model import Policy
from pj.prompt import THINK, Codec
from pj.storage import whole_folder, write_json
from pj.weights import INDEX, JUDGE_FILE, JUDGE_FORMAT, StoredWeights

MAX_FILE_BYTES = 2**31  # and so the most that rank 0 holds at once, unless one tensor is larger
THINK_SWITCH = "{% if open_thinking and add_generation_prompt %}" + THINK + "{% endif %}"


def export(policy: Policy, codec: Codec, source: StoredWeights, target: Path, config: Config, step: int) -> None:
    """With any adapter merged in. One that was trained is also written alone, into adapter/."""
    judge: dict[str, Any] = {"format": JUDGE_FORMAT, "system_messages": codec.system_messages, "step": step}
    judge |= {"max_response_tokens": config.max_response_tokens}
    with whole_folder(target) as folder:
        _write_weights(policy, source, folder)
        trained = {name: lora.full_update(layer) for name, layer in lora.layers(policy.model).items()}
        if ranks.is_main():
            _copy_configs(source.folder, folder)
            _write_processor(codec, folder)
            write_json(folder / JUDGE_FILE, judge)
        if ranks.is_main() and trained:
            write_adapter(folder / "adapter", source.name, source.adapters, trained)
            judge |= {"max_pixels": config.max_pixels, "base_fingerprint": source.fingerprint(merged=False)}
            write_json(folder / "adapter" / JUDGE_FILE, judge)


def exported_tensor(policy: Policy, source: StoredWeights, key: str) -> Tensor:
    """A source may also store a tied head, or things that the model has no use for. All of them stay."""
    name = name_in_memory(key)
    return policy.full_weight(name) if name in policy.weight_names or name == "lm_head.weight" else source.tensors[key]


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


def _write_processor(codec: Codec, folder: Path) -> None:
    """A server sees only the chat template, so that gets a switch to open the thinking as training did."""
    codec.processor.save_pretrained(folder)
    if not codec.template_opens_thinking() and THINK_SWITCH not in codec.processor.chat_template:
        template = folder / "chat_template.jinja"
        template.write_text(template.read_text("utf-8").removesuffix("\n") + THINK_SWITCH, "utf-8")


def _copy_configs(source: Path, folder: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        section.pop("torch_dtype", None)
        section["dtype"] = str(devices.compute_dtype()).removeprefix("torch.")
    write_json(folder / "config.json", config)
    if (source / "generation_config.json").exists():
        shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
