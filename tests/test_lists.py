import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nslabels
from helpers import picture, rows, snapshot, write
from nslabels import NslabelsError

FILES = ["data/my photos/a 1.png", "data/my photos/é,猫.png", "data/b.png"]
CLEAN = """\
path,label,id,site,depth,count,ok
my photos/a 1.png,None,007,A,1.5,3,true
"my photos/é,猫.png",NA,010,NA,2.25,,false
b.png,NA,123,B,-4,12,true
"""
EXPECTED = [
    ("None", "007", "A", 1.5, 3, True),
    ("NA", "010", "NA", 2.25, None, False),
    ("NA", "123", "B", -4.0, 12, True),
]
SELECT = "SELECT true_label, meta_id, site, depth, count, ok FROM images ORDER BY id"


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    for seed, name in enumerate(FILES):
        write(name, picture(seed))


def add(text, name="data/list.csv", **options):
    write(name, text if isinstance(text, bytes) else text.encode())
    return nslabels.add(name, **{"as_": "labeled"} | options)


def delimited(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"é{delimiter}", "é,")


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": delimited("\t"),
    "semicolons and decimal commas": "sep=;\n" + delimited(";").replace("1.5", "1,5").replace("2.25", "2,25"),
    "title and blank rows": 'Image\n"Field trip, 2026",,,\n\n' + CLEAN.replace("\n", "\n,,,,,,\n\n"),
    "header case": CLEAN.replace("path,label,id,site", " File Name ,LABEL,ID,Site"),
    "windows": CLEAN.replace("my photos/", ".\\my photos\\").replace("true", "TRUE"),
    "decomposed accents, typeset numbers": CLEAN.replace("é", "e\u0301").replace("-4", "\u2212\uff14"),
    "spaces": CLEAN.replace(",", ", ").replace("é, ", "é,"),
    "an index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "two files joined": CLEAN + CLEAN,
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_list_as_people_save_it_reads_like_a_clean_one(text):
    assert add(text).added == 3
    assert rows(SELECT) == EXPECTED
    assert [os.path.relpath(path) for (path,) in rows("SELECT path FROM images ORDER BY id")] == FILES


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_typed_lists_give_the_same(form):
    names = ["label", "id", "site", "depth", "count", "ok"]
    records = [
        dict(zip(["path", *names], [os.path.abspath(f), *row], strict=True))
        for f, row in zip(FILES, EXPECTED, strict=True)
    ]
    if form == "jsonl":
        Path("list.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    else:
        pq.write_table(pa.Table.from_pylist(records), "list.parquet")
    nslabels.add(f"list.{form}", as_="labeled")
    assert rows(SELECT) == EXPECTED


@pytest.mark.parametrize("cell", ["1,234", "1.234,5", "(4)", "n/a"])
def test_a_number_in_doubt_keeps_its_column_text_and_says_so(cell):
    notes = add(f"path;label;n;day\nb.png;a;{cell};31/01/2026\nmy photos/a 1.png;a;7;\n").notes
    assert f"since {cell} is not plainly a number" in notes[0] and "won't sort by date" in notes[1]
    assert rows("SELECT n FROM images") == [(cell,), ("7",)]


def test_paths_start_from_the_list_the_working_folder_or_the_root():
    assert add("path,label\ndata/b.png,a\n", "lists/one.csv").added == 1
    assert add("path,label\na 1.png,a\n", "lists/two.csv", root="data/my photos").added == 1


def test_a_list_describes_known_images_and_a_folder_does_not_undo_that():
    nslabels.add("data")
    result = add(CLEAN)
    assert (result.added, result.moved) == (0, 3)
    nslabels.add("data")
    assert rows(SELECT.replace("ORDER BY id", "ORDER BY meta_id")) == EXPECTED


def test_numbered_labels_blank_labels_and_a_split_column():
    write("classes.txt", b"cat\r\n\r\nant\r\n")
    text = "path,label,split\nb.png,1,train\nmy photos/a 1.png,-1,train\nnone.png,0,val\n"
    with pytest.raises(NslabelsError, match="several splits"):
        add(text)
    add(text, split="train", classes="classes.txt")
    assert rows("SELECT split, true_label FROM images ORDER BY id") == [("labeled", "ant"), ("unlabeled", None)]


def test_missing_files_can_be_recorded_instead():
    assert add(CLEAN + "gone.png,NA\n", skip_missing=True).failed == 1
    assert rows("SELECT reason FROM failures") == [("there is no such file (list.csv, line 5)",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN + "gone.png,NA\n", r"line 7: no file gone\.png"),
        (CLEAN + "./b.png,None\n", r"line 5: b\.png is labelled None here and NA on line 4"),
        (CLEAN + ",NA\n", "line 5: path is empty"),
        (CLEAN + "b.png,NA,1,B,4,5,6,true\n", "line 5: 8 cells under 7 headers"),
        (CLEAN + '"b.png,NA\n', "line 5: can't be read as CSV"),
        ('path,label\nb.png,"a\nb"\n', "line 2: label .* has a line break"),
        ("", "needs a header row"),
        ("path,label\n", "has no rows"),
        ("path,species\nb.png,a\n", "--label-column: path, species"),
        ("path,class,category\nb.png,a,b\n", "More than one column"),
        ("path,label,Label\nb.png,a,b\n", "more than one column called label"),
    ],
)
def test_a_bad_list_names_the_cause_and_adds_nothing(text, message):
    with pytest.raises(NslabelsError, match=message):
        add(text)
    assert not any("nslabels.db" in path for path in snapshot())


def test_a_blank_label_never_takes_a_folders_name():
    nslabels.add("data")
    add("path,label\nb.png,cat\nmy photos/a 1.png,\n")
    assert rows("SELECT true_label FROM images WHERE split = 'labeled'") == [("cat",)]


@pytest.mark.parametrize(
    ("written", "classes"),
    [("1 2 -1", ["1", "2", None]), ("0.0 1.0 -1.0", ["0", "1", None]), ("1 -1 1", ["1", "-1", "1"])],
)
def test_class_numbers(written, classes):
    add("path,label\n" + "".join(f'"{file}",{label}\n' for file, label in zip(FILES, written.split(), strict=True)))
    assert [label for (label,) in rows("SELECT true_label FROM images ORDER BY id")] == classes


def test_a_list_of_labels_or_of_several_splits_is_refused():
    with pytest.raises(NslabelsError, match=r"line 1: label .* is a list"):
        add('{"path": "b.png", "label": ["red"]}', "data/list.jsonl")
    with pytest.raises(NslabelsError, match="several splits"):
        add("path,label,split\nb.png,a,fit\nmy photos/a 1.png,a,id_val\n")
