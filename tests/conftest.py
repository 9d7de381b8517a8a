import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel, and their tensors are small
os.environ["WANDB_MODE"] = "offline"

import small_models
import torch
from support import write_cases

from pj.runtime import devices

# These run only when named: `make test-vllm`, `make test-gpu`, `make test-install`.
collect_ignore = ["vllm_engine", "gpu", "installed"]


@pytest.fixture(scope="session", autouse=True)
def process_group():
    with devices.process_group():
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(name) is the folder of a small model from small_models.py, built on first use."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            torch.manual_seed(0)
            small_models.build(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def cases_file(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("cases"))
