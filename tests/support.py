"""Data and launchers that the tests share."""

import json
import os
import random
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from PIL import Image

from pj.config import Config

ROOT = Path(__file__).parent.parent


def shared(name):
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


def checksum(completion, target):
    """A reward that varies within groups even for a model that writes noise."""
    return zlib.crc32(completion.encode()) % 7 / 6


def small_config(model, data, out_dir, **changes):
    settings = {
        "model": str(model),
        "train_data": str(data),
        "val_data": None,
        "out_dir": str(out_dir),
        "engine": "torch",
        "prompts_per_step": 4,
        "prompts_per_update": 2,
        "group_size": 3,
        "max_response_tokens": 8,
        "lr": 1e-3,
        "reward": checksum,
    }
    return Config(**settings | changes)


def write_config(path, config):
    lines = [f"{key} = {value!r}" for key, value in vars(config).items() if not callable(value)]
    if callable(config.reward):
        lines.append(f"from {config.reward.__module__} import {config.reward.__name__} as reward")
    path.write_text("\n".join(lines))
    return path


def launch(*arguments, ranks=None, check=True, cwd=ROOT, env=None):
    """Run a script as a user would: with python, or with torchrun if `ranks` is given."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    command = [sys.executable, *(torchrun if ranks else []), *map(str, arguments)]
    paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **(env or {})}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
