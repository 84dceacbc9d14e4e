import csv
import io
import json
import tarfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.datasets import ImageFolder

import nslabels
from helpers import CLASSES, add_tiny, peaked, rows, snapshot, store_iteration, stored_probabilities
from nslabels import NslabelsError
from nslabels.exchange import image_export
from nslabels.io import cells
from nslabels.relations import views


def test_an_iteration_a_manifest_a_relation_and_a_query(taught):
    nslabels.query(balance=40)
    for what, query in [
        (1, "FROM latest ORDER BY id"),
        ("manifest.lance", "FROM manifest ORDER BY id"),
        ("classes", "FROM classes"),
        ("SELECT id FROM images WHERE id < 0", "SELECT id FROM images WHERE id < 0"),
    ]:
        assert nslabels.export(what, "out.parquet", overwrite=True).rows == len(rows(query))
        assert pq.read_table("out.parquet").to_pylist() == nslabels.sql(query).to_pylist()


def test_text_stays_text_in_a_spreadsheet_and_comes_back_the_same():
    risky = ["=1+1", "@x", "-a", "+1", "007", "1E5", "3-4", "MARCH1", "1.10", "12345678901234567", "'007"]
    safe = ["猫", "café", "it's", "7", "-1", "NA", 'say "hi", twice']
    names = risky + safe
    add_tiny(range(len(names)))
    store_iteration(range(len(names)), peaked(range(len(names)), [0.3] * len(names), len(names)), names)
    nslabels.export("SELECT path, label, conf FROM latest ORDER BY id", "out.csv")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with open("out.csv", encoding="utf-8-sig") as file:
        written = list(csv.DictReader(file))
    assert [row["label"] for row in written] == ["'" + name for name in risky] + safe
    assert written[0]["conf"] == "0.3"
    nslabels.import_("out.csv")
    assert rows("SELECT count(*), count_if(flipped) FROM drift(1, 2)") == [(len(names), 0)]


@given(st.text("'=-0 1.e/aé\n", min_size=1, max_size=5))
def test_the_mark_for_text_comes_off_exactly(text):
    assert cells.unguarded(cells.guarded(pa.array([text]), cells.RISKS))[0].as_py() == text


def test_a_manifest_as_a_dataset(taught):
    nslabels.query(balance=40)
    assert nslabels.export("manifest.lance", "data", format="hf").rows == 90
    dataset = datasets.load_from_disk("data")
    expected = dict(zip(*stored_probabilities(), strict=True))
    assert (dataset.features["label"].names, sum(dataset["repeats"])) == (CLASSES, 120)
    for row in dataset:
        assert np.array_equal(row["image"], Image.open(row["path"]))
        assert np.allclose(row["target"], expected[row["path"]], atol=1e-6)
        assert row["label"] == np.argmax(row["target"])


def test_class_folders_have_each_pool_image_once_under_a_persons_label_or_else_its_teachers(taught):
    nslabels.correct(
        pa.table({"path": ["pool/red/00.png", "pool/red/01.png"], "label": ["blue", None], "reject": [False, True]})
    )
    expected = dict(rows("SELECT path, label FROM latest WHERE path LIKE '%/pool/%' AND path NOT LIKE '%/red/01.png'"))
    expected[str(taught / "pool/red/00.png")] = "blue"
    result = nslabels.export(1, "linked/")
    assert (result.format, result.rows) == ("folders", 89)
    found = ImageFolder("linked")
    assert {str(Path(path).readlink()): found.classes[index] for path, index in found.samples} == expected

    nslabels.export(1, "copied", format="folders", copy=True)
    with open("copied/predictions.csv", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            copy = Path("copied", row["saved_as"])
            assert not copy.is_symlink()
            assert (copy.parent.name, copy.read_bytes()) == (expected.pop(row["path"]), Path(row["path"]).read_bytes())
    assert not expected


def test_held_out_images_are_exported_only_by_themselves(taught):
    labelled = "SELECT path, true_label AS label FROM images WHERE split IN "
    mixed = nslabels.export(labelled + "('labeled', 'val')", "mixed/")
    assert mixed.rows == 18
    assert "30 images are left out, because they are val or test images" in mixed.notes[0]
    assert nslabels.export(labelled + "('val')", "alone/").rows == 30


def test_no_class_name_leads_out_of_the_folder_or_into_another_class():
    names = ["../up", "a/b", "a%2Fb", ".hidden", "猫"]
    add_tiny(range(5))
    store_iteration(range(5), peaked(range(5), [0.9] * 5, 5), names)
    nslabels.export(1, "out/")
    assert sorted(map(str, Path().iterdir())) == ["nslabels.db", "out"]
    assert [label for _, label in ImageFolder("out").samples] == list(range(5))


def test_shards_are_shuffled_and_have_the_images_labels_and_soft_targets(taught, monkeypatch):
    monkeypatch.setattr(image_export, "_SHARD_IMAGES", 40)
    nslabels.query(balance=40)
    assert nslabels.export("manifest.lance", "shards", format="webdataset").rows == 90
    assert Path("shards/classes.txt").read_text().split() == CLASSES
    shards = sorted(map(str, Path("shards").glob("*.tar")))
    assert len(shards) == 3
    samples = datasets.load_dataset("webdataset", data_files=shards, split="train", cache_dir="cache")
    expected = dict(zip(*stored_probabilities(), strict=True))
    assert sum(row["repeats"] for row in samples["json"]) == 120
    assert len(set(samples["cls"][:10])) == 3
    for sample in samples:
        row = sample["json"]
        assert np.array_equal(sample["png"], Image.open(row["path"]))
        assert np.allclose(sample["npy"], expected[row["path"]], atol=1e-6)
        assert CLASSES[sample["cls"]] == row["label"]


def test_shards_number_classes_alike_whatever_is_selected_and_skip_a_lost_file(taught):
    Path("val/red/00.png").unlink()
    query = "SELECT id, true_label AS label FROM images WHERE split = 'val' AND true_label = 'red'"
    result = nslabels.export(query, "shards", format="webdataset")
    assert result.rows == 9
    assert "00.png" in result.notes[0]
    with tarfile.open("shards/shard-000000.tar") as tar:
        assert tar.extractfile("000000000.cls").read() == b"2"
        row = json.load(tar.extractfile("000000000.json"))
        assert np.array_equal(Image.open(io.BytesIO(tar.extractfile("000000000.png").read())), Image.open(row["path"]))


@pytest.mark.parametrize(
    ("what", "out", "options", "message"),
    [
        ("SELECT id FROM latest", "data/", {}, "need `label`"),
        ("SELECT 5000 AS id, 'red' AS label", "data/", {}, "no image of the store's"),
        ("SELECT id, label FROM latest, range(2)", "data/", {}, "repeat an image"),
        ("FROM latest WHERE conf > 1", "data", {"format": "webdataset"}, "no labelled image"),
        (1, "pool/", {"overwrite": True}, "The folder .*pool exists"),
        ("teacher", "a.csv", {}, "FILE.onnx"),
        (1, "a.csv", {"int8": True}, "--int8"),
        (9, "a.csv", {}, "no complete iteration 9"),
        (1, "a.xlsx", {}, "--format"),
        (1, "data", {"format": "hf"}, "Only a manifest"),
        (1, "pool/red/00.png", {"format": "csv"}, "--overwrite"),
        (1, "pool", {"format": "csv", "overwrite": True}, "The folder .*pool exists"),
        (1, "nslabels.db/a.csv", {}, "inside the store"),
        ("none.lance", "a.csv", {}, "no manifest"),
        ("SELECT label::INT FROM labels", "a.csv", {}, "Conversion Error"),
        ("SELECT if(i < 900000, i, error('late')) FROM range(1000000) t(i)", "a.parquet", {}, "late"),
    ],
)
def test_a_failed_export_leaves_nothing(taught, what, out, options, message):
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.export(what, out, **options)
    assert snapshot() == before


def test_blocks_of_ids_give_the_rows_that_sql_does(taught, monkeypatch):
    monkeypatch.setattr(views, "_IDS_AT_ONCE", 16)  # of which the first has no row in an iteration
    nslabels.query("hash(id) % 3 = 0")
    nslabels.classes("rename", "red", "crimson")
    for what, relation in ((1, "latest"), ("manifest.lance", "manifest")):
        exported = pyarrow.parquet.read_table(nslabels.export(what, f"{relation}.parquet").path)
        assert exported.to_pylist() == nslabels.sql(f"FROM {relation} ORDER BY id").to_pylist()
