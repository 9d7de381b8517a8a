"""Errors and replies in the shapes that public reports show for commercial servers."""

import base64
import json

import pytest
from PIL import ExifTags, Image
from scripted import Raw, completion, refusal, serving, verdict, write_patches
from support import evaluated, noise, read_lines, run_script

import sample
from pj import Judge, UserError

STANDARD = {"model", "messages", "temperature", "top_p", "seed", "max_tokens"}
VLLM_ONLY = ("skip_special_tokens", "chat_template_kwargs")


def judged(script, count=1, **options):
    with serving(script) as (endpoint, log):
        cases = [{"question": f"Q{i}", "responses": ["a"]} for i in range(count)]
        return list(Judge("j", endpoint=endpoint, concurrency=1, **options).judge(cases, temperature=1)), log


@pytest.mark.parametrize(
    "error",
    [
        lambda names: Raw(400, [{"error": {"message": "\n".join(f'Unknown name "{name}"' for name in names)}}]),
        lambda names: Raw(422, {"message": {"detail": [{"loc": ["body", name]} for name in names]}}),
        lambda names: Raw(400, "Bad request"),
        lambda names: Raw(200, {"error": f"Unrecognized: {names}"}, {"x-should-retry": "false"}),
        lambda names: Raw(200, {"error": {"code": 400, "message": "Provider returned an error"}}),
    ],
)
def test_unknown_fields_are_dropped_whatever_the_errors_shape(error, capsys):
    verdicts, log = judged(lambda asked: error(extra) if (extra := asked.body.keys() - STANDARD) else verdict(5), 3)
    assert [own.scores for own in verdicts] == [[5]] * 3 and log[-1].body.keys() == STANDARD
    assert [asked.question for asked in log[-3:]] == ["Q0", "Q1", "Q2"]
    assert capsys.readouterr().err.count("`top_k`") == 1


def test_a_models_name_in_an_error_is_not_taken_for_a_setting():
    def script(asked):
        return refusal(500, "ByteDance-Seed/Seed-1.6 is overloaded") if asked.question == "Q0" else verdict(5)

    _, log = judged(script, 3, retries=0)
    assert all("seed" in asked.body for asked in log)


def openai(body):
    if unknown := sorted(body.keys() & {"top_k", "min_p", "repetition_penalty", *VLLM_ONLY}):
        return refusal(400, f"Unrecognized request arguments supplied: {', '.join(unknown)}")
    if body.get("max_tokens", 0) > 16384:
        return refusal(400, "max_tokens is too large: 32768. This model supports at most 16384 completion tokens")


def openai_reasoning(body):
    if "max_tokens" in body:
        return refusal(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    if unsupported := sorted(body.keys() & {"top_p", "presence_penalty", "frequency_penalty"}):
        return refusal(400, f"Unsupported parameter: '{unsupported[0]}' is not supported with this model.")
    if body.get("temperature", 1) != 1:
        return refusal(400, "Unsupported value: 'temperature' does not support 0.0 with this model.")
    return openai(body)


def gemini(body):
    if unknown := body.keys() - {"model", "messages", "temperature", "top_p", "max_tokens", "presence_penalty"}:
        return Raw(400, [{"error": {"message": "\n".join(f'Unknown name "{name}"' for name in unknown)}}])
    if body["max_tokens"] > 8192:
        return refusal(400, "It has a maxOutputTokens value of 32768 but the supported range is from 1 to 8193")


def anthropic(body):
    if body.keys() >= {"temperature", "top_p"}:
        return refusal(400, "`temperature` and `top_p` cannot both be specified for this model.")
    if body["max_tokens"] > 32000:
        return refusal(400, "max_tokens: 32768 > 32000, which is the maximum allowed number of output tokens")


def mistral(body):
    if extra := body.keys() - (STANDARD - {"seed"}) - {"presence_penalty", "frequency_penalty"}:
        return Raw(422, {"message": {"detail": [{"type": "extra_forbidden", "loc": ["body", name]} for name in extra]}})


def vllm(body):
    if "max_tokens" in body:
        return refusal(400, "'max_tokens' is too large: 32768. This model's maximum context length is 8192 tokens")


def llama_cpp(body):
    if body["messages"][0]["role"] == "system":
        return Raw(500, {"error": {"message": "System role not supported"}})


@pytest.mark.parametrize(
    ("server", "lost", "max_tokens"),
    [
        (openai, {"top_k"}, 16384),
        (openai_reasoning, {"top_k", "top_p", "temperature"}, 32768),
        (gemini, {"top_k", "seed"}, 8192),
        (anthropic, {"top_p"}, 16384),
        (mistral, {"top_k", "seed"}, 32768),
        (vllm, set(), None),
        (llama_cpp, set(), 32768),
    ],
)
def test_a_server_loses_only_the_settings_that_it_refuses(server, lost, max_tokens):
    """A reasoning model accepts the first temperature, and refuses the second."""
    with serving(lambda asked: server(asked.body) or verdict(5)) as (endpoint, log):
        judge = Judge("j", endpoint=endpoint, retries=0)
        assert [judge.score("Q", "a", temperature=temperature).scores for temperature in (1, 0.5)] == [[5]] * 2
    last = log[-1].body
    assert {"temperature", "top_p", "top_k", "seed"} - last.keys() == lost
    assert last.get("max_tokens", last.get("max_completion_tokens")) == max_tokens


@pytest.mark.parametrize(
    "error",
    [
        refusal(429, "Request too large for j on tokens per min (TPM): Limit 5000, Requested 32800."),
        refusal(429, "Exceeded tokens per minute: Limit 5000 Requested 32800"),
        refusal(400, "Range of max_tokens should be [1, 5000]"),
        refusal(422, "`inputs` tokens + `max_new_tokens` must be <= 5100"),
        refusal(402, "This needs more credits, or fewer max_tokens. You can only afford 5000."),
    ],
)
def test_a_limit_over_the_budget_is_lowered_once(error, capsys):
    replies = {"Q0": verdict(5), "Q1": completion("On and on", "length")}

    def script(asked):
        return error if asked.body["max_tokens"] > 5000 else replies[asked.question]

    (whole, cut), log = judged(script, 2)
    assert [asked.body["max_tokens"] for asked in log] == [32768, 16384, 8192, 4096, 4096]
    assert whole.scores == [5] and "cut off at the 4,096" in cut.error
    assert capsys.readouterr().err.count("lowered to 4,096") == 1


@pytest.mark.parametrize(
    "error",
    [
        refusal(429, "Rate limit on tokens per min (TPM): Limit 5000, Used 4900, Requested 200.", Retry_After_Ms=1),
        Raw(200, {"error": {"message": "upstream timed out"}}, {"Retry-After-Ms": "1"}),
    ],
)
def test_a_passing_failure_is_retried_unchanged(error):
    replies = iter([error, verdict(5)])
    [result], log = judged(lambda asked: next(replies))
    assert result.scores == [5] and log[0].body == log[1].body


def test_an_outage_that_quotes_an_accepted_setting_does_not_cost_it():
    def script(asked):
        return refusal(500, "nan with temperature=0.0") if asked.question == "Q1" else verdict(5)

    verdicts, log = judged(script, 3, retries=0)
    assert [found.scores for found in verdicts] == [[5], None, [5]] and "temperature" in log[-1].body


def test_rows_that_the_server_always_refuses_are_no_outage():
    def script(asked):
        return verdict(5) if asked.question in ("Q0", "Q150") else refusal(403, "flagged by moderation")

    verdicts, _ = judged(script, 300, retries=0)
    assert verdicts[150].scores == [5] and not any("not tried" in str(found.error) for found in verdicts)


def test_a_forbidden_first_call_stops_at_once():
    with pytest.raises(UserError, match="refused the key"):
        judged(lambda asked: refusal(403, "Forbidden"), 3)


@pytest.mark.parametrize("error", [Raw(429, {"error": {"code": "insufficient_quota"}}), refusal(402, "Pay up")])
def test_no_credit_stops_at_once(error):
    with serving(lambda asked: error) as (endpoint, log), pytest.raises(UserError, match="out of credit"):
        judge = Judge("j", endpoint=endpoint, concurrency=1)
        list(judge.judge([{"question": i, "responses": ["a"]} for i in range(9)]))
    assert len(log) == 1


@pytest.mark.parametrize("ending", ["abort", "error", "content_filter", "RECITATION"])
def test_a_reply_that_was_broken_off_is_not_kept(ending, tmp_path):
    replies = iter([completion(verdict(2), ending), verdict(5)])
    with serving(lambda asked: next(replies)) as (endpoint, _):
        with pytest.raises(UserError, match="broke off"):
            Judge("j", endpoint=endpoint, replies=tmp_path).score("Q", "a")
        assert Judge("j", endpoint=endpoint, replies=tmp_path).score("Q", "a").scores == [5]


@pytest.mark.parametrize(
    ("content", "scores"),
    [
        ([{"type": "text", "text": "<answer>"}, {"type": "text", "text": "7</answer>"}], [7]),
        ([{"thinking": [{"text": "<answer>2</answer>?"}]}, {"type": "text", "text": "<answer>7</answer>"}], [7]),
        ("<think>Hm</think><answer><|begin_of_box|>7<|end_of_box|></answer>", [7]),
        ("◁think▷<answer>2</answer>?◁/think▷<answer>7</answer>", [7]),
        ("[THINK]<answer>2</answer>?[/THINK]I can't say.", None),
        ("◁think▷<answer>2</answer>", None),
    ],
)
def test_other_shapes_of_content(content, scores):
    assert judged(lambda asked: completion(content))[0][0].scores == scores


def test_only_an_images_upright_pixels_are_sent(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "A secret camera"
    noise(20, 10).save(small := tmp_path / "a.jpg", exif=exif, comment="A secret place")
    exif[ExifTags.Base.Orientation] = 6
    noise(1400, 1000).save(turned := tmp_path / "b.jpg", exif=exif)
    with serving(lambda asked: verdict(5)) as (endpoint, log):
        Judge("j", endpoint=endpoint).score("Q", "a", [small, turned])
    urls = [part["image_url"]["url"] for part in log[0].body["messages"][1]["content"][:2]]
    sent = [base64.b64decode(url.partition(",")[2]) for url in urls]
    assert b"secret" in small.read_bytes() and not any(b"secret" in file or len(file) > 3_500_000 for file in sent)
    assert log[0].images[0].tobytes() == Image.open(small).tobytes() and log[0].images[1].size == (1000, 1400)


def test_replies_that_are_all_in_another_format_are_an_error_and_are_kept(tmp_path, capsys):
    with serving(lambda asked: json.dumps({"score": 6})) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--data", write_patches(tmp_path)]
        for run in (
            lambda: run_script(sample, *flags, "--out", tmp_path / "v.jsonl"),
            lambda: evaluated(tmp_path, *flags),
        ):
            with pytest.raises(SystemExit, match="2"):
                run()
            error = capsys.readouterr().err.partition("error: ")[2]
            assert '{"score": 6}' in error and "<answer>N</answer>" in error
    assert len(read_lines(tmp_path / "v.jsonl")) == 6 and (tmp_path / "out/results.json").exists()


def test_a_server_that_fails_every_call_is_named(tmp_path, capsys):
    with serving(lambda asked: refusal(500, "broken")) as (endpoint, _), pytest.raises(SystemExit, match="2"):
        run_script(sample, "--ckpt", "j", "--endpoint", endpoint, "--retries", 0, "--data", write_patches(tmp_path))
    assert "the server failed 6 calls" in capsys.readouterr().err
