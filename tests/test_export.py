import csv
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nslabels
from helpers import CLASSES, add_tiny, peaked, rows, snapshot, store_iteration, stored_probabilities
from nslabels import NslabelsError
from nslabels.io import cells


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


@pytest.mark.parametrize(
    ("what", "out", "options", "message"),
    [
        (9, "a.csv", {}, "no complete iteration 9"),
        (1, "a.xlsx", {}, "--format"),
        (1, "data", {"format": "hf"}, "Only a manifest"),
        (1, "pool/red/00.png", {"format": "csv"}, "--overwrite"),
        (1, "pool", {"format": "csv", "overwrite": True}, "The folder pool exists"),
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
