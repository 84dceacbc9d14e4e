import shutil

import numpy as np
import pytest

import nslabels
from helpers import CLASSES, make_folder, rows, save_teacher
from nslabels import NslabelsError, stats


def test_accuracy_and_the_paired_counts_equal_the_stored_labels(taught):
    nslabels.infer(teacher=save_teacher("other", CLASSES[::-1], seed=1))
    result = nslabels.eval("other", "teacher")
    ((other, teacher, fixed, broke),) = rows("""
        SELECT avg(b::INT), avg(a::INT), count_if(a AND NOT b), count_if(b AND NOT a) FROM (
            SELECT label_a = true_label AS a, label_b = true_label AS b
            FROM drift(1, 2) JOIN images USING (id) WHERE split = 'val')""")
    assert [score.accuracy for score in result.models] == pytest.approx([other, teacher])
    (pair,) = result.comparisons
    assert (pair.fixed, pair.broke, pair.verdict) == (fixed, broke, "better")
    assert nslabels.eval("teacher", "other").comparisons[0].verdict == "worse"
    assert nslabels.eval("teacher", "teacher").comparisons[0].verdict == "not proven"


def test_a_missing_class_shifts_nothing(taught):
    make_folder("test", {"blue": 4, "red": 5}, seed=8)
    (taught / "test/green").mkdir()
    nslabels.add("test", as_="test")
    (score,) = nslabels.eval(split="test").models
    assert score.classes.to_pydict() == {"label": CLASSES, "n": [4, 0, 5], "recall": [1, None, 1]}


def test_images_that_an_ancestor_trained_on_are_left_out(taught):
    nslabels.query("path LIKE '%/red/%'")
    nslabels.train("manifest.lance", name="parent", steps=1)
    nslabels.infer(teacher="parent")
    nslabels.query("path LIKE '%/blue/%'")
    nslabels.train("manifest.lance", name="child", steps=1)
    shutil.copytree("pool", "test")
    shutil.copy("train/green/00.png", "test/green/labelled.png")
    nslabels.add("test", as_="test")
    left_out = {name: nslabels.eval(name, split="test").trained_on for name in ("teacher", "parent", "child")}
    assert left_out == {"teacher": 1, "parent": 31, "child": 61}
    assert nslabels.eval("nslabels.db/models/child", split="test").images == 30


def test_bad_input(taught):
    with pytest.raises(NslabelsError, match="no test images"):
        nslabels.eval(split="test")
    with pytest.raises(NslabelsError, match="knows none of the val classes"):
        nslabels.eval(save_teacher("other", ["x", "y"]))


def test_intervals_cover_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    single = [stats.wilson_interval(hits, 200) for hits in rng.binomial(200, 0.9, 4000)]
    paired = [stats.paired_difference(a, b, 200) for a, b, _ in rng.multinomial(200, [0.1, 0.04, 0.86], 4000)]
    for found, truth in ((single, 0.9), (paired, 0.06)):
        assert 0.935 < np.mean([low <= truth <= high for low, high in found]) < 0.97
