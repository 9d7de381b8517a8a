"""Data and launchers that the tests share."""

import io
import json
import os
import random
import subprocess
import sys
import zlib
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import patch

import plain
import pyarrow.parquet
import pytest
from PIL import Image
from safetensors.torch import load_file

import evaluate
from pj.config import Config
from pj.config_files import from_command_line
from pj.engines.base import Job
from pj.samples import Sample

ROOT = Path(__file__).parent.parent
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
NGRAM_DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2}}


def shared(name):
    """Return the path of public test data, which is kept beside the checkout, or skip the test without it.

    mathvision/            MATH-Vision (mathllm/MATH-V, MIT)
    mllm-judge/            rows of MLLM-as-a-Judge (TejasAnvekar/UQ-MLLM-Judge), and LLaVA-Critic's scores
                           (divake/VLM-Judge-Uncertainty, MIT)
    models/                Qwen's configs and tokenizers (Apache-2.0)
    llmbar/                LLMBar's labels and verdicts (princeton-nlp/LLMBar, MIT)
    mmpr/, verl/           MMPR's meta.json; rows in verl's layout (alibaba/ROLL, Apache-2.0)
    photos/, more-photos/  the Grocery Store Dataset (marcusklasson/GroceryStoreDataset, MIT)
    """
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"needs the public test data in ../shared/data/{name}")
    return path


def noise(width, height, seed=0):
    return Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(width * height * 3))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_cases(folder):
    """Eight cases with no image, one or two, of different shapes, and with texts of different lengths."""
    rows = []
    for i, sizes in enumerate([[(64, 96)], [], [(130, 60), (64, 64)], [], [(90, 90)], [], [(70, 40)], [(40, 70)]]):
        names = [f"{i}-{j}.png" for j in range(len(sizes))]
        for j, size in enumerate(sizes):
            noise(*size, seed=10 * i + j).save(folder / names[j])
        responses = [f"It is {i}.", "Perhaps seven. " * i + "No.", "Élan 三"]
        rows.append(
            {"id": f"q{i}", "images": names, "question": f"How many {i}?", "responses": responses, "ranking": "ABC"}
        )
    return write_lines(folder / "cases.jsonl", rows)


def held_out(data):
    """The same cases with other questions, since a run never validates on what it trains on."""
    rows = [row | {"question": f"{row['question']}?"} for row in read_lines(data)]
    return str(write_lines(Path(data).with_name(f"held-out-{Path(data).name}"), rows))


def write_class_folders(root, sizes):
    """So many pictures in each folder, all different."""
    for name, size in sizes.items():
        (root / name).mkdir(parents=True)
        for i in range(size):
            noise(12, 12, seed=f"{name}{i}").resize((96, 96)).save(root / name / f"{i}.png")
    return root


def write_ppjd(folder, rows=128):
    """Made-up triplets in the released data set's layout."""
    folder.mkdir()
    answers = "".join(f"\n\n[Assistant {i}'s Answer]\nIt is {i}." for i in (1, 2, 3))
    for split, count in [("train", rows), ("validation", 5)]:
        table = []
        for i in range(count):
            noise(64 + i % 3 * 30, 64, seed=i if split == "train" else 1000 + i).save(picture := io.BytesIO(), "PNG")
            messages = [("system", "Rank them."), ("user", f"<image>\n\n[Question]\nHow many {i}?{answers}")]
            row = {"prompt": [{"role": role, "content": text} for role, text in messages], "data_source": "made up"}
            truth = {"ground_truth": "".join(random.Random(i).sample("ABC", 3))}
            table.append(row | {"images": [{"bytes": picture.getvalue(), "path": None}], "reward_model": truth})
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), folder / f"{split}.parquet")
    return folder


def shortened(model, data, out_dir):
    """The flags that bring a recipe within a CPU's reach: its model, data, lengths and step count."""
    places = [f"--model={model}", f"--train_data={data}", f"--val_data={data}", f"--out_dir={out_dir}"]
    return [*places, "--max_prompt_tokens=256", "--max_response_tokens=26", "--max_steps=2"]


def assert_whole_steps(run, rounding=1e-5):
    """Two steps of 64 prompts by 5 samples, in four updates each, with no case sampled twice."""
    steps, rollouts = read_lines(run / "metrics.jsonl"), read_lines(run / "rollouts.jsonl")
    print([{key: line[key] for key in ("engine_gap", "mixed_groups", "grad_norm", "seconds")} for line in steps[1:]])
    assert all(line["mixed_groups"] > 0.5 and line["grad_norm"] > 0 for line in steps[1:])
    assert [line["step"] for line in steps] == [0, 1, 2] and all(0 < s["engine_gap"] < rounding for s in steps[1:])
    assert Counter(line["id"] for line in rollouts) == dict.fromkeys(range(128), 5)
    assert list(Counter((line["step"], line["update"]) for line in rollouts).values()) == [80] * 8
    assert stored_tensors(run / "final")


def checksum(completion, target):
    """A reward that varies within groups even for a model that writes noise."""
    return zlib.crc32(completion.encode()) % 7 / 6


def generate(engine, prompts, seeds, sampling):
    """For each prompt, a finished sample per seed."""
    groups = [
        [Job(prompt, seed, sampling, Sample([], [])) for seed in row]
        for prompt, row in zip(prompts, seeds, strict=True)
    ]
    list(engine.decode([job for group in groups for job in group]))
    return [[job.sample for job in group] for group in groups]


def update_on_made_up_samples(*arguments):
    """train.update_policy as in a later step. No engine wrote the samples, so there is no sync to check."""
    import train

    with patch.object(train, "require_small_gap"):
        return train.update_policy(*arguments, step=2)


def log_encoded_images(path):
    """From now on, this process adds its rank and a checksum to that file for each image that a Qwen tower encodes."""
    from pj.models.families import Qwen

    encode_images = Qwen.encode_images

    def logged(self, model, pixels):
        if pixels["pixel_values"].std() > 0:  # not the dummy image of a rank that has none
            with open(path, "a") as file:
                print(os.environ["RANK"], zlib.crc32(pixels["pixel_values"].numpy().tobytes()), file=file)
        return encode_images(self, model, pixels)

    Qwen.encode_images = logged


def small_config(model, data, out_dir, **changes):
    settings = {
        "model": str(model),
        "train_data": str(data),
        "val_data": None,
        "out_dir": str(out_dir),
        "engine": "torch",
        "eval_every": 2,
        "prompts_per_step": 4,
        "prompts_per_update": 2,
        "group_size": 3,
        "max_response_tokens": 8,
        "lr": 1e-3,
        "reward": checksum,
        "activation_checkpointing": Path(model).name != "shallow",  # a quarter of an update's time
    }
    return Config(**settings | changes)


def algorithm_of(example):
    """What a shipped config sets that decides an update."""
    config = from_command_line([example])[0]
    return {key: getattr(config, key) for key in ("advantages", "policy_loss", "loss_mean", "kl_coef")}


def write_config(path, config):
    lines = [f"{key} = {value!r}" for key, value in vars(config).items() if not callable(value) and key != "files"]
    if callable(config.reward):
        lines.append(f"from {config.reward.__module__} import {config.reward.__name__} as reward")
    path.write_text("\n".join(lines))
    return path


def stored_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def without_timings(folder):
    lines = read_lines(folder / "metrics.jsonl")
    return [{k: v for k, v in line.items() if not k.endswith(("seconds", "idle_share"))} for line in lines]


def assert_same_run(one, other):
    assert without_timings(one) == without_timings(other)
    assert read_lines(one / "rollouts.jsonl") == read_lines(other / "rollouts.jsonl")
    assert plain.relative_error(stored_tensors(one / "final"), stored_tensors(other / "final")) == 0


def results_in(output):
    """Each rank's, from what tests/measured.py printed."""
    return json.loads(output.partition("\nresults: ")[2].partition("\n")[0])


def run_script(script, *arguments):
    """In this process, which spares its start-up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script.__name__, *map(str, arguments)])
        script.main()


def evaluated(folder, *arguments):
    """evaluate.py's results.json, from folder/out."""
    run_script(evaluate, "--out", folder / "out", *arguments)
    return json.loads((folder / "out/results.json").read_text())


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def command_for(*arguments, ranks=None):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(torchrun if ranks else []), *map(str, arguments)]


def environment(**changes):
    return {**os.environ, "PYTHONPATH": PYTHONPATH, **changes}


def launch(*arguments, ranks=None, check=True, cwd=ROOT, env=None):
    """Run a script as a user would: with python, or with torchrun if `ranks` is given."""
    command = command_for(*arguments, ranks=ranks)
    result = subprocess.run(
        command, cwd=cwd, env=environment(**env or {}), capture_output=True, text=True, timeout=1800
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    assert not check or "in _exitfunc" not in result.stderr, result.stderr[-6000:]  # a finalizer failed at exit
    return result
