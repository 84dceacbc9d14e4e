import numpy as np
import pytest

import nslabels
from helpers import make_folder, peaked, rows, snapshot, store_iteration
from nslabels import NslabelsError
from nslabels.store import Store
from nslabels.store.images import Images

NAMES = ["cat", "dog", "fox"]


@pytest.fixture
def animals():
    for seed, split in enumerate(["labeled", "val", "test", "unlabeled"]):
        nslabels.add(make_folder(split, dict.fromkeys(NAMES, 2), seed), as_=split)
    nslabels.correct({"path": ["unlabeled/dog/00.png"], "label": ["cat"]})


def counts():
    return {row["label"]: (row["labeled"], row["val"], row["test"]) for row in nslabels.classes().classes.to_pylist()}


def test_a_merge_reaches_every_split_and_correction_and_outlasts_adding_again(animals):
    before = counts()
    assert before == {"cat": (3, 2, 2), "dog": (2, 2, 2), "fox": (2, 2, 2)}
    nslabels.classes("merge", "cat", "dog", into="pet")
    make_folder("labeled/dog", {"more": 1}, seed=9)
    assert "cat is now pet, dog is now pet" in " ".join(nslabels.add("labeled", as_="labeled").notes)
    assert counts() == {"fox": (2, 2, 2), "pet": (6, 4, 4)}
    assert rows("SELECT label FROM corrections") == [("pet",)]
    nslabels.undo()
    assert counts() == before | {"dog": (3, 2, 2)}


def test_a_dropped_class_is_out_of_use_but_stays_held_out(animals):
    before = counts()
    assert nslabels.classes("drop", "cat").dropped == ["cat"]
    nslabels.add("labeled", as_="labeled")
    assert list(counts()) == ["dog", "fox"]
    found = rows("SELECT split, count(*) FROM images WHERE excluded = 'dropped' GROUP BY ALL ORDER BY 1")
    assert found == [("labeled", 2), ("test", 2), ("unlabeled", 1), ("val", 2)]
    with pytest.raises(NslabelsError, match="unknown class cat"):
        nslabels.correct({"path": ["unlabeled/dog/01.png"], "label": ["cat"]})
    nslabels.classes("add", "cat")
    assert counts() == before


def test_an_added_class_can_be_given_to_images(animals):
    nslabels.classes("add", "otter", "cat")
    assert counts()["otter"] == (0, 0, 0)
    nslabels.correct({"path": ["unlabeled/fox/00.png", "val/fox/00.png"], "label": ["otter"] * 2})
    assert counts()["otter"] == (1, 1, 0)


def test_iterations_manifests_and_drift_follow_a_rename(animals):
    ids = np.arange(18, 24)
    store_iteration(ids, peaked(ids % 3, [0.9] * 6, 3), NAMES)
    nslabels.query()
    targets = [item[1] for item in nslabels.ManifestDataset()]
    nslabels.classes("rename", "cat", "lynx")
    store_iteration(ids, peaked((ids - 1) % 3, [0.9] * 6, 3), ["dog", "fox", "lynx"])
    assert nslabels.drift(1, 2).flipped == 0
    assert rows("SELECT DISTINCT label FROM labels ORDER BY 1") == [("dog",), ("fox",), ("lynx",)]
    dataset = nslabels.ManifestDataset()
    assert dataset.classes == ["lynx", "dog", "fox"] and np.array_equal([item[1] for item in dataset], targets)
    nslabels.import_({"path": ["unlabeled/cat/00.png"], "label": ["cat"], "conf": [0.9]})
    assert rows("SELECT label FROM latest") == [("lynx",)]


@pytest.mark.parametrize(("words", "into"), [(["merge", "dog"], "cat"), (["drop", "dog"], None)])
def test_labels_from_before_a_merge_or_a_drop_are_not_handed_out(animals, words, into):
    ids = np.arange(18, 24)
    store_iteration(ids, peaked(ids % 3, [0.9] * 6, 3), NAMES)
    nslabels.query()
    nslabels.classes(*words, into=into)
    for command in (nslabels.query, nslabels.ManifestDataset, lambda: nslabels.export("manifest.lance", "out.csv")):
        with pytest.raises(NslabelsError, match="merged or dropped: dog"):
            command()
    assert rows("SELECT label FROM latest WHERE id = 19") == [(into or "dog",)]
    nslabels.undo()
    assert len(nslabels.ManifestDataset()) == 6


def test_a_rename_needs_no_retraining(taught):
    before = nslabels.eval().models[0].accuracy
    nslabels.classes("rename", "red", "crimson")
    assert nslabels.eval().models[0].accuracy == before > 0.9
    nslabels.infer()
    assert nslabels.drift(1, 2).flipped == 0
    assert rows("SELECT DISTINCT label FROM latest ORDER BY 1") == [("blue",), ("crimson",), ("green",)]


def test_an_undone_rename_keeps_labels_given_meanwhile_or_else_frees_the_name(animals):
    batch = nslabels.classes("rename", "dog", "lynx").batch
    nslabels.undo()
    batch = nslabels.classes("rename", "cat", "lynx").batch
    nslabels.correct({"path": ["unlabeled/fox/00.png"], "label": ["lynx"]})
    nslabels.classes("add", "otter")
    with pytest.raises(NslabelsError, match="Undo that first"):
        nslabels.undo(batch)
    nslabels.undo()
    nslabels.undo(batch)
    assert counts() == {"cat": (4, 2, 2), "dog": (2, 2, 2), "fox": (2, 2, 2)}


@pytest.mark.parametrize(
    ("words", "into", "message"),
    [
        (["rename", "dog", "fox"], None, "class fox already.*merge"),
        (["rename", "cat", "x"], None, "no class cat. It is now lynx"),
        (["rename", "dog", "cat"], None, "former name of lynx"),
        (["add", "cat"], None, "former name of lynx"),
        (["add", " "], None, "can't be empty"),
        (["add", "a\x1b[2J"], None, "character"),
        (["rename", "dog"], None, "two names"),
        (["merge", "dog", "fox"], None, "--into"),
        (["merge", "dog"], "dog", "other than dog"),
        (["drop", "wolf"], None, "no class wolf"),
        (["split", "dog"], None, "one of add"),
    ],
)
def test_a_bad_change_writes_nothing(words, into, message):
    nslabels.add(make_folder("train", dict.fromkeys(NAMES, 1)), as_="labeled")
    nslabels.classes("rename", "cat", "lynx")
    before = snapshot("nslabels.db")
    with pytest.raises(NslabelsError, match=message):
        nslabels.classes(*words, into=into)
    assert snapshot("nslabels.db") == before


def test_a_running_command_is_not_left_with_stale_names(animals):
    running = Store()
    Images(running)
    nslabels.classes("add", "otter")
    Images(running)
    nslabels.classes("rename", "cat", "lynx")
    with pytest.raises(NslabelsError, match="while this command ran"):
        Images(running)
