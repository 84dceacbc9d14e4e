import json
import os
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nslabels
from helpers import make_folder, picture, rows, snapshot, write
from nslabels import NslabelsError
from nslabels.io.class_files import read_class_table
from nslabels.io.labels import LabelError, resolve_labels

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
        add(text, as_="val")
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
        ("path,site\nb.png,a\n", "--label-column: path, site"),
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
        add('{"path": "b.png", "label": ["red", "round"]}', "data/list.jsonl")
    with pytest.raises(NslabelsError, match="several splits"):
        add("path,label,split\nb.png,a,fit\nmy photos/a 1.png,a,id_val\n")


def labels_by_file():
    return {Path(path).name: label for path, label in rows("SELECT path, true_label FROM images")}


def task(image, *choices, **more):
    result = [{"from_name": "kind", "type": "choices", "value": {"choices": list(choices)}}]
    return {"data": {"image": image}, "annotations": [{"result": result, **more}]}


UPLOAD = "/data/upload/3/8f3a2b1c-a_1.png"
LOCAL = "/data/local-files/?d=data/my%20photos/a%201.png"
FORMS = {
    "no header.csv": "my photos/a 1.png,café\nb.png,red fox\n",
    "spaces.txt": "my photos/a 1.png café\nb.png  red fox\n",
    "spaces and a header.txt": "path label\nmy photos/a 1.png café\nb.png red fox\n",
    "spaces and tabs.txt": "my photos/a 1.png   café\nb.png \tred fox\n",
    "label first.tsv": "café\tmy photos/a 1.png\nred fox\tb.png\n",
    "own titles.csv": "Nr;Foto;Class\n1;my photos/a 1.png;café\n2;b.png;red fox\n",
    "ids.csv": "id,breed\nmy photos/a 1,café\nb,red fox\n",
    "case.csv": "path,label\nMy\u00a0Photos/a 1.PNG,café\nb.png\u200b,red\u00a0fox\u200b\n",
    "one hot.csv": "filename, red fox, café\nmy photos/a 1.png, 0, 1\nb.png, 1, 0\n",
    "numbers and names.csv": "path,label,class_name\nmy photos/a 1.png,0,café\nb.png,1,red fox\n",
    "lists of one.csv": 'path,labels\nmy photos/a 1.png,[\'café\']\nb.png,"[""red fox""]"\n',
    "windows-1252.csv": "path,label\r\nmy photos/a 1.png,café\r\nb.png,red fox\r\n".encode("cp1252"),
    "utf-16.txt": "path\tlabel\r\nmy photos/a 1.png\tcafé\r\nb.png\tred fox\r\n".encode("utf-16"),
    "studio.csv": f"annotation_id,choice,id,image\n1,café,1,{UPLOAD}\n2,red fox,2,/data/upload/3/00ff00ff-b.png\n",
    "studio.json": json.dumps([task(LOCAL, "café"), task("/data/local-files/?d=data/b.png", "red fox")]),
    "mapping.json": json.dumps({"my photos/a 1.png": "café", "b.png": "red fox"}),
}
BOTH = {"a 1.png": "café", "b.png": "red fox"}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_list_loads_with_no_editing(name):
    add(FORMS[name], f"data/{name}")
    assert labels_by_file() == BOTH


def test_a_workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Labels")
    for row in (["Survey"], [], ["File", "Label", "n"], [FILES[0], "café", 1.0], [FILES[2], "red fox", "#DIV/0!"]):
        sheet.append(row)
    book.save("list.xlsx")
    nslabels.add("list.xlsx", as_="labeled")
    assert rows("SELECT true_label, n FROM images ORDER BY id") == [("café", 1), ("red fox", None)]


@pytest.mark.parametrize("form", ["frame", "indexed", "series", "columns", "pairs", "records"])
def test_tables_in_python(form):
    pairs = [(Path(FILES[0]), "café"), (Path(FILES[2]), "red fox")]
    columns = {"path": [path for path, _ in pairs], "label": [label for _, label in pairs]}
    records = [{"file": path, "class": label} for path, label in pairs]
    series = pd.Series(columns["label"], [FILES[0], FILES[2]], name="label")
    tables = {"frame": pd.DataFrame(columns), "indexed": series.to_frame(), "series": series, "columns": columns}
    nslabels.add((tables | {"pairs": pairs, "records": records})[form], as_="labeled")
    assert labels_by_file() == BOTH


def test_paths_in_python_take_their_folders_classes():
    nslabels.add(make_folder("train", {"cat": 1, "dog": 1}).rglob("*.png"), as_="labeled")
    assert nslabels.add(FILES).added == 3
    assert rows("SELECT label, labeled FROM classes") == [("cat", 1), ("dog", 1)]


def test_bare_names_are_found_in_a_sub_folder_unless_two_fit():
    assert add("id,label\na 1,cat\n").added == 1
    write("data/other/a 1.jpg", picture(9))
    with pytest.raises(NslabelsError, match=r"line 2: a 1 could be .*\n.*--root"):
        add("id,label\na 1,cat\n")


def test_a_path_is_never_matched_to_a_namesake_in_another_folder():
    for text in ("path,label\ncam2/a 1.png,cat\n", "path,label\n/mnt/cam2/b.png,cat\n"):
        with pytest.raises(NslabelsError, match="no file"):
            add(text)


def test_annotators_who_disagree_are_not_chosen_between():
    both = task(LOCAL, "cat")
    both["annotations"] += task(LOCAL, "dog")["annotations"]
    with pytest.raises(NslabelsError, match="labelled dog here and cat"):
        add(json.dumps([both]), "data/list.json")


def test_each_split_of_a_list_is_added_as_itself_and_held_out_wins():
    add(f"path,label,split\nb.png,a,Train\nb.png,a,test\n{FILES[0]},a,Train\n".replace("data/", ""), as_=None)
    assert rows("SELECT parse_filename(path), split FROM images ORDER BY 1") == [
        ("a 1.png", "labeled"),
        ("b.png", "test"),
    ]


@pytest.mark.parametrize(
    "written",
    [
        ["a|b", "c"],
        ["a;b", "c"],
        ["a,b", "c"],
        ["a, b", "a"],
        ["a, b", "b, c"],
        ["a b", "a", "b"],
        ["a+b", "a", "b"],
        ["a/b", "a", "b"],
        ["a and b", "a", "b"],
        ["a_b", "a", "b"],
        ["['a' 'b']"],
        ["('a', 'b')"],
        ["{a,b}"],
        ["[0 1]"],
        ["16 0", "7"],
        ['{"choices": ["a", "b"]}'],
        ["haze primary", "clear primary", "clear primary water", "haze primary water", "clear water", "cloudy"],
    ],
    ids=lambda written: written[0],
)
def test_several_classes_in_a_cell_are_refused_in_any_spelling(written):
    with pytest.raises(LabelError, match="multi-label"):
        resolve_labels(written)


def test_names_of_several_words_are_not_multi_label():
    names = [
        "T-shirt/top",
        "sea lion",
        "sea",
        "lion",
        "red fox",
        "fox",
        "Pepper,_bell",
        "tench, Tinca",
        "[unknown]",
        "A+",
        "A",
        "N/A",
    ]
    assert resolve_labels(names) == {name: name for name in names}
    assert resolve_labels(["a;b"], classes=read_class_table(["a;b", "c"])) == {"a;b": "a;b"}


@pytest.mark.parametrize(
    ("written", "table", "expected"),
    [
        ("0 1 2", ["1", "2", "3"], ["1", "2", "3"]),
        ("1 2 3", ["1", "2", "3"], ["1", "2", "3"]),
        ("1.0 2.0 NA -1.0", {1: "cat", 2: "dog"}, ["cat", "dog", None, None]),
        ("0.000e+00 1.000e+00", ["cat", "dog"], ["cat", "dog"]),
        ("cat #N/A", ["cat", "dog"], ["cat", None]),
        ("1 2", ["1", "2", "3"], "could be the class of that name"),
        ("0 dog", ["cat", "dog"], "one kind throughout"),
        ("1 2", ["cat", "dog"], "count its names from 0"),
    ],
)
def test_numbers_map_to_names_for_the_whole_column_or_not_at_all(written, table, expected):
    if isinstance(expected, str):
        with pytest.raises(LabelError, match=expected):
            resolve_labels(written.split(), classes=read_class_table(table))
    else:
        assert list(resolve_labels(written.split(), classes=read_class_table(table)).values()) == expected


def test_a_spreadsheets_error_is_no_label_and_na_is_pointed_out():
    notes = add("path,label\nb.png,NA\nmy photos/a 1.png,#N/A\n").notes
    assert labels_by_file() == {"b.png": "NA", "a 1.png": None}
    assert any("NA is taken as a class" in note for note in notes)


def test_metadata_keeps_its_meaning():
    add(
        "path,label,v,firmware,price,taken,site\n"
        "b.png,a,1.1,2.10,1.50,2024-01-01T11:00:00+09:00,Z\u00fcrich\n"
        "my photos/a 1.png,a,1.10,2.20,2.25,2024-01-01 04:00:00Z,Zu\u0308rich\u200b\n"
    )
    assert rows("SELECT v, firmware, price, site FROM images WHERE taken >= '2024-01-01 12:00:00+09'") == [
        ("1.10", "2.20", 2.25, "Z\u00fcrich")
    ]


@pytest.mark.parametrize("name", ["list.jsonl", "list.json"])
def test_deep_json_is_refused(name):
    with pytest.raises(NslabelsError, match="nested too deeply"):
        add('{"path": "b.png", "n": ' + "[" * 500_000 + "]" * 500_000 + "}", f"data/{name}")


def test_a_multi_label_list_can_still_give_a_pool():
    text = "path,labels\nb.png,a|b\n"
    with pytest.raises(NslabelsError, match=r"(?s)line 2: .*multi-label"):
        add(text, as_=None)
    assert add(text, as_=None, labels_from="none").found == {"unlabeled": 1}


def test_a_class_file_whose_first_line_may_be_a_header_is_asked_about():
    write("animals.csv", b"animal\ncat\ndog\n")
    with pytest.raises(NslabelsError, match="only if animal, at the top"):
        add("path,label\nb.png,0\nmy photos/a 1.png,1\n", classes="animals.csv")


def test_flags_are_not_taken_for_a_column_for_each_class():
    with pytest.raises(NslabelsError, match="--label-column"):
        add("path,animal,blurred,dark\nb.png,cat,1,0\nmy photos/a 1.png,dog,0,0\n")
