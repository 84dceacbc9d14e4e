"""Teachers that are heads on frozen features, in `train` and in `run`."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw
from test_embed import save_backbone

import nslabels
from helpers import (
    CLASSES,
    make_folder,
    rows,
    snapshot,
    stop_at,
    store_iteration,
    stored_probabilities,
    timm_probabilities,
    write,
)
from nslabels import NslabelsError
from nslabels.cli import render
from nslabels.store import Store, features
from nslabels.trainer import checkpoint, teacher
from nslabels.trainer import run as run_module
from nslabels.vision.frozen import embedded_backbones

QUICK = {"steps": 6, "batch_size": 16}


@pytest.fixture
def untaught(taught):
    """The same images with no model, and a random backbone, whose features tell colours apart."""
    shutil.rmtree("nslabels.db")
    for folder, split in (("train", "labeled"), ("val", "val"), ("pool", None)):
        nslabels.add(folder, as_=split)
    return save_backbone(img_size=32)


@pytest.fixture
def small_default(untaught, monkeypatch):
    monkeypatch.setattr(teacher, "DEFAULT_BACKBONE", str(Path(untaught).resolve()))


def test_a_head_is_a_plain_timm_model(untaught):
    result = nslabels.train(frozen=True, model=untaught, name="head", precision="fp32")
    assert (result.labeled, result.pseudo_labeled, result.promoted) == (18, 90, True) and result.val_accuracy > 0.9
    assert nslabels.infer().teacher == "head"
    paths, ours = stored_probabilities()
    assert np.allclose(ours, timm_probabilities(result.path, paths), atol=0.03)


def test_a_head_uses_the_features_that_the_store_has_and_can_learn_a_manifest(untaught):
    nslabels.embed(model=untaught)
    nslabels.train(frozen=True)
    nslabels.infer()
    nslabels.query("label <> 'red' OR id % 2 = 0")
    result = nslabels.train("manifest.lance", frozen=True)
    assert result.pseudo_labeled == rows("SELECT count(*) FROM manifest")[0][0] < 90 and result.val_accuracy > 0.9


def test_a_head_follows_a_manifests_weights_and_can_teach_a_run(untaught):
    nslabels.embed(model=untaught)
    ids, truth = zip(*rows("SELECT id, true_label FROM images WHERE split = 'unlabeled' ORDER BY id"), strict=True)
    wrong = [(CLASSES.index(name) + image % 3 // 2 + image % 3 % 2) % 3 for image, name in zip(ids, truth, strict=True)]
    store_iteration(ids, np.eye(3)[wrong], CLASSES)  # two in three are wrong, in the same way
    accuracies = []
    for weight in (None, "CASE WHEN id % 3 = 0 THEN 1 ELSE 0.001 END"):
        nslabels.query(weight=weight)
        accuracies.append(nslabels.train("manifest.lance", frozen=True).val_accuracy)
    assert accuracies[0] < 0.8 < accuracies[1]
    assert nslabels.run(teacher="student-2", **QUICK).control


def test_warm_students_of_a_head_continue_each_other(untaught, monkeypatch):
    monkeypatch.setattr(run_module, "MIN_GAIN", -1)
    nslabels.run(frozen=True, model=untaught, warm=True, rounds=2, control=False, **QUICK)
    assert rows("SELECT init FROM models WHERE name LIKE 'student%'") == [("teacher-1",), ("student-1",)]


def test_a_student_in_training_is_never_taken_for_a_backbone(taught):
    nslabels.run(where="distance < 1e9", relabels=2, control=False, **QUICK)
    assert len(features.tables_of(Store.open())) > 1 and not embedded_backbones(Store.open())


def test_training_options_are_refused_beside_frozen(untaught):
    with pytest.raises(NslabelsError, match="--steps can't be used with --frozen"):
        nslabels.train(frozen=True, steps=5)


def test_a_dry_run_gives_the_plan_and_writes_nothing(untaught):
    before = snapshot()
    plan = nslabels.run(frozen=True, model=untaught, dry_run=True)
    assert "frozen features" in plan.steps["step"][0].as_py() and "control" in plan.steps["step"][-1].as_py()
    assert plan.seconds > 0 and snapshot() == before


def test_the_default_run_goes_on_without_the_models_that_it_cannot_download(small_default):
    result = nslabels.run(name="best", **QUICK)
    assert result.notes[0].startswith("The plan") and any("Going on without" in note for note in result.notes)
    accuracies = {score.name: score.accuracy for score in result.models}
    assert result.accuracy == max(accuracies.values()) > 0.9
    digests = dict(rows("SELECT name, digest FROM models"))
    assert digests["best"] == digests[getattr(result, result.best_is)]
    assert nslabels.status().promoted == "best"
    assert digests[rows("SELECT teacher FROM iterations")[-1][0]] == digests["best"]
    # The control starts from a head that has not seen the pool.
    ((start,),) = rows(f"SELECT init FROM models WHERE name = '{result.control}'")
    assert rows(f"SELECT recipe ->> 'pool_images' FROM models WHERE name = '{start}'") == [("0",)]


def test_a_teacher_and_its_labels_are_stored_before_any_student_trains(small_default, monkeypatch):
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        nslabels.run(progress=stop_at(16), control=False, **QUICK)
    assert rows("SELECT avg((label = true_label)::INT) > 0.9 FROM latest") == [(True,)]
    assert nslabels.run(control=False, **QUICK).teacher == "teacher-1"
    assert rows("SELECT count(*) FROM models WHERE name LIKE 'teacher%'") == [(1,)]


def test_a_teacher_that_predates_new_labels_is_refitted(untaught):
    nslabels.train(frozen=True, model=untaught)
    nslabels.correct(pa.table({"path": ["pool/red/00.png"], "label": ["red"]}))
    result = nslabels.run(control=False, **QUICK)
    assert result.teacher == "teacher-2" and any("a new teacher is made" in note for note in result.notes)
    assert rows("SELECT recipe ->> 'labeled_images' FROM models WHERE name = 'teacher-2'") == [("19",)]


def test_a_named_student_is_the_result_though_it_trails_its_teacher(untaught, capsys):
    result = nslabels.run(frozen=True, model=untaught, student="nsnet16", steps=1, batch_size=16, lr=1e-9)
    scores = {score.name: score.accuracy for score in result.models}
    assert scores[result.student] < scores[result.teacher] - 0.2
    assert (result.best_is, nslabels.status().promoted, result.verdict) == ("student", result.student, "not proven")
    render.show("run", result, as_json=False, store=None)
    assert f"The model is {result.student}, in " in capsys.readouterr().out.splitlines()[-1]


def stripes(seed, direction):
    """Grey stripes, which the labelled images' flat colours say nothing about."""
    rng = np.random.default_rng([seed, direction])
    y, x = np.mgrid[:24, :24] * rng.uniform(0.7, 1.1) + rng.uniform(0, 6, (2, 1, 1))
    wave = [np.sin(x), np.sin(y), np.sin(x) * np.sin(y)][direction]
    return Image.fromarray((128 + 90 * wave + rng.normal(0, 20, wave.shape)).clip(0, 255).astype(np.uint8))


def test_a_student_learns_what_only_its_pseudo_labels_teach():
    nslabels.add(make_folder("train", dict.fromkeys(CLASSES, 4)), as_="labeled")
    for seed in range(50):
        for direction, name in enumerate(CLASSES):
            write(f"{'test' if seed < 20 else 'pool'}/{name}/{seed}.png", stripes(seed, direction))
    nslabels.add("test", as_="test")
    nslabels.add("pool")
    paths = sorted(map(str, Path("pool").rglob("*.png")))
    nslabels.import_(pa.table({"path": paths, "label": [Path(path).parent.name for path in paths], "conf": [1.0] * 90}))

    result = nslabels.run(student="nsnet16", steps=60, batch_size=16, aug=False)
    student, control = (score.accuracy for score in result.models)
    assert student > 0.9 and control < 0.7 and result.verdict == "better"


@pytest.mark.hub
def test_the_default_route_with_real_weights(monkeypatch):
    def shape(seed, name):
        rng = np.random.default_rng([seed, len(name)])
        image = Image.new("RGB", (30, 30), tuple(rng.integers(0, 90, 3)))
        place = (*rng.integers(12, 19, 2).tolist(), int(rng.integers(8, 12)))
        sides = {"c0": 3, "c10": 4, "c200": 40}[name]
        ImageDraw.Draw(image).regular_polygon(place, sides, rng.integers(360).item(), tuple(rng.integers(150, 256, 3)))
        return image

    for split, seeds in (("labeled", range(3)), ("test", range(3, 18)), ("unlabeled", range(18, 48))):
        for name in ("c0", "c10", "c200"):
            for seed in seeds:
                write(f"{split}/{name}/{seed}.png", shape(seed, name))
        nslabels.add(split, as_=split)
    monkeypatch.setattr(teacher, "LARGE_BACKBONE", "resnet18.a1_in1k")  # which spares a download of 350 MB
    result = nslabels.run(steps=4, batch_size=16, control=False)
    assert rows("SELECT init FROM models WHERE name = 'teacher-1'") == [("vit_small_patch14_dinov2.lvd142m",)]
    assert result.accuracy > 0.85
