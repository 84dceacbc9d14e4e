import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image, ImageEnhance

import nslabels
from helpers import CLASSES, make_folder, peaked, picture, rows, save_teacher, snapshot, store_iteration, write
from nslabels import NslabelsError
from nslabels.store import Store
from nslabels.store.images import Images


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
    assert "1 image keeps the label that `correct` gave" in nslabels.add("train", as_="labeled").notes[0]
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


TRUTH = "SELECT path, split, true_label, excluded FROM images ORDER BY id"


@pytest.fixture
def guessed():
    """A store whose iteration calls every third val or pool image b, and the rest a."""
    for seed, (name, split) in enumerate([("train", "labeled"), ("val", "val"), ("pool", None)]):
        nslabels.add(make_folder(name, {"a": 6, "b": 6}, seed), as_=split)
    ids = np.arange(12, 36)
    store_iteration(ids, peaked((ids % 3 == 0).astype(int), 0.6 + ids / 100, 2), ["a", "b"])


def edit_last_pool_row(file, saved_as, columns=None):
    table = pd.read_parquet(file) if file.endswith("parquet") else pd.read_csv(file)
    table.loc[table.path.str.endswith("pool/b/05.png"), "label"] = "b"
    table[columns or table.columns].sample(frac=1, random_state=0).round(2).to_csv(saved_as, index=False)


@pytest.mark.parametrize(
    ("what", "file", "saved_as", "columns"),
    [
        (1, "out.csv", "out.csv", None),
        (1, "out.parquet", "edited.csv", ["path", "label"]),
        ("SELECT path, label FROM latest", "out.csv", "edited.csv", None),
        ("SELECT path, label, false AS reject FROM latest WHERE split = 'unlabeled'", "out.csv", "edited.csv", None),
        ("manifest.lance", "out.csv", "edited.csv", None),
    ],
)
def test_an_export_that_comes_back_changes_only_its_edited_rows(guessed, what, file, saved_as, columns):
    nslabels.query()
    nslabels.export(what, file)
    correct("pool/a/00.png,a,")  # made since, against the export's guess
    before = rows(TRUTH)
    edit_last_pool_row(file, saved_as, columns)
    result = nslabels.correct(saved_as)
    assert (result.labeled, result.withdrawn, rows(TRUTH)) == (1, 0, before)
    assert rows("SELECT id, label FROM corrections ORDER BY id") == [(24, "a"), (35, "b")]
    assert "as nslabels exported them" in result.notes[0]


@pytest.mark.parametrize("columns", ["*", "path, label, conf", "path, label, margin"])
def test_a_models_table_is_known_by_its_columns_after_later_iterations_and_resaves(guessed, columns):
    table = nslabels.sql(f"SELECT {columns} FROM latest").to_pandas()
    store_iteration(range(12, 36), peaked([1] * 24, [0.55] * 24, 2), ["a", "b"])
    Image.open("val/a/00.png").copy().save("val/a/00.png", compress_level=0)
    os.remove("pool/a/01.png")
    nslabels.add("val")
    nslabels.add("pool")
    table.loc[table.path.str.endswith("pool/b/05.png"), "label"] = "b"
    assert nslabels.correct(table).labeled == 1
    assert rows("SELECT id, label FROM corrections") == [(35, "b")]


def test_guesses_that_can_not_be_told_from_edits_are_refused_unless_a_person_vouches(guessed):
    bare = nslabels.sql("SELECT path, label FROM latest")
    foreign = nslabels.sql("SELECT path, label, 0.1 AS conf FROM latest WHERE split = 'unlabeled'")
    before = snapshot("nslabels.db")
    for table, message in [(bare, "give 6 val images the label that iteration 1 guessed"), (foreign, "has conf")]:
        with pytest.raises(NslabelsError, match=f"{message}.*--all-rows"):
            nslabels.correct(table)
    assert nslabels.correct(foreign, all_rows=True, dry_run=True).labeled == 12
    assert snapshot("nslabels.db") == before
    assert nslabels.correct(foreign, all_rows=True).labeled == 12


def test_a_persons_own_table_counts_where_it_agrees_with_the_teacher(guessed):
    nslabels.export("SELECT path, conf FROM latest WHERE split = 'unlabeled'", "todo.csv")
    filled = pd.read_csv("todo.csv").assign(label=[label for (label,) in rows("SELECT label FROM latest")][12:])
    filled.to_csv("done.csv", index=False)
    assert nslabels.correct("done.csv").labeled == 12
    fixes = nslabels.sql("SELECT path, label FROM latest WHERE split = 'val' AND label <> true_label")
    assert nslabels.correct(fixes).notes == [
        "This changes 6 val images, so scores from before and after are not comparable."
    ]


def test_undo_takes_back_a_whole_table_and_restores_true_labels(guessed):
    state = lambda: (rows(TRUTH), rows("FROM corrections ORDER BY id"))  # noqa: E731
    states = [state()]
    for lines in (
        ["val/a/00.png,b,", "pool/a/00.png,b,"],
        ["val/a/00.png,,false", "pool/a/00.png,a,", "train/a/00.png,,x"],
    ):
        correct(*lines)
        states.append(state())
    assert states[1][0] != states[0][0] == [(*row[:3], None) for row in states[2][0]]
    assert nslabels.undo(dry_run=True).batch == 3 and state() == states[2]
    result = nslabels.undo()
    assert (result.taken_back, result.restored, state()) == ({"label": 1, "reject": 1}, {"label": 1}, states[1])
    assert nslabels.undo().batch == 2 and state() == states[0]
    for batch, message in [(None, "nothing to undo"), (2, "undone already"), (1, "release"), (99, "no batch 99")]:
        with pytest.raises(NslabelsError, match=message):
            nslabels.undo(batch)
    nslabels.undo(result.redo + 1)
    assert state() == states[1]


def test_undoing_gives_the_label_that_the_source_has_by_now(guessed):
    nslabels.classes("add", "c")
    correct("train/a/00.png,b,")
    os.renames("train/a/00.png", "train/c/00.png")
    assert "1 image keeps the label that `correct` gave" in nslabels.add("train", as_="labeled").notes[0]
    nslabels.undo()
    assert rows("SELECT true_label FROM images WHERE path LIKE '%train/c/00.png'") == [("c",)]


def test_a_label_follows_a_resave_but_not_another_picture(guessed):
    correct(*(f"pool/a/0{number}.png,b," for number in range(4)), "pool/b/00.png,,true")
    changes = [
        lambda image: image.resize((40, 40)),
        lambda image: ImageEnhance.Brightness(image).enhance(1.15),
        lambda image: image.transpose(Image.Transpose.ROTATE_90),
        lambda image: picture(999),
    ]
    for number, change in enumerate(changes):
        change(Image.open(f"pool/a/0{number}.png")).save(f"pool/a/0{number}.png", "JPEG", quality=85)
    write("pool/b/00.png", picture(998))
    assert "1 changed file shows another picture" in nslabels.add("pool").notes[1]
    found = rows("SELECT path[-8:], label, rejected FROM corrections ORDER BY path")
    assert found == [(f"a/0{number}.png", "b", False) for number in range(3)] + [("b/00.png", None, True)]
    nslabels.undo()
    assert rows("FROM corrections") == []


def test_class_numbers_as_pandas_writes_them():
    nslabels.add(make_folder("train", {"0": 2, "1": 1}), as_="labeled")
    result = correct("train/0/00.png,1.0,", "train/0/01.png,,True", "train/1/00.png,#N/A,")
    assert (result.labeled, result.rejected, Images(Store()).class_counts()) == (1, 1, {"1": 2})


def test_a_store_with_no_classes_takes_its_first_from_a_person():
    nslabels.add(make_folder("pool", {"x": 3}))
    correct("pool/x/00.png,cat,", "pool/x/01.png,dog,")
    assert Images(Store()).labeled().to_pydict() == {"id": [0, 1], "label": ["cat", "dog"]}
    with pytest.raises(NslabelsError, match=r"unknown class fox.\n.*classes add"):
        correct("pool/x/02.png,fox,")


def test_a_correction_in_a_large_store_writes_little_and_pins_nothing_large():
    def size():
        return sum(file.stat().st_size for file in Path("nslabels.db").rglob("*") if file.is_file())

    paths = [f"{os.getcwd()}/u/{number * 7919 % 100_003}.jpg" for number in range(70_000)]
    nslabels.import_(pa.table({"path": paths, "label": ["a", "b"] * 35_000, "conf": [0.9] * 70_000}), add_missing=True)
    versions = []
    for number in range(18):  # enough to merge the small fragments
        before = size()
        nslabels.correct({"path": [paths[number * 3000 % 45_000]], "label": ["ab"[number % 2]]})
        versions.append(Images(Store()).pin())
        assert size() - before < 100_000
    nslabels.gc(idle=0, yes=True)
    assert nslabels.verify().ok and nslabels.verify().notes == []
    assert [len(Images(Store(), version).labeled()) for version in versions] == [*range(1, 16), 15, 15, 15]
    assert rows("SELECT count(*), count(DISTINCT id) FROM images") == [(70_000, 70_000)]
    assert nslabels.query("label = 'b' AND conf = 1").images == 8


@pytest.mark.parametrize("what", [1, "images", None], ids=["iteration", "images", "unrecorded"])
def test_an_edited_true_label_counts_and_a_stale_one_does_not(guessed, what):
    if what:
        nslabels.export(what, "out.csv")
    table = pd.read_csv("out.csv") if what else nslabels.sql("FROM latest").to_pandas()
    correct("val/a/00.png,b,")
    table.loc[table.path.str.endswith("val/b/01.png"), "true_label"] = "a"
    assert nslabels.correct(table).labeled == 1
    assert rows("SELECT path[-12:], label FROM corrections ORDER BY id") == [
        ("val/a/00.png", "b"),
        ("val/b/01.png", "a"),
    ]


def test_a_large_part_of_an_export_is_known_without_its_name_or_columns(guessed):
    nslabels.export(1, "out.csv")
    table = pd.read_csv("out.csv").query("split == 'unlabeled'")[["path", "label"]]
    table.loc[table.path.str.endswith("pool/b/05.png"), "label"] = "b"
    assert nslabels.correct(table).labeled == 1


def test_a_whole_iteration_does_not_overwrite_a_good_teachers_one_mistake(guessed):
    store_iteration(range(12, 36), peaked([1] + [0] * 5 + [1] * 18, [0.9] * 24, 2), ["a", "b"])
    with pytest.raises(NslabelsError, match="give 1 val image the label that iteration 2 guessed"):
        nslabels.correct(nslabels.sql("SELECT path, label FROM latest"))
