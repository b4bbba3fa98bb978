"""A setting's one declaration reaches every way in."""

import inspect
from pathlib import Path

import pytest
from own_models import GPT, tokens
from sweeps import refusal
from tiny import query, save, tiny_model, write_text

from bbp import BbpError, Monitor
from bbp.analyse import read_run
from bbp.cli.commands.eval import command
from bbp.core.declaring import declared
from bbp.core.settings import Evaluation, Mode, Resources
from bbp.evaluate import evaluate
from bbp.inputs.study import SHARED_KEYS


def test_python_has_every_option_of_the_command_and_studies_every_setting():
    assert set(inspect.signature(evaluate).parameters) == {x.name for x in command.params}
    names = {name for group in (Evaluation, Resources, Mode) for name in declared(group)}
    assert names - {x.name for x in command.params} == {"perturbations", "note", "blocks", "parameters"}
    assert declared(Evaluation).keys() - SHARED_KEYS.keys() == {"sources", "trajectory", "run"}


@pytest.mark.parametrize(
    ("name", "value"), [("length", 1), ("items", 20_001), ("max_text", "65MB"), ("bos", "first"), ("dtype", "int8")]
)
def test_wrong_value_is_refused_alike_on_every_way_in(bbp, name, value):
    flag = f"--{name.replace('_', '-')}"
    assert flag in bbp("eval", "model", flag, value, fails=True).stderr
    with pytest.raises(BbpError, match=f"^{name} "):
        evaluate("model", **{name: value})
    Path("study.toml").write_text(f'[[trajectory]]\nname = "t"\nsources = ["model"]\n{name} = {value!r}')
    assert f"`{name}`" in refusal(bbp("eval", "--study", "study.toml", fails=True))
    assert not Path("bbp.db").exists()


def test_python_takes_its_database_from_the_environment_as_the_command_does(bbp, monkeypatch):
    monkeypatch.setenv("BBP_DB", "chosen.db")
    evaluate(save(tiny_model(blocks=3), "model"), texts={"text": write_text()}, length=8)
    Monitor(tokens()).record(GPT(), 0)
    assert query("SELECT name FROM trajectories ORDER BY 1", db="chosen.db") == [("model",), ("training",)]
    assert read_run(trajectory="model").blocks == [1]
    assert "training" in bbp("status").stdout
    Monitor(tokens(), db="named.db").record(GPT(), 0)
    assert sorted(path.name for path in Path().glob("*.db")) == ["chosen.db", "named.db"]
