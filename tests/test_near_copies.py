"""Resized, brightened and re-encoded copies of val and test images are never trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance

import nslabels
from helpers import CLASSES, encoded, make_folder, picture, rows, snapshot, write
from nslabels import NslabelsError
from nslabels.io.decode import examine
from nslabels.progress import Reporter
from nslabels.sources import contents, near_copies
from nslabels.sources.image_match import Picture, is_same_picture
from nslabels.store import Store
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.reader import File, PathReader
from nslabels.trainer import demo

PAIRS = """
SELECT parse_filename(a.path), parse_filename(b.path) FROM images a JOIN images b ON a.near_copy_of = b.id
WHERE a.excluded = 'near-copy' ORDER BY 1
"""
EDITS = {
    "larger": lambda image: encoded(image.resize((image.width * 2, image.height * 3 // 2))),
    "smaller": lambda image: encoded(image.resize((image.width * 3 // 4, image.height * 3 // 4), Image.BILINEAR)),
    "blocky": lambda image: encoded(image.resize((image.width + 7, image.height + 7), Image.NEAREST)),
    "brighter": lambda image: encoded(ImageEnhance.Brightness(image).enhance(1.3)),
    "darker": lambda image: encoded(ImageEnhance.Brightness(image).enhance(0.7)),
    "grey": lambda image: encoded(image.convert("L")),
    "jpeg": lambda image: encoded(image, "JPEG", quality=60),
    "webp": lambda image: encoded(image, "WEBP", quality=90),
}


def same(first, second):
    pictures = []
    for data in (first, second):
        facts = examine(data)
        pictures.append(Picture.of(File(0, "", data, facts.width, facts.height, facts.plain, {})))
    return is_same_picture(*pictures)


def enlarged(source, path):
    return write(path, Image.open(source).resize((50, 50), Image.Resampling.BICUBIC))


@given(st.integers(0, 999), st.sampled_from([(32, 32), (90, 64), (700, 531)]), st.sampled_from(list(EDITS)))
def test_an_edit_is_the_same_picture_and_a_look_alike_is_not(seed, size, edit):
    image = picture(seed, size)
    assert same(encoded(image), EDITS[edit](image)) and same(EDITS[edit](image), encoded(image))
    assert not same(encoded(image), EDITS[edit](Image.blend(image, picture(seed + 1000, size), 0.4)))


def test_the_same_scene_with_another_colour_or_a_small_object_is_another_picture():
    scene = picture(0, (400, 300))
    visited = scene.copy()
    ImageDraw.Draw(visited).ellipse((200, 150, 216, 162), "black")
    assert not same(encoded(scene), encoded(visited))
    assert not same(encoded(scene), encoded(picture(0, (400, 300), colour=(150, 120, 100))))
    assert not same(*(encoded(Image.new("L", (9, 9), level)) for level in (90, 99)))


def test_hand_written_digits_are_not_taken_for_each_other():
    sheet = np.asarray(Image.open(Path(demo.__file__).with_name("digits.webp")).convert("L"))
    side = 28
    digits = sheet.reshape(-1, side, sheet.shape[1] // side, side).swapaxes(1, 2).reshape(-1, side, side)
    for number, digit in enumerate(digits[:1000]):
        write(f"{('test', 'pool')[number % 2]}/any/{number}.png", Image.fromarray(digit))
    nslabels.add("test", as_="test")
    nslabels.add("pool")
    assert len(rows(PAIRS)) <= 1


@pytest.mark.parametrize("order", [("test", "train", "pool"), ("pool", "train", "test")])
def test_copies_are_kept_out_of_the_pool_and_the_labelled_set_whichever_came_first(order):
    for seed, folder in enumerate(["test", "train", "pool"]):
        make_folder(folder, dict.fromkeys(CLASSES, 4), seed)
    enlarged("test/red/00.png", "train/red/big.png")
    write("pool/small.jpg", encoded(Image.open("test/blue/01.png"), "JPEG", quality=90))
    shutil.copy("test/red/02.png", "pool/same.png")
    splits = {"test": "test", "train": "labeled", "pool": None}
    notes = [note for folder in order for note in nslabels.add(folder, as_=splits[folder]).notes]
    assert rows(PAIRS) == [("big.png", "00.png"), ("small.jpg", "01.png")]
    assert any("near-copies" in note and "1 of them labelled" in note for note in notes)
    assert len(Images(Store.open()).labeled()) == 12


def test_each_image_is_decoded_once_and_nothing_is_done_twice(monkeypatch):
    made, thumbnail = [], near_copies.thumbnail
    for module in (near_copies, contents):
        monkeypatch.setattr(module, "thumbnail", lambda data, *rest: made.append(data) or thumbnail(data, *rest))
    nslabels.add(make_folder("pool", {"red": 5}))
    assert not made
    nslabels.add(make_folder("val", {"red": 2}, seed=1), as_="val")
    nslabels.add(make_folder("test", {"red": 2}, seed=2), as_="test")
    nslabels.add(make_folder("more", {"red": 1}, seed=3))
    assert len(made) == len(set(made)) == 10
    before = snapshot()
    near_copies.find_near_copies(Store.open(), Reporter())
    assert snapshot() == before and nslabels.verify().ok


def test_a_file_that_was_away_is_compared_once_it_is_back(taught):
    nslabels.infer(enlarged(make_folder("test", {"red": 1}, seed=5) / "red/00.png", "more/big.png").parent)
    Path("more/big.png").rename("away.png")
    shutil.rmtree("nslabels.db/thumbnails.lance")
    nslabels.add("test", as_="test")
    Path("away.png").rename("more/big.png")
    assert nslabels.query().images == 90 and rows(PAIRS) == [("big.png", "00.png")]


def test_a_manifest_with_a_copy_of_a_later_test_image_is_refused(taught):
    nslabels.query()
    nslabels.add(enlarged("pool/red/03.png", "test/red/big.png").parents[1], as_="test")
    for use in (lambda: nslabels.train("manifest.lance"), nslabels.ManifestDataset):
        with pytest.raises(NslabelsError, match="1 of the manifest's images"):
            use()


def test_a_match_ends_with_its_twins_holding_out_unless_there_is_another_twin(taught):
    enlarged("val/red/03.png", "more/big.png")
    nslabels.add("more")
    write("test/red/again.bmp", encoded(Image.open("val/red/03.png"), "BMP"))
    nslabels.add("test", as_="test")
    nslabels.release("test/red/again.bmp", from_="test")
    assert rows(PAIRS) == [("again.bmp", "03.png"), ("big.png", "03.png")]
    nslabels.release("val/red/03.png", from_="val")
    assert rows(PAIRS) == []


def test_a_false_match_stays_cleared(taught):
    nslabels.add(enlarged("val/red/03.png", "more/big.png").parent)
    nslabels.release("more/big.png", from_="near-copy")
    nslabels.release("val/blue/00.png", from_="val")  # after which everything is compared again
    assert rows(PAIRS) == []


def test_imported_images_are_screened_though_they_were_never_read(taught, monkeypatch):
    enlarged("val/red/03.png", "more/big.png")
    write("more/other.png", picture(77))
    Path("p.csv").write_text("path,label,conf\nmore/big.png,red,0.9\nmore/other.png,blue,0.9\n")
    nslabels.import_("p.csv", add_missing=True)
    images = Images(Store.open())
    ids = images.ids("hash IS NULL")
    before = snapshot()
    assert list(near_copies.unrecorded(images, ids, Reporter())) == [ids[0]] and snapshot() == before
    assert [type(file) for file in near_copies.TrainingReader(images).read(ids)] == [Failure, File]
    assert nslabels.query().images == 1 and rows(PAIRS) == [("big.png", "03.png")]


def test_files_outside_the_store_are_compared_with_some_of_its_images(taught):
    paths = [enlarged("pool/red/03.png", "a.png"), write("b.png", picture(5)), enlarged("train/red/01.png", "c.png")]
    images, files = Images(Store.open()), PathReader([*map(str, paths), "missing.png"])
    found = near_copies.copied_outside(images, images.ids("selectable"), files, np.arange(4), Reporter())
    assert found.tolist() == [True, False, False, False]
