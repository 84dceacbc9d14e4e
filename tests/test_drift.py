import numpy as np
import pytest

import nslabels
from helpers import add_tiny, peaked, rows, store_iteration
from nslabels import NslabelsError
from nslabels.inspection import drift

NAMES = np.array(["a", "b", "c", "d"])


def test_figures_equal_numpy_over_different_images_and_classes():
    rng = np.random.default_rng(0)
    truth = rng.choice([*NAMES, "cam1"], 300)
    add_tiny(range(300), labels=truth.tolist())
    ids_a, ids_b, order_b = np.arange(250), np.arange(40, 300), [3, 0, 1]  # b lacks "c" and has "d"
    dense_a, dense_b = np.zeros((2, 300, 4), np.float32)
    dense_a[:, :3], dense_b[:, order_b] = rng.dirichlet(np.ones(3), (2, 300))
    store_iteration(ids_a, dense_a[ids_a, :3], ["a", "b", "c"])
    store_iteration(ids_b, dense_b[ids_b][:, order_b], NAMES[order_b].tolist())

    p, q, truth = dense_a[40:250], dense_b[40:250], truth[40:250]
    a, b = NAMES[p.argmax(1)], NAMES[q.argmax(1)]
    fixed, broke = (a != truth) & (b == truth), (a == truth) & (b != truth)
    result = nslabels.drift(1, 2)
    assert (result.images, result.only_in_a, result.only_in_b) == (210, 40, 50)
    assert (result.flipped, result.known) == ((a != b).sum(), (truth != "cam1").sum())
    assert (result.fixed, result.broke) == (fixed.sum(), broke.sum())
    assert [result.flip_rate, result.conf_a, result.conf_b, result.tv] == pytest.approx(
        [(a != b).mean(), p.max(1).mean(), q.max(1).mean(), abs(p - q).sum(1).mean() / 2]
    )
    assert sum(result.flows["images"].to_pylist()) == result.flipped
    for flow in result.flows.to_pylist():
        these = (a == flow["label_a"]) & (b == flow["label_b"])
        assert (flow["images"], flow["fixed"], flow["broke"]) == (these.sum(), fixed[these].sum(), broke[these].sum())
    classes = {row["label"]: row for row in result.classes.to_pylist()}
    for name in NAMES:
        assert (classes[name]["images_a"], classes[name]["images_b"]) == ((a == name).sum(), (b == name).sum())
    assert [classes[name]["trend"] for name in NAMES] == [None, None, "collapsed", "grew"]

    last = nslabels.drift().iterations.to_pylist()[-1]
    assert (last["images"], last["fixed"], last["broke"]) == (260, fixed.sum(), broke.sum())
    assert last["flip_rate"] == pytest.approx(result.flip_rate)


def test_the_trend_over_100_iterations_finds_the_restless_images():
    add_tiny(range(4))
    for number in range(100):
        store_iteration(range(4), peaked([0, number % 2, number // 50, number // 10 % 2], [0.9] * 4, 2), ["x", "y"])
    result = nslabels.drift()
    assert result.iterations["iteration"].to_pylist() == list(range(1, 101))
    assert result.iterations["flip_rate"].to_pylist()[:3] == [None, 0.25, 0.25]
    assert result.restless.select(["path", "flips"]).to_pydict() == {"path": ["tiny#1", "tiny#3"], "flips": [99, 9]}
    assert nslabels.drift(1).b == 100
    assert "<td>tiny#1</td>" in result._repr_html_()
    assert "Iteration 100" in nslabels.report().html


def test_large_iterations_that_share_few_images_are_compared_on_them_all(monkeypatch):
    monkeypatch.setattr(drift, "_MAX_COMPARED", 50)
    monkeypatch.setattr(drift, "_SAMPLE", 10)
    add_tiny(range(200))
    for seed, ids in enumerate([range(105), range(100, 200)]):
        store_iteration(ids, np.random.default_rng(seed).dirichlet(np.ones(4), len(ids)), NAMES.tolist())
    result = nslabels.drift(1, 2)
    assert [(result.tv_images, pytest.approx(result.tv))] == rows("SELECT 5, avg(tv) FROM drift(1, 2)")


def test_iterations_with_nothing_in_common():
    add_tiny(range(2))
    for image in range(2):
        store_iteration([image], [[0.9, 0.1]], ["x", "y"])
    with pytest.raises(NslabelsError, match="no image in common"):
        nslabels.drift(1, 2)
    assert "It needs two iterations of the same images" in nslabels.report().html


def test_a_dry_run_gives_precision_on_val_as_numpy_does():
    rng = np.random.default_rng(0)
    said, conf, truth = rng.integers(0, 3, 600), rng.uniform(0.34, 1, 600).astype(np.float32), rng.integers(0, 3, 600)
    conf[::7] = 0.7
    truth = np.where(rng.random(600) < conf, said, truth)
    add_tiny(range(400))
    add_tiny(range(400, 600), "val", "val", NAMES[truth[400:]].tolist())
    store_iteration(range(600), peaked(said, conf, 4), NAMES.tolist())
    val, right = np.arange(600) >= 400, said == truth

    for balance in (None, 30):
        result = nslabels.query("conf > 0.5", balance=balance, dry_run=True)
        *found, empty = result.classes.to_pylist()
        assert (empty["val_images"], empty["precision"]) == (0, None)
        for label, row in enumerate(found):
            mine = (said == label) & (conf > 0.5)
            judged = val & mine & (conf >= np.sort(conf[mine & ~val])[-(balance or 0)] * bool(balance))
            assert (row["val_images"], row["precision"]) == (judged.sum(), pytest.approx(right[judged].mean()))
            assert row["low"] < row["precision"] <= row["high"]
    for row in result.thresholds.to_pylist():
        passed = conf > np.float32(row["threshold"])
        assert (row["coverage"], row["val_images"]) == (pytest.approx(passed[~val].mean()), passed[val].sum())
        assert row["precision"] == (pytest.approx(right[passed & val].mean()) if row["val_images"] else None)
