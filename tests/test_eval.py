import json
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch

import nslabels
from helpers import CLASSES, CPU, make_folder, rows, save_teacher, snapshot, timm_probabilities
from nslabels import NslabelsError, stats
from nslabels.cli import commands
from nslabels.progress import Reporter
from nslabels.store import Store, model_files, predictions
from nslabels.store.features import FINAL
from nslabels.store.records import Model
from nslabels.vision import models, scoring
from nslabels.vision.backbone import load_backbone
from nslabels.vision.predictor import Predictor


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
    assert score.classes.select(["label", "n", "recall"]).to_pydict() == {
        "label": CLASSES,
        "n": [4, 0, 5],
        "recall": [1, None, 1],
    }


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


def test_the_figures_by_class_follow_from_timms_predictions(monkeypatch, capsys):
    make_folder("test", {"blue": 9, "green": 2, "red": 5, "mauve": 3}, seed=8)
    paths = sorted(Path("test").rglob("*.png"))
    truth = np.array([path.parent.name for path in paths])
    labels = np.array(CLASSES)[timm_probabilities(save_teacher("m", CLASSES, seed=3), paths).argmax(1)]
    assert len(set(labels)) > 1 and 0 < (labels == truth).mean() < 1

    monkeypatch.setattr(sys, "argv", ["nslabels", "eval", "m", "--data", "test", "--precision", "fp32", "--json"])
    commands.app(standalone_mode=False)
    (score,) = json.loads(capsys.readouterr().out)["models"]
    cells = {(cell["true_label"], cell["label"]): cell["n"] for cell in score["confusion"]}
    assert cells == {pair: ((truth == pair[0]) & (labels == pair[1])).sum() for pair in zip(truth, labels, strict=True)}
    for row in score["classes"]:
        recall = (labels[truth == row["label"]] == row["label"]).mean()
        precision = (truth[labels == row["label"]] == row["label"]).mean() if row["label"] in labels else None
        f1 = 2 / (1 / precision + 1 / recall) if precision else 0
        assert [row["precision"], row["recall"], row["f1"]] == pytest.approx([precision, recall, f1])
    assert score["balanced_accuracy"] == pytest.approx(np.mean([row["recall"] for row in score["classes"]]))
    assert score["macro_f1"] == pytest.approx(np.mean([row["f1"] for row in score["classes"]]))

    sys.argv.pop()
    commands.app(standalone_mode=False)
    matrix = capsys.readouterr().out.partition("Confusion matrix")[2].splitlines()
    assert matrix[3].split() == ["1", "blue", *(str(cells.get(("blue", name), 0)) for name in [*CLASSES, "mauve"])]


def test_a_folder_a_list_and_an_archive_score_as_the_same_images_do_in_the_store(taught):
    make_folder("test", {"blue": 7, "red": 5}, seed=8)
    paths = sorted(Path("test").rglob("*.png"))
    Path("list.csv").write_text("photo,truth\n" + "".join(f"{path},{path.parent.name}\n" for path in paths))
    with zipfile.ZipFile("test.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.relative_to("test"))
    save_teacher("m", CLASSES, change=lambda network: network.head.fc.bias[1].fill_(99))  # always green
    before = snapshot("nslabels.db")
    shutil.copytree("test", "dataset/test")
    make_folder("dataset/train", {"blue": 2, "red": 2}, seed=9)
    sources = [{"data": "test"}, {"data": "test.zip"}, {"data": "dataset", "split": "test"}]
    sources.append({"data": "list.csv", "image_column": "photo", "label_column": "truth"})
    outside = [nslabels.eval("m", "teacher", **source).models for source in sources]
    assert snapshot("nslabels.db") == before
    assert nslabels.eval("m", data="test", restrict_classes=True).models[0].accuracy > 0

    nslabels.add("test", as_="test")
    inside = nslabels.eval("m", "teacher", split="test").models
    assert [score.accuracy for score in inside] == [0, 1]
    for scores in outside:
        assert [score.confusion for score in scores] == [score.confusion for score in inside]


def test_the_predictions_relation_has_each_models_latest(taught):
    result = nslabels.eval("teacher", save_teacher("other", CLASSES, seed=1))
    table = predictions.relation(Store.open()).to_pylist()
    for score in result.models:
        ours = [row for row in table if row["model"] == score.name]
        assert len(ours) == 30 and np.mean([row["correct"] for row in ours]) == score.accuracy
    assert all((row["split"], row["true_label"]) == Path(row["path"]).parts[-3:-1] for row in table)


def test_nothing_is_scored_if_every_image_was_trained_on(taught):
    result = nslabels.eval(data="train")
    assert (result.ok, result.images, result.trained_on, result.models) == (False, 0, 18, [])


def test_a_read_only_store_is_scored_and_left_as_it_is(taught, monkeypatch):
    Path("val/red/00.png").unlink()
    monkeypatch.setattr(Store, "writable", False)
    before = snapshot()
    result = nslabels.eval(attack=True, limit=2, pgd_steps=1)
    assert (result.images, result.failed) == (29, 1) and result.models[0].pgd is not None
    assert snapshot() == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_attack_works_with_gradients_turned_off(taught, mode):
    options = {"attack": True, "eps": 30, "limit": 6, "pgd_steps": 2}
    expected = nslabels.eval(**options).robustness
    with mode():
        assert nslabels.eval(**options).robustness == expected
        assert not torch.is_grad_enabled()


def test_a_head_on_frozen_features_is_scored_from_them_where_they_are_cached(taught, monkeypatch):
    nslabels.embed(model=save_teacher("backbone", ["x", "y"]), precision="fp32")
    nslabels.add(make_folder("more", {"red": 2}, seed=9), as_="val")
    store = Store.open()
    backbone = load_backbone(store, "backbone", CPU)
    weight = np.random.default_rng(0).normal(size=(3, backbone.record.layers[FINAL]))
    head = backbone.with_head(FINAL, weight, np.zeros(3), CLASSES)
    changes = {"digest": head.digest, "features": backbone.key, "layer": FINAL, "recipe": {}, "job": "head"}
    record = replace(store.catalog.get(Model, "teacher"), **changes)
    model_files.save(store, record, models.model_files(head), "head", "teacher")

    predict, run_on = Predictor.predict, []
    monkeypatch.setattr(Predictor, "predict", lambda *args, **kw: run_on.append(len(args[2])) or predict(*args, **kw))
    result = nslabels.eval("head", precision="fp32", perturbations=True, limit=1)
    assert run_on == [2] and not any(result.robustness["in_training_noise"].to_pylist())
    ours = [row for row in predictions.relation(Store.open()).to_pylist() if row["model"] == "head"]
    expected = timm_probabilities("nslabels.db/models/head", [row["path"] for row in ours])
    assert [row["conf"] for row in ours] == pytest.approx(expected.max(1), abs=0.02) and len(ours) == 32

    nslabels.add(make_folder("test", {"red": 2, "blue": 1}, seed=10), as_="test")
    nslabels.embed(model="backbone", precision="fp32")
    monkeypatch.delattr(models, "create")
    assert len(scoring.evaluate_models(Store.open(), ["head"], "test", CPU, "fp32", Reporter()).correct[0]) == 3


def test_a_models_card_has_its_classes_lineage_and_figures_but_no_path(taught):
    start = save_teacher("start", CLASSES)
    config = json.loads(Path("start/config.json").read_text())
    config["pretrained_cfg"]["license"] = "cc-by-nc-4.0"
    Path("start/config.json").write_text(json.dumps(config))
    nslabels.query()
    nslabels.train("manifest.lance", model=start, name="student", steps=2)
    nslabels.add(make_folder("test", {"blue": 4, "red": 5}, seed=8), as_="test")
    (score,) = nslabels.eval("student", split="test").models

    card = huggingface_hub.ModelCard.load("nslabels.db/models/student/README.md")
    assert (card.data.library_name, card.data.license) == ("timm", "cc-by-nc-4.0")
    for words in ("| 2 | red |", "| val | 30 |", f"| test | 9 | {score.accuracy:.1%} |", "nearest first: teacher"):
        assert words in card.text
    assert str(taught) not in card.content and nslabels.verify().ok
