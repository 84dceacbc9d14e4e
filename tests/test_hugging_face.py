import os
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nslabels
from helpers import encoded, load_all, picture, rows, snapshot, view, write
from nslabels import NslabelsError


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


def dataset(labels, first=0, image="img", **columns):
    cells = [{"bytes": encoded(picture(first + row)), "path": None} for row in range(len(labels))]
    made = datasets.Dataset.from_dict({image: cells, "label": labels, **columns})
    return made.cast_column(image, datasets.Image()).cast_column("label", datasets.ClassLabel(names=["cat", "ant"]))


@pytest.mark.parametrize("form", ["saved", "splits", "parquet", "folder"])
def test_each_form_is_kept_in_the_store(form):
    train, source, split = dataset([1, 0, 1]), "data", None
    if form == "saved":
        train.save_to_disk(source)
    elif form == "splits":
        datasets.DatasetDict(train=train, test=dataset([0], 9)).save_to_disk(source)
        split = "train"
    else:
        os.mkdir("data")
        train.to_parquet("data/train-00000-of-00001.parquet")
        dataset([0], 9).to_parquet("data/test-00000-of-00001.parquet")
        source, split = ("data", "train") if form == "folder" else ("data/train-00000-of-00001.parquet", None)

    assert nslabels.add(source, as_="labeled", split=split).added == 3
    assert nslabels.add(source, split=split).known == 3
    shutil.rmtree("data")
    assert rows("SELECT true_label FROM images ORDER BY id") == [("ant",), ("cat",), ("ant",)]
    assert np.array_equal(list(load_all(view(24)).values()), [np.asarray(picture(row)) for row in range(3)])


def test_a_hub_name_goes_to_the_library_with_its_split(monkeypatch):
    calls = []

    def load_dataset(name, config, split, streaming):
        calls.append((name, config, split))
        return dataset([0, 1])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    nslabels.add("owner/pets", split="train", config="small")
    assert calls == [("owner/pets", "small", "train")]
    assert rows("SELECT max(path) FROM images") == [("hf://datasets/owner/pets/small/train#1",)]


def test_a_hub_name_that_does_not_load_is_one_message():
    with pytest.raises(NslabelsError, match="no such dataset"):
        nslabels.add("nobody/nothing", split="train")
    assert snapshot() == {}


def test_rows_without_a_label_join_the_pool():
    dataset([0, -1, None, 1]).save_to_disk("data")
    assert "2 images have no label" in nslabels.add("data", as_="labeled").notes[0]
    assert rows("SELECT split, true_label FROM images ORDER BY id") == [
        ("labeled", "cat"),
        ("unlabeled", None),
        ("unlabeled", None),
        ("labeled", "ant"),
    ]


def test_a_bad_row_is_one_failure_and_shifts_nothing():
    cells = [b"junk" if row == 2 else encoded(picture(row)) for row in range(10)]
    pq.write_table(pa.table({"jpg": cells, "label": [f"{row:03}" for row in range(10)]}), "plain.parquet")
    result = nslabels.add("plain.parquet", as_="labeled")
    assert (result.added, result.failed) == (9, 1)
    assert rows("SELECT true_label FROM images WHERE path LIKE '%#7'") == [("007",)]


def test_cells_that_point_at_files_are_read():
    path = write("a.png", picture(0)).resolve()
    pq.write_table(pa.table({"image": [{"bytes": None, "path": str(path)}, {"bytes": b"", "path": ""}]}), "a.parquet")
    assert nslabels.add("a.parquet").added == 1


def test_two_label_columns_must_be_chosen_between():
    both = dataset([0, 1], coarse=[0, 0]).cast_column("coarse", datasets.ClassLabel(names=["animal"]))
    both.save_to_disk("data")
    with pytest.raises(NslabelsError, match=r"label, coarse.*--label-column"):
        nslabels.add("data", as_="labeled")
    nslabels.add("data", as_="labeled", label_column="label")
    assert rows("SELECT true_label, coarse FROM images") == [("cat", "animal"), ("ant", "animal")]


def test_other_columns_become_sql_columns():
    write("pool/a.png", picture(50))
    nslabels.add("pool")
    odd = {"id": ["007", "008"], "a.b": [1.5, 2.5], 'say "hi"': [True, False], "boxes": [[1], [2]]}
    dataset([0, 1], site=["A", "B"], **odd).save_to_disk("one")
    dataset([0], first=5, SITE=["C"], depth=[3]).save_to_disk("two")
    nslabels.add("one")
    nslabels.add("two")
    nslabels.add("one", as_="val")
    assert rows('SELECT site, meta_id, a_b, "say ""hi""", depth FROM images ORDER BY id') == [
        (None, None, None, None, None),
        ("A", "007", 1.5, True, None),
        ("B", "008", 2.5, False, None),
        ("C", None, None, None, 3),
    ]
    dataset([0], first=6, depth=["deep"]).save_to_disk("three")
    assert "depth holds another type" in nslabels.add("three").notes[0]
    assert rows("SELECT depth FROM images WHERE depth IS NOT NULL ORDER BY id") == [("3",), ("deep",)]


def stream(labels):
    for row, label in enumerate(labels):
        yield {"img": {"bytes": b"junk" if row == 2 else encoded(picture(row)), "path": None}, "label": label}


@pytest.mark.parametrize("described", [True, False])
def test_a_stream_with_a_bad_third_row_gives_nine_images_and_one_failure(described):
    features = dataset([0]).features if described else None
    source = datasets.IterableDataset.from_generator(stream, features, {"labels": (0, 1) * 5})
    result = nslabels.add(source, as_="labeled")
    assert (result.added, result.failed) == (9, 1)
    assert rows("SELECT true_label FROM images WHERE path LIKE '%#3-%'") == [("ant" if described else "1",)]
    assert nslabels.add(source).known == 9


def test_two_datasets_in_memory_are_two_sources():
    nslabels.add(dataset([0, 1]), as_="labeled")
    nslabels.add(datasets.DatasetDict(a=dataset([0], 7), b=dataset([1], 8)), split="b", as_="val")
    assert rows("SELECT split, true_label FROM images ORDER BY id") == [
        ("labeled", "cat"),
        ("labeled", "ant"),
        ("val", "ant"),
    ]


def test_a_class_label_column_does_not_beat_one_called_label():
    source = dataset([0, 1]).rename_column("label", "site").add_column("label", ["x", "y"])
    with pytest.raises(NslabelsError, match="site, label"):
        nslabels.add(source, as_="labeled")


def test_a_split_column_must_be_chosen_from():
    dataset([0, 1, 1], split=["train", "test", "train"]).to_parquet("all.parquet")
    with pytest.raises(NslabelsError, match="several splits"):
        nslabels.add("all.parquet", as_="val")
    nslabels.add("all.parquet", as_="labeled", split="train")
    nslabels.add("all.parquet", as_="test", split="test")
    assert rows("SELECT split FROM images ORDER BY path") == [("labeled",), ("test",), ("labeled",)]


def test_val_follows_content_when_rows_shift():
    held = []
    for first in (0, 1):
        dataset([0] * (10 - first), first).to_parquet("data.parquet")
        nslabels.add("data.parquet", as_="labeled", val_fraction=0.2)
        held.append(set(rows("SELECT hash FROM images WHERE split = 'val'")))
    assert (
        len(held[0]) == 2
        and held[0] <= held[1]
        and not held[0] & set(rows("SELECT hash FROM images WHERE split = 'labeled'"))
    )


def test_datasets_in_memory_that_start_alike_do_not_replace_each_other():
    nslabels.add(dataset([0] * 70), as_="labeled")
    nslabels.add(datasets.concatenate_datasets([dataset([0] * 65), dataset([1] * 5, 100)]))
    assert rows("SELECT split, count(*) FROM images GROUP BY ALL ORDER BY 1") == [("labeled", 70), ("unlabeled", 5)]


@pytest.mark.parametrize("form", ["dict", "column"])
def test_each_split_is_added_as_itself(form):
    if form == "dict":
        source = datasets.DatasetDict(train=dataset([0, 1]), validation=dataset([1], 2), test=dataset([-1], 3))
    else:
        source = dataset([0, 1, 1, -1], split=["train", "train", "validation", "test"])
    nslabels.add(source)
    expected = [("labeled", "ant"), ("labeled", "cat"), ("unlabeled", None), ("val", "ant")]
    assert rows("SELECT split, true_label FROM images ORDER BY ALL") == expected


def test_lists_of_classes_are_multi_label_unless_each_has_one():
    tags = datasets.List(datasets.ClassLabel(names=["cat", "ant"]))
    source = dataset([0, 0], tags=[[1], [0, 1]]).remove_columns("label").cast_column("tags", tags)
    with pytest.raises(NslabelsError, match="multi-label"):
        nslabels.add(source, as_="labeled")
    assert snapshot() == {}
    assert nslabels.add(source.select([0]), as_="labeled").classes["label"].to_pylist() == ["ant"]


def unreachable():
    error = FileNotFoundError("https://host/a.png")
    error.__cause__ = ConnectionError("no route")
    return error


@pytest.mark.parametrize("error", [ConnectionError("reset"), TimeoutError(), unreachable()])
def test_a_network_error_stops_the_job_and_blames_no_image(error, monkeypatch):
    def fail(path, mode):
        raise error

    source = datasets.Dataset.from_dict({"image": [{"bytes": None, "path": "https://host/a.png"}]})
    monkeypatch.setattr(datasets.utils.file_utils, "xopen", fail)
    with pytest.raises(NslabelsError, match="again to carry on"):
        nslabels.add(source)
    assert rows("FROM failures") == []
