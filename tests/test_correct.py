import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import nslabels
from helpers import CLASSES, rows, save_teacher, snapshot
from nslabels import NslabelsError


def correct(*lines):
    Path("fixes.csv").write_text("\n".join(["path,label,reject", *lines]))
    return nslabels.correct("fixes.csv")


def selected(name):
    return rows(f"SELECT label, conf FROM manifest WHERE path LIKE '%{name}'")


def test_corrections_override_every_later_teacher_but_no_earlier_manifest(taught):
    nslabels.query("path LIKE '%/blue/%'", out="untouched.lance")
    nslabels.query()
    result = correct("pool/red/00.png,green,", "pool/red/01.png,red,TRUE", "pool/red/02.png,,")
    assert (result.labeled, result.rejected, result.unchanged) == (1, 1, 1)
    found = rows("SELECT label, rejected, created FROM corrections ORDER BY path")
    assert [row[:2] for row in found] == [("green", False), (None, True)]
    assert abs(found[0][2] - datetime.now(UTC).replace(tzinfo=None)) < timedelta(minutes=5)

    with pytest.raises(NslabelsError, match=r"been corrected since.*nslabels query"):
        nslabels.train("manifest.lance")
    with pytest.raises(NslabelsError, match="been corrected since"):
        nslabels.export("manifest.lance", "out.csv")
    assert len(nslabels.ManifestDataset("untouched.lance")) == 30

    nslabels.infer(teacher=save_teacher("other", CLASSES[::-1]))
    nslabels.query("conf = 1 AND label = prev_label AND path LIKE '%/red/0%'")
    assert (selected("red/00.png"), selected("red/01.png")) == ([("green", 1)], [])
    assert np.allclose(nslabels.ManifestDataset(smoothing=0)[0][1], [0, 1, 0])


def test_a_correction_can_be_replaced_and_taken_back(taught):
    correct("pool/red/00.png,green,", "pool/red/01.png,,x")
    assert correct("pool/red/00.png,green,").unchanged == 1
    result = correct("pool/red/00.png,blue,", "pool/red/01.png,,no")
    assert (result.labeled, result.withdrawn) == (1, 1)
    nslabels.query()
    assert (selected("red/00.png"), selected("red/01.png")[0][0]) == ([("blue", 1)], "red")


def test_corrections_follow_content_through_copies_and_renames(taught):
    shutil.copy("pool/red/00.png", "pool/red/copy.png")
    nslabels.add("pool")
    correct("pool/red/copy.png,green,", "pool/red/01.png,,true")
    os.rename("pool/red/01.png", "pool/red/renamed.png")
    nslabels.infer("pool")
    nslabels.query()
    assert (selected("red/00.png"), selected("renamed.png")) == ([("green", 1)], [])


def test_a_true_label_can_be_corrected_and_survives_adding_again(taught):
    correct("train/red/00.png,blue,", "train/red/01.png,,true", "val/red/00.png,,true")
    assert "1 images keep the label that `correct` gave" in nslabels.add("train", as_="labeled").notes[0]
    assert rows("SELECT label, labeled FROM classes") == [("blue", 7), ("green", 6), ("red", 4)]
    assert nslabels.eval().images == 29


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pool/red/01.png,Green,", "line 3: unknown class Green"),
        ("pool/red/01.png,,maybe", "line 3: reject is maybe"),
        ("pool/red/99.png,red,", "line 3: pool/red/99.png is not in the store"),
        ("pool/red/00.png,blue,", "line 3: .* is corrected otherwise at 2"),
    ],
)
def test_a_bad_row_records_nothing(taught, line, message):
    before = snapshot("nslabels.db")
    with pytest.raises(NslabelsError, match=message):
        correct("pool/red/00.png,green,", line)
    assert snapshot("nslabels.db") == before


def test_a_table_in_memory_reads_as_a_file_does(taught):
    chosen = nslabels.sql("SELECT path, 'blue' AS label, conf FROM latest WHERE path LIKE '%pool/red%' LIMIT 2")
    assert nslabels.correct(chosen.to_pandas()[::-1]).labeled == 2 and nslabels.import_(chosen).images == 2
    with pytest.raises(NslabelsError, match="table, row 1: unknown class pink"):
        nslabels.correct({"path": ["pool/red/00.png"], "label": ["pink"]})
    with pytest.raises(NslabelsError, match="Give a file, or a table"):
        nslabels.correct(7)
