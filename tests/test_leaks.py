"""Leaks are kept out on every route, and the checks for them write nothing."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import nslabels
from helpers import CLASSES, make_folder, picture, rows, snapshot, write
from nslabels import NslabelsError
from nslabels.options.selection import QueryOptions
from nslabels.progress import Reporter
from nslabels.selection import leaks
from nslabels.selection.query import current_manifest
from nslabels.store import Store
from nslabels.store.images import Images
from nslabels.store.records import Model

QUICK = {"model": "nsnet16", "steps": 2, "batch_size": 8}


def import_unread(paths):
    Path("p.csv").write_text("path,label,conf\n" + "".join(f"{path},red,0.9\n" for path in paths))
    nslabels.import_("p.csv", add_missing=True)


def seen_in(split):
    """The paths of a split's images that the newest model has seen, found without writing."""
    images, before = Images(Store.open()), snapshot()
    ids = images.with_labels(split)["id"].to_numpy()
    seen = leaks.held_out_trained_on(images, images.store.catalog.all(Model)[-1:], ids, Reporter())
    assert snapshot() == before
    return sorted(str(Path(path).relative_to(Path.cwd())) for path in images.paths(ids[seen]).to_pylist())


def test_query_leaves_out_copies_among_unread_images(taught):
    import_unread([write("more/new.png", picture(1)), shutil.copy("val/red/00.png", "more/copy.png")])
    assert nslabels.query().leaks == 1
    nslabels.export("manifest.lance", "chosen.csv")
    assert "new.png" in Path("chosen.csv").read_text() and "copy.png" not in Path("chosen.csv").read_text()


def test_a_leak_among_too_many_unread_images_is_refused_without_writing(taught, monkeypatch):
    monkeypatch.setattr(leaks, "_MAX_READ_FIRST", 1)
    import_unread([write("more/new.png", picture(1)), shutil.copy("val/red/00.png", "more/copy.png")])
    assert nslabels.query().images == 2
    before = snapshot()
    for use in (nslabels.ManifestDataset, lambda path: nslabels.export(path, "chosen.csv")):
        with pytest.raises(NslabelsError, match=r"1 of the manifest's images .* `nslabels add` on their folder"):
            use("manifest.lance")
    assert snapshot() == before
    nslabels.add("more")
    assert nslabels.query().images == len(nslabels.ManifestDataset("manifest.lance")) == 1


def test_an_unread_image_that_was_trained_on_is_recognised_when_held_out_later(taught, monkeypatch):
    monkeypatch.setattr(leaks, "_MAX_READ_FIRST", 0)
    import_unread([write(f"more/{number}.png", picture(number)) for number in range(4)])
    nslabels.query()
    nslabels.train("manifest.lance", **QUICK)
    write("test/red/copy.png", picture(0))
    write("test/red/new.png", picture(99))
    nslabels.add("test", as_="test")
    assert seen_in("test") == ["test/red/copy.png"]


def test_a_model_has_seen_a_held_out_group_if_it_trained_on_any_of_it():
    for seed, (split, sites) in enumerate({"train": ["007", "B"], "test": ["7", "C"]}.items()):
        paths = sorted(make_folder(split, dict.fromkeys(CLASSES[:2], 2), seed).rglob("*.png"))
        lines = [f"{path},{path.parent.name},{sites[int(path.stem)]}\n" for path in paths]
        Path(f"{split}.csv").write_text("path,label,site\n" + "".join(lines))
    nslabels.add("train.csv", as_="labeled")
    nslabels.train(**QUICK)
    nslabels.add("test.csv", as_="test", group="site")
    assert seen_in("test") == ["test/blue/00.png", "test/green/00.png"]
    assert nslabels.eval(split="test").trained_on == 2
    nslabels.train(**QUICK)  # which the group is now kept from
    assert seen_in("test") == []


def enlarged(path):
    return Image.open(path).resize((61, 61), Image.Resampling.LANCZOS)


def test_a_model_has_seen_an_image_if_it_trained_on_a_resized_copy(taught):
    nslabels.query()
    nslabels.train("manifest.lance", **QUICK)
    write("test/red/of_labelled.png", enlarged("train/red/00.png"))
    write("test/red/of_pool.png", enlarged("pool/red/00.png"))
    write("test/red/new.png", picture(99))
    nslabels.add("test", as_="test")
    assert seen_in("test") == ["test/red/of_labelled.png", "test/red/of_pool.png"]
    for use in (nslabels.ManifestDataset, nslabels.train, lambda path: nslabels.export(path, "chosen.csv")):
        with pytest.raises(NslabelsError, match="1 of the manifest's images"):
            use("manifest.lance")
    assert nslabels.query().images == len(nslabels.ManifestDataset("manifest.lance")) == 89


def test_a_manifest_is_current_until_something_that_it_read_changes(taught):
    options = {"predicate": "conf > 0.3", "balance": 20, "adaptive": True}
    made = nslabels.query(**options).manifest
    assert current_manifest(Store.open(), QueryOptions(**options)).number == made
    for change in ({"max_repeat": 2}, {"adaptive": False}, {"predicate": None}):
        assert current_manifest(Store.open(), QueryOptions(**options | change)) is None
    nslabels.retire(rows("SELECT path FROM manifest")[0][0])
    assert current_manifest(Store.open(), QueryOptions(**options)) is None
