import errno
import os
import shutil
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import lancedb
import pytest

import nslabels
from helpers import CLASSES, add_tiny, make_folder, picture, rows, save_teacher, snapshot, stop_at, write
from nslabels import NslabelsError
from nslabels.cli import main
from nslabels.maintenance import jobs
from nslabels.store import labels, model_files, tables
from nslabels.trainer import checkpoint

QUICK = {"steps": 3, "batch_size": 8, "device": "cpu", "calibrate": False}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 8] ^= 1
    path.write_bytes(data)


def test_verify_finds_one_flipped_bit_or_a_lost_file_anywhere(taught):
    add_tiny(range(3))
    nslabels.infer(embeddings=True)
    nslabels.query()
    nslabels.gc(idle=0, yes=True)  # so that every file is in use
    before = snapshot()
    assert nslabels.verify(images=True).ok and snapshot() == before
    tables = {path.name.split("_")[0]: path for path in Path("nslabels.db").glob("*.lance")}
    files = [min(table.glob("data/*")) for table in tables.values()]
    files += [Path("nslabels.db/models/teacher", name) for name in model_files.FILES]
    assert len(files) >= 9
    for file in files:
        whole = file.read_bytes()
        for damage in (flip_a_bit, Path.unlink):
            damage(file)
            found = nslabels.verify()
            assert not found.ok and file.name in found.problems["problem"][0].as_py()
        file.write_bytes(whole)
    shutil.rmtree("nslabels.db/labels_1.lance")
    assert nslabels.verify().problems["what"].to_pylist() == ["iteration 1"]


def test_verify_reads_images_on_request_and_the_command_fails(taught, monkeypatch, capsys):
    write("pool/red/00.png", picture(1234))
    Path("val/red/00.png").unlink()
    assert nslabels.verify().ok
    monkeypatch.setattr(sys, "argv", ["nslabels", "verify", "--images"])
    with pytest.raises(SystemExit, match="1"):
        main()
    said = capsys.readouterr().out
    assert "pool/red/00.png has changed" in said and "val/red/00.png can't be read" in said and "138 images" in said


def test_damaged_rows_are_not_rewritten_under_a_new_digest():
    add_tiny(range(3))
    add_tiny(range(3), labels="bbb", store="other.db")
    ours, theirs = (next(Path(store, "images.lance/data").iterdir()) for store in ("nslabels.db", "other.db"))
    shutil.copy(theirs, ours)  # damage that still reads as rows
    with pytest.raises(NslabelsError, match="is damaged"):
        add_tiny(range(3), "test")
    assert not nslabels.verify().ok


@pytest.fixture
def untidy(taught, monkeypatch):
    """Iteration 2 is unfinished, and so is a training."""
    monkeypatch.setattr(labels, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        nslabels.infer(batch_size=8, progress=stop_at(24, "Labelling"))
    with pytest.raises(KeyboardInterrupt):
        nslabels.train(progress=stop_at(8), **QUICK)
    shutil.copytree("nslabels.db/labels_1.lance", "nslabels.db/manifest_0123456789ab.lance", copy_function=shutil.copy)
    lancedb.connect("nslabels.db").create_table("labels_99", [{"mine": 1}])


def size():
    return sum(path.stat().st_size for path in Path("nslabels.db").rglob("*") if path.is_file())


def test_gc_shows_first_and_spares_what_may_be_running(untidy):
    before = snapshot()
    spared = nslabels.gc(yes=False)
    assert not any("unfinished" in what for what in spared.items["what"].to_pylist())
    assert "unfinished iteration 2" in spared.kept[0]
    shown, full = nslabels.gc(idle=0), size()
    assert snapshot() == before and not shown.removed
    kinds = {" ".join(what.split()[:2]) for what in shown.items["what"].to_pylist()}
    assert kinds == {"unfinished iteration", "unfinished training", "unused table", "old versions"}

    assert nslabels.gc(idle=0, yes=True).items == shown.items
    assert full - size() == pytest.approx(shown.bytes, rel=0.02)
    assert Path("nslabels.db/labels_99.lance").exists() and nslabels.verify(images=True).ok
    assert rows("SELECT iteration FROM iterations") == [(1,)]
    again = nslabels.infer()
    assert (again.iteration, again.resumed) == (3, 0)


def test_a_writer_whose_work_gc_has_taken_stops(taught, monkeypatch):
    monkeypatch.setattr(jobs, "watch", lambda _: nullcontext(False))  # as on a file system with no locks
    monkeypatch.setattr(labels, "COMMIT_SECONDS", 0)

    def collect(event):
        if getattr(event, "done", 0) == 120:
            nslabels.gc(idle=0, yes=True)

    with pytest.raises((NslabelsError, OSError)):
        nslabels.infer(batch_size=8, progress=collect)
    assert rows("SELECT iteration FROM iterations") == [(1,)] and nslabels.verify().ok


def test_every_kept_manifest_trains_on_the_same_rows_after_gc(taught):
    nslabels.infer(teacher=save_teacher("other", CLASSES))
    nslabels.infer()
    nslabels.query("conf > 0.3", balance=40, align="auto")
    nslabels.train("manifest.lance", name="before", **QUICK)
    nslabels.infer(make_folder("more", {"red": 3}, seed=9), extend=True)
    history = rows("SELECT id, prev_label FROM latest ORDER BY id")
    collected = nslabels.gc(1, 2, 3, idle=0, yes=True)
    assert collected.kept == ["iteration 3: manifest 1 needs it. --manifests gives that up too."]
    assert rows("SELECT DISTINCT iteration FROM labels") == [(3,)] and not Path("nslabels.db/labels_2.lance").exists()
    nslabels.train("manifest.lance", name="after", **QUICK)
    assert rows("SELECT count(DISTINCT digest) FROM models WHERE name <> 'teacher'") == [(1,)]
    assert rows("SELECT id, prev_label FROM latest ORDER BY id") == history
    assert nslabels.verify().ok and nslabels.report().iteration == 3
    assert nslabels.infer(make_folder("last", {"red": 1}, seed=10), teacher="teacher", extend=True).images == 124


def test_a_model_keeps_the_ids_that_it_trained_on(taught):
    nslabels.query("path LIKE '%/red/%'")
    nslabels.train("manifest.lance", name="student", **QUICK)
    nslabels.query(out="unused.lance")
    nslabels.infer(teacher="teacher")
    removed = nslabels.gc(1, manifests=True, idle=0, yes=True).items["what"].to_pylist()
    assert removed[:3] == ["manifest 1, but for its ids", "manifest 2", "iteration 1"]
    assert len(list(Path("nslabels.db").glob("manifest_*"))) == 1 and nslabels.verify().ok
    with pytest.raises(NslabelsError, match="which `gc` has removed"):
        nslabels.train("manifest.lance")
    assert nslabels.report().iteration == 2 and nslabels.query().iteration == 2
    nslabels.add(shutil.copytree("pool", "test"), as_="test")
    assert nslabels.eval("student", split="test").trained_on == 30
    with pytest.raises(NslabelsError, match="no complete iteration 1"):
        nslabels.gc(1)


def add_archive(name="photos", seed=5):
    """Add labelled images of which the store then has the only copy. Returns the archive's bytes."""
    archive = Path(shutil.make_archive(name, "zip", make_folder(name, dict.fromkeys(CLASSES, 2), seed)))
    nslabels.add(archive, as_="labeled")
    data = archive.read_bytes()
    archive.unlink()
    shutil.rmtree(name)
    return data


@pytest.mark.parametrize("with_inventory", [True, False])
def test_verify_notices_any_lost_table(taught, with_inventory):
    add_archive()
    write("pool/broken.png", b"")
    nslabels.add("pool")
    nslabels.correct(write("fixes.csv", b"path,label\npool/red/00.png,blue\n"))
    nslabels.infer(embeddings=True, keep_crops=True)
    nslabels.query()
    folders = sorted(Path("nslabels.db").glob("*.lance"))
    assert {"answers", "blobs", "crops", "failures", "features"} < {path.stem.split("_")[0] for path in folders}
    if not with_inventory:  # as in an older store, where only what can't be rebuilt is known to have been there
        shutil.rmtree("nslabels.db/.tables")
        essential = ("catalog", "images", "decisions", "blobs", "labels", "manifest", "features")
        folders = [path for path in folders if path.name.startswith(essential)]
    assert nslabels.verify().ok
    for folder in folders:
        folder.rename("aside")
        (problem,) = nslabels.verify().problems["problem"].to_pylist()
        assert folder.name in problem
        Path("aside").rename(folder)


def test_a_lost_cache_or_iteration_can_be_given_up(taught):
    nslabels.infer(embeddings=True, keep_crops=True)
    for pattern in ("crops_*", "features_*", "labels_1.lance"):
        shutil.rmtree(next(Path("nslabels.db").glob(pattern)))
    assert len(nslabels.verify().problems) == 3
    nslabels.gc(1, yes=True)
    assert nslabels.verify().ok
    nslabels.infer(embeddings=True, keep_crops=True)
    nslabels.gc(crops=True, features=True, yes=True)
    assert not [*Path("nslabels.db").glob("crops_*"), *Path("nslabels.db").glob("features_*")] and nslabels.verify().ok


@pytest.mark.parametrize(
    "lost", ["images.lance", "images.lance/_versions", "images.lance/_refs", "newest images", "newest catalog"]
)
def test_gc_on_a_partial_copy_removes_nothing_that_the_whole_store_needs(taught, lost):
    add_archive()
    if lost != "newest images":
        nslabels.query()
    path = Path("nslabels.db", lost)
    if lost.startswith("newest"):
        path = min(Path("nslabels.db", f"{lost.split()[1]}.lance/_versions").glob("*.manifest"))
    path.rename("aside")
    with suppress(NslabelsError):
        nslabels.gc(idle=0, yes=True)
    Path("aside").rename(path)
    assert nslabels.verify(images=True).problems.to_pylist() == []


def test_gc_keeps_the_images_of_an_unfinished_add_until_they_are_added_again(taught):
    shutil.copytree("nslabels.db", "before")
    archive = add_archive()
    (blobs,) = Path("nslabels.db").glob("blobs_*")
    blobs.rename(Path("before", blobs.name))
    shutil.rmtree("nslabels.db")
    Path("before").rename("nslabels.db")
    assert "only copy of 6 images" in nslabels.gc(idle=0, yes=True).kept[0] and blobs.exists()
    nslabels.add(write("photos.zip", archive), as_="labeled")
    nslabels.gc(idle=0, yes=True)
    assert not blobs.exists() and nslabels.verify(images=True).ok


def test_gc_spares_all_that_a_running_command_may_use(taught):
    for _ in range(3):
        nslabels.infer()
    nslabels.query(iteration=2)
    results = []

    def collect(event):
        if getattr(event, "task", "") == "Training" and not results:
            results.append(nslabels.gc(1, 2, 3, 4, manifests=True, idle=0, yes=True))

    student = nslabels.train("manifest.lance", progress=collect, **QUICK)
    assert results[0].items["what"].to_pylist() == ["iteration 1"] and "another command" in results[0].kept[-1]
    assert nslabels.verify().ok and nslabels.eval(student.name).images == 30
    assert "iteration 2" in nslabels.gc(2, manifests=True, yes=True).items["what"].to_pylist()


def test_gc_frees_a_full_disk(taught, monkeypatch):
    nslabels.query()
    nslabels.infer()
    capacity, write_table = size(), tables.write

    def unless_full(uri, table):
        if size() >= capacity:
            raise OSError(f"LanceError(IO): {os.strerror(errno.ENOSPC)} (os error 28)")
        return write_table(uri, table)

    monkeypatch.setattr(tables, "write", unless_full)
    assert nslabels.gc(1, manifests=True, idle=0, yes=True).bytes > 0
    assert rows("SELECT iteration FROM iterations") == [(2,)] and nslabels.verify().ok


def test_a_read_only_store_is_read_by_readers_and_refused_at_once_by_writers(taught, monkeypatch):
    nslabels.query()
    access = os.access  # which is what tells, since root could write to it whatever its permissions
    monkeypatch.setattr(os, "access", lambda path, mode: "nslabels.db" not in str(path) and access(path, mode))
    before = snapshot("nslabels.db")
    for command in (nslabels.status, nslabels.drift, nslabels.show, nslabels.report, nslabels.verify, nslabels.gc):
        command()
    assert nslabels.query(dry_run=True).images == nslabels.export("manifest.lance", "chosen.csv").rows == 90
    assert len(nslabels.ManifestDataset("manifest.lance")) == 90 and nslabels.eval().images == 30
    for command in (
        lambda: nslabels.add("pool"),
        lambda: nslabels.retire("pool"),
        lambda: nslabels.correct("chosen.csv"),
        lambda: nslabels.import_("chosen.csv"),
        lambda: nslabels.gc(yes=True),
        nslabels.query,
        nslabels.train,
        nslabels.infer,
        nslabels.embed,
        nslabels.run,
    ):
        with pytest.raises(NslabelsError, match="is read-only"):
            command()
    assert snapshot("nslabels.db") == before
