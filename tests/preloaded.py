"""What forked.py's server imports once, for every rank: the scripts' modules, and those that libraries load late."""

import gc
from importlib import import_module
from importlib.util import find_spec

MODULES = ["train", "evaluate", "support", "pj.engines.torch_engine", "pj.inference.local", "PIL.PngImagePlugin"]
MODULES += ["pj.training.sft", "pj.training.dry_run"]
for name in ("qwen3_vl", "qwen2_5_vl", "idefics3"):
    MODULES += [f"transformers.models.{name}.{part}_{name}" for part in ("modeling", "processing")]
MODULES += [
    "transformers.models.idefics3.image_processing_idefics3",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen2_vl.video_processing_qwen2_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
]
if find_spec("vllm"):
    MODULES += ["pj.vllm_engine", "vllm.v1.worker.cpu_worker"]  # ours first: it sets vLLM's environment
    MODULES += [f"vllm.model_executor.models.{name}" for name in ("qwen3_vl", "qwen2_5_vl", "idefics3", "llama")]

gc.disable()
for name in MODULES:
    import_module(name)
gc.freeze()  # or collecting in a rank would copy every page that it shares with the server
gc.enable()
