"""`predict` and `load_model`."""

import csv
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import ExifTags, Image
from test_embed import save_backbone
from test_models import save, save_transformers, transformers_probabilities
from test_open_clip import save_open_clip

import nslabels
from helpers import (
    CLASSES,
    COLOURS,
    CPU,
    encoded,
    make_folder,
    picture,
    save_teacher,
    snapshot,
    stored_probabilities,
    timm_probabilities,
    total_variation,
    write,
)
from nslabels import NslabelsError
from nslabels.cli.render import evaluation
from nslabels.store import Store
from nslabels.vision import predict
from nslabels.vision.backbone import FINAL, load_backbone

SIZES = [(96, 32), (47, 36), (36, 43), (32, 32), (150, 211), (20, 15)]
# How far each may be from its own library, which for a grey model rounds to grey before it resizes.
KINDS = {"grey and wide": 0.02, "head on an inner layer": 0.005, "head on SigLIP": 0.005, "transformers": 0.005}


def save_kind(kind):
    """The folder of a tiny random model, whose outputs depend strongly on the image."""
    if kind == "grey and wide":
        view = {"input_size": (1, 24, 40), "mean": (0.5,), "std": (0.25,), "crop_pct": 0.875}
        return save_teacher("model", CLASSES, model_args={"in_chans": 1}, **view)
    if kind == "transformers":
        return save_transformers("dinov2", "model")
    inner = kind == "head on an inner layer"
    nslabels.add(make_folder("few", {"red": 2}), store="few.db")
    backbone = load_backbone(Store("few.db"), save_backbone(img_size=32) if inner else save_open_clip("siglip"), CPU)
    layer = next(name for name in backbone.record.head_layers if (name != FINAL) == inner)
    width = backbone.record.layers[layer]
    weight = np.random.default_rng(0).normal(0, (3 if inner else 30) / width**0.5, (3, width))
    return save(backbone.with_head(layer, weight, np.zeros(3), CLASSES), "model")


def make_photos():
    colours = list(COLOURS.values())
    return [str(write(f"photos/{n}.png", picture(n, size, colours[n % 3]))) for n, size in enumerate(SIZES)]


def own_librarys_probabilities(kind, paths):
    if kind == "transformers":
        return transformers_probabilities("model", paths)
    return timm_probabilities("model", paths, "L" if kind == "grey and wide" else "RGB")


def as_probabilities(table):
    ranks = ("", "_2", "_3")
    found = [{row[f"label{rank}"]: row[f"conf{rank}"] for rank in ranks} for row in table.to_pylist()]
    return np.array([[row[name] for name in CLASSES] for row in found])


def read_csv(path):
    with open(path, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_gives_its_own_librarys_probabilities_with_no_store(kind):
    paths = make_photos()
    folder = save_kind(kind)
    expected = own_librarys_probabilities(kind, paths)
    assert np.ptp(expected, 0).max() > 0.1
    rows = nslabels.predict("photos", model=folder, precision="fp32").rows
    assert total_variation(as_probabilities(rows), expected).mean() < KINDS[kind]
    assert total_variation(nslabels.load_model(folder).probabilities(paths), expected).mean() < KINDS[kind]
    assert not Path("nslabels.db").exists()


def test_predict_says_what_infer_said_in_every_format_and_changes_nothing_else(taught, monkeypatch):
    monkeypatch.setattr(predict, "_CHUNK_IMAGES", 32)
    before = snapshot()
    result = nslabels.predict("pool")
    assert snapshot() == before
    assert (result.model, result.images, sum(result.classes["n"].to_pylist())) == ("teacher", 90, 90)
    stored = dict(zip(*stored_probabilities(), strict=True))
    assert np.allclose(as_probabilities(result.rows), [stored[path.as_py()] for path in result.rows["path"]], atol=1e-3)

    nslabels.predict("pool", out="out.parquet")
    nslabels.predict("pool", out="out.csv", top_k=1)
    assert pq.read_table("out.parquet").to_pylist() == result.rows.to_pylist()
    written = read_csv("out.csv")
    assert list(written[0]) == ["path", "label", "conf", "error"]
    assert [row["label"] for row in written] == result.rows["label"].to_pylist()


def test_the_commands_output_is_whole_though_it_exits_at_once(taught, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    line = [Path(sys.executable).with_name("nslabels"), "predict", "pool/red/00.png", "--json"]
    (row,) = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)["rows"]
    assert row["label"] == "red"


def test_files_lists_and_archives_are_sources_too(taught):
    paths = [f"pool/{name}/00.png" for name in CLASSES]
    Path("list.csv").write_text("path\n" + "\n".join(paths))
    with zipfile.ZipFile("some.zip", "w") as archive:
        for path in paths:
            archive.write(path)
    rows = nslabels.predict(*paths, "list.csv", "some.zip", paths[::-1]).rows
    assert rows["label"].to_pylist() == CLASSES * 3 + CLASSES[::-1]
    result = nslabels.predict("some.zip", out="sorted/")
    for row, path in zip(read_csv(f"{result.out}/predictions.csv"), paths, strict=True):
        assert Path("sorted", row["saved_as"]).read_bytes() == Path(path).read_bytes()


def test_a_dataset_with_splits_is_classified_whole(taught):
    Path("data").mkdir()
    for name in "train", "val":
        Path(name).rename(f"data/{name}")
    assert nslabels.predict("data").images == 48
    assert nslabels.predict("data", split="val").images == 30


def test_a_bad_file_is_a_row_with_its_reason(taught, capsys):
    whole = encoded(picture(0, (200, 200)), "JPEG")
    for name, data in {"cut.jpg": whole[:1500], "empty.png": b"", "text.jpg": b"hello", "whole.jpg": whole}.items():
        write(f"new/{name}", data)
    Path("list.csv").write_text("path\nnew/whole.jpg\nnew/lost.jpg\n")
    result = nslabels.predict("new", "gone.jpg", "list.csv")
    assert (result.images, result.failed) == (2, 5)
    for row in result.rows.to_pylist():
        good = row["path"].endswith("whole.jpg")
        assert (row["label"] is not None, row["conf"] is not None, not row["error"]) == (good, good, good)
    evaluation.predict(result)
    assert "Classified 2 images with teacher" in capsys.readouterr().out
    assert not nslabels.predict("new/text.jpg").ok


@pytest.mark.parametrize("copy", [False, True])
def test_class_folders_keep_files_of_the_same_name_apart_and_leave_the_originals(taught, copy):
    before = snapshot("pool") | snapshot("val")
    nslabels.predict("pool", "val", out="sorted/", copy=copy)
    written = read_csv("sorted/predictions.csv")
    assert len(list(Path("sorted").glob("*/*.png"))) == len(written) == 120
    for row in written:
        saved = Path("sorted", row["saved_as"])
        assert (saved.parent.name, saved.is_symlink()) == (row["label"], not copy)
        assert saved.read_bytes() == Path(row["path"]).read_bytes()
    assert snapshot("pool") | snapshot("val") == before


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("pool", {"out": "val/", "overwrite": True}, "The folder .*val exists"),
        ("pool", {"out": "list.csv"}, "--overwrite"),
        ("list.csv", {"out": "list.csv", "overwrite": True}, "also an input"),
        ("pool", {"out": "nslabels.db/a.csv"}, "inside the store"),
        ("pool", {"out": "a.xlsx"}, ".csv or .parquet"),
        ("pool", {"copy": True}, "class folders"),
        ("nowhere", {"out": "a.csv"}, "no file or folder"),
        ("pool", {"model": "model.onnx"}, "onnxruntime"),
        ("pool", {"store": "other.db"}, "no store"),
        ("pool", {"min_precision": 0.98, "out": "a/"}, "at least 149 held-out labelled images, and there are 30"),
        ("pool", {"min_precision": 0.8, "val_data": "train"}, "there are 0"),
    ],
)
def test_a_refusal_changes_nothing(taught, source, options, message):
    Path("list.csv").write_text("path\npool/red/00.png\n")
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.predict(source, **options)
    assert snapshot() == before


def test_labels_under_the_threshold_and_bad_files_are_for_review(taught):
    make_folder("new", {"red": 5, "grey": 5}, seed=5)
    write("new/bad.png", b"")
    before = snapshot("nslabels.db")
    result = nslabels.predict("new", min_precision=0.9, out="sorted/")
    assert snapshot("nslabels.db") == before
    on_val = nslabels.predict("val").rows
    threshold = result.threshold
    assert (threshold.images, threshold.correct) == (30, 30)
    assert threshold.conf == pytest.approx(min(on_val["conf"].to_pylist()))
    written = read_csv("sorted/predictions.csv")
    for row in written:
        doubtful = not row["conf"] or float(row["conf"]) < threshold.conf
        assert row["review"] == str(doubtful).lower()
        assert row["error"] or row["saved_as"].startswith("review/" if doubtful else "accepted/")
    assert 0 < result.accepted == sum(row["review"] == "false" for row in written) < 10


def test_the_threshold_is_found_at_the_precision_that_runs(taught):
    found = {}
    for precision in "fp32", "bf16":
        result = nslabels.predict("val", min_precision=0.9, precision=precision)
        assert (result.precision, result.accepted) == (precision, 30)
        found[precision] = result.threshold.conf
    assert found["fp32"] != found["bf16"]


def test_copies_of_a_held_out_image_are_no_more_evidence(taught):
    shutil.copytree("val", "twice")
    for path in list(Path("twice").rglob("*.png")):
        shutil.copy(path, path.with_stem(f"again-{path.stem}"))
    with pytest.raises(NslabelsError, match=r"at least 59 .* there are 30"):
        nslabels.predict("pool", min_precision=0.95, val_data="twice")


def test_images_unlike_the_held_out_ones_get_a_notice(taught):
    result = nslabels.predict(make_folder("new", {"grey": 30}, seed=5), min_precision=0.9)
    assert any("the two sets differ" in note for note in result.notes)


def test_a_loaded_model_takes_an_image_in_every_form(taught):
    model = nslabels.load_model()
    path = Path("pool/red/00.png")
    image = Image.open(path)
    array = np.asarray(image)
    expected = timm_probabilities("nslabels.db/models/teacher", [path])[0]
    forms = [path, str(path), path.read_bytes(), image, image.convert("RGBA"), array, torch.tensor(array)]
    for form in forms:
        prediction = model(form)
        assert (prediction.label, next(iter(prediction.probs))) == ("red", "red")
        assert [prediction.probs[name] for name in model.classes] == pytest.approx(expected, abs=1e-3)
    assert [each.label for each in model(iter(forms))] == ["red"] * len(forms)
    assert model.probabilities(np.stack([array] * 2)).shape == (2, 3)
    assert model([]) == []


def test_a_loaded_model_and_predict_decode_as_the_store_does():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write("odd/turned.jpg", encoded(picture(0, (60, 30)), "JPEG", exif=exif))
    clear = picture(1)
    clear.putalpha(picture(2).convert("L"))
    write("odd/clear.png", clear)
    write("odd/palette.png", picture(3).quantize(8))
    # One is 12 bits deep, so the darker one is not scaled by its own brightest pixel.
    for name, factor in ("bright", 16), ("dark", 2):
        write(f"odd/{name}.png", Image.fromarray(np.asarray(picture(4).convert("L"), np.uint16) * factor))
    nslabels.infer("odd", teacher=save_teacher("model", CLASSES), precision="fp32")
    paths, expected = stored_probabilities()
    model = nslabels.load_model("model")
    assert np.allclose(model.probabilities(paths), expected, atol=1e-3)
    assert np.allclose(model.probabilities(map(Image.open, paths)), expected, atol=1e-3)
    assert np.allclose(as_probabilities(nslabels.predict(list(paths), model="model").rows), expected, atol=1e-3)


def test_a_models_folder_scales_deep_images_as_its_store_did():
    for seed, (name, factor) in enumerate([("bright", 16), ("bright", 15), ("dark", 2), ("dark", 1)]):
        write(f"deep/{name}/{seed}.png", Image.fromarray(np.asarray(picture(seed).convert("L"), np.uint16) * factor))
    nslabels.add("deep", as_="labeled")
    nslabels.train(name="deep", model="nsnet16", steps=2, batch_size=4)
    expected = nslabels.predict("deep/dark").rows
    shutil.move("nslabels.db/models/deep", "shipped")
    shutil.rmtree("nslabels.db")
    assert nslabels.predict("deep/dark", model="shipped").rows.equals(expected)
    assert not any(os.getcwd().encode() in file.read_bytes() for file in Path("shipped").iterdir())


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), "shape"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        ("gone.jpg", "gone.jpg"),
        (b"hello", "the given bytes"),
        (None, "not NoneType"),
    ],
)
def test_a_loaded_model_refuses_what_is_no_image(taught_folder, image, message):
    with pytest.raises(NslabelsError, match=message):
        nslabels.load_model(taught_folder / "nslabels.db/models/teacher")(image)
