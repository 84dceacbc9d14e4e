import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import lancedb
import numpy as np
import pyarrow as pa
import pytest

import nslabels
from helpers import add_tiny, make_folder, rows
from nslabels import NslabelsError
from nslabels.store import Store, tables
from nslabels.store.records import Root


def test_lancedb_opens_every_table(taught):
    nslabels.query()
    db = lancedb.connect("nslabels.db")
    counts = {name.partition("_")[0]: len(db.open_table(name).to_arrow()) for name in db.list_tables().tables}
    assert counts.pop("catalog") > 0
    near_copies = {"near": 3, "thumbnails": 138}
    assert counts == {"answers": 30, "decisions": 30, "images": 138, "labels": 120, "manifest": 90} | near_copies


@pytest.mark.filterwarnings("ignore")
def test_the_users_own_optimize_loses_nothing(taught):
    nslabels.query(balance=20)
    nslabels.add(make_folder("more", {"red": 3}, seed=9))
    before = rows("FROM manifest ORDER BY id"), rows("FROM labels ORDER BY id")
    db = lancedb.connect("nslabels.db")
    for name in db.list_tables().tables:
        db.open_table(name).optimize(cleanup_older_than=timedelta(0))
    assert (rows("FROM manifest ORDER BY id"), rows("FROM labels ORDER BY id")) == before
    assert nslabels.train("manifest.lance", steps=2).pseudo_labeled == 60
    assert nslabels.add("more", as_="test").moved == 3
    assert nslabels.eval("teacher", split="test").images == 3


def test_a_store_copied_with_its_images_reads_the_copies(taught):
    assert all(Path(path).is_relative_to(taught.resolve()) for (path,) in rows("SELECT path FROM images"))
    assert nslabels.add("pool").added == 0


def test_a_store_moved_alone_reads_the_originals():
    nslabels.add(make_folder("pool", {"a": 1}))
    shutil.move("nslabels.db", "far/away.db")
    assert rows("SELECT path FROM images", store="far/away.db") == [(str(Path("pool/a/00.png").resolve()),)]


def test_the_environment_names_the_store(monkeypatch):
    monkeypatch.setenv("NSLABELS_STORE", "elsewhere.db")
    add_tiny([0])
    assert Path(nslabels.status().store).name == "elsewhere.db"


def test_a_newer_format_is_refused():
    add_tiny([0])
    store = Store()
    store.catalog.put(lambda: replace(store.header, format=99))
    with pytest.raises(NslabelsError, match=r"format 99.*Upgrade"):
        nslabels.status()


def test_concurrent_writers_all_reach_the_catalogue():
    def put(name):
        store = Store()
        store.create()
        catalog = store.catalog
        catalog.put(lambda: Root(number=catalog.next_number(Root), location=name, relative=None))
        return store.header.uuid

    names = [str(number) for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(put, names))) == 1
    roots = Store().catalog.all(Root)
    assert [root.number for root in roots] == list(range(1, 41))
    assert sorted(root.location for root in roots) == sorted(names)


def test_a_commit_on_a_stale_version_is_refused():
    row = pa.table({"id": [0]})
    base = tables.append("t.lance", row, None)
    tables.append("t.lance", row, base)
    for stale in (base, None):
        with pytest.raises(tables.Conflict):
            tables.append("t.lance", row, stale)
    assert tables.find("t.lance").count_rows() == 2


def test_rows_are_found_by_id_in_any_order():
    table = None
    for ids in ([10, 11, 12], [0, 1], [5], [2, 3]):
        table = tables.append("t.lance", pa.table({"id": ids, "twice": [2 * n for n in ids]}), table)
    found = tables.ById(table).take(np.array([12, 0, 4, 12, 3, 99, 5]), ["twice"])
    assert found["twice"].to_pylist() == [24, 0, None, 24, 6, None, 10]
    assert tables.ById(table).take(np.array([7]), ["twice"])["twice"].to_pylist() == [None]


def test_a_moved_store_never_reads_a_strangers_folder_of_the_same_name():
    nslabels.add(make_folder("ours/pool", {"a": 3}), store="ours/store")
    make_folder("theirs/pool", {"a": 3}, seed=1)
    shutil.move("ours/store", "theirs/store")
    assert nslabels.verify(images=True, store="theirs/store").ok
    assert nslabels.add("theirs/pool", store="theirs/store").added == 3
    assert rows("SELECT count(DISTINCT hash) FROM images", store="theirs/store") == [(6,)]
