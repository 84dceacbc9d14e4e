from pathlib import Path

import pytest

import nslabels
from helpers import make_folder, peaked, picture, rows, store_iteration, write
from nslabels import NslabelsError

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
    assert "1 pool or labelled images have no site" in nslabels.add(pool).notes[-1]
    ((held, count),) = rows("SELECT site, count(*) FROM images WHERE split = 'val' GROUP BY ALL")
    assert held in "BCD" and count == 6

    ids = [image for (image,) in rows("SELECT id FROM images WHERE split = 'unlabeled' ORDER BY id")]
    store_iteration(ids, peaked([0] * 6, [0.9] * 6, 3), ["a", "b", "rare"])
    assert "1 pool images are left out for being in a held-out group." in nslabels.query().notes
    assert {site for (site,) in rows("SELECT site FROM manifest JOIN images USING (id)")} == {*"ABCDE", None} - {held}

    # Later labelled images of that site are held out too.
    nslabels.add(listed("more.csv", [("a", held)], 200), as_="labeled")
    assert rows("SELECT sum(labeled) FROM classes") == [(19,)]


def test_a_test_split_can_name_its_group():
    nslabels.add(listed("train.csv", [("a", "A"), ("a", "B")], 0), as_="labeled")
    result = nslabels.add(listed("test.csv", [("a", "B")], 10), as_="test", group="Site")
    assert result.notes == ["1 other images share a held-out site, and are kept out of training."]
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
