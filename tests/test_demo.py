import shlex
import sys

import pytest

import nslabels
from helpers import make_folder, rows
from nslabels import NslabelsError
from nslabels.cli import commands, render
from nslabels.options.training import RunOptions, TrainOptions
from nslabels.trainer import demo as digits


def test_the_demo_gains_and_its_suggestions_run(capsys, monkeypatch):
    result = nslabels.demo()
    assert result.student_accuracy > result.teacher_accuracy + 0.03
    assert result.outcome.verdict == "better" and result.outcome.control
    assert result.student_accuracy == nslabels.eval(split="test").models[0].accuracy

    render.show("demo", result, as_json=False, store=None)
    said, _, following = capsys.readouterr().out.partition("Next:\n")
    assert said.splitlines()[-1].startswith("Verdict: better.")
    suggestions = following.splitlines()
    assert len(suggestions) >= 3
    for line in suggestions:
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        commands.app(standalone_mode=False)
        assert capsys.readouterr().out

    with pytest.raises(NslabelsError, match="holds the demo's digits"):
        nslabels.add(make_folder("train", {"a": 1}), as_="labeled")


def test_a_second_seed_shares_the_store_and_its_held_out_digits(monkeypatch):
    monkeypatch.setattr(digits, "_TEACHER", TrainOptions(model="nsnet16", steps=1))
    monkeypatch.setattr(digits, "_RUN", RunOptions(steps=1, control=False))
    ids = []
    for seed in (0, 1):
        nslabels.demo(seed=seed)
        ids.append(dict(rows("SELECT split, list(id ORDER BY id) FROM images GROUP BY ALL")))
    assert ids[0]["test"] == ids[1]["test"] and ids[0]["labeled"] != ids[1]["labeled"]
    assert {split: len(found) for split, found in ids[1].items()} == {
        "labeled": 30,
        "unlabeled": 3470,
        "val": 500,
        "test": 1000,
    }
