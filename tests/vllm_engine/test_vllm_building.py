"""The data builder's requests, put to a real model in real vLLM."""

import json
import shutil

import pytest
import torch
from serve import vllm_serve
from support import launch, read_lines, shared, write_lines

from pj.models.folders import model_folder
from pj.models.prompt import PromptEncoder


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the server is set up for a CPU")
@pytest.mark.parametrize(("where", "rows"), [("served", 24), ("local", 3)])
def test_smolvlm_takes_the_requests_and_keeps_to_their_schemas(where, rows, tmp_path):
    """It is too weak to write good triplets, so the yield is only printed."""
    graded = shared("mathvision/graded.jsonl")
    answers = read_lines(graded)[:rows]
    for row in answers:
        row["response"] = next(response["text"] for response in row.pop("responses") if response["correct"])
    write_lines(tmp_path / "rows.jsonl", answers)
    model = shutil.copytree(model_folder("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "model")
    PromptEncoder(model, {}, 512 * 512).processor.save_pretrained(model)  # one tile for each image, in place of 17
    command = ["data/ppjd.py", "--source", tmp_path / "rows.jsonl", "--images", graded.parent, "--model", model]
    command += ["--max_response_tokens", 200, "--out", tmp_path / "out"]
    if where == "served":
        with vllm_serve(model, tmp_path / "log") as endpoint:
            result = launch(*command, "--endpoint", endpoint, check=False)
    else:
        result = launch(*command, "--engine", "vllm", check=False)
    print(result.stdout, result.stderr[-3000:])
    assert result.returncode == 0 or "no row has given a triplet" in result.stderr
    assert "failed" not in " ".join(row["reason"] for row in read_lines(tmp_path / "out/dropped.jsonl"))
    replies = [row for path in tmp_path.glob("out/replies/*") for row in read_lines(path)]
    whole = [json.loads(row["text"], strict=False) for row in replies if row["complete"]]
    fields = sorted({key for reply in whole for key in reply})
    print(f"{len(replies)} replies, {len(whole)} of them whole, with the fields {fields}")
    assert whole and all(row["text"].lstrip().startswith("{") for row in replies)
