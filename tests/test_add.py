import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nslabels
from helpers import encoded, make_folder, picture, rows, snapshot, write
from nslabels import NslabelsError
from nslabels.io import decode
from nslabels.sources import sync
from nslabels.store import Store
from nslabels.store.records import Root


def names(where="true"):
    return sorted(os.path.relpath(path) for (path,) in rows(f"SELECT path FROM images WHERE {where}"))


def test_class_folders_give_labels_and_dense_ids():
    nslabels.add(make_folder("train", {"b": 2, "a": 1}), as_="labeled")
    write("more/a/deeper/x.png", picture(1))
    nslabels.add("more", as_="val")
    assert rows("SELECT id, split, true_label FROM images ORDER BY id") == [
        (0, "labeled", "a"),
        (1, "labeled", "b"),
        (2, "labeled", "b"),
        (3, "val", "a"),
    ]


def test_every_file_is_an_image_a_failure_or_counted():
    jpeg = encoded(picture(0, (200, 200)), "JPEG")
    good = ["cam1/0001.jpg", "cam2/0001.jpg", "flat.JPG", "b.JpEg", "c.TIF", "d.webp", 'it\'s "é" 猫.png']
    for number, name in enumerate(good):
        write(f"pool/{name}", picture(number))
    bad = {"empty.jpg": b"", "half.jpg": jpeg[: len(jpeg) // 2], "page.jpg": b"<html></html>"}
    bad["half.png"] = encoded(picture(0, (200, 200)))[:2000]
    clutter = [".DS_Store", "._a.jpg", "__MACOSX/a.jpg", ".ipynb_checkpoints/a.png", "Thumbs.db", "a.txt", "b.txt"]
    for name, data in (bad | dict.fromkeys(clutter, b"x")).items():
        write(f"pool/{name}", data)
    os.symlink("nowhere", "pool/broken.png")

    result = nslabels.add("pool")

    assert names() == sorted(f"pool/{name}" for name in good)
    assert sorted(Path(path).name for (path,) in rows("SELECT path FROM failures")) == sorted([*bad, "broken.png"])
    assert result.ignored == {"(hidden)": 4, ".db": 1, ".txt": 2}
    assert (result.added, result.failed) == (7, 5)


def test_a_name_that_is_not_utf8_is_a_failure():
    write("pool/a.png", picture(0))
    write(os.fsdecode(b"pool/caf\xe9.png"), picture(1))
    assert nslabels.add("pool").added == 1
    assert rows("SELECT reason FROM failures") == [("its name is not valid UTF-8: rename it",)]


def test_adding_again_writes_nothing_and_then_only_what_is_new():
    nslabels.add(make_folder("pool", {"a": 3}))
    before = snapshot("nslabels.db")
    assert (nslabels.add("pool").known, nslabels.add("pool/").added) == (3, 0)
    assert snapshot("nslabels.db") == before
    write("pool/a/new.png", picture(9))
    assert nslabels.add("pool").added == 1
    assert nslabels.add("pool/a").added == nslabels.add("pool/a/new.png").added == nslabels.add(".").added == 0


def test_a_known_image_moves_only_when_asked():
    nslabels.add(make_folder("data/val", {"a": 2}), as_="val")
    assert "Only --as moves" in nslabels.add("data").notes[0]
    assert rows("SELECT DISTINCT split, true_label FROM images") == [("val", "a")]
    result = nslabels.add("data/val", as_="test")
    assert (result.moved, result.notes) == (2, ["2 known images moved to test."])
    assert rows("SELECT id, split FROM images") == [(0, "test"), (1, "test")]


def test_changed_bytes_get_a_new_id_in_the_same_split():
    nslabels.add(make_folder("val", {"a": 2}), as_="val")
    write("val/a/00.png", picture(77))
    os.utime("val/a/01.png", (1, 1))
    assert nslabels.add("val").changed == 1
    assert rows("SELECT id, split, true_label FROM images ORDER BY path") == [(2, "val", "a"), (1, "val", "a")]


def test_moving_a_file_to_another_class_folder_mends_its_label():
    nslabels.add(make_folder("train", {"a": 2, "b": 1}), as_="labeled")
    os.rename("train/a/01.png", "train/b/mended.png")
    result = nslabels.add("train", as_="labeled")
    assert result.notes == ["1 file is no longer there, and will not be used."]
    assert rows("SELECT label, labeled FROM classes") == [("a", 1), ("b", 2)]


def test_a_mended_file_leaves_the_failures():
    write("pool/a.png", b"")
    write("pool/b.png", b"")
    assert nslabels.add("pool").failed == 2
    write("pool/a.png", picture(0))
    os.remove("pool/b.png")
    assert nslabels.add("pool").added == 1
    assert rows("FROM failures") == []


@pytest.mark.parametrize("order", [("pool", "val", "train"), ("train", "val", "pool"), ("val", "pool", "train")])
def test_exclusions_do_not_depend_on_the_order_of_adding(order):
    for name, seed in {"val/a/v": 1, "train/a/t": 2, "train/a/v": 1, "pool/1": 1, "pool/2": 2}.items():
        write(f"{name}.png", picture(seed))
    for name in ("3", "4", "5"):
        write(f"pool/{name}.png", picture(3))
    for name in order:
        nslabels.add(name, as_={"train": "labeled", "val": "val"}.get(name))
    assert names("excluded = 'leak'") == ["pool/1.png", "pool/2.png", "train/a/v.png"]
    assert names("excluded = 'copy'") == ["pool/4.png", "pool/5.png"]
    os.remove("pool/3.png")
    nslabels.add("pool")
    assert names("excluded = 'copy'") == ["pool/5.png"]


def test_one_image_in_two_classes_is_reported():
    write("train/a/x.png", picture(0))
    write("train/b/x.png", picture(0))
    assert "more than one class" in nslabels.add("train", as_="labeled").notes[0]


def test_accents_name_one_class_however_the_file_system_writes_them():
    nslabels.add(make_folder("train", {"caf\u00e9": 1}), as_="labeled")
    nslabels.add(make_folder("val", {"cafe\u0301": 1}, seed=1), as_="val")
    assert rows("SELECT DISTINCT true_label FROM images") == [("caf\u00e9",)]


def test_links_are_followed_but_not_in_circles():
    make_folder("elsewhere", {"a": 2})
    Path("train").mkdir()
    os.symlink("../elsewhere/a", "train/a")
    os.symlink(Path("train").resolve(), "elsewhere/a/loop")
    assert nslabels.add("train", as_="labeled").added == 2


def test_a_moved_folder_keeps_its_ids():
    nslabels.add(make_folder("pool", {"a": 3}))
    shutil.move("pool", "moved")
    result = nslabels.add("moved")
    assert (result.added, result.known) == (0, 3)
    assert names() == [f"moved/a/0{n}.png" for n in range(3)]


def test_many_commits_give_the_same_store_as_one(monkeypatch):
    make_folder("pool", {"a": 5, "b": 4})
    shutil.copy("pool/a/00.png", "pool/b/copy.png")
    nslabels.add("pool", store="whole.db")
    monkeypatch.setattr(sync, "CHUNK_ENTRIES", 3)
    nslabels.add("pool")
    assert rows("FROM images") == rows("FROM images", store="whole.db")


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, "no file or folder"),
        (["data/notes.txt"], {}, r"no image files .* 1 \.txt"),
        (["data/a.png"], {"as_": "labeled"}, "have no class"),
        (["data/train/a/a.png", "data/val/a/a.png"], {"as_": "val"}, "several splits"),
        (["data/a/a.png"], {"as_": "train"}, "--as must be one of"),
        (["data/a/a.png"], {"split": "val"}, "use --as"),
        (["data/a/a.png"], {"store": "data"}, "holds other files|no image files"),
    ],
)
def test_bad_input_writes_nothing(files, options, message):
    for name in files:
        write(name, picture(0))
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.add("data", **options)
    assert snapshot() == before


def test_a_renamed_held_out_file_never_joins_the_pool():
    nslabels.add(make_folder("val", {"a": 2}), as_="val")
    os.rename("val/a/00.png", "val/a/renamed.png")
    nslabels.add("val")
    assert names("split = 'val' AND true_label = 'a'") == ["val/a/01.png", "val/a/renamed.png"]


def test_folders_whose_parent_has_moved_keep_their_ids_and_splits():
    nslabels.add(make_folder("data/sets/val", {"a": 2}), as_="val")
    nslabels.add(make_folder("data/pool", {"a": 3}, seed=1))
    shutil.move("data", "new")
    assert nslabels.add("new").added == 0
    assert names("split = 'val'") == ["new/sets/val/a/00.png", "new/sets/val/a/01.png"]


def test_a_copy_takes_over_from_a_deleted_folder():
    nslabels.add(make_folder("pool", {"a": 3}))
    nslabels.add(shutil.copytree("pool", "copy"))
    shutil.rmtree("pool")
    assert nslabels.add("copy").gone == 3
    assert names("excluded IS NULL") == [f"copy/a/0{n}.png" for n in range(3)]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_thin_image_can_be_shrunk_by_more_than_its_height(format):
    assert decode.decode(encoded(picture(0, (4000, 3)), format), {}, shrink=8).height >= 1


def test_worker_processes_give_the_same_store_and_leave_a_script_alone(monkeypatch):
    make_folder("val", {"red": 2}, seed=1)
    make_folder("pool", {"red": 5})
    write("pool/red/bad.png", b"no image")
    write("pool/red/big.png", Image.open("val/red/00.png").resize((48, 48)))
    Path("script.py").write_text(
        "import nslabels\n"
        "from nslabels import threads\n"
        "from nslabels.sources import contents\n"
        "contents.PROCESSES_FROM, contents._FILES_A_TASK, threads.cores = 4, 2, lambda: 2\n"
        "contents.examine = lambda data, examine=contents.examine: print('here') or examine(data)\n"
        "nslabels.add('val', as_='val')\n"
        "nslabels.add('pool')\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("here\n" * 2, "")  # which is val alone, and the script ran once
    nslabels.add("val", as_="val", store="alone.db")
    nslabels.add("pool", store="alone.db")
    for query in ("FROM images ORDER BY id", "FROM failures"):
        assert rows(query) == rows(query, store="alone.db") != []
    assert rows("SELECT parse_filename(path) FROM images WHERE excluded = 'near-copy'") == [("big.png",)]


@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    mode=st.sampled_from(["RGB", "RGB", "L", "CMYK"]),
    options=st.sampled_from(
        [{}, {"progressive": True}, {"comment": "hi"}, {"restart_marker_rows": 1}, {"keep_rgb": True}, {"exif": 6}]
    ),
    cut=st.none() | st.integers(2, 200),
)
def test_a_jpegs_header_reads_as_pillow_reads_it(size, mode, options, cut):
    if "exif" in options:
        options = {"exif": Image.Exif()}
        options["exif"][274] = 6
    data = encoded(Image.new(mode, size), "JPEG", **options)
    if cut:
        assert decode._bare_jpeg(data[:cut] + data[-2:]) is None
        return
    quick = decode._bare_jpeg(data)
    assert (quick is not None) == (mode == "RGB" and not options.keys() & {"keep_rgb", "exif"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode, "_bare_jpeg", lambda _: None)
        assert quick in (None, decode.examine(data))


@pytest.mark.parametrize("order", [1, -1])
def test_a_dim_folder_of_deep_images_shares_the_scale_of_the_others(order):
    for name, brightest in [("train", 4000), ("val", 900), ("other", 60_000)][::order]:
        nslabels.add(write(f"{name}/1.png", Image.fromarray(np.full((4, 4), brightest, np.uint16))).parent)
    whites = {Path(root.location).name: root.whites["grey PNG"] for root in Store.open().catalog.all(Root)}
    assert whites == {"train": 4095, "val": 4095, "other": 65535}
