import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nslabels
from helpers import add_tiny, make_folder, rows, snapshot, stored_probabilities, write
from nslabels import NslabelsError
from nslabels.exchange import import_

PATHS = ["pool/red/00.png", "pool/red/01.png", "pool/blue/00.png"]
PROBS = [[0.7, 0.2, 0.1], [0.25, 0.5, 0.25], [0.0, 0.0, 1.0]]


@pytest.fixture(autouse=True)
def pool(in_empty_folder):
    make_folder("pool", {"red": 2, "blue": 1})
    write("classes.txt", b"red\ngreen\nblue\n")


def imported(text, **options):
    Path("p.csv").write_text(text)
    return nslabels.import_("p.csv", **options)


def probs_csv(form="{}, {}, {}", paths=PATHS):
    return "path,probs\n" + "".join(f'{path},"[{form.format(*row)}]"\n' for path, row in zip(paths, PROBS, strict=True))


@pytest.mark.parametrize("form", ["parquet", "fixed", "{}, {}, {}", " {}  {}\n {}", "{}; {}; {}"])
def test_probabilities_become_an_iteration_by_path_and_class_name(form):
    nslabels.add("pool")
    if form in ("parquet", "fixed"):
        kind = pa.list_(pa.float32(), 3 if form == "fixed" else -1)
        pq.write_table(pa.table({"path": PATHS, "probs": pa.array(PROBS, kind)}), "p.parquet")
        result = nslabels.import_("p.parquet", classes="classes.txt")
    else:
        result = imported(probs_csv(form), classes="classes.txt")
    assert (result.iteration, result.images, result.notes) == (1, 3, [])
    paths, probs = stored_probabilities()
    assert np.allclose([probs[paths.index(os.path.abspath(path))] for path in PATHS], PROBS)
    found = rows("SELECT label, margin, entropy FROM latest ORDER BY conf")
    assert [row[0] for row in found] == ["green", "red", "blue"]
    assert np.allclose([row[1:] for row in found], [[0.25, 1.5 * np.log(2)], [0.5, 0.80182], [1, 0]], atol=1e-5)


def test_an_imported_teacher_teaches_a_student_and_drifts(taught):
    lines = [f"{path};{label};0,9" for path, label in rows("SELECT path, true_label FROM images")]
    result = imported("Zero-shot results\nPath;Label;Confidence\n" + "\n".join(lines), teacher="clip")
    assert (result.images, result.skipped, result.top_k) == (120, 18, 1)
    assert rows("SELECT count(prev_label), min(conf) > 0.89 FROM latest") == [(120, True)]
    assert rows("SELECT avg(tv) < 0.3 FROM drift(1, 2)") == [(True,)]
    nslabels.query("conf > 0.3")
    student = nslabels.train("manifest.lance", steps=40, batch_size=16, color=False)
    assert student.teacher == "clip" and student.val_accuracy > 0.9


def test_a_prediction_beside_a_label_is_the_one_imported():
    nslabels.add("pool")
    imported(f"path,label,prediction,confidence\n{PATHS[0]},red,blue,0.9\n", classes="classes.txt")
    assert rows("SELECT label FROM latest") == [("blue",)]


def test_tables_that_are_no_predictions_are_refused():
    nslabels.add("pool")
    with pytest.raises(NslabelsError, match="only the label red"):
        imported(GOOD)
    for columns in ({"probs": [{"red": 1.0}]}, {"label": [["red"]], "conf": [1.0]}):
        pq.write_table(pa.table({"path": PATHS[:1], **columns}), "p.parquet")
        with pytest.raises(NslabelsError, match="needs a single value"):
            nslabels.import_("p.parquet", classes="classes.txt")


def test_a_low_confidence_never_teaches_another_class():
    nslabels.add("pool")
    imported(f"path,label,conf\n{PATHS[0]},1,10%\n{PATHS[1]},1,0\n", classes="classes.txt")
    nslabels.query()
    assert rows("SELECT DISTINCT label FROM manifest") == [("green",)]
    assert np.allclose([item[1] for item in nslabels.ManifestDataset()], 1 / 3)


@pytest.mark.parametrize("spelling", ["{}", "./{}", "link/../{}", "ABSOLUTE", "INSIDE", "WINDOWS", "LINKED"])
def test_paths_match_however_they_are_spelt(spelling):
    nslabels.add("pool")
    os.symlink("pool", "link")
    spell = {
        "ABSOLUTE": os.path.abspath,
        "INSIDE": lambda path: path.removeprefix("pool/"),
        "WINDOWS": lambda path: path.replace("/", "\\"),
        "LINKED": lambda path: path.replace("pool", "link"),
    }.get(spelling, spelling.format)
    assert imported(probs_csv(paths=list(map(spell, PATHS))), classes="classes.txt").images == 3


def test_accents_match_in_either_form():
    os.rename(PATHS[0], "pool/red/e\u0301.png")
    nslabels.add("pool")
    assert imported(probs_csv(paths=["pool/red/\u00e9.png", *PATHS[1:]]), classes="classes.txt").images == 3


def test_paths_that_fit_two_folders_are_not_guessed():
    nslabels.add("pool")
    nslabels.add(make_folder("other", {"red": 2, "blue": 1}, seed=1))
    text = probs_csv(paths=[path.removeprefix("pool/") for path in PATHS])
    with pytest.raises(NslabelsError, match="more than one folder"):
        imported(text, classes="classes.txt")
    imported(text, classes="classes.txt", root="other")
    assert rows("SELECT bool_and(contains(path, '/other/')) FROM latest") == [(True,)]


def test_rows_of_a_dataset_match_by_their_paths():
    add_tiny([0, 1])
    assert imported("path,label,conf\ntiny#1,a,1\ntiny#0,b,1\n").images == 2
    assert rows("SELECT label FROM latest ORDER BY id") == [("b",), ("a",)]


def test_missing_paths_are_added_unread_and_checked_for_leaks_before_training():
    write("val/red/copy.png", Path(PATHS[0]).read_bytes())
    nslabels.add("val", as_="val")
    shutil.move("pool", "elsewhere")
    assert imported(probs_csv(), classes="classes.txt", add_missing=True).added == 3
    assert rows("SELECT label, hash FROM latest JOIN images USING (id) ORDER BY id") == [
        (c, None) for c in ("red", "green", "blue")
    ]
    assert nslabels.query().images == 3
    shutil.move("elsewhere", "pool")
    assert nslabels.show().html.count("data:image/webp") == 3
    with pytest.raises(NslabelsError, match="1 of the manifest's images have been held out"):
        nslabels.train("manifest.lance", steps=1)
    assert nslabels.query().leaks == 1
    assert nslabels.train("manifest.lance", steps=1).pseudo_labeled == 2
    assert nslabels.add("pool").added == 0


def test_add_missing_starts_a_store_with_21000_classes():
    classes = [f'it\'s "{n}" 類' for n in range(21_000)]
    write("classes.txt", "\n".join(classes).encode())
    probs = np.full((3, 21_000), 0.5 / 20_999)
    probs[range(3), [5, 20_999, 5]] = 0.5
    pq.write_table(pa.table({"path": PATHS, "probs": list(probs)}), "p.parquet")
    nslabels.import_("p.parquet", classes="classes.txt", add_missing=True)
    assert nslabels.query(balance="auto").images == 3
    assert nslabels.train("manifest.lance", steps=1, batch_size=2).pseudo_labeled == 3
    assert nslabels.infer().images == 3
    assert rows("SELECT list(label_a ORDER BY id) FROM drift(1, 2)") == [([classes[5], classes[-1], classes[5]],)]


GOOD = f"path,label,conf\n{PATHS[0]},red,0.9\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (probs_csv().replace("0.5", "nan"), "line 3: a probability is not a finite number"),
        (probs_csv().replace("0.5", "inf"), "line 3: a probability is not a finite number"),
        (probs_csv().replace("0.5", "0.9"), r"line 3: the probabilities sum to 1\.4"),
        (probs_csv().replace("0.0, 0.0, 1.0", "-1, 1, 1"), "line 4: a probability is negative"),
        (probs_csv().replace("0.7, ", ""), "line 2: 2 probabilities for 3 classes"),
        (GOOD + f"{PATHS[1]},red,93\n", "line 3: conf is 93"),
        (GOOD + f"{PATHS[1]},red,\n", "line 3: conf is None"),
        (GOOD + f"{PATHS[1]},pink,1\n", "line 3: unknown class pink"),
        (GOOD + "pool/nope.png,red,1\n", r"(?s)line 3: pool/nope\.png is not in the store.*--add-missing"),
        (GOOD + f"./{PATHS[0]},red,1\n", "line 3: .* has a prediction already, at 2"),
        ("path,label\na,b\n", "needs `probs`, or `label` and `conf`"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(text, message):
    nslabels.add("pool")
    before = snapshot("nslabels.db")
    with pytest.raises(NslabelsError, match=message):
        imported(text, classes="classes.txt")
    assert snapshot("nslabels.db") == before


def test_classes_must_be_given_fit_the_labelled_set_and_be_within_the_limit():
    nslabels.add("pool", as_="labeled")
    write("many.txt", "\n".join(map(str, range(100_001))).encode())
    for classes, message in [(None, "--classes FILE"), ("classes.txt", "different classes"), ("many.txt", "limit")]:
        with pytest.raises(NslabelsError, match=message):
            imported(probs_csv(), classes=classes)


def test_missing_paths_added_in_several_commits_keep_their_own_rows(monkeypatch):
    monkeypatch.setattr(import_, "_ADDED_AT_ONCE", 3)
    names = [f"pool/{number % 3}/{number}.png" for number in range(8)]
    nslabels.import_({"path": names, "label": list("abababba"), "conf": [0.75] * 8}, add_missing=True)
    found = rows("SELECT id, path, label, split FROM latest ORDER BY id")
    assert found == [(n, str(Path(names[n]).resolve()), label, "unlabeled") for n, label in enumerate("abababba")]
