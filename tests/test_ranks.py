"""Several ranks over gloo, on loopback."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import nslabels
from helpers import CLASSES, make_folder, rows, stop_at
from nslabels import NslabelsError
from nslabels.options.shared import JobOptions
from nslabels.store import labels, tables
from nslabels.trainer import checkpoint
from nslabels.vision import distributed, watchdog

LABELS = "SELECT id, top_ids, top_probs, flips FROM latest"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# With no batch norm and no dropout, ranks compute the very same step as one process.
EXACT = {"model": "test_vit", "img_size": 32, "drop": 0, "drop_path": 0, "steps": 20, "batch_size": 15, "device": "cpu"}


@pytest.fixture
def alone(taught):
    """A copy of the store, for one process to do the same in."""
    shutil.copytree("nslabels.db", "alone.db")
    return {"store": "alone.db"}


def curve(model, **store):
    return np.array(rows(f"SELECT value FROM metrics WHERE model = '{model}' AND metric = 'loss'", **store))[:, 0]


def same_labels(**store):
    ours, theirs = (list(zip(*rows(LABELS, **where), strict=True)) for where in ({}, store))
    return ours[:2] == theirs[:2] and np.allclose(ours[2], theirs[2], atol=1e-5)


def torchrun(*words):
    line = [sys.executable, "-m", "torch.distributed.run", *map(str, words)]
    return subprocess.Popen(line, env=os.environ | LOOPBACK, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def meeting_place():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]


def test_two_ranks_finish_one_ranks_iteration_with_the_same_labels(alone, monkeypatch):
    Path("pool/red/05.png").unlink()
    options = {"batch_size": 4, "device": "cpu"}
    nslabels.infer(**options, **alone)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(labels, "COMMIT_SECONDS", 0)
        nslabels.infer(progress=stop_at(8, "Labelling"), **options)
    result = nslabels.infer(devices=2, **options)
    assert (result.ranks, result.resumed, result.images, result.failed) == (2, 8, 119, 1)
    assert same_labels(**alone) and nslabels.verify().ok
    # Two commits before, and then two waves in which each rank wrote its own.
    assert len(tables.get("nslabels.db/labels_2.lance").get_fragments()) == 6


def test_training_resumes_on_another_number_of_ranks_with_the_same_loss_curve(alone, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)
    for store in ({}, alone):
        nslabels.query(**store)
        if store:
            nslabels.train("manifest.lance", **EXACT, **alone)
            continue
        with pytest.raises(KeyboardInterrupt):
            nslabels.train("manifest.lance", progress=stop_at(5 * 15), **EXACT)
        result = nslabels.train("manifest.lance", devices=2, **EXACT)
    assert result.ranks == 2 and "Resuming after step 5 of 20." in result.notes
    assert np.allclose(curve("student-1"), curve("student-1", **alone), atol=1e-3)


def test_a_run_on_two_torchrun_nodes(alone):
    words = shlex.split("run --steps 30 -b 32 --lr 1e-3 --relabels 2 --no-control --name best --device cpu")
    place = meeting_place()
    nodes = [
        torchrun("--nnodes", 2, "--node-rank", rank, *place, "-m", "nslabels", *words, "--json") for rank in (0, 1)
    ]
    (said, told), silent = (node.communicate(timeout=300) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], told + silent[1]
    assert json.loads(said)["best"] == "best" and "on 2 ranks of cpu" in told and silent[0] == ""

    nslabels.run(steps=30, batch_size=32, lr=1e-3, relabels=2, control=False, device="cpu", **alone)
    ours, theirs = curve("student-1"), curve("student-1", **alone)
    assert np.corrcoef(ours, theirs)[0, 1] > 0.5 and ours.mean() == pytest.approx(theirs.mean(), rel=0.25)
    shutil.copytree("nslabels.db", "again.db")
    nslabels.infer(store="again.db", device="cpu")
    assert same_labels(store="again.db")


def test_torchruns_restart_recovers_from_a_killed_rank(alone):
    Path("dying.py").write_text(f"""
import os, signal
from nslabels import cli
from nslabels.options.shared import JobOptions
from nslabels.store import labels

write, calls = labels.LabelWriter.write, []

def dying(self):
    calls.append(1)
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], len(calls)) == ("1", "0", 2):
        os.kill(os.getpid(), {signal.SIGKILL})
    return write(self)

labels.LabelWriter.write = dying
cli.main()
""")
    words = ["infer", "-b", 4, "--device", "cpu", "--json"]
    job = torchrun("--nproc-per-node", 2, "--max-restarts", 1, *meeting_place(), "dying.py", *words)
    said, told = job.communicate(timeout=300)
    assert job.returncode == 0, told
    assert (json.loads(said)["iteration"], json.loads(said)["resumed"]) == (2, 64)
    nslabels.infer(batch_size=4, device="cpu", **alone)
    assert same_labels(**alone) and nslabels.verify().ok


def test_an_error_on_one_rank_is_one_message(taught):
    nslabels.add(make_folder("more", dict.fromkeys(CLASSES, 1), seed=9))
    with pytest.raises(NslabelsError, match="2 ranks share each batch, so --batch-size must be at least 4"):
        nslabels.train(devices=2, batch_size=3, device="cpu")
    assert nslabels.infer().ranks == 1


def trouble_on_rank_1(options):
    """A command in which rank 0 is busy for good, or waits for rank 1, while that meets the trouble in `store`."""
    with distributed.launch(trouble_on_rank_1, options) as ranks:
        if ranks.rank == 1 and options.store == "error":
            raise ValueError("its own words")
        if ranks.rank == 1:
            signal.raise_signal(signal.Signals[options.store])
        ranks.all_gather(lambda: None) if options.store == "SIGKILL" else time.sleep(600)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("error", "Rank 1 stopped with ValueError: its own words"),
        ("SIGKILL", "Rank 1 was killed by SIGKILL, perhaps for lack of memory"),
        ("SIGTERM", "Rank 1 was interrupted by SIGTERM"),
    ],
)
def test_a_rank_in_trouble_ends_the_job_with_its_own_error(monkeypatch, trouble, message):
    monkeypatch.setattr(watchdog, "SAVE_SECONDS", 0)
    monkeypatch.setattr(watchdog, "_UNWIND_SECONDS", 0)
    before = dict(os.environ), signal.getsignal(signal.SIGUSR2)
    with pytest.raises(NslabelsError, match=message):
        trouble_on_rank_1(JobOptions(store=trouble, devices=2, device="cpu"))
    assert before == (dict(os.environ), signal.getsignal(signal.SIGUSR2)) and not torch.distributed.is_initialized()


def test_the_watchdogs_waits_add_up_to_under_30_seconds():
    waits = watchdog.SAVE_SECONDS, 2 * watchdog._BEAT_SECONDS, watchdog._UNWIND_SECONDS, watchdog._EXIT_SECONDS
    assert sum(waits) < 30


@pytest.mark.parametrize(("variable", "share"), [("1", 4), ("3", 1)])
def test_under_torchrun_a_rank_takes_its_share_of_the_cores(monkeypatch, variable, share):
    launched = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": variable}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(distributed, "cores", lambda: 16)
    with distributed.launch(print, JobOptions(devices=1)):
        assert torch.get_num_threads() == share
