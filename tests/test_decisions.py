"""The log itself, and recording by image id."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import nslabels
from helpers import make_folder, rows
from nslabels import NslabelsError
from nslabels.decisions import record
from nslabels.decisions.undo import undo_batch, undo_decisions
from nslabels.store import Store, decisions, row_updates
from nslabels.store.images import Images


@pytest.fixture
def store():
    nslabels.add(make_folder("train", {"a": 1, "b": 1}), as_="labeled")
    nslabels.add(make_folder("pool", {"x": 8}, seed=1))
    return Store.open()


def labeled(images):
    return dict(zip(*images.labeled().to_pydict().values(), strict=True))


def test_an_image_is_held_out_with_its_label_and_both_are_undone_together(store):
    nslabels.add(shutil.copy("pool/x/00.png", "pool/copy.png"))
    first = Images(store).pin()
    record.label(store, [3, 4], ["a", "b"])
    batch = record.label(store, [2], "b", hold_out="val")
    images = Images(store)
    assert labeled(images) == {0: "a", 1: "b", 3: "a", 4: "b"} and labeled(Images(store, first)) == {0: "a", 1: "b"}
    assert images.with_labels("val").to_pylist() == [{"id": 2, "true_label": "b"}]
    assert images.ids("excluded = 'leak'").tolist() == [10]
    assert record.history(images, [10])["action"].to_pylist() == ["label", "hold-out"]

    assert undo_batch(store, batch).taken_back == {"label": 1, "hold-out": 1}
    assert rows("SELECT split, true_label, excluded FROM images WHERE id = 2") == [("unlabeled", "x", None)]
    assert record.history(Images(store), [2])["undone"].to_pylist() == [True, True, False, False]
    undo_decisions(store, record.history(images, [3])["decision"].to_pylist())
    record.reject(store, [0])
    assert labeled(Images(store)) == {1: "b", 4: "b"}
    record.withdraw(store, [0, 4])
    assert labeled(Images(store)) == {0: "a", 1: "b"}
    assert record.withdraw(store, [0]) is None


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [([99], "a", "no image 99"), ([-1], "a", "no image"), ([2], "c", "no class c"), ([2], ["a", "b"], "one label")],
)
def test_a_bad_decision_is_refused(store, ids, labels, message):
    with pytest.raises(NslabelsError, match=message):
        record.label(store, ids, labels)
    assert len(decisions.relation(Images(store))) == 0


def test_a_decision_about_an_unread_image_reaches_its_copies_once_it_is_read():
    nslabels.add(make_folder("pool", {"x": 1}))
    shutil.copy("pool/x/00.png", "copy.png")
    nslabels.import_({"path": ["copy.png", "pool/x/00.png"], "label": ["a", "b"], "conf": [1, 1]}, add_missing=True)
    record.label(Store(), [1], "b")
    assert labeled(Images(Store())) == {1: "b"}
    nslabels.add("copy.png")
    assert labeled(Images(Store())) == {0: "b"}


def test_a_command_that_dies_between_the_log_and_the_images_has_decided_nothing(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(row_updates, "commit", lambda *_: 1 / 0)
        record.label(store, [2], "a", hold_out="test")
    record.label(store, [2], "b")
    assert decisions.relation(Images(store)).select(["batch", "label"]).to_pylist() == [{"batch": 2, "label": "b"}]
    assert labeled(Images(store))[2] == "b"


def test_people_who_decide_at_once_all_count(store):
    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda image: record.label(Store(), [image], "a"), range(2, 8)))
    assert sorted(decisions.relation(Images(store))["batch"].to_pylist()) == sorted(batches)
    assert labeled(Images(store)) == {0: "a", 1: "b"} | dict.fromkeys(range(2, 8), "a")


def test_a_correction_during_add_stops_nothing(store):
    def correct_once(event):
        if isinstance(event, nslabels.Progress) and event.done and not rows("FROM corrections"):
            record.label(Store(), [2], "b")

    assert nslabels.add("pool", as_="val", progress=correct_once).moved == 8
    assert rows("SELECT split, true_label FROM images WHERE id = 2") == [("val", "b")]


def test_a_lost_or_stale_log_releases_nothing(store):
    record.label(store, [2], "a")
    shutil.copytree("nslabels.db/decisions.lance", "old")
    record.label(store, [3], "a", hold_out="val")
    shutil.rmtree("nslabels.db/decisions.lance")
    with pytest.raises(NslabelsError, match=r"decisions\.lance is missing"):
        nslabels.add("pool", as_="labeled")
    os.rename("old", "nslabels.db/decisions.lance")
    with pytest.raises(NslabelsError, match="older than the rest"):
        record.reject(store, [3])
    assert rows("SELECT id FROM images WHERE split = 'val'") == [(3,)]
