import io
import json
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import nslabels
from helpers import encoded, load_all, picture, rows, snapshot, view, write
from nslabels import NslabelsError


def png(seed):
    return encoded(picture(seed))


def pack(name, members):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w") as archive:
            for member, data in members.items():
                archive.writestr(member, data)
    else:
        with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
            for member, data in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return name


@pytest.mark.parametrize("name", ["train.zip", "train.tar", "train.tar.gz"])
@pytest.mark.parametrize("wrapper", ["", "./data/train/"])
def test_packed_class_folders(name, wrapper):
    members = {f"{wrapper}猫/1.png": png(0), f"{wrapper}dog/1.png": png(1), f"{wrapper}dog/bad.png": b"x"}
    result = nslabels.add(pack(name, members | {"__MACOSX/dog/._1.png": b"x", "README.txt": b"x"}), as_="labeled")
    assert (result.added, result.failed, result.ignored) == (2, 1, {"(hidden)": 1, ".txt": 1})
    os.remove(name)
    assert rows("SELECT true_label FROM images ORDER BY id") == [("猫",), ("dog",)]
    assert np.array_equal(load_all(view(24))["1.png"], picture(1))


def test_one_split_of_an_archive():
    pack("all.zip", {"set/train/a/1.png": png(0), "set/train/b/2.png": png(1), "set/val/a/3.png": png(2)})
    with pytest.raises(NslabelsError, match=r"several splits.*--split"):
        nslabels.add("all.zip", as_="test")
    assert nslabels.add("all.zip", as_="val", split="val").ignored == {"(other splits)": 2}
    assert rows("SELECT split, true_label FROM images") == [("val", "a")]


def test_webdataset_shards():
    def sample(key, seed, label, **details):
        return {f"{key}.cls": label, f"{key}.png": png(seed), f"{key}.json": json.dumps(details).encode()}

    pack("shards/0.tar", sample("part/a", 0, b"1\n", site="007", size=1) | sample("part/b", 1, b"-1", size=2.5))
    pack("shards/1.tar", sample("part/a", 2, b"0") | sample("c", 3, b"\xff") | {"part/d.png": png(4), "c.txt": b"hi"})
    write("classes.txt", b"cat\nant\n")
    result = nslabels.add("shards", as_="labeled", classes="classes.txt")
    assert (result.added, result.failed, result.ignored) == (4, 1, {".txt": 1})
    assert rows(
        "SELECT parse_filename(replace(path, '#part/', ':')), true_label, site, size FROM images ORDER BY id"
    ) == [
        ("0.tar:a.png", "ant", "007", 1),
        ("0.tar:b.png", None, None, 2.5),
        ("1.tar:a.png", "cat", None, None),
        ("1.tar:d.png", None, None, None),
    ]
    assert nslabels.add("shards/0.tar", classes="classes.txt").known == 2


def test_a_folder_of_images_does_not_disturb_an_archive_inside_it():
    nslabels.add(pack("pool/old.zip", {"1.png": png(0), "bad.png": b""}))
    write("pool/new.png", png(1))
    assert nslabels.add("pool").gone == 0
    assert (len(rows("FROM images")), len(rows("FROM failures"))) == (2, 1)


def test_a_sample_with_two_images_must_be_chosen_from():
    pack("a.tar", {"1.photo.png": png(0), "1.mask.png": png(1), "1.cls": b"cat"})
    with pytest.raises(NslabelsError, match=r"mask\.png, photo\.png.*--image-column"):
        nslabels.add("a.tar")
    assert nslabels.add("a.tar", image_column="photo.png").added == 1


@pytest.mark.parametrize(("name", "length"), [("a.zip", 2000), ("a.tar", 1000), ("a.tar", 2560), ("a.tgz", 2000)])
def test_an_archive_that_was_cut_short_is_refused(name, length):
    pack(name, {f"{n}.png": png(n).ljust(2048, b"\0") for n in range(4)})
    os.truncate(name, length)
    before = snapshot()
    with pytest.raises(NslabelsError, match="Can't read the archive"):
        nslabels.add(name)
    assert snapshot() == before


@pytest.mark.parametrize("name", ["set/{}/0.tar", "set/{}-000.zip"])
def test_archives_of_several_splits_are_not_all_taken_as_labelled(name):
    for seed, split in enumerate(["train", "test"]):
        Path(name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        pack(name.format(split), {"a.png": png(seed), "a.cls": b"cat"})
    assert nslabels.add("set", as_="labeled", split="train").added == 1
    assert nslabels.add("set", as_="labeled").found == {"labeled": 1, "test": 1}


def test_one_archive_for_each_class():
    for seed, name in enumerate(["cat", "dog"]):
        pack(f"set/{name}.zip", {f"{name}/day/0.png": png(seed), f"{name}/night/0.png": png(seed + 2)})
    nslabels.add("set", as_="labeled", class_level=1)
    assert rows("SELECT label, labeled FROM classes") == [("cat", 2), ("dog", 2)]


def test_a_second_archive_of_one_name_moves_what_it_has_and_drops_nothing():
    nslabels.add(pack("t.zip", {"cat/0.png": png(0), "cat/1.png": png(1), "dog/junk.png": png(2)}), as_="labeled")
    assert nslabels.add(pack("t.zip", {"cat/0.png": png(0), "dog/1.png": png(1)}), as_="labeled").gone == 1
    assert rows("SELECT label, labeled FROM classes") == [("cat", 1), ("dog", 2)]
    nslabels.add(pack("t.zip", {"cat/0.png": png(3)}), as_="labeled")
    assert rows("SELECT label, labeled FROM classes") == [("cat", 2), ("dog", 2)]


def test_odd_members_are_images_or_failures():
    members = {"a.png": png(0), "a.json": b'{"phash": 18446744073709551000}', "b.png": png(1), "b.cls": b"SIDECAR"}
    write("a.zip", Path(pack("a.zip", members)).read_bytes().replace(b"SIDECAR", b"DAMAGED"))
    assert nslabels.add("a.zip").failed == 1
    assert rows("SELECT phash FROM images") == [("18446744073709551000",)]
    with tarfile.open(pack("b.tar", {"a.png": png(2)}), "a") as tar:
        for name, target in (("link.png", "a.png"), ("broken.png", "none.png")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
    result = nslabels.add("b.tar")
    assert (result.added, result.failed) == (2, 1)
