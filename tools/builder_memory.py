"""The data builder's peak memory on a small source and a large one: python tools/builder_memory.py 32000 320000

The source is a made-up MMPR folder with an image for each row. A script stands in for the generator, in this process,
since a million calls over HTTP would take an hour. All else is real, the saving of every reply too.
"""

import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

from PIL import Image

from pj.builders import ppjd
from pj.inference.calls import Call, Reply

SOURCES = 42
RESPONSE = "The picture has a number of dots, which I count one by one. " * 8 + "Final answer: {}"
REPLY = {"response_is_right": True, "facts": ["a", "b", "c"], "first_differs": True, "second_differs": True}
REPLY |= {"changed_facts": ["7 -> 8"], "misread": RESPONSE.format(8), "misreasoned": RESPONSE.format(9)}


def write_mmpr(folder: Path, rows: int) -> None:
    meta = {f"set{n}": {"root": f"images/{n}", "annotation": f"{n}_correctness_rules.jsonl"} for n in range(SOURCES)}
    (folder / "meta.json").write_text(json.dumps(meta))
    for n, entry in enumerate(meta.values()):
        (folder / entry["root"]).mkdir(parents=True)
        with (folder / entry["annotation"]).open("w") as file:
            for i in range(n, rows, SOURCES):
                image = Image.frombytes("RGB", (16, 16), random.Random(i).randbytes(768))
                image.save(folder / entry["root"] / f"{i}.bmp")
                row = {"image": f"{i}.bmp", "question": f"How many in {i}?", "chosen": RESPONSE.format(7)}
                file.write(json.dumps(row | {"answer_gt": "7"}) + "\n")


def scripted(_model: Any, calls: dict[str, Call], _sampling: Any) -> Iterator[Reply]:
    return (Reply(json.dumps(REPLY), complete=True, key=key) for key in calls)


def measure(rows: int) -> None:
    with tempfile.TemporaryDirectory() as name, open(f"{name}/log", "w") as log:
        write_mmpr(Path(name), rows)
        began = time.monotonic()
        with patch("pj.inference.server.ServerModel.complete", scripted), redirect_stdout(log), redirect_stderr(log):
            ppjd.build(name, f"{name}/out", count=rows, model="scripted", endpoint="http://127.0.0.1/never-called")
        built = json.loads(Path(name, "out/summary.json").read_text())["rows_out"]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{built} triplets: {peak:.0f} MiB at the peak, {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pool.map(measure, map(int, sys.argv[1:]), chunksize=1)
