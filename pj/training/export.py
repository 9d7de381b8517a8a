"""An export: a plain Hugging Face folder, with the tensor names of the model that it came from, and a model card."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub.serialization import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from pj.case import task_of
from pj.config import Config
from pj.data.cells import as_list, is_filled
from pj.data.pages import as_markdown, render
from pj.fsdp import full_weight
from pj.models import lora
from pj.models.prompt import END_THINK, THINK, PromptEncoder
from pj.models.weights import INDEX, StoredWeights
from pj.policy import Policy
from pj.runtime import devices, ranks
from pj.runtime.run_folder import JUDGE_FILE, JUDGE_FORMAT
from pj.runtime.storage import atomic_folder, write_json

MAX_FILE_BYTES = 2**31  # per exported shard: the most that rank 0 holds at once, unless one tensor is larger
ENABLE_THINKING = "{% if open_thinking %}{% set enable_thinking = true %}{% endif %}"
THINK_SWITCH = "{% if open_thinking and add_generation_prompt %}" + THINK + "{% endif %}"
NO_THINK_SWITCH = "{% if enable_thinking is false and add_generation_prompt %}{{ " + repr(END_THINK) + " }}{% endif %}"


def export(
    policy: Policy,
    encoder: PromptEncoder,
    source: StoredWeights,
    target: Path,
    config: Config,
    record: dict[str, Any],  # for judge.json: `responses`, the most that it was shown at once, and any `step` of GRPO
    facts: dict[str, Any] | None = None,  # for the card: the `train` and `validation` splits, and the step's `metrics`
    taught: list[float] | None = None,  # the scores in the run's SFT targets, which --expected needs
) -> None:
    """Save the policy with any adapter merged in. A trained adapter is also saved on its own, in adapter/."""
    judge: dict[str, Any] = {"format": JUDGE_FORMAT, "system_messages": encoder.system_messages, "step": 0, **record}
    judge |= {"verdict_format": asdict(encoder.verdict_format), "max_response_tokens": config.max_response_tokens}
    judge |= {"replaces_rows_messages": list(encoder.overrides)}
    if taught is not None:
        judge["verdict_format"]["taught"] = taught
    if config.max_pixels and not encoder.pixel_limit:  # the processor can't store it
        judge["max_pixels"] = config.max_pixels
    with atomic_folder(target) as folder:
        _write_weights(policy, source, folder)
        trained = {name: lora.full_update(layer) for name, layer in lora.layers(policy.model).items()}
        if ranks.is_main():
            _copy_configs(source, encoder, folder)
            _write_processor(encoder, folder)
            write_json(folder / JUDGE_FILE, judge)
            card = _card(judge, config, target, {"train": [], "validation": [], "metrics": {}} | (facts or {}))
            (folder / "README.md").write_text(card, "utf-8")
        if ranks.is_main() and trained:
            lora.write_adapter(folder / "adapter", _without_folders(source.name), source.adapters, trained)
            if source.adapters:  # whose template and stop tokens its base lacks
                encoder.processor.save_pretrained(folder / "adapter")
                shutil.copy(folder / "generation_config.json", folder / "adapter")
            judge |= {"max_pixels": config.max_pixels, "base_fingerprint": source.fingerprint(merged=False)}
            write_json(folder / "adapter" / JUDGE_FILE, judge)


def exported_tensor(policy: Policy, source: StoredWeights, key: str) -> Tensor:
    """The export keeps every key of the source, including a tied head and tensors that the model doesn't use."""
    name = source.name_of(key)
    return full_weight(policy, name) if name in policy.weight_names or name == "lm_head.weight" else source.tensors[key]


def _card(judge: dict[str, Any], config: Config, target: Path, facts: dict[str, Any]) -> str:
    def names(sources: str | list[str]) -> str:
        return ", ".join(as_markdown(_without_folders(source)) for source in as_list(sources))

    figures = {name: value for name, value in facts["metrics"].items() if name.startswith("val/") and is_filled(value)}
    context = {"config": config.to_json(), "figures": figures, "task": task_of(judge["responses"]), "names": names}
    by_source = {name: re.sub(r"(?<=source/)/.*/(?=.*/)", "", name) for name in figures}  # a source may be a path
    context["metric_names"] = {name: as_markdown(shown) for name, shown in by_source.items()}
    return render("training/card.md", **judge, **facts, **context, name=_without_folders(str(target)))


def _without_folders(name: str) -> str:
    """An export may be published, so a path is given from the working directory, or else by its last part."""
    path = Path(name).expanduser()
    if not path.is_absolute():
        return name
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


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
    """Save the processor. A server sees only its chat template, so that gets a switch to end the prompt as we do."""
    encoder.processor.save_pretrained(folder)
    template = folder / "chat_template.jinja"
    text = template.read_text("utf-8").removesuffix("\n")
    if not encoder.verdict_format.thinking and encoder.template_opens_thinking(thinking=False):
        template.write_text(text + NO_THINK_SWITCH, "utf-8")
    elif encoder.verdict_format.thinking and not encoder.template_opens_thinking() and "open_thinking" not in text:
        has_own_switch = encoder.template_opens_thinking(thinking=True)
        template.write_text(ENABLE_THINKING + text if has_own_switch else text + THINK_SWITCH, "utf-8")


def _copy_configs(source: StoredWeights, encoder: PromptEncoder, folder: Path) -> None:
    config = json.loads((source.folder / "config.json").read_bytes())
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        section.pop("torch_dtype", None)
        section.pop("_name_or_path", None)
        section["dtype"] = str(devices.compute_dtype()).removeprefix("torch.")
    write_json(folder / "config.json", config)
    path = source.folder / "generation_config.json"
    defaults = json.loads(path.read_bytes()) if path.exists() else {}
    if set(as_list(defaults.get("eos_token_id"))) != encoder.stop_tokens:  # such as SFT's, or an adapter's own
        defaults["eos_token_id"] = sorted(encoder.stop_tokens)
    write_json(folder / path.name, defaults)
