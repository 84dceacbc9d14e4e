"""Stores that each format's release wrote. They must open, whole, in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nslabels
from helpers import rows
from nslabels.store import FORMAT


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_released_store_opens_queries_and_trains(format):
    shutil.unpack_archive(Path(__file__).parent / f"stores/format-{format}.zip")
    expected = json.loads(Path("expected.json").read_text())

    def as_stored():
        return {query: json.loads(json.dumps(rows(query))) for query in expected["rows"]}

    assert as_stored() == expected["rows"] and nslabels.verify(images=True).ok
    dataset = nslabels.ManifestDataset()
    assert np.allclose([dataset[number][1] for number in range(len(dataset))], expected["targets"], atol=1e-6)
    ((accuracy,),) = rows("SELECT val_accuracy FROM models WHERE name = 'teacher'")
    assert nslabels.eval("teacher", precision="fp32").models[0].accuracy == accuracy
    assert "teacher" in nslabels.report().html and nslabels.status().format == format
    nslabels.gc(idle=0, yes=True)
    assert as_stored() == expected["rows"]

    assert nslabels.train("manifest.lance", steps=2, batch_size=8).recipe["color"] is False
    # The store of format 3 has a retired image.
    newest = nslabels.infer(teacher="teacher", precision="fp32").iteration
    assert rows(f"SELECT count(*), max(tv) < 1e-3 FROM drift(1, {newest})") == [(20 if format < 3 else 19, True)]
    assert nslabels.run(teacher="teacher", steps=2, batch_size=8).split == "val"
    assert nslabels.status().format == FORMAT and nslabels.verify().ok
