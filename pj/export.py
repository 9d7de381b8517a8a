"""Write a policy as a plain Hugging Face folder, with the files and tensor names of the model that it came from."""

import json
import shutil
from pathlib import Path

from safetensors.torch import save_file

from pj import ranks
from pj.families import stored_names
from pj.model import Policy, full_tensor
from pj.prompt import Codec
from pj.storage import whole_folder, write_json
from pj.weights import INDEX, JUDGE_FILE, JUDGE_FORMAT, StoredWeights


def export(policy: Policy, codec: Codec, source: Path, target: Path, **remembered: int) -> None:
    """`remembered` goes into judge.json, beside the system messages."""
    named = policy.model.named_parameters(remove_duplicate=False)  # a source may store a tied head too
    parameters = {key: parameter for name, parameter in named for key in stored_names(name)}
    file_of, total_size = {}, 0
    with whole_folder(target) as folder:
        for name, file in StoredWeights(source).files.items():  # a file at a time, to bound host memory
            tensors = {}
            for key in file.keys():  # noqa: SIM118
                tensor = full_tensor(parameters[key]) if key in parameters else file.get_tensor(key)
                file_of[key], total_size = name, total_size + tensor.nbytes
                if ranks.is_main():
                    tensors[key] = tensor.to("cpu", copy=True)
            if ranks.is_main():
                save_file(tensors, folder / name, metadata={"format": "pt"})
        if ranks.is_main():
            if (source / INDEX).exists():
                write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": file_of})
            _copy_configs(source, folder)
            codec.processor.save_pretrained(folder)
            judge = {"format": JUDGE_FORMAT, "system_messages": codec.system_messages, **remembered}
            write_json(folder / JUDGE_FILE, judge)


def _copy_configs(source: Path, folder: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        section.pop("torch_dtype", None)
        section["dtype"] = str(ranks.compute_dtype()).removeprefix("torch.")
    write_json(folder / "config.json", config)
    if (source / "generation_config.json").exists():
        shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
