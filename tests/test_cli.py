import csv
import inspect
import io
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import typer.main

import nslabels
from helpers import CLASSES, make_folder, snapshot
from nslabels import Progress
from nslabels.cli import main, progress
from nslabels.cli.commands import app
from nslabels.errors import counted
from nslabels.options import base

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def run(capfdbinary, monkeypatch):
    def run(line, code=0):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capfdbinary.readouterr()
        assert stopped.value.code == code, err
        return out if "parquet" in line else (err if code else out).decode()

    return run


def test_two_folders_in_and_a_student_out(run):
    for seed, (name, count) in enumerate([("train", 6), ("val", 10), ("pool", 20)]):
        make_folder(name, dict.fromkeys(CLASSES, count), seed)
    assert "Added 18 images" in run("nslabels add train/ --as labeled")
    run("nslabels add val/ --as val")
    run("nslabels add pool/")
    assert "Next: nslabels run" in run("nslabels status")
    assert "Saved teacher-1" in run("nslabels train --steps 40 -b 16 --no-color")
    assert "Wrote iteration 1: 90 images" in run("nslabels infer")
    assert "390,000 samples" in run('nslabels query "conf > 0.3" --balance 130000')
    assert "Next: nslabels train nslabels.db/manifest_" in run("nslabels status")
    assert "nslabels eval teacher-1 student-1" in run("nslabels train manifest.lance --steps 40 -b 16")
    assert json.loads(run("nslabels infer --json"))["teacher"] == "student-1"
    assert "label_a" in run(
        'nslabels sql "SELECT label_a, label_b, count(*) FROM drift(1, 2) WHERE flipped GROUP BY ALL"'
    )
    (model,) = json.loads(run("nslabels eval --json"))["models"]
    assert model["name"] == "student-1" and model["accuracy"] > 0.9
    assert "student-1 against teacher-1" in run("nslabels eval teacher-1 student-1")
    assert json.loads(run("nslabels status --json"))["images"] == {"labeled": 18, "unlabeled": 60, "val": 30, "test": 0}


def test_the_other_commands_print_their_results(taught, run):
    Path("fixes.csv").write_text("path,label\npool/red/00.png,blue\n")
    for line, expected in [
        ("infer --embeddings", "Wrote iteration 2"),
        ("query --dry-run", "95% interval"),
        ("drift", "flip_rate"),
        ("drift 1 2", "0 of 120 labels flipped"),
        ("show 'conf > 0' --limit 5", "Wrote 5 of 120 images to show.html"),
        ("similar pool/red/00.png --limit 3", "/red/"),
        ("report", "Wrote report.html"),
        ("export latest out.csv", "Wrote 120 rows"),
        ("import out.csv", "Wrote iteration 3"),
        ("correct fixes.csv", "Recorded 1 label "),
        ("retire pool/green", "Retired 30"),
    ]:
        assert expected in run(f"nslabels {line}")
    assert json.loads(run("nslabels report --json")).keys() == {"path", "iteration", "verdict"}


def test_a_count_of_one_is_singular():
    assert [counted(n, "pool image", "are") for n in (1, 2)] == ["1 pool image is", "2 pool images are"]
    assert [counted(n, "copy", "stay") for n in (1, 1000)] == ["1 copy stays", "1,000 copies stay"]
    assert counted(0, "class") == "0 classes"


def test_every_function_is_a_command():
    assert COMMANDS.keys() == {name.rstrip("_") for name in base.COMMANDS}


def test_sql_formats(taught, run):
    query = (
        """nslabels sql "SELECT '=1+1' AS a, '-1' AS a, '[red]x' AS b, sum(2) AS n, [1, 2] AS l, 'nan'::REAL AS f" """
    )
    assert json.loads(run(query + "--format json")) == [
        {"a": "=1+1", "a_": "-1", "b": "[red]x", "n": 2, "l": [1, 2], "f": None}
    ]
    assert json.loads(run(query + "--json"))["rows"][0]["n"] == 2
    assert list(csv.reader(io.StringIO(run(query + "--format csv"))))[1][:5] == ["'=1+1", "-1", "[red]x", "2", "[1, 2]"]
    assert pq.read_table(io.BytesIO(run(query + "--format parquet")))["a"].to_pylist() == ["=1+1"]
    assert "[red]x" in run(query)
    assert run("""nslabels sql "SELECT 'a' || chr(13) AS a, 1 AS b" --format csv""") == 'a,b\n"a\r",1\n'
    assert "(200 of 300 rows" in run("nslabels sql 'FROM range(300)'")


@pytest.mark.parametrize(
    ("setup", "line", "message"),
    [
        (None, "add nowhere/", "no file or folder nowhere/"),
        (None, "status", "no store"),
        (None, "infer", "no store"),
        (None, "infer pool", "no model yet"),
        ("add pool", "train", "needs labelled images"),
        ("add pool", "infer", "no model yet"),
        ("add pool", "query", "Run `nslabels infer` first"),
        ("add pool", "train manifest.lance", "Make one with `nslabels query`"),
        ("add pool", "eval", "no model yet"),
        ("add pool", "demo", "holds your own data"),
        ("add pool", "sql 'SELEC 1'", "syntax error"),
        ("add pool", "query --balance=-3", "--balance must be"),
    ],
)
def test_steps_out_of_order_get_one_message(run, setup, line, message):
    make_folder("pool", {"a": 2})
    if setup:
        run(f"nslabels {setup}")
    before = snapshot()
    error = run(f"nslabels {line}", code=1)
    assert error.startswith("Error: ") and message in error and "Traceback" not in error
    assert snapshot() == before


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_an_example_and_the_options_of_its_function(run, name):
    assert f"nslabels {name}" in run(f"nslabels {name} --help").partition("Example")[2]
    function = getattr(nslabels, name.replace("import", "import_"))
    theirs = inspect.signature(function).parameters.keys()
    assert all(f"{parameter}:" in function.__doc__ for parameter in theirs)
    ours = {p.name for p in COMMANDS[name].params if p.name != "json" and (name, p.name) != ("sql", "format")}
    assert ours == theirs - {"progress", "wait"}


def test_progress_gives_the_rate_and_the_time_left_across_other_tasks(capsys, monkeypatch):
    clock = iter([0, 5, 20])
    with progress.ProgressBars() as bar, monkeypatch.context() as patch:
        patch.setattr(progress, "monotonic", lambda: next(clock))
        bar(Progress("Labelling", 1000, 12_000))
        bar(Progress("Decoding", 10, 10))
        bar(Progress("Labelling", 3000, 12_000))
    assert capsys.readouterr().err == "Labelling: 3,000/12,000  100 images/s  0:01:30 left\n"


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "status",
        "sql 'SELECT *, make_timestamp_ns(1) FROM drift(1, 1)'",
        "query --balance auto",
        "add pool",
        "report",
    ],
)
def test_store_commands_never_import_torch(taught, line):
    command = [sys.executable, "-X", "importtime", "-m", "nslabels", *shlex.split(line)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(row.startswith("import time") for row in done.stderr.splitlines())
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "timm", "datasets", "lancedb"}
