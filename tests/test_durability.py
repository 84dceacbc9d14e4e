import copy
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import nslabels
from helpers import CLASSES, make_folder, rows, save_teacher, snapshot, stop_at
from nslabels import NslabelsError, Progress
from nslabels.sources import contents, sync
from nslabels.store import labels, model_files, tables
from nslabels.trainer import checkpoint, train
from nslabels.vision import backend
from nslabels.vision.nsnet import SmallNet

QUICK = {"steps": 6, "batch_size": 8}


def test_kills_at_random_moments():
    line = [sys.executable, "-m", "benchmarks.kills", "--kills", "4", "--seed", "1"]
    done = subprocess.run(line, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("1 kills") == 4


def test_what_is_reported_done_has_been_synced(monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    nslabels.add(make_folder("train", dict.fromkeys(CLASSES, 3)), as_="labeled")
    nslabels.train(**QUICK)
    nslabels.infer(make_folder("pool", {"red": 3}, seed=1))
    nslabels.query()
    # A table opens without its log of transactions, and without its hint of the newest version.
    needed = [path for path in Path().glob("**/*") if path.parts[0] in ("nslabels.db", "manifest.lance")]
    needed = [path for path in needed if "_transactions" not in path.parts and "hint" not in path.name]
    assert len(needed) > 30 and [path for path in needed if path.stat().st_ino not in synced] == []
    for path in [*Path().glob("**/*.txn"), *Path().glob("**/*hint*")]:
        path.write_bytes(b"")
    assert nslabels.verify().ok and nslabels.infer().iteration == 2


def test_a_commit_that_a_power_cut_emptied_is_dropped(taught):
    before = rows("FROM images ORDER BY id")
    nslabels.add(make_folder("more", {"red": 2}, seed=9))
    min(Path("nslabels.db/images.lance/_versions").glob("*.manifest")).write_bytes(b"")
    assert rows("FROM images ORDER BY id") == before
    assert nslabels.add("more").added == 2 and nslabels.verify().ok


def signal_at(task, done, number):
    sent = []

    def progress(event):
        if isinstance(event, Progress) and event.task == task and event.done >= done and not sent:
            sent.append(os.kill(os.getpid(), number))

    return progress


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_first_saves_the_work_in_hand(taught, monkeypatch, number):
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            nslabels.infer(batch_size=4, progress=signal_at("Labelling", 40, number))
        with pytest.raises(KeyboardInterrupt):
            nslabels.train(progress=signal_at("Training", 16, number), **QUICK)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert nslabels.infer(batch_size=4).resumed == 44
    assert "Resuming after step 3 of 6." in nslabels.train(**QUICK).notes


def test_a_stopped_add_keeps_its_work_and_its_ids(monkeypatch):
    make_folder("pool", {"a": 300})
    nslabels.add("pool", store="unbroken.db")
    monkeypatch.setattr(sync, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(contents, "_FILES_A_TASK", 128)
    with pytest.raises(KeyboardInterrupt):
        nslabels.add("pool", progress=stop_at(256, "Adding"))
    again = nslabels.add("pool")
    assert (again.known, again.added) == (128, 172)
    assert rows("FROM images ORDER BY id") == rows("FROM images ORDER BY id", store="unbroken.db")


@pytest.mark.parametrize(("module", "stage"), [(model_files.fs, "write"), (train, "evaluate_models")])
def test_a_stop_while_saving_costs_neither_the_name_nor_a_second_model(taught, monkeypatch, module, stage):
    real = getattr(module, stage)

    def stopping(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, stage, stopping)
        nslabels.train(name="mine", **QUICK)
    assert nslabels.status().promoted == "teacher" and nslabels.verify().ok
    with pytest.raises(NslabelsError, match="Choose another --name"):
        nslabels.train(name="mine", steps=1)
    assert nslabels.train(name="mine", **QUICK).val_accuracy is not None
    assert rows("SELECT name, promoted FROM models") == [("teacher", True), ("mine", True)]


@contextmanager
def files_of_at_most(size):
    """A write beyond it fails part of the way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "size"),
    [
        (lambda: nslabels.add("more"), 2000),
        (lambda: nslabels.infer(), 2500),
        (lambda: nslabels.query(out="other.lance"), 500),
        (lambda: nslabels.train(name="mine", **QUICK), 100_000),
        (lambda: nslabels.train(name="mine", **QUICK), 4_000_000),  # the model fits, and its checkpoint does not
    ],
)
def test_a_full_disk_is_an_error_that_loses_nothing(taught, monkeypatch, command, size):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
    make_folder("more", {"red": 30}, seed=9)
    before = rows("FROM labels ORDER BY id")
    with pytest.raises(OSError, match="too large"), files_of_at_most(size):
        command()
    assert nslabels.verify().ok and rows("FROM labels ORDER BY id") == before
    command()
    assert nslabels.verify().ok and rows("SELECT bool_and(complete) FROM iterations") == [(True,)]


def test_readers_see_whole_iterations_during_a_write(taught, monkeypatch):
    monkeypatch.setattr(labels, "COMMIT_SECONDS", 0)
    seen = set()

    def read(event):
        if isinstance(event, Progress) and event.done % 40 == 0:
            seen.add((*rows("SELECT count(*) FROM labels")[0], nslabels.query(dry_run=True).iteration))

    nslabels.infer(batch_size=8, progress=read)
    assert seen == {(120, 1)} and rows("SELECT count(*) FROM labels") == [(240,)]


def test_two_writers_both_succeed_or_one_is_told(taught):
    teachers = [save_teacher(f"other{seed}", CLASSES, seed=seed) for seed in range(2)]
    folders = [make_folder(f"more{seed}", {"red": 20}, seed=10 + seed) for seed in range(4)]

    def add(folder):
        with suppress(tables.Conflict):
            return nslabels.add(folder).added
        return 0

    with ThreadPoolExecutor(4) as pool:
        assert sorted(r.iteration for r in pool.map(lambda name: nslabels.infer(teacher=name), teachers)) == [2, 3]
        assert sorted(r.manifest for r in pool.map(lambda _: nslabels.query(out=None), range(4))) == [1, 2, 3, 4]
        added = sum(pool.map(add, folders))
    assert added >= 20 and rows("SELECT count(DISTINCT id), count(*) FROM images") == [(138 + added,) * 2]
    assert nslabels.verify(images=True).ok


def test_a_stale_writer_is_refused_even_after_a_clean_up():
    row = pa.table({"id": [0]})
    stale = tables.append("t.lance", row, None)
    tables.append("t.lance", row, tables.append("t.lance", row, stale)).cleanup_old_versions(retain_versions=1)
    with pytest.raises(tables.Conflict):
        tables.append("t.lance", row, stale)


def room_for(monkeypatch, images):
    forward = SmallNet.forward

    def cramped(self, x):
        if len(x) > images:
            raise torch.OutOfMemoryError
        return forward(self, x)

    monkeypatch.setattr(SmallNet, "forward", cramped)
    monkeypatch.setattr(backend, "folded", lambda network, _: copy.deepcopy(network))  # whose trial is on the host


def test_running_out_of_memory_lowers_the_inference_batch(taught, monkeypatch):
    room_for(monkeypatch, 10)
    assert nslabels.infer(batch_size=64).notes[-1] == "cpu ran out of memory, so the batch is now 8."
    assert rows("SELECT count(*), max(tv) < 1e-2 FROM drift(1, 2)") == [(120, True)]


def test_running_out_of_memory_for_good_says_what_to_change(taught, monkeypatch):
    before = snapshot()
    room_for(monkeypatch, 4)
    with pytest.raises(NslabelsError, match=r"ran out of memory in training\. Lower --batch-size from 8"):
        nslabels.train(**QUICK)
    room_for(monkeypatch, 0)
    with pytest.raises(NslabelsError, match="even one image"):
        nslabels.infer()
    assert snapshot() == before
