import json
import re
import sys

import pytest
from support import ROOT, launch

from pj.config import DESCRIPTIONS, Config
from pj.config_files import from_command_line
from pj.runtime.errors import UserError
from tools import config_table


@pytest.fixture
def parse(tmp_path):
    def parse(source, *overrides):
        (tmp_path / "config.py").write_text(source)
        return from_command_line([str(tmp_path / "config.py"), *overrides])[0]

    return parse


def test_a_key_left_out_takes_the_papers_value(parse):
    papers = {"prompts_per_step": 64, "prompts_per_update": 16, "group_size": 5, "epochs": 1, "lr": 7.5e-7}
    papers |= {"kl_coef": 0.01, "temperature": 1.0, "top_p": 0.95, "top_k": 20, "max_prompt_tokens": 4096}
    papers |= {"max_response_tokens": 32768, "save_every": 30, "freeze_vision": False}
    assert papers.items() <= parse("").to_json().items()


def test_overrides_take_their_keys_type(parse):
    overrides = "--lr 3e-4 --seed=7 --val_data=None --out_dir=123 --freeze_vision --activation_checkpointing=false"
    config = parse("lr = 1\nseed = 1", *overrides.split(), "--benchmarks=['perception']")
    assert (config.lr, config.seed, config.val_data, config.out_dir) == (3e-4, 7, None, "123")
    assert (config.freeze_vision, config.activation_checkpointing, config.benchmarks) == (True, False, ["perception"])


def test_a_tuple_of_names_is_a_list_as_in_the_stored_config(parse):
    config = parse("train_data = ('b', 'a')\ncolumns = {'responses': ('new', 'old')}")
    assert (config.train_data, config.columns) == (["b", "a"], {"responses": ["new", "old"]})


def test_imports_and_helpers_are_no_keys_and_a_function_is_stored_by_name(parse):
    config = parse("import os\nfrom math import *\n_bonus = floor(2.5)\ndef reward(completion, target): return _bonus")
    assert config.reward("", "") == 2
    assert config.to_json()["reward"] == "reward"


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("group_sise = 4", [], "config.py: unknown key 'group_sise'. Did you mean 'group_size'"),
        ("def rewrad(a, b): ...", [], "Did you mean 'reward'"),
        ("", ["--kl_coeff=1"], "Did you mean 'kl_coef'"),
        ("", ["--max_step", "1"], "Did you mean 'max_steps'"),
        ("", ["lr=1"], "--key=value"),
        ("lr = 'low'", [], "lr = 'low': input should be a valid number"),
        ("", ["--lr=inf"], "finite number"),
        ("", ["--lr=-1"], "greater than or equal to 0"),
        ("", ["--epochs=1.5"], "a valid integer"),
        ("epochs = True", [], "a valid integer"),
        ("", ["--engine=sglang"], "'auto', 'vllm' or 'torch'"),
        ("", ["--reward=rank"], "'ranking', 'pair' or 'rating'"),
        ("", ["--freeze_vision=maybe"], "a valid boolean"),
        ("group_size = 1", [], "equal to 2"),
        ("temperature = 0", [], "equal to 0.01"),
        ("top_p = 1.5", [], "less than or equal to 1"),
        ("prompts_per_step = 20", [], "not a multiple"),
        ("benchmarks = ['mmlu']", [], "among perception"),
        ("warmup_steps = 3", [], "Did you mean 'sft_steps'"),
        ("", ["--group_size=1"], "equal to 2"),
        ("lr = True", [], "a valid number"),
        ("train_data = {'a', 'b'}", [], "a valid list"),
        ("columns = {'responses': {'a', 'b'}}", [], "a valid list"),
        ("", ["--seed=None"], "a valid integer"),
        ("out_dir = ''", [], "at least 1 character"),
        ("base = 'config.py'", [], "which is a circle"),
        ("base = 'tinny'", [], "config.py: its base tinny: no such config file"),
        ("train_data = []", [], "at least 1 item"),
        ("policy_loss = 0.2", [], "callable"),
        ("", ["--loss_mean=token"], "'tokens', 'samples' or 'constant'"),
    ],
)
def test_mistakes_are_named(source, overrides, message, parse):
    with pytest.raises(UserError, match=re.escape(message)):
        parse(source, *overrides)


def test_every_shipped_config_loads_and_every_key_is_documented():
    for path in ROOT.glob("configs/*.py"):
        assert from_command_line([str(path)])[0].out_dir == f"runs/{path.stem}"
    assert config_table.PAGE.read_text().endswith(config_table.table()), "run tools/config_table.py"
    assert all(DESCRIPTIONS.values())


def test_a_shipped_config_is_found_by_name_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert from_command_line(["flex_7b"])[0].out_dir == "runs/flex_7b"
    (tmp_path / "flex_7b").write_text("out_dir = 'mine'")
    assert from_command_line(["flex_7b"])[0].out_dir == "mine"
    with pytest.raises(UserError, match=r"flex7b: no such config file.*flex_7b"):
        from_command_line(["flex7b"])


def test_a_config_builds_on_another(parse, tmp_path):
    (tmp_path / "middle.py").write_text("base = 'qwen3_8b'\nlr = 1.0\nseed = 1\nepochs = 1")
    config = parse("base = 'middle.py'\nseed = 2\nepochs = 2", "--epochs=3")
    assert (config.out_dir, config.lr, config.seed, config.epochs) == ("runs/qwen3_8b", 1.0, 2, 3)
    config = from_command_line(["gspo", "--base=qwen3_4b"])[0]
    assert (config.prepare, config.lr, config.loss_mean, config.out_dir) == (None, 7.5e-7, "samples", "runs/gspo")
    config = parse("base = 'gspo'", "--base=qwen3_4b_fast")
    assert (config.prepare, config.carry_over, config.loss_mean) == (None, 64, "samples")


@pytest.mark.parametrize("text", ["a.jsonl,b", "['a.jsonl', 'b']"])
def test_data_may_be_a_list_unless_a_file_has_that_name(text, parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse("", f"--train_data={text}").train_data == ["a.jsonl", "b"]
    (tmp_path / text).touch()
    assert parse("", f"--train_data={text}").train_data == text


def test_a_config_can_import_the_file_beside_it(parse, tmp_path):
    (tmp_path / "my_rewards.py").write_text("def half(completion, target): return 0.5")
    assert parse("from my_rewards import half as reward").reward("", "") == 0.5
    del sys.modules["my_rewards"]


@pytest.mark.parametrize("script", ["sample.py", "evaluate.py", *(f"data/{p.name}" for p in ROOT.glob("data/*.py"))])
def test_every_script_has_help(script):
    assert "usage:" in launch(script, "--help").stdout


def test_an_exception_in_a_config_keeps_its_traceback(parse):
    with pytest.raises(NameError) as raised:
        parse("seed = 1\nlr = oops")
    assert (raised.traceback[-1].path.name, raised.traceback[-1].lineno + 1) == ("config.py", 2)


def test_text_that_the_terminal_cannot_show_is_escaped():
    code = "from pj.runtime.errors import exit_on_user_error\nwith exit_on_user_error(): print('\\u4e09')"
    assert launch("-c", code, env={"PYTHONIOENCODING": "ascii"}).stdout == "\\u4e09\n"


def test_a_dry_run_prints_only_json_and_makes_nothing(tmp_path):
    (tmp_path / "noisy.py").write_text("from configs.qwen3_4b import *\nprint('hello')")
    result = launch(ROOT / "train.py", "noisy.py", "--dry_run", "--lr=1e-6", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert {"lr": 1e-6, "engine": "vllm"}.items() <= json.loads(result.stdout).items()
    assert [path.name for path in tmp_path.iterdir()] == ["noisy.py"]


def test_imported_code_is_a_setting_only_where_a_key_takes_it(tmp_path):
    lines = ["from random import seed", "import math as model", "from pj.reward import pair_reward as reward"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    config, _ = from_command_line([str(tmp_path / "mine.py")])
    assert (config.seed, config.model, config.reward) == (0, Config.model, "pair")
