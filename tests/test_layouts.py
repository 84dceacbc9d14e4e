"""Datasets as they ship: which split and class each image gets."""

import json
import os
import shutil
from pathlib import Path

import pytest

import nslabels
from helpers import make_folder, picture, rows, snapshot, store_iteration, write
from nslabels import NslabelsError
from nslabels.cli import main
from nslabels.sources.detect import open_sources
from nslabels.sources.entries import ReadOptions


def lay_out(images, files=None):
    """Images are given as `path=split:class`, for what each should become. Planning does not open them."""
    for item in images.split():
        write(f"data/{item.partition('=')[0]}", b"")
    for name, text in (files or {}).items():
        write(f"data/{name}", (text if isinstance(text, str) else json.dumps(text)).encode())
    return {path: result for path, _, result in (item.partition("=") for item in images.split()) if result}


def read(source="data", **options):
    found = {}
    for part in open_sources(source, ReadOptions(**{"needs_labels": True, "by_split": True} | options), Path()):
        entries = list(part.entries)
        assert len(entries) == part.total
        for entry in entries:
            result = "failure" if entry.problem else f"{part.split or ''}:{entry.label or ''}"
            found[entry.path.rpartition("#")[2]] = result
    return found


def voc(*names):
    return "<annotation>" + "".join(f"<object><name>{name}</name></object>" for name in names) + "</annotation>"


LAYOUTS = {
    "splits by other names": (
        "training_set/cat/1.jpg=labeled:cat training_set/dog/1.jpg=labeled:dog Testing/cat/1.jpg=test:cat "
        "valid/dog/1.jpg=val:dog samples/x.jpg",
    ),
    "wrapped splits": (
        "set/seg_train/seg_train/sea/1.jpg=labeled:sea set/seg_train/seg_train/city/1.jpg=labeled:city "
        "set/seg_test/seg_test/sea/2.jpg=test:sea set/seg_pred/seg_pred/3.jpg=unlabeled:",
    ),
    "splits inside classes": (
        "cat/train/1.jpg=labeled:cat cat/test/1.jpg=test:cat dog/train/1.jpg=labeled:dog dog/test/1.jpg=test:dog",
    ),
    "a test folder among the classes": ("cat/1.jpg=labeled:cat dog/1.jpg=labeled:dog test/cat/1.jpg=test:cat",),
    "classes that sound like splits": ("train/1.jpg=:train bus/1.jpg=:bus test_tube/1.jpg=:test_tube",),
    "a class called train in a split": (
        "train/train/1.jpg=labeled:train train/bus/1.jpg=labeled:bus test/train/1.jpg=test:train "
        "test/bus/1.jpg=test:bus",
    ),
    "a test split with a stand-in class": (
        "train/a/1.jpg=labeled:a train/b/1.jpg=labeled:b test/unknown/1.jpg=unlabeled:",
    ),
    "images above the classes": ("images/cat/1.jpg=:cat images/dog/1.jpg=:dog",),
    "images and masks below them": ("ill/images/1.png=:ill ill/masks/1.png well/images/1.png=:well well/masks/1.png",),
    "a wrapper beside figures": ("resized/cat/1.jpg=:cat resized/dog/1.jpg=:dog images/plot.png=failure",),
    "folders unpacked into their namesakes": ("cat/cat/1.jpg=:cat dog/dog/1.jpg=:dog",),
    "a few images deeper": ("cat/1.jpg=:cat cat/more/2.jpg=:cat dog/1.jpg=:dog",),
    "classes in names": (
        "train/cat.0.jpg=labeled:cat train/cat.1.jpg=labeled:cat train/sea_lion_1.jpg=labeled:sea_lion "
        "train/sea_lion(2).jpg=labeled:sea_lion test/1.jpg=unlabeled:",
    ),
    "an image folder": (
        "north/1.jpg=:fox north/2.jpg=:owl south/1.jpg=:owl south/2.jpg=:",
        {"metadata.csv": "file_name,label\nnorth/1.jpg,fox\nnorth/2.jpg,owl\nsouth/1.jpg,owl\n"},
    ),
    "an image folder with splits": (
        "train/1.jpg=labeled:fox test/1.jpg=test:owl",
        {
            "train/metadata.jsonl": {"file_name": "1.jpg", "label": "fox"},
            "test/metadata.jsonl": {"file_name": "1.jpg", "label": "owl"},
        },
    ),
    "a competition": (
        "train/1.png=labeled:frog train/2.png=labeled:cat test/1.png=unlabeled: test/2.png=unlabeled:",
        {"trainLabels.csv": "id,label\n1,frog\n2,cat\n", "sampleSubmission.csv": "id,label\n1,cat\n2,cat\n"},
    ),
    "lists over one folder, with a class map": (
        "images/a.jpg=labeled:rust images/b.jpg=val:scab images/c.jpg=unlabeled:",
        {
            "train.csv": "image_id,target\na,1\nb,0\n",
            "val.csv": "image_id,target\nb,0\n",
            "test.csv": "image_id\nc\n",
            "label_num_to_disease_map.json": {"0": "scab", "1": "rust"},
        },
    ),
    "a wrapper around a list and its images": (
        "contest/images/a.jpg=:rust contest/images/b.jpg=:scab",
        {"contest/answers.csv": "image_id,rust,scab\na,1,0\nb,0,1\n"},
    ),
    "a list over cameras' folders": (
        "north/1.jpg=:fox north/2.jpg=:owl south/1.jpg=:owl",
        {"labels.csv": "path,label\nnorth/1.jpg,fox\nnorth/2.jpg,owl\nsouth/1.jpg,owl\n"},
    ),
    "a model's guesses for the test split": (
        "train/a/1.jpg=labeled:a train/b/2.jpg=labeled:b test/3.jpg=unlabeled:",
        {"test_preds.csv": "path,label\ntest/3.jpg,a\n", "latest.csv": "path,label,conf\ntest/3.jpg,a,0.9\n"},
    ),
    "images in parts": (
        "set_images_part_1/a.jpg=:nv set_images_part_2/b.jpg=:mel",
        {"set_metadata.csv": "lesion_id,image_id,dx,age\nL1,a,nv,30\nL2,b,mel,40\n"},
    ),
    "Roboflow": (
        "train/a.jpg=labeled:Fox train/b.jpg=labeled: valid/c.jpg=val:Owl",
        {
            "train/_classes.csv": "filename, Fox, Owl, Unlabeled\na.jpg, 1, 0, 0\nb.jpg, 0, 0, 1\n",
            "valid/_classes.csv": "filename, Fox, Owl\nc.jpg, 0, 1\n",
            "README.roboflow.txt": "An export",
        },
    ),
    "Tiny ImageNet": (
        "train/n01/images/n01_0.JPEG=labeled:n01 train/n02/images/n02_0.JPEG=labeled:n02 val/images/val_0.JPEG=val:n02 "
        "test/images/test_0.JPEG=unlabeled:",
        {
            "train/n01/n01_boxes.txt": "n01_0.JPEG\t0\t10\t63\t58\n",
            "wnids.txt": "n01\nn02\n",
            "val/val_annotations.txt": "val_0.JPEG\tn02\t0\t32\t44\t62\n",
        },
    ),
    "Caltech's birds": (
        "images/001.Tern/a.jpg=labeled:001.Tern images/001.Tern/b.jpg=test:001.Tern "
        "images/002.Auk/c.jpg=labeled:002.Auk",
        {
            "images.txt": "1 001.Tern/a.jpg\n2 001.Tern/b.jpg\n3 002.Auk/c.jpg\n",
            "train_test_split.txt": "1 1\n2 0\n3 1\n",
            "image_class_labels.txt": "1 1\n2 1\n3 2\n",
            "classes.txt": "1 001.Tern\n2 002.Auk\n",
        },
    ),
    "Food-101": (
        "images/pie/1.jpg=labeled:pie images/pie/2.jpg=test:pie images/pho/3.jpg=labeled:pho",
        {"meta/train.txt": "pie/1\npho/3\n", "meta/test.txt": "pie/2\n", "meta/classes.txt": "pie\npho\n"},
    ),
    "numbers for the folders' classes": (
        "cat/1.jpg=labeled:cat dog/1.jpg=labeled:dog dog/2.jpg=val:dog",
        {"train.txt": "cat/1.jpg 0\ndog/1.jpg 1\n", "val.txt": "dog/2.jpg 1\n"},
    ),
    "another machine's paths": (
        "all/cat/1.jpg=labeled:cat all/dog/1.jpg=test:dog",
        {
            "lists/set_train.csv": "path,label\nH:\\work\\all\\cat\\1.jpg,cat\n",
            "lists/set_test.csv": "path,label\nH:\\work\\all\\dog\\1.jpg,dog\n",
        },
    ),
    "Pascal VOC": (
        "JPEGImages/1.jpg=:dent JPEGImages/2.jpg=:rust",
        {"Annotations/1.xml": voc("dent", "dent"), "Annotations/2.xml": voc("rust")},
    ),
    "YOLO": (
        "images/train/1.jpg=labeled:dent images/val/1.jpg=val:rust",
        {"labels/train/1.txt": "0 .5 .5 .1 .1\n", "labels/val/1.txt": "1 .5 .5 .1 .1\n", "classes.txt": "dent\nrust\n"},
    ),
    "COCO": (
        "1.jpg=:dent 2.jpg=:",
        {
            "_annotations.coco.json": {
                "images": [{"id": 7, "file_name": "1.jpg"}, {"id": 8, "file_name": "2.jpg"}],
                "categories": [{"id": 3, "name": "dent"}],
                "annotations": [{"image_id": 7, "category_id": 3}] * 2,
            }
        },
    ),
    "a file for each image": (
        "a.1.jpg=:fox a.2.jpg=:owl",
        {"a.1.json": {"label": "fox"}, "a.2.json": {"label": "owl"}},
    ),
}


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "zip"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_dataset_is_read_as_it_ships(layout, packed):
    expected = lay_out(*layout)
    assert read(shutil.make_archive("data", "zip", "data") if packed else "data") == expected


@pytest.mark.parametrize(
    ("images", "files", "message", "options", "expected"),
    [
        (
            "pets/cat/1.jpg pets/dog/1.jpg wild/fox/1.jpg",
            {},
            "--class-level 2: cat, dog, fox",
            {"class_level": -1},
            "cat dog fox",
        ),
        ("cat/day/1.jpg cat/night/1.jpg dog/day/1.jpg", {}, "--class-level 1: cat, dog", {"class_level": 1}, "cat dog"),
        ("1.jpg 2.jpg", {"1.txt": "x", "2.txt": "y"}, "--label-column txt", {"label_column": "txt"}, "x y"),
        ("images/1.jpg thumbs/1.jpg", {}, "no class", {"class_level": 1}, "images thumbs"),
        ("may/cat/1.jpg june/dog/1.jpg", {}, "nested", {"known_classes": frozenset(["cat", "dog"])}, "cat dog"),
        (
            "images/IMG_1.jpg images/IMG_2.jpg images/DSC_1.jpg images/DSC_2.jpg",
            {},
            "no class",
            {"labels_from": "filenames"},
            "DSC IMG",
        ),
        ("batch1/a-cat-x.jpg batch2/b-dog-y.jpg", {}, "--label-pattern", {"label_pattern": "-(.+)-"}, "cat dog"),
        (
            "a/1.jpg b/2.jpg",
            {"guess.csv": "path,label\na/1.jpg,b\nb/2.jpg,b\n"},
            "differ",
            {"labels_from": "folders"},
            "a b",
        ),
        (
            "1.jpg 2.jpg",
            {"a.csv": "path,label\n1.jpg,x\n", "b.csv": "path,label\n1.jpg,y\n2.jpg,z\n"},
            "y in b.csv and x in a.csv",
            {"labels_from": "b.csv"},
            "y z",
        ),
        (
            "1.jpg 2.jpg",
            {"list.csv": "path,animal,site\n1.jpg,x,A\n2.jpg,y,A\n"},
            "--label-column",
            {"label_column": "animal"},
            "x y",
        ),
        (
            "a_1.jpg a_2.jpg b_1.jpg b_2.jpg",
            {"a_1.xml": voc("a", "b")},
            "Multi-label",
            {"labels_from": "filenames"},
            "a b",
        ),
        (
            "a/1.jpg b/2.jpg",
            {"metadata.csv": 'file_name,label\n"a/1.jpg'},
            "quotation",
            {"labels_from": "folders"},
            "a b",
        ),
    ],
)
def test_a_layout_in_doubt_is_refused_until_an_option_settles_it(images, files, message, options, expected):
    lay_out(images, files)
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.add("data", as_="labeled")
    assert snapshot() == before
    assert {result.lstrip(":") for result in read(**options).values()} == set(expected.split())


def test_one_of_several_folds_is_chosen_by_a_pattern():
    expected = lay_out(
        "images/a/1.jpg=labeled:a images/b/2.jpg=labeled:b images/a/3.jpg=val:a images/b/4.jpg=test:b",
        {f"labels/train{fold}.txt": f"a/{image}.jpg\nb/2.jpg\n" for fold, image in [(1, 1), (10, 3)]}
        | {f"labels/val{fold}.txt": f"a/{image}.jpg\n" for fold, image in [(1, 3), (10, 1)]}
        | {f"labels/test{fold}.txt": "b/4.jpg\n" for fold in (1, 10)},
    )
    with pytest.raises(NslabelsError, match=r"another fold.*--labels-from '\*1\.txt'"):
        read()
    assert read(labels_from="*1.txt") == expected


def test_lists_beside_masks_give_the_images_their_splits():
    expected = lay_out(
        "images/pug_1.jpg=labeled:pug images/Manx_1.jpg=labeled:Manx images/pug_2.jpg=test:pug "
        "images/Manx_2.jpg=test:Manx " + " ".join(f"annotations/trimaps/{n}.png" for n in ["pug_1", "pug_2", "Manx_2"]),
        {
            "annotations/trainval.txt": "pug_1 2 2 1\nManx_1 1 1 1\n",
            "annotations/test.txt": "pug_2 2 2 1\nManx_2 1 1 1\n",
        },
    )
    assert read() == expected


def test_a_missing_file_is_not_taken_from_another_split():
    expected = lay_out(
        "train/1.png=labeled:a train/2.png=labeled:b test/3.png=unlabeled:", {"train.csv": "id,label\n1,a\n2,b\n3,a\n"}
    )
    assert read() == expected


def test_a_root_is_added_in_one_command_and_again(capsys, monkeypatch):
    for seed, name in enumerate(["train", "valid", "test"]):
        make_folder(f"data/{name}", {"cat": 2, "dog": 1}, seed)
    write("data/extra/1.png", picture(1))
    before = snapshot()
    monkeypatch.setattr("sys.argv", ["nslabels", "add", "data", "--dry-run"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert snapshot() == before
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["dog", "1", "1", "1", "data/test/dog/00.png"] in printed

    result = nslabels.add("data")
    assert (result.added, result.found) == (10, {"labeled": 3, "unlabeled": 1, "val": 3, "test": 3})
    assert rows("SELECT DISTINCT split, split_part(path, '/', -3) FROM images WHERE true_label = 'cat' ORDER BY 1") == [
        ("labeled", "train"),
        ("test", "test"),
        ("val", "valid"),
    ]
    assert nslabels.add("data", as_="labeled").known == 9
    assert nslabels.add("data", as_="unlabeled", store="pool.db").found == {"unlabeled": 10}


def test_a_root_of_other_classes_does_not_join_the_labelled_set_unasked():
    nslabels.add(make_folder("mine", {"fox": 1, "owl": 1}), as_="labeled")
    lay_out("train/cat/1.jpg train/dog/1.jpg test/cat/1.jpg")
    with pytest.raises(NslabelsError, match="--as unlabeled"):
        nslabels.add("data")


@pytest.mark.parametrize("order", [("train", "val"), ("val", "train")])
def test_a_val_class_that_training_lacks_is_caught_in_either_order(order):
    make_folder("train", {"cat": 1, "dog": 1})
    make_folder("val", {"cat": 1, "dogs": 2}, seed=1)
    for name in order:
        notes = nslabels.add(name, as_={"train": "labeled"}.get(name, name)).notes
    assert "2 val or test images" in notes[-1] and "merge dogs dog --into dog" in notes[-1]


def test_wordnet_ids_take_the_names_that_an_imagenet_teacher_gave():
    nslabels.add(make_folder("pool", {"x": 1}))
    store_iteration([0], [[0.9, 0.1]], ["tench", "goldfish"])
    nslabels.add(make_folder("val", {"n01443537": 1}, seed=1), as_="val")
    assert rows("SELECT true_label FROM images WHERE split = 'val'") == [("goldfish",)]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("data/" + "d/" * 150 + "1.png", "data", "nested more than"),
        ("data/c\x1b[2Jat/1.png", "data", "control character"),
        (os.fsdecode(b"donn\xe9es/cat/1.png"), os.fsdecode(b"donn\xe9es"), "not valid UTF-8"),
    ],
    ids=["deep", "control code", "latin-1"],
)
def test_a_name_that_the_store_cannot_take_is_refused(name, source, message):
    write(name, picture(0))
    with pytest.raises(NslabelsError, match=message):
        nslabels.add(source, as_="labeled")
    assert not Path("nslabels.db").exists()
