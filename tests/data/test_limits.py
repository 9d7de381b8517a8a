"""The limits of docs/data.md, and that data never makes the product fetch a URL, run code or unpickle."""

import io
import json
import os
import pickle
import resource
import shutil
import struct
import tracemalloc
import zlib
from contextlib import contextmanager
from pathlib import Path

import jinja2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as dcp
from PIL import EpsImagePlugin, Image
from support import noise, write_lines

from pj.case import Case
from pj.config import Config
from pj.data.rows import read_cases
from pj.images import ImageSpool, digest, load_image
from pj.models.lora import Adapter
from pj.models.prompt import PromptEncoder
from pj.models.weights import StoredWeights
from pj.runtime.errors import UnusableRow, UserError
from pj.training import checkpoint
from pj.training.dataset import usable_cases

ROW = {"question": "Q", "responses": ["a", "b"]}


@contextmanager
def holding_under(size):
    """Of Python's own memory, at any moment."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def reasons_for(folder, *changes):
    """Of each skipped row, by its line."""
    _, skipped = read_cases(str(write_lines(folder / "a.jsonl", [ROW | change for change in changes])), "train")
    return {int(row.where.rpartition(" ")[2]): row.reason for row in skipped}


def png_claiming(width, height):
    """It lacks the pixels, so only a refusal from its header can name its size."""
    noise(1, 1).save(buffer := io.BytesIO(), "PNG")
    png = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_too_many_pixels_are_refused_from_the_header(pillows_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    with pytest.raises(UnusableRow, match=r"limit of 178,?956,?970 pixels"):
        load_image(png_claiming(13_400, 13_400))


def test_the_limits_of_a_case(tmp_path):
    (tmp_path / "a.png").write_bytes(png_claiming(10_000, 5_000))
    within = [{"images": ["gone.png"] * 256}, {"images": ["a.png"] * 10}, {"question": "?" * 4_999_998}]
    over = [{"images": ["gone.png"] * 257}, {"images": ["a.png"] * 11}, {"question": "?" * 4_999_999}]
    assert reasons_for(tmp_path, *within, *over) == {
        4: "it has 257 images, over the limit of 256",
        5: "its images have 550,000,000 pixels, over the limit of 500,000,000",
        6: "it has 5,000,001 characters of text, over the limit of 5,000,000",
    }


def test_a_full_temporary_disk_is_named():
    spool, (soft, hard) = ImageSpool(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
    try:
        with pytest.raises(UserError, match="set TMPDIR"):
            spool.put(bytes(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_deep_nesting_is_refused(tmp_path):
    for name, start in [("a.json", ""), ("a.jsonl", '{"a": ')]:
        (tmp_path / name).write_text(start + "[" * 500_000)
        with pytest.raises(UserError, match=r"(?i)recursion|stack overflow"):
            read_cases(str(tmp_path / name), "train")


def test_training_keeps_embedded_images_out_of_memory(tmp_path):
    pictures = []
    for seed in range(100):
        noise(200 + seed, 200, seed).save(picture := io.BytesIO(), "BMP")
        pictures.append(picture.getvalue())
    pq.write_table(pa.Table.from_pylist([ROW | {"images": [each]} for each in pictures]), tmp_path / "a.parquet")
    arrows_before = pa.total_allocated_bytes()
    with holding_under(sum(map(len, pictures)) / 5):
        cases, _ = usable_cases(str(tmp_path / "a.parquet"), "train", lambda case: load_image(case.images[0]), Config())
    assert pa.total_allocated_bytes() <= arrows_before
    assert load_image(cases[42].images[0]).tobytes() == noise(242, 200, 42).tobytes()


def test_urls_are_no_images(tmp_path):
    urls = ["HTTPS://example.invalid/a.png", "s3://bucket/a.png", {"path": "hf://datasets/a/b/a.png"}]
    reasons = reasons_for(tmp_path, {}, *({"image": url} for url in urls))
    assert len(reasons) == 3 and all("never fetched" in reason for reason in reasons.values())


def test_pipes_and_huge_files_are_never_opened(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.jsonl")
    (huge := tmp_path / "huge.png").touch()
    os.truncate(huge, 2**30 + 1)  # sparse
    for use in (load_image, digest):
        for path, reason in [(pipe, "not an ordinary file"), (huge, "over the limit of 1,073,741,824 bytes")]:
            with pytest.raises(UnusableRow, match=reason):
                use(path)
    with pytest.raises(UserError, match="an ordinary file"):
        read_cases(str(pipe), "train")


def test_postscript_never_reaches_ghostscript(monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_: pytest.fail("it was run"))
    noise(8, 8).save(eps := io.BytesIO(), "EPS")
    fields = [(3, 60, b"\1\0"), (3, 20, b"\10"), (3, 30, b"\10"), (3, 120, b"\5"), (8, 10, eps.getvalue())]
    iptc = b"".join(struct.pack(">BBBH", 0x1C, record, tag, len(value)) + value for record, tag, value in fields)
    for content in (eps.getvalue(), iptc):
        with pytest.raises(UnusableRow, match="can hold a program"):
            load_image(content)


class Touch:
    """Unpickling it makes the file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoints_pickles_are_not_run(tmp_path):
    layer, saved, mark = torch.nn.Linear(2, 2, bias=False), tmp_path / "step", tmp_path / "ran"
    dcp.save({"model": {"weight": Touch(mark)}}, checkpoint_id=saved)
    (saved / "progress.json").write_text('{"format": 3}')  # which has no digests to fail first
    with pytest.raises(UserError, match="can't be loaded"):
        checkpoint.load(saved, layer)
    (saved / ".metadata").write_bytes(pickle.dumps(Touch(mark)))
    with pytest.raises(UserError, match=r"names pathlib.*touch, which could run code"):
        checkpoint.load(saved, layer)
    assert not mark.exists()


def test_a_model_folders_code_is_not_run(models, tmp_path):
    model, mark = shutil.copytree(models("shallow"), tmp_path / "model"), tmp_path / "ran"
    (model / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    classes = dict.fromkeys(["AutoConfig", "AutoProcessor", "AutoImageProcessor", "AutoVideoProcessor"], "custom.Own")
    for path in model.glob("*config.json"):
        auto_map = classes | {"AutoTokenizer": ["custom.Own", "custom.Own"]}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map, "trust_remote_code": True}))
    assert PromptEncoder(model, {}).prompt(Case(question="Q", responses=("a",))).tokens

    (model / "chat_template.jinja").write_text(f"{{{{ lipsum.__globals__.os.mkdir({str(mark)!r}) }}}}")
    with pytest.raises((jinja2.exceptions.SecurityError, UserError), match="unsafe"):
        PromptEncoder(model, {}).prompt(Case())

    (model / "model.safetensors").unlink()
    (model / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(Touch(mark), model / name)
    for load in (lambda: StoredWeights(model), lambda: Adapter(model, "adapter")):
        with pytest.raises(UserError, match=r"\.bin.*never loaded"):
            load()
    assert not mark.exists()
