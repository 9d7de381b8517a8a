PYTHON ?= python3
SEED ?= 0
MINUTES ?= 10
export UV_COMPILE_BYTECODE ?= 1

.PHONY: setup setup-bench demo lint test test-vllm test-install test-slow test-gpu bench-gpu

setup: .venv/installed

setup-bench: .venv/installed-bench

demo: setup
	.venv/bin/python train.py configs/tiny.py --seed=$(SEED)
	.venv/bin/python evaluate.py --ckpt runs/tiny-start runs/tiny

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# The tests compare in fp32, so they stay on the CPU even where there is a GPU.
test: setup
	CUDA_VISIBLE_DEVICES= .venv/bin/python -m pytest -n 2 --dist loadfile

# Two at a time on a CPU; on a GPU the engines would compete for its memory.
test-vllm: .venv-vllm/installed
	.venv-vllm/bin/python -m pytest tests/vllm_engine -n $$(.venv-vllm/bin/python -c 'import torch; print(0 if torch.cuda.is_available() else 2)')

test-install: setup
	CUDA_VISIBLE_DEVICES= .venv/bin/python -m pytest tests/installed

test-slow: setup .venv-vllm/installed
	CUDA_VISIBLE_DEVICES= .venv/bin/python -m pytest -m slow -s
	.venv-vllm/bin/python -m pytest tests/vllm_engine -m slow -s
	CUDA_VISIBLE_DEVICES= .venv-vllm/bin/python -m pytest tests/gpu -q -rN --rehearse --minutes 60

# The Python in use comes first, since a GPU machine has its own torch.
HAS_TORCH = -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null
WITH_TORCH = $(shell for p in $(PYTHON) .venv-vllm/bin/python .venv/bin/python; do $$p $(HAS_TORCH) && echo $$p && break; done)
GPU_PYTHON = $(or $(WITH_TORCH),$(error $(PYTHON) has no torch, so it can't use a GPU: pip install -r requirements.txt))

test-gpu:
	$(GPU_PYTHON) -m pytest tests/gpu -q -rN --tb=short --disable-warnings --minutes $(MINUTES)

bench-gpu:
	$(GPU_PYTHON) bench.py --only passes engine_gpu long_tail_gpu drafts_gpu fp8_cache_gpu all_reduce_gpu flash_attn_gpu --json bench.json

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -e '.[dev,wandb]'
	touch $@

.venv/installed-bench: .venv/installed
	.venv/bin/pip install --quiet -e '.[bench]'
	touch $@

# A second environment, because vLLM pins its own torch. Its wheel has no CPU kernels, so without a GPU we build them.
# uv fetches and unpacks its 9 GB several times faster than pip.
.venv-vllm/installed: pyproject.toml tools/vllm_cpu_kernels.py
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet uv
	.venv-vllm/bin/uv pip install --quiet --python .venv-vllm -e '.[vllm]' pytest pytest-xdist
	.venv-vllm/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' \
		|| .venv-vllm/bin/python tools/vllm_cpu_kernels.py
	touch $@
