"""torch is imported only inside fixtures, since the controller of xdist reads this file before any worker starts."""

import gc
import os
import random
import signal
import sys
from unittest.mock import patch

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel, and their tensors are small
os.environ["WANDB_MODE"] = "offline"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # pj sets it too, but a test may import the hub client first

# gloo's thread spins on a lock whose holder it has preempted. Under this policy, which children inherit, it can't.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These run only when named: `make test-vllm`, `make test-gpu`, `make test-install`.
collect_ignore = ["vllm_engine", "gpu", "installed"]

# These go first, so that no worker is left alone with a long file at the end.
LONGEST = [
    "test_faults",
    "test_training",
    "test_exactness",
    "test_families",
    "test_scale",
    "test_gpu_machine",
    "test_lora",
    "test_building",
]


def pytest_addoption(parser):
    parser.addoption("--model", help="a model's folder, for tests/models/test_families.py to check in place of ours")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would order the files by their number of tests


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that last, and the garbage collector would go through them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))


@pytest.fixture(scope="session", autouse=True)
def process_group():
    from pj.runtime import devices

    with devices.process_group():
        yield


@pytest.fixture(autouse=True)
def isolated():
    """Reading a config adds to sys.path, and libraries set environment variables and seeds."""
    import torch

    random.seed(0)
    torch.manual_seed(0)
    with patch.dict(os.environ), patch.object(sys, "path", sys.path.copy()):
        yield


@pytest.fixture
def unchecked_sync(monkeypatch):
    """For tests that count the steps' passes: leave out the check of the first sync, which makes some of its own."""
    import train

    monkeypatch.setattr(
        train, "sync_and_check", lambda sampler, *_: sampler.engine.sync(train.full_weights(sampler.policy))
    )


@pytest.fixture
def validates_on_anything(monkeypatch):
    """For stored runs, which validated on their own training rows."""
    monkeypatch.setattr("pj.training.dataset._without_taught", lambda validation, *_: (validation, []))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(name) is the folder of a small model from small_models.py, built on first use."""
    import small_models

    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            small_models.build(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def cases_file(tmp_path_factory):
    from support import write_cases

    return write_cases(tmp_path_factory.mktemp("cases"))
