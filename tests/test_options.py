"""Options are declared once: the checks, the signatures and config files all follow from the declarations."""

import inspect
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import nslabels
from helpers import rows, snapshot
from nslabels import NslabelsError, progress
from nslabels.options.base import COMMANDS, declarations
from nslabels.options.training import RunOptions, TrainOptions, to_toml

RANGED = [each for kind in COMMANDS.values() for each in declarations(kind) if each.option.range]


def test_every_range_refuses_what_is_outside_it():
    assert len(RANGED) > 50
    for declared in RANGED:
        option = declared.option
        outside = [float("nan"), float("inf"), True, option.above, option.below]
        outside += [bound + step for bound, step in ((option.min, -1), (option.max, 1)) if bound is not None]
        for value in outside:
            if value is not None:
                with pytest.raises(NslabelsError, match="must be"):
                    declared.checked(value)


def test_numpys_numbers_and_paths_become_pythons_own():
    options = TrainOptions(Path("m.lance"), steps=np.int64(3), lr=np.float32(0.5), hard=np.bool_(True))
    assert [type(value) for value in (options.manifest, options.steps, options.lr, options.hard)] == [
        str,
        int,
        float,
        bool,
    ]


def test_run_takes_every_option_of_train():
    train, run = (set(inspect.signature(function).parameters) for function in (nslabels.train, nslabels.run))
    assert train - run == {"manifest"}
    assert "hflip: The probability of a left-right flip" in nslabels.run.__doc__


def test_a_bad_value_and_the_version_need_no_torch():
    script = """
import sys
import nslabels
from nslabels.cli import main
for words in (["--version"], ["run", "--hflip", "2"], ["train", "--config", "none.toml"]):
    sys.argv = ["nslabels", *words]
    try:
        main()
    except SystemExit as stopped:
        print(stopped.code)
print("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["nslabels", nslabels.__version__, "0", "1", "1", "False"]
    assert "--hflip must be from 0 to 1, not 2.0" in done.stderr and not snapshot()


def test_in_a_notebook_a_call_shows_its_progress_and_notices(taught, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(progress, "_NOTEBOOK_SECONDS", 0)
    result = nslabels.train(steps=2, batch_size=4, model="nsnet16")
    shown = capsys.readouterr().err
    assert "Training: 4/8" in shown and result.notes[0] + "\n" in shown
    nslabels.train(steps=2, batch_size=4, model="nsnet16", progress=None)
    assert not capsys.readouterr().err


def test_what_is_given_beside_a_config_file_wins_even_if_it_is_the_default():
    Path("run.toml").write_text('\ufeffseed = 3\nhard = true\nstudent = ["a", "b"]\nwhere = "conf > 0.5"\r\n')
    options = RunOptions.from_given({"config": "run.toml", "seed": 0})
    assert options.non_default() == {"hard": True, "student": ("a", "b"), "where": "conf > 0.5"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch-size = 8", "Did you mean batch_size"),
        ("[train]\nsteps = 8", "no \\[sections\\]|Did you mean"),
        ("steps: 8", "not TOML"),
        ('steps = "many"', "--steps must be a whole number"),
    ],
)
def test_a_bad_config_file_is_refused(text, message):
    Path("train.toml").write_text(text)
    with pytest.raises(NslabelsError, match=message):
        nslabels.train(config="train.toml")


def test_any_text_survives_a_config_file():
    values = {"where": "path LIKE 'a\\b\"c\n%' OR label = '猫 🐈\x7f'", "lr": 1e-05, "student": ["a"], "hard": False}
    assert tomllib.loads(to_toml(values)) == values


def test_the_printed_config_repeats_a_model_and_a_run(taught):
    Path("model.toml").write_text(nslabels.config(nslabels.train(model="nsnet16", steps=4, seed=5).name).toml)
    nslabels.train(config="model.toml")
    nslabels.run(steps=4, batch_size=8, control=False, seed=2)
    Path("run.toml").write_text(nslabels.config(run=1).toml)
    nslabels.run(config="run.toml")
    digests = dict(rows("SELECT name, digest FROM models"))
    assert digests["teacher-1"] == digests["teacher-2"] != digests["student-1"] == digests["student-2"]
