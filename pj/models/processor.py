"""Load a model's processor, chat template and stop tokens from where transformers would."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, GenerationConfig

from pj.runtime.errors import UserError, first_line


def load_processor(folder: Path, adapters: Sequence[Path]) -> tuple[Any, set[int]]:
    """An adapter that was saved with a chat template or stop tokens was trained with them, so those win."""
    try:
        ours = {"mistral_format": False} if (folder / "tekken.json").exists() else {}  # that has no chat template
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False, **ours)
        tokenizer = getattr(processor, "tokenizer", processor)
        for adapter in adapters:
            _adopt(adapter, processor, tokenizer)
        with_defaults = [own for own in (folder, *adapters) if (own / "generation_config.json").exists()]
        if with_defaults:
            stops = GenerationConfig.from_pretrained(with_defaults[-1]).eos_token_id
        else:
            stops = _stops_in(_read_json(folder / "config.json"))
    except (OSError, ValueError) as error:
        raise UserError(f"{folder}: its processor or generation config is unusable: {first_line(error)}") from None
    if not getattr(processor, "chat_template", None):
        raise UserError(f"{folder} has no chat template: use an instruction-tuned model, or add chat_template.jinja")
    return processor, {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])} - {None}


def _stops_in(config: dict[str, Any]) -> Any:
    """Only those that the file gives. The config's class would add defaults that fit another tokenizer."""
    stops = config.get("eos_token_id")
    return config.get("text_config", {}).get("eos_token_id") if stops is None else stops


def _adopt(adapter: Path, processor: Any, tokenizer: Any) -> None:
    settings = _read_json(adapter / "tokenizer_config.json")
    older = settings if processor is tokenizer else _read_json(adapter / "chat_template.json")
    file = adapter / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else older.get("chat_template")
    if isinstance(template, str):
        processor.chat_template = template
    stop = settings.get("eos_token")
    stop = stop.get("content") if isinstance(stop, dict) else stop
    if stop and stop not in tokenizer.get_vocab():
        raise UserError(f"{adapter} ends its turns with {stop}, which its base has no token for. Merge it with peft")
    tokenizer.eos_token = stop or tokenizer.eos_token


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
