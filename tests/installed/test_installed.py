"""The wheel, and a git URL, in a clean environment away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from support import ROOT, read_lines, write_class_folders, write_lines

# Bytecode must be written, or each command would compile torch and transformers anew.
ENVIRONMENT = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
HEAVY = re.compile(r"torch|torchvision|triton|nvidia[-_].*")


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, without what an earlier build may have left in it."""
    folder = tmp_path_factory.mktemp("source") / "perception-judge"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "build", "runs", "results", "data", "*.egg-info")
    shutil.copytree(ROOT, folder, ignore=leftovers)
    shutil.copytree(ROOT / "pj/data", folder / "pj/data", ignore=leftovers)
    (folder / "data").mkdir()
    for script in ROOT.glob("data/*.py"):
        shutil.copy(script, folder / "data")
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


def install(folder, *arguments):
    return run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", *arguments)


def link_files(package, site_packages):
    for file in package.files:
        if file.parts[0] != ".." and file.suffix != ".pyc":  # its scripts would start our own Python
            (site_packages / file).parent.mkdir(parents=True, exist_ok=True)
            (site_packages / file).unlink(missing_ok=True)  # NVIDIA's packages share some files
            (site_packages / file).symlink_to(file.locate())


@pytest.fixture(scope="module")
def commands(wheel, tmp_path_factory):
    """Only the wheel's declared dependencies. torch's gigabytes are linked, which saves unpacking them again."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    [site_packages] = folder.glob("lib/*/site-packages")
    heavy = {package.name: package for package in distributions() if HEAVY.fullmatch(package.name)}
    for package in heavy.values():
        link_files(package, site_packages)
    asked_for = re.findall(r"Requirement already satisfied: ([\w-]+)", install(folder, wheel))
    assert set(map(canonicalize_name, heavy)) <= set(map(canonicalize_name, asked_for)), "linked, but not a dependency"
    yield folder / "bin"
    shutil.rmtree(folder)  # hundreds of megabytes, which pytest would keep


def test_the_wheel_holds_the_whole_package_and_nothing_beside_it(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    package = {
        str(path.relative_to(ROOT)) for kind in ("py", "html", "md") for path in (ROOT / "pj").rglob(f"*.{kind}")
    }
    shipped = ["train.py", "sample.py", "evaluate.py", *(path.relative_to(ROOT) for path in ROOT.glob("configs/*.*"))]
    shipped += ["data/labelled.py", "data/ppjd.py"]
    assert held == package | {f"pj/shipped/{name}" for name in shipped}


def test_train_alone_and_under_torchrun_then_judge_and_evaluate(commands, tmp_path):
    run(commands / "pj-train", "tiny", "--max_steps=1", cwd=tmp_path)
    torchrun = [commands / "python", "-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--no-python"]
    assert "ranks: 2" in run(*torchrun, commands / "pj-train", "tiny", "--max_steps=2", cwd=tmp_path)
    assert [line["step"] for line in read_lines(tmp_path / "runs/tiny/metrics.jsonl")] == [0, 1, 2]

    case = read_lines(tmp_path / "data/shapes/validation.jsonl")[0]
    flags = ["--image", Path("data/shapes", case["images"][0]), "--question", case["question"]]
    flags += [word for response in case["responses"] for word in ("--response", response)]
    assert "ranking: " in run(commands / "pj-sample", "--ckpt", "runs/tiny", *flags, cwd=tmp_path)

    run(commands / "pj-evaluate", "--ckpt", "runs/tiny", "--limit", 8, cwd=tmp_path)
    assert json.loads((tmp_path / "results/tiny/results.json").read_text())["metrics"]["perception/easy_accuracy"] > 0.5
    assert "<html" in (tmp_path / "results/tiny/report.html").read_text()


def test_both_builders(commands, tmp_path):
    write_class_folders(tmp_path / "photos", {"cat": 5, "dog": 5, "owl": 5})
    run(commands / "pj-data", "labelled", "--source", "photos", "--question", "What?", "--out", "one", cwd=tmp_path)
    cases = read_lines(tmp_path / "one/train.jsonl")
    assert len(cases) >= 12 and "<html" in (tmp_path / "one/samples.html").read_text()

    texts = {"chosen": "Answer: 1", "rejected_perception_1": "Answer: 2", "rejected_perception_2": "Answer: 3"}
    rows = [{"__normalized__": {"image_path": case["images"][0], "question": "Q", **texts}} for case in cases]
    run(commands / "pj-data", "ppjd", "--source", write_lines(tmp_path / "one/rows.jsonl", rows), cwd=tmp_path)
    assert json.loads((tmp_path / "data/ppjd/summary.json").read_text())["train"] >= 10
    assert run(commands / "pj-data", "ppjd", "--help").startswith("usage: pj-data ppjd")


def test_a_git_url_installs_the_same_files(source, wheel, commands, tmp_path):
    install(commands.parent, "--no-deps", "--force-reinstall", f"git+{source.as_uri()}")
    [installed] = commands.parent.glob("lib/*/site-packages")
    archive = zipfile.ZipFile(wheel)
    for name in archive.namelist():
        assert ".dist-info/" in name or (installed / name).read_bytes() == archive.read(name)
    assert run(commands / "pj-train", "--help", cwd=tmp_path).startswith("usage: pj-train")
