import shutil
import tempfile
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nslabels
from helpers import add_tiny, make_folder, peaked, rows, snapshot, store_iteration
from nslabels import NslabelsError
from nslabels.selection import balance as candidates
from nslabels.store import Store, manifests


def plain_selection(ids, label_ids, confs, balance, max_repeat):
    """[(id, label id, repeats)] by id, written straight from the definition."""
    chosen = []
    for label in np.unique(label_ids):
        mine = label_ids == label
        ranked = ids[mine][np.lexsort((ids[mine], -confs[mine]))]
        samples = np.resize(ranked, balance or len(ranked))  # the ranking, repeated or cut to length
        images, repeats = np.unique(samples, return_counts=True)
        chosen += [(i, label, min(r, max_repeat or r)) for i, r in zip(images, repeats, strict=True)]
    return sorted(chosen)


def read(path):
    table = lance.dataset(path).to_table()
    return [(row["id"], int(row["label"][1:]), row["repeats"]) for row in table.to_pylist()]


def names(count):
    return [f"c{number}" for number in range(count)]


confidences = st.sampled_from([1.0, 1.0, 0.99999994, 0.75, 0.625]) | st.floats(0.5625, 1, width=32)


@settings(max_examples=20)  # each builds a store
@given(
    pool=st.lists(st.tuples(st.integers(0, 60), st.integers(0, 2), confidences), min_size=1, max_size=50),
    held_out=st.lists(st.integers(0, 60), max_size=6),
    threshold=st.sampled_from([0, 0.625, 0.75]),
    balance=st.none() | st.integers(1, 30),
    max_repeat=st.none() | st.integers(1, 3),
)
@example([(n, 0, 1.0) for n in range(6)], [], 0, 6, None)  # one class, all tied, n = N
@example([(n, 0, 1.0) for n in range(6)], [], 0, 5, None)
@example([(n, 0, 1.0) for n in range(6)], [], 0, 7, None)
@example([(n, n % 2 * 2, 0.75) for n in range(7)], [1], 0, 12, None)  # an empty class, N a multiple of n
def test_selection_equals_numpy(pool, held_out, threshold, balance, max_repeat):
    contents, label_ids, confs = (np.array(column) for column in zip(*pool, strict=True))
    ids, confs = np.arange(len(pool)), confs.astype(np.float32)
    first = np.isin(ids, np.unique(contents, return_index=True)[1])
    leaked = np.isin(contents, held_out)
    keep = first & ~leaked & (confs > threshold)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        add_tiny(contents, store=store)
        store_iteration(ids, peaked(label_ids, confs, 4), names(4), store=store)
        if held_out:
            add_tiny(held_out, "test", "held", store=store)
        options = {"balance": balance, "max_repeat": max_repeat, "store": store, "out": Path(folder, "m.lance")}
        if not keep.any():
            with pytest.raises(NslabelsError, match=r"No pool image|no pool image"):
                nslabels.query(f"conf > {threshold}", **options)
            return
        result = nslabels.query(f"conf > {threshold}", **options)
        expected = plain_selection(ids[keep], label_ids[keep], confs[keep], balance, max_repeat)
        assert read(result.path) == expected
    assert (result.leaks, result.copies, result.candidates) == (leaked.sum(), (~first & ~leaked).sum(), keep.sum())
    assert (result.images, result.samples) == (len(expected), sum(repeats for *_, repeats in expected))


@pytest.mark.parametrize("held", [True, False])
def test_a_larger_table_with_many_ties(held, monkeypatch):
    if not held:
        monkeypatch.setattr(candidates, "_MAX_HELD", 0)
    rng, ids = np.random.default_rng(0), np.arange(6000)
    label_ids = rng.choice(5, len(ids), p=[0.6, 0.25, 0.1, 0.04, 0.01])
    confs = np.where(rng.random(len(ids)) < 0.5, 1, 1 - rng.random(len(ids)) ** 8 / 2).astype(np.float32)
    add_tiny(ids)
    store_iteration(ids, peaked(label_ids, confs, 5), names(5))
    for balance in (100, 1000, 130_000):
        assert read(nslabels.query(balance=balance).path) == plain_selection(ids, label_ids, confs, balance, None)


def pool_of(label_ids, confs, classes):
    add_tiny(range(len(label_ids)))
    store_iteration(range(len(label_ids)), peaked(label_ids, confs, classes), names(classes))


def test_the_summary_names_a_collapsed_teacher_and_empty_classes():
    pool_of([0] * 100 + [1] * 98 + [2, 3], [0.9] * 200, 25)
    add_tiny(range(1000, 1025), "labeled", "labeled", names(25))
    notes = " ".join(nslabels.query(balance=100).notes)
    assert "99% of the candidates are in 2 of 25 classes (c0, c1), which have 8% of the labelled images" in notes
    assert "21 of 25 classes have no candidate: c4, c5" in notes
    assert "2 classes are heavily repeated: c2 (x100), c3 (x100)" in notes


def test_a_healthy_selection_has_no_notes_and_a_useless_predicate_has_one():
    pool_of([0, 1] * 20, np.linspace(0.55, 1, 40), 2)
    add_tiny([100, 101], "labeled", "labeled", names(2))
    assert nslabels.query("conf > 0.6", balance=20).notes == []
    assert nslabels.query("conf > 0.3").notes == ["The predicate removed nothing: all 40 pool images pass it."]


def test_auto_follows_a_long_tail_and_a_fixed_balance_warns():
    counts = [400, 200, 100, 40, 20]
    label_ids = np.repeat(range(5), counts)
    # The threshold takes half of the first class and none of the others.
    pool_of(label_ids, np.where(np.arange(760) < 200, 0.97, 0.99), 5)
    assert "long-tailed" in nslabels.query(balance=100).notes[-1]
    result = nslabels.query("conf > 0.98", balance="auto")
    assert result.notes == []
    assert np.allclose(result.classes["samples"], np.array(counts) * 560 / 760, rtol=0.1)


def test_shares_are_corrected_for_the_mistakes_seen_on_val():
    # The teacher calls 40% of class 1 class 0, in the pool (100 and 400 images) as on val.
    pool, val = [0] * 260 + [1] * 240, [0] * 700 + [1] * 300
    add_tiny(range(500))
    add_tiny(range(500, 1500), "val", "val", ["c0"] * 500 + ["c1"] * 500)
    store_iteration(range(1500), peaked(pool + val, [0.9] * 1500, 2), names(2))
    assert np.allclose(nslabels.query(balance="auto").classes["samples"], [100, 400], atol=8)


def test_predicates_see_history_paths_and_other_relations(taught):
    nslabels.infer()
    assert nslabels.query("label = prev_label AND flips = 0 AND path LIKE '%/red/%' -- why").images == 30
    assert nslabels.query("conf >= (SELECT median(conf) FROM latest WHERE split = 'unlabeled')").images == 45
    assert nslabels.query("hash(id) % 2 = 0 AND path <> 'random()'").images < 90


def test_true_labels_of_the_pool_can_not_steer_a_selection(taught):
    with pytest.raises(NslabelsError, match="can't see true_label"):
        nslabels.query("label = true_label")
    with pytest.raises(NslabelsError, match="No pool image"):
        nslabels.query("id IN (SELECT id FROM images WHERE true_label IS NOT NULL)")
    nslabels.add(make_folder("test", {"red": 2}, seed=7), as_="test")
    nslabels.eval(split="test")
    assert rows("SELECT count(*) FROM predictions WHERE split = 'test'") == [(2,)]
    assert nslabels.query("(SELECT list(DISTINCT split) FROM predictions) = ['val']").images == 90


@pytest.mark.parametrize(
    ("predicate", "options", "message"),
    [
        ("conf > 1", {}, r"confidence quantiles: min 0\.\d+, .* max"),
        ("cnof > 0.3", {}, '"cnof" not found'),
        ("conf >", {}, "syntax error"),
        ("", {}, "predicate"),
        ("conf", {}, "must be a condition"),
        ("true)) UNION ALL SELECT 0, 0, 1 FROM (SELECT 1 WHERE (true", {}, "syntax error"),
        ("true; DROP VIEW pool", {}, "predicate failed"),
        ("random() < 0.5", {}, "other rows each time"),
        ("id IN (SELECT id FROM labels USING SAMPLE 2)", {}, "other rows each time"),
        ("label::INT > 0", {}, "Conversion Error"),
        ("id IN (SELECT 1 FROM read_csv('pool/red/00.png'))", {}, "disabled"),
        (None, {"balance": 0}, "--balance must be"),
        (None, {"balance": "lots"}, "--balance must be"),
        (None, {"iteration": 7}, "no complete iteration 7"),
        (None, {"out": "pool"}, "not a copy of a manifest"),
        (None, {"out": "nslabels.db/images.lance"}, "inside the store"),
        (None, {"out": "no/such/m.lance"}, "does not exist"),
    ],
)
def test_bad_input_writes_nothing(taught, predicate, options, message):
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.query(predicate, **options)
    assert snapshot() == before


def test_a_dry_run_writes_nothing_and_a_rerun_gives_the_same_rows(taught):
    before = snapshot()
    assert nslabels.query(balance=45, dry_run=True).samples == 135
    assert snapshot() == before
    nslabels.query(balance=45)
    nslabels.query(balance=45)
    nslabels.query(balance=44)
    assert rows("SELECT count(*), count(DISTINCT digest) FROM manifests") == [(3, 2)]
    assert rows("SELECT sum(repeats), min(weight) FROM manifest") == [(132, 1)]


def test_an_edited_or_foreign_copy_is_refused(taught):
    nslabels.query()
    shutil.copytree("manifest.lance", "edited.lance")
    lance.dataset("edited.lance").delete("label = 'red'")
    lance.write_dataset(pa.table({"id": [1]}), "other.lance")
    add_tiny([0], store="other.db")
    assert manifests.identify(Store(), "manifest.lance").number == 1
    for store, path, message in [
        (None, "edited.lance", "has changed since it was written.*nslabels query --iteration 1"),
        (None, "other.lance", "not a manifest"),
        ("other.db", "manifest.lance", "another store"),
    ]:
        with pytest.raises(NslabelsError, match=message):
            manifests.identify(Store(store), path)


@pytest.mark.parametrize("held", [True, False])
def test_rows_that_arrive_out_of_order_are_written_in_order(held, monkeypatch):
    monkeypatch.setattr(candidates, "_MAX_HELD", 10**6 * held)
    monkeypatch.setattr(candidates, "SCAN_ROWS", 64)
    rng = np.random.default_rng(0)
    ids, label_ids, confs = rng.permutation(500), rng.integers(0, 3, 500), rng.choice([0.6, 0.7, 1], 500)
    add_tiny(range(500))
    store_iteration(ids, peaked(label_ids, confs, 3), names(3))
    assert read(nslabels.query(balance=100).path) == plain_selection(ids, label_ids, confs, 100, None)
