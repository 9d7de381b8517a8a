"""`vllm_args` as a key, a flag and an option. tests/vllm_engine/ gives them to the real engine."""

import json

import pytest
from support import NGRAM_DRAFTS, read_lines, run_script

import sample
from pj import Judge, UserError
from pj.config_files import from_command_line


def configured(text):
    return from_command_line(["qwen3_4b", f"--vllm_args={text}"])[0]


def test_the_flag_is_json_and_is_stored_with_the_config():
    assert configured(json.dumps(NGRAM_DRAFTS)).to_json()["vllm_args"] == NGRAM_DRAFTS
    assert configured("None").vllm_args is from_command_line(["qwen3_4b"])[0].vllm_args is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("kv_cache_dtype=fp8", "expected a JSON object"),
        ("[1]", "a valid dict"),
        ('{"speculative_config": "ngram"}', "expected a dict"),
        ('{"gpu_memory_utilization": 0.9}', "use engine_memory"),
        ('{"enable_sleep_mode": false}', "inside this process"),
        ('{"logprobs_mode": "processed_logprobs"}', "the log-probs depend"),
        ('{"speculative_config": {"method": "eagle3", "model": "a/b"}}', "not synced"),
        ('{"spec_model": "a/b"}', "not synced"),
        ('{"speculative_config": {"method": "ngram", "rejection-sample-method": "synthetic"}}', "what is sampled"),
    ],
)
def test_what_would_break_the_run_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        configured(text)


def test_a_judge_refuses_them_too(models):
    with pytest.raises(UserError, match="the log-probs depend"):
        Judge(models("shallow"), vllm_args={"dtype": "half"})
    with pytest.raises(UserError, match="is for a local model"):
        Judge("name", endpoint="http://127.0.0.1:1/v1", vllm_args=NGRAM_DRAFTS)


def test_a_reply_is_reused_only_under_the_same_arguments(models, cases_file, tmp_path):
    def saved_after(*flags):
        common = ["--ckpt", models("shallow"), "--data", cases_file, "--max_response_tokens", 2]
        run_script(sample, *common, "--out", tmp_path / "v.jsonl", *flags)
        return sum(len(read_lines(path)) for path in tmp_path.glob("v.jsonl.replies/*"))

    assert saved_after() == saved_after("--vllm_args", "{}") == 8
    assert saved_after("--vllm_args", '{"a": 1, "b": 2}') == saved_after("--vllm_args", '{"b": 2, "a": 1}') == 16
