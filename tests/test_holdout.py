import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nslabels
from helpers import make_folder, peaked, picture, rows, store_iteration, write
from nslabels import NslabelsError
from nslabels.store import Store
from nslabels.store.revision import mark_near_copies

COUNTS = "SELECT true_label, count_if(split = 'val'), count_if(split = 'labeled') FROM images GROUP BY ALL ORDER BY 1"


def val_paths(**options):
    return {path for (path,) in rows("SELECT path FROM images WHERE split = 'val'", **options)}


def test_a_fraction_is_stratified_repeatable_and_stable_as_the_source_grows():
    make_folder("train", {"a": 20, "b": 5, "c": 1})
    result = nslabels.add("train", as_="labeled", val_fraction=0.2)
    assert rows(COUNTS) == [("a", 4, 16), ("b", 1, 4), ("c", 0, 1)]
    assert result.held_out == 5 and "no val image, since they have too few images: c" in result.notes[0]
    nslabels.add("train", as_="labeled", val_fraction=0.2, store="other.db")
    first = val_paths()
    assert first == val_paths(store="other.db")
    assert nslabels.add("train", as_="labeled", val_fraction=0.2).held_out == 0

    make_folder("train/a", {"new": 10}, seed=1)
    nslabels.add("train", as_="labeled", val_fraction=0.2)
    assert len(val_paths() - first) == 2 and all("/new/" in path for path in val_paths() ^ first)


def listed(name, records, first_seed):
    lines = ["path,label,Site"]
    for seed, (label, site) in enumerate(records, first_seed):
        lines.append(f"{write(f'files/{seed}.png', picture(seed))},{label},{site}")
    Path(name).write_text("\n".join(lines))
    return name


@pytest.mark.parametrize("pool_first", [True, False])
def test_a_held_out_site_stays_out_of_manifests(pool_first):
    labeled = [(label, site) for site in "ABCD" for label in "ab" for _ in range(3)] + [("rare", "A")]
    pool = listed("pool.csv", [("", site) for site in [*"ABCDE", ""]], 100)
    if pool_first:
        nslabels.add(pool)
    nslabels.add(listed("train.csv", labeled, 0), as_="labeled", val_fraction=0.25, group="site")
    assert "1 pool or labelled image has no site" in nslabels.add(pool).notes[-1]
    ((held, count),) = rows("SELECT site, count(*) FROM images WHERE split = 'val' GROUP BY ALL")
    assert held in "BCD" and count == 6

    ids = [image for (image,) in rows("SELECT id FROM images WHERE split = 'unlabeled' ORDER BY id")]
    store_iteration(ids, peaked([0] * 6, [0.9] * 6, 3), ["a", "b", "rare"])
    assert "1 pool image is left out for being in a held-out group." in nslabels.query().notes
    assert {site for (site,) in rows("SELECT site FROM manifest JOIN images USING (id)")} == {*"ABCDE", None} - {held}

    # Later labelled images of that site are held out too.
    nslabels.add(listed("more.csv", [("a", held)], 200), as_="labeled")
    assert rows("SELECT sum(labeled) FROM classes") == [(19,)]


def test_a_test_split_can_name_its_group():
    nslabels.add(listed("train.csv", [("a", "A"), ("a", "B")], 0), as_="labeled")
    result = nslabels.add(listed("test.csv", [("a", "B")], 10), as_="test", group="Site")
    assert result.notes == ["1 other image shares a held-out site. Such images are kept out of training."]
    assert rows("SELECT site FROM images WHERE excluded = 'group'") == [("B",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_fraction": 0.2}, "add --as labeled"),
        ({"as_": "labeled", "val_fraction": 20}, "above 0 and below 1"),
        ({"as_": "labeled", "group": "site"}, "use it with --val-fraction"),
        ({"as_": "labeled", "val_fraction": 0.2, "group": "site"}, "no metadata column site"),
    ],
)
def test_bad_options_write_nothing(options, message):
    with pytest.raises(NslabelsError, match=message):
        nslabels.add(make_folder("train", {"a": 5}), **options)
    assert not Path("nslabels.db").exists()


@pytest.mark.parametrize("group", ["site", None])
def test_val_takes_nothing_from_a_test_group_and_respects_a_stored_grouping(group):
    nslabels.add(listed("test.csv", [("a", "1.10")], 100), as_="test", group="site")
    train = listed("train.csv", [("a", site) for site in ["1.10", "B", "C", "D", "E"] for _ in range(4)], 0)
    nslabels.add(train, as_="labeled", val_fraction=0.2, group=group)
    assert rows("SELECT count(*), count(DISTINCT site), min(site) > 'A' FROM images WHERE split = 'val'") == [
        (4, 1, True)
    ]
    assert rows("SELECT DISTINCT site FROM images WHERE excluded = 'group'") == [("1.10",)]


def test_copies_of_test_images_do_not_become_val():
    nslabels.add(make_folder("test", {"a": 5}), as_="test")
    nslabels.add(make_folder("train", {"a": 10}), as_="labeled", val_fraction=0.2)
    assert rows("SELECT count(DISTINCT hash) FROM images WHERE split IN ('val', 'test')") == [(7,)]


SPLITS = "SELECT split, true_label, count(*) FROM images GROUP BY ALL ORDER BY ALL"


@pytest.mark.parametrize("split", ["labeled", "unlabeled", "val", None])
def test_no_list_takes_an_image_out_of_test_or_changes_its_label(split):
    nslabels.add(listed("test.csv", [("a", "A"), ("b", "A")], 0), as_="test", group="site")
    nslabels.add(listed("pool.csv", [("", "A")], 10))
    result = nslabels.add(listed("other.csv", [("b", "B"), ("", ""), ("a", "C")], 0), as_=split)
    assert rows("SELECT split, true_label, site FROM images WHERE id < 2 ORDER BY id") == [
        ("test", "a", "A"),
        ("test", "b", "A"),
    ]
    assert rows("SELECT id FROM images WHERE excluded = 'group'") == [(2,)]
    assert split is None or "2 images stay in test" in result.notes[0]


def test_a_fraction_survives_adding_again_and_takes_its_sources_new_labels():
    records = [("a", "A"), ("b", "A")] * 5
    nslabels.add(listed("train.csv", records, 0), as_="labeled", val_fraction=0.2)
    held = val_paths()
    nslabels.add(listed("train.csv", [("", "")] * 9 + [("b", "")], 0), as_="labeled")
    assert rows(SPLITS) == [("labeled", "a", 4), ("labeled", "b", 4), ("val", "a", 1), ("val", "b", 1)]
    assert rows("SELECT DISTINCT site FROM images") == [("A",)]
    nslabels.add(listed("train.csv", [("c", "A")] * 10, 0), as_="labeled")
    assert (val_paths(), rows(SPLITS)) == (held, [("labeled", "c", 8), ("val", "c", 2)])


@pytest.mark.parametrize("order", [("val", "train"), ("train", "val")])
def test_a_val_file_that_is_moved_elsewhere_or_saved_again_stays_val(order):
    nslabels.add(make_folder("val", {"a": 2}), as_="val")
    nslabels.add(make_folder("train", {"a": 1}, seed=1), as_="labeled")
    os.rename("val/a/00.png", "train/a/moved.png")
    for _ in range(2):
        for name in order:
            nslabels.add(name, as_="labeled" if name == "train" else None)
        assert rows(SPLITS) == [("labeled", "a", 1), ("val", "a", 2)]
        for path in val_paths():
            Image.open(path).copy().save(path, "JPEG")


def test_a_held_out_group_survives_renames():
    nslabels.add(listed("test.csv", [("a", "A")], 0), as_="test", group="site")
    nslabels.add(listed("pool.csv", [("", "a"), ("", "B")], 1))
    os.remove("files/0.png")
    shutil.move("files/1.png", "away.png")
    nslabels.add("files")
    nslabels.add(shutil.move("away.png", "files/back.png"))
    assert rows("SELECT parse_filename(path) FROM images WHERE excluded = 'group'") == [("back.png",)]


def test_release_is_the_way_out_and_can_be_undone():
    nslabels.add(listed("test.csv", [("a", "A"), ("", "A")], 0), as_="test", group="site")
    nslabels.add(listed("val.csv", [("a", "B")], 2), as_="val")
    nslabels.add(listed("pool.csv", [("", "A")], 3))
    nslabels.add(shutil.copy("files/1.png", "files/copy.png"))
    state = "SELECT split, excluded FROM images ORDER BY id"
    before = rows(state)
    with pytest.raises(NslabelsError, match=r"2 test, 1 val. Say which to release with --from"):
        nslabels.release("files")
    with pytest.raises(NslabelsError, match="No retired image matches"):
        nslabels.release("files", from_="retired")
    assert nslabels.release("files", from_="test", dry_run=True).released == 2 and rows(state) == before

    assert nslabels.release(where="site = 'A'").released == 2
    after = [("labeled", None), ("unlabeled", None), ("val", None), ("unlabeled", None), ("unlabeled", "copy")]
    assert rows(state) == after
    nslabels.add("files")
    assert rows(state) == after
    nslabels.undo()
    assert rows(state) == before


def test_a_near_copy_is_kept_out_while_its_twin_is_held_out_and_no_one_has_cleared_it():
    def excluded():
        return rows("SELECT id, near_copy_of FROM images WHERE excluded = 'near-copy' ORDER BY id")

    for seed, (name, split) in enumerate([("val", "val"), ("train", "labeled"), ("pool", None)]):
        nslabels.add(make_folder(name, {"a": 2}, seed), as_=split)
    mark_near_copies(Store(), np.array([5, 2, 4]), np.array([1, 0, 1]))
    assert excluded() == [(2, 0), (4, 1), (5, 1)]
    nslabels.release("val/a/00.png")
    assert excluded() == [(4, 1), (5, 1)]
    nslabels.undo()
    assert nslabels.correct({"path": ["pool/a/00.png", "train/a/01.png"], "reject": [False, False]}).cleared == 0
    assert nslabels.correct({"path": ["pool/a/00.png"], "label": ["a"]}).cleared == 0
    assert excluded() == [(2, 0), (4, 1), (5, 1)]

    assert nslabels.correct({"path": ["pool/a/00.png"], "reject": [False]}).cleared == 1
    assert nslabels.release("train").from_ == "near-copy"
    mark_near_copies(Store(), np.array([2, 4]), np.array([0, 1]))
    assert (excluded(), rows("SELECT id FROM corrections")) == ([(5, 1)], [(4,)])


@pytest.mark.parametrize("split", ["labeled", None])
def test_files_that_are_converted_to_another_format_keep_their_decisions(split):
    nslabels.add(make_folder("train", {"a": 5, "b": 5}), as_="labeled", val_fraction=0.2)
    nslabels.add(make_folder("pool", {"x": 4}, seed=1))
    nslabels.correct({"path": ["pool/x/00.png", "pool/x/01.png"], "label": ["a", None], "reject": [None, True]})
    nslabels.retire("pool/x/02.png")
    state = """SELECT parse_path(path)[-3:-2], parse_filename(path, true), split, true_label, excluded, label
               FROM images LEFT JOIN corrections USING (id, path) ORDER BY ALL"""
    before = rows(state)
    for number, path in enumerate(sorted(Path().glob("*/*/*.png"))):
        if number % 3:
            Image.open(path).save(path.with_suffix(".jpg"), quality=95)
            path.unlink()
        else:
            path.rename(path.with_suffix(".jpg"))
    nslabels.add("train", as_=split)
    nslabels.add("pool")
    assert rows(state) == before


def test_no_list_brings_a_retired_image_into_training():
    nslabels.add(listed("list.csv", [("a", "A"), ("b", "A")], 0))
    nslabels.retire("files/0.png")
    assert "1 image stays retired" in " ".join(nslabels.add("list.csv", as_="labeled").notes)
    assert rows(SPLITS) == [("labeled", "b", 1), ("retired", "a", 1)]
    nslabels.release("files/0.png")
    assert rows(SPLITS) == [("labeled", "a", 1), ("labeled", "b", 1)]
