"""`vllm_args` on the real engine, and a sync that misses a weight."""

import json

import small_models
import torch
from forked import call, launch_ranks
from support import NGRAM_DRAFTS, held_out, read_lines, small_config, write_config

ROUNDING = 0.06 if torch.cuda.is_available() else 1e-5  # of the mean gap, in bf16 and in fp32


def test_drafts_save_passes_and_change_no_token(cases_file, tmp_path):
    """With top_k = 1, sampling has one outcome too. Validation's loops are stopped in the middle of a draft."""
    small_models.build("qwen3", model := tmp_path / "model", initializer_range=0.07)  # it writes runs of one token
    options = {"val_data": held_out(cases_file), "max_steps": 1, "lr": 0.0, "max_response_tokens": 170, "group_size": 2}
    options |= {"top_k": 1, "temperature": 0.6, "importance_cap": 2.0, "max_pixels": 80 * 80}
    path = write_config(tmp_path / "config.py", small_config(model, cases_file, tmp_path / "plain", **options))
    launch_ranks("train.py", path)
    flags = ["--engine=vllm", f"--vllm_args={json.dumps(NGRAM_DRAFTS)}", f"--out_dir={tmp_path / 'drafts'}"]
    assert launch_ranks("train.py", path, *flags).count("KV cache holds") == 1

    plain, drafts = (read_lines(tmp_path / run / "metrics.jsonl")[1] for run in ("plain", "drafts"))
    assert 0 < drafts["engine_gap"] < ROUNDING
    if not torch.cuda.is_available():  # bf16 breaks near ties differently in each engine
        for log in ("val_verdicts.jsonl", "rollouts.jsonl"):
            assert read_lines(tmp_path / "drafts" / log) == read_lines(tmp_path / "plain" / log)
        assert drafts["val/response_tokens"] == plain["val/response_tokens"]
        assert drafts["decode_passes"] < 0.8 * plain["decode_passes"]


def expanded_for_drafts(values, ends):
    from pj.engines.vllm_support import _expand_batch_to_tokens

    return _expand_batch_to_tokens(torch.tensor(values), torch.tensor(ends, dtype=torch.int32), ends[-1], 0, 1).tolist()


def test_each_draft_gets_its_requests_temperature():
    assert call(expanded_for_drafts, [0.5, 0.75, 0.0, 0.25], [2, 2, 5, 6]) == [0.5, 0.5, 1, 1, 1, 0.25]


def kept_by_top_2(rows):
    from pj.engines.vllm_support import _top_k_top_p_of_drafts

    logits = torch.tensor([1.0, 3.0, 2.0]).repeat(rows, 1)
    return _top_k_top_p_of_drafts(logits, torch.full([rows], 2), None).isfinite().tolist()


def test_top_k_alone_works_with_any_number_of_drafts():
    assert call(kept_by_top_2, 0) == [] and call(kept_by_top_2, 1) == [[False, True, True]]


def with_our_all_reduce_settings(vllm_args):
    from pj.engines.vllm_support import ONLY_NCCL, _merged

    return _merged(ONLY_NCCL, vllm_args)


def test_a_nested_argument_keeps_our_settings_beside_it():
    compilation = {"cudagraph_mode": "PIECEWISE"}
    assert call(
        with_our_all_reduce_settings, {"compilation_config": compilation, "disable_custom_all_reduce": False}
    ) == {
        "compilation_config": compilation | {"pass_config": {"fuse_allreduce_rms": False}},
        "disable_custom_all_reduce": False,
    }


def test_a_sync_that_misses_one_weight_stops_the_run_before_it_samples(models, cases_file, tmp_path):
    config = small_config(models("qwen3"), cases_file, tmp_path / "run", engine="vllm")
    path = write_config(tmp_path / "config.py", config)
    path.write_text(f"""{path.read_text()}
from pj.vllm_engine import VllmEngine

def _incomplete(self, weights, sync=VllmEngine.sync):
    sync(self, ((name, weight) for name, weight in weights if "layers.0.mlp.down_proj" not in name))

VllmEngine.sync = _incomplete
""")
    launch_ranks("train.py", path, status=2)
    assert not read_lines(tmp_path / "run/rollouts.jsonl")
