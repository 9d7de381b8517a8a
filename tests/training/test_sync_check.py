"""An engine that doesn't hold the policy's weights stops the run, and nothing is trained on its samples."""

from dataclasses import replace
from itertools import count

import forked
import pytest
import torch
from support import assert_same_run, held_out, read_lines, small_config, write_config

import train
from pj.engines import torch_engine
from pj.engines.torch_engine import TorchEngine
from pj.runtime.errors import UserError

SYNCS_AT_START = 3  # the engine's own from disk, and the two round the check


def damage_syncs(monkeypatch, first, factor):
    sync, numbers = TorchEngine.sync, count(1)

    def damaged(self, weights):
        scale = factor if next(numbers) >= first else 1
        sync(self, ((name, scale * weight if "down_proj" in name else weight) for name, weight in weights))

    monkeypatch.setattr(TorchEngine, "sync", damaged)


@pytest.mark.parametrize("factor", [0.5, torch.nan])
def test_a_broken_first_sync_stops_the_run_before_any_rollout(factor, models, cases_file, tmp_path, monkeypatch):
    damage_syncs(monkeypatch, 1, factor)
    monkeypatch.setattr(torch_engine, "pick_tokens", lambda logits, *_: torch.full([len(logits)], 40))
    with pytest.raises(UserError, match="isn't sampling from the policy"):
        train.train(small_config(models("shallow"), cases_file, tmp_path, val_data=held_out(cases_file)))
    assert not any(read_lines(tmp_path / log) for log in ("rollouts.jsonl", "val_verdicts.jsonl", "metrics.jsonl"))


@pytest.mark.parametrize(("is_validated", "steps"), [(False, 3), (True, 3), (True, 2)])
def test_a_later_one_saves_the_last_sound_step(is_validated, steps, models, cases_file, tmp_path, monkeypatch):
    """The sync after step 2 is broken. That step's validation must not be kept either, even if it is the last."""
    options = {"epochs": 2, "max_steps": steps, "val_data": held_out(cases_file) if is_validated else None}
    config = small_config(models("shallow"), cases_file, tmp_path / "broken", **options)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="isn't sampling from the policy"):
        damage_syncs(patch, SYNCS_AT_START + 2, -3)
        train.train(config)
    assert max((tmp_path / "broken/checkpoints").iterdir()).name == "step-00000002"
    train.train(config)
    train.train(replace(config, out_dir=str(tmp_path / "whole")))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_one_ranks_broken_sync_saves_and_ends_both(models, cases_file, tmp_path):
    """That rank has no sample in the first minibatch."""
    config = small_config(models("shallow"), cases_file, tmp_path / "run", prompts_per_update=1)
    path = write_config(tmp_path / "config.py", config)
    path.write_text(f"""{path.read_text()}
import os
from pj.engines.torch_engine import TorchEngine

def _damaged(self, weights, sync=TorchEngine.sync, calls=[]):
    calls.append(1)
    scale = 0.5 if os.environ["RANK"] == "1" and len(calls) > {SYNCS_AT_START} else 1
    sync(self, ((name, scale * weight) for name, weight in weights))

TorchEngine.sync = _damaged
""")
    output = forked.run("train.py", path, ranks=2, status=2)
    assert "saved step 1" in output and output.count("isn't sampling from the policy") == 1
