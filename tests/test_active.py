"""`pick`, `audit` and the learner behind them, on features that are made up so that the right answers are known."""

import csv
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_embed import save_backbone

import nslabels
from helpers import CLASSES, add_tiny, make_folder, rows, store_iteration, write
from nslabels import NslabelsError
from nslabels.active import audit, coverage, learner
from nslabels.active.learner import Learner
from nslabels.cli import render
from nslabels.decisions import record
from nslabels.heads.graph import unit
from nslabels.progress import Reporter
from nslabels.store import Store, features
from nslabels.store.images import Images
from nslabels.store.lineage import stable_sample

NAMES = np.array(list("abcdef"))
WIDTH = 24


def clusters(truth, seed=0):
    centres = np.random.default_rng(0).normal(size=(len(NAMES), WIDTH))
    return (centres[truth] + 0.6 * np.random.default_rng(seed + 1).normal(size=(len(truth), WIDTH))).astype("f")


def give_features(values):
    """Store made-up features for the images, in the order of their ids."""
    made_up = features.Features(
        digest="made-up",
        backbone="made-up",
        preprocessing={},
        layers={"final": WIDTH},
        head_layers=["final"],
        distance_layer="final",
        flops=0,
    )
    writer = features.FeatureWriter(Store.open(), made_up, "fp32")
    writer.add(features.FeatureRows(np.arange(len(values)), values))
    writer.publish(writer.write())


def pool_of(counts):
    truth = np.repeat(np.arange(len(counts)), counts)
    add_tiny(range(len(truth)))
    give_features(clusters(truth))
    return truth


def picked(count, **options):
    return nslabels.pick(count, **options).images["id"].to_numpy()


def label(ids, truth):
    record.label(Store.open(), ids, NAMES[truth[ids]].tolist())


def edit(path, change):
    sheet = list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(sheet[0]))
        writer.writeheader()
        writer.writerows(row | change(row) for row in sheet)


def test_a_bare_folder_becomes_labels_through_a_sheet(capsys):
    nslabels.add(make_folder("pool", dict.fromkeys(CLASSES, 15)))
    write("pool/red/00.png", b"no longer an image")
    result = nslabels.pick(9, out="picks.csv", model=save_backbone(img_size=32))
    render.show("pick", result, as_json=False, store=None)
    assert capsys.readouterr().out.endswith("Next: nslabels correct picks.csv\n")
    assert {Path(path).parent.name for path in result.images["path"].to_pylist()} == set(CLASSES)

    edit("picks.csv", lambda row: {"label": Path(row["path"]).parent.name})
    with pytest.raises(NslabelsError, match="may hold work that the store lacks"):
        nslabels.pick(9, out="picks.csv")
    assert nslabels.correct("picks.csv").labeled == 9
    second = nslabels.pick(9, out="picks.csv").images.to_pylist()
    assert not {row["id"] for row in second} & set(result.images["id"].to_pylist())
    assert sum(row["suggested"] == Path(row["path"]).parent.name for row in second) >= 8
    assert nslabels.correct("picks.csv").labeled == 0  # a suggestion is nobody's label


def test_rare_classes_are_found():
    truth = pool_of([200, 100, 50, 25, 12, 10])
    assert set(truth[picked(12)]) == set(range(6))


def test_picks_go_to_a_class_that_has_no_label_yet():
    truth = pool_of([60, 60, 60])
    label(np.r_[:10, 60:70], truth)
    assert truth[picked(1)] == [2]


def test_nothing_decided_copied_or_near_identical_is_offered():
    add_tiny([*range(40), 0])
    values = clusters(np.arange(41) % 4)
    values[30:40] = values[:10] + 0.01 * values[10:20]
    give_features(values)
    store = Store.open()
    record.label(store, [1, 2], ["a", "b"])
    record.label(store, [20], "a", hold_out="val")
    record.reject(store, [3])
    nslabels.retire(where="id = 21")
    result = nslabels.pick(41)
    assert sorted(result.images["id"].to_numpy() % 30) == sorted({*range(30)} - {1, 2, 3, 20, 21})
    assert "near-identical" in result.notes[0]


def test_a_condition_narrows_the_pool_and_bad_input_is_refused():
    pool_of([20, 20])
    ids = picked(5, where="id % 4 = 1")
    assert len(ids) == 5 and set(ids % 4) == {1}
    write("mine.csv", b"path,label\n")
    for options, message in [
        ({"where": "id < 0"}, "No pool image"),
        ({"where": "id + 1"}, "must be a condition"),
        ({"out": "picks.txt"}, "End picks.txt in .csv"),
        ({"out": "mine.csv"}, "--overwrite"),
    ]:
        with pytest.raises(NslabelsError, match=message):
            nslabels.pick(5, **options)
    assert nslabels.pick(5, out="mine.csv", overwrite=True).path
    with pytest.raises(NslabelsError, match="two classes"):
        nslabels.audit()


def test_only_a_sample_of_a_large_pool_is_embedded_and_it_is_kept(monkeypatch):
    monkeypatch.setattr(learner, "_POOL", 40)
    nslabels.add(make_folder("pool", dict.fromkeys(CLASSES, 40)))
    result = nslabels.pick(4, model=save_backbone(img_size=32))
    assert (result.pool, result.considered, features.tables_of(Store.open())[0].count) == (120, 40, 40)
    record.label(Store.open(), result.images["id"].to_numpy(), "red")
    nslabels.pick(4)
    assert features.tables_of(Store.open())[0].count == 44


def test_a_learner_follows_the_labels_within_its_sample_and_outside_it(monkeypatch):
    monkeypatch.setattr(learner, "_POOL", 60)
    truth = pool_of([70, 70, 70])
    store = Store.open()
    model = Learner(store, Reporter())
    fit = model.fit(Images(store))
    assert fit.suggest(np.arange(2), top=1) == [[], []] and not len(fit.suggested_as("a", 5))
    first = fit.next(9)
    assert not set(fit.next(9, skip=set(first))) & set(first)
    label(first, truth)

    fit = model.fit(Images(store))
    assert [top[0][0] for top in fit.suggest(np.arange(210), top=2)] == NAMES[truth].tolist()
    assert set(fit.suggested_as("b", 99, skip={70})) == {*range(71, 140)} - set(first)
    assert set(truth[model.neighbours(75, 20)]) == {1} and 75 not in model.neighbours(75, 20)

    label(np.setdiff1d(np.arange(210), np.arange(0, 210, 21)), truth)
    assert set(model.fit(Images(store)).next(99)) == {*range(0, 210, 21)} - set(first)


def test_the_queue_follows_new_labels_in_a_store_with_more_than_the_learner_holds(monkeypatch):
    monkeypatch.setattr(learner, "_MAX_LABELED", 6)
    truth = pool_of([40, 40])
    label(np.r_[:20, 40:60], truth)
    model = Learner(Store.open(), Reporter())
    monkeypatch.setattr(learner, "Sample", None)  # so that drawing the sample again would fail
    first = model.fit(Images(Store.open())).next(1)
    label(first, truth)
    assert first[0] in model.fit(Images(Store.open()))._decided


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_tiny_pool_is_picked_whole(size):
    truth = pool_of([1] * size)
    assert sorted(picked(5)) == list(range(size))
    label(np.arange(size - 1), truth)
    assert picked(5).tolist() == [size - 1]


def test_hard_labels_that_are_right_raise_no_alarm():
    truth = np.arange(60) % 3
    add_tiny(range(60), "labeled", labels=NAMES[truth].tolist())
    give_features(clusters(truth) + 2.5 * np.random.default_rng(9).normal(size=(60, WIDTH)).astype("f"))
    assert nslabels.audit().likely_wrong == 0


@pytest.fixture
def mislabelled():
    """The ids and true classes of one wrong label in each of the labelled set, val, test and the corrections."""
    truth = np.arange(180) % 3
    wrong = [4, 65, 96, 121]
    labels = truth.copy()
    labels[wrong] = (truth[wrong] + 1) % 3
    for split, ids in {"labeled": range(60), "val": range(60, 90), "test": range(90, 120)}.items():
        add_tiny(4000 * np.array(ids), split, split, NAMES[labels[ids]].tolist())
    add_tiny(4000 * np.arange(120, 180))
    give_features(clusters(truth))
    label(np.arange(120, 126), labels)
    return {image: NAMES[truth[image]] for image in wrong}


def test_wrong_labels_are_found_everywhere_and_only_edited_rows_come_back(mislabelled, capsys):
    before = rows("FROM images"), rows("FROM decisions")
    result = nslabels.audit(out="issues.csv")
    assert (result.checked, result.likely_wrong) == (126, 4)
    assert {row["id"]: row["suggested"] for row in result.issues.to_pylist()[:4]} == mislabelled
    assert (rows("FROM images"), rows("FROM decisions")) == before
    render.show("audit", result, as_json=False, store=None)
    assert "Of 126 labels, 4 are probably wrong" in capsys.readouterr().out

    record.label(Store.open(), [65], mislabelled[65])  # which the sheet, now out of date, must not take back
    edit("issues.csv", lambda row: {"label": row["suggested"]} if row["id"] == "4" else {})
    assert nslabels.correct("issues.csv").labeled == 1
    result = nslabels.audit(min_score=0)
    assert (len(result.issues), result.likely_wrong) == (126, 2)


def test_the_relation_follows_the_labels_and_a_confirmed_label_leaves_it(mislabelled):
    def listed():
        return dict(rows("SELECT id, label FROM label_issues WHERE score > 0.5"))

    given = listed()
    assert given.keys() == mislabelled.keys()
    record.label(Store.open(), [4, 121], [given[4], given[121]])
    assert listed().keys() == {65, 96}
    nslabels.undo()
    assert listed() == given


def test_test_labels_neither_judge_the_others_nor_steer_a_selection(mislabelled):
    def scores():
        return {row["id"]: row["score"] for row in nslabels.audit(min_score=0).issues.to_pylist() if row["id"] < 90}

    before = scores()
    record.label(Store.open(), range(100, 110), "a")
    assert scores() == before
    store_iteration(range(126, 180), np.full((54, 3), 1 / 3), list("abc"))
    assert nslabels.query("(SELECT count(*) FROM label_issues WHERE split = 'test') = 0", dry_run=True).images


def test_the_relation_is_empty_without_features():
    add_tiny(range(6), "labeled", labels=list("aaabbb"))
    assert rows("FROM label_issues") == [] and ("label_issues",) in rows("SHOW TABLES")


def test_many_labels_are_judged_in_parts(mislabelled, monkeypatch):
    monkeypatch.setattr(audit, "_AT_ONCE", 60)
    result = nslabels.audit()
    assert result.checked == 126 and set(result.issues["id"].to_pylist()[:4]) == set(mislabelled)
    monkeypatch.setattr(audit, "_MAX_CLASSES", 2)
    with pytest.raises(NslabelsError, match="up to 2 classes"):
        nslabels.audit()


def test_several_wrong_labels_are_mentioned_and_fewer_are_not(mislabelled):
    reporter = Reporter()
    audit.note_wrong_labels(Images(Store.open()), reporter)
    record.label(Store.open(), [4], mislabelled[4])
    audit.note_wrong_labels(Images(Store.open()), reporter)
    assert reporter.notes == ["3 of 96 labels that were checked look wrong. `nslabels audit` lists them."]


def test_a_backbone_that_was_only_tried_on_a_few_images_is_not_the_default(mislabelled):
    store = Store.open()
    (full,) = features.tables_of(store)
    writer = features.FeatureWriter(store, replace(full.record, digest="tried", backbone="tried"), "fp32")
    writer.add(features.FeatureRows(np.arange(5), np.ones((5, sum(full.layers.values())), np.float32)))
    writer.publish(writer.write())
    assert len(features.tables_of(Store.open())) == 2 and nslabels.audit().model == full.backbone
    nslabels.similar(0)  # which would fail to embed the other images with a backbone that does not exist


def test_copies_do_not_vouch_for_each_other_and_a_tiny_class_is_not_judged():
    truth = np.r_[np.arange(40) % 2, [0] * 5, 2]
    labels = np.r_[truth[:40], [1] * 5, 2]
    add_tiny([*range(40), *[40] * 5, 41], "labeled", labels=NAMES[labels].tolist())
    values = clusters(truth)
    values[40:45] = values[40]
    give_features(values)
    result = nslabels.audit(min_score=0.5)
    assert sorted(result.issues["id"].to_pylist()) == [40, 41, 42, 43, 44]
    assert result.notes[0].startswith("1 label could not be checked")


@pytest.mark.parametrize("format", [1, 2])
def test_an_older_store_is_served(format):
    shutil.unpack_archive(Path(__file__).parent / f"stores/format-{format}.zip")
    assert len(picked(3, model=save_backbone(img_size=32))) == 3
    assert len(nslabels.audit(min_score=0).issues) >= 6


def test_neither_command_loads_torch_once_the_features_are_there(mislabelled):
    script = "import sys, nslabels; nslabels.pick(3); nslabels.audit(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@given(st.integers(0, 999), st.integers(2, 40))
def test_herding_is_the_plain_greedy_choice(seed, size):
    rng = np.random.default_rng(seed)
    similarity = coverage.kernel(unit(rng.normal(size=(size, 4)).astype("f")))
    need = rng.random(size, "f")
    chosen = [0]
    for row in coverage.herd(similarity, similarity < 0, need, np.array([0]), np.arange(size) > 0, 8):
        totals = [need @ similarity[[*chosen, other]].max(0) for other in range(size)]
        assert row not in chosen and totals[row] == pytest.approx(max(totals), abs=1e-4)
        chosen.append(row)
    assert len(chosen) == min(9, size)


def test_a_sample_is_even_and_keeps_its_images_when_others_leave():
    ids = np.arange(100_000)
    sample = stable_sample(ids, 5000)
    assert np.ptp(np.bincount(sample // 10_000)) < 120 and np.ptp(np.bincount(sample % 10)) < 120
    assert set(sample[sample % 7 > 0]) < set(stable_sample(ids[ids % 7 > 0], 5000))
