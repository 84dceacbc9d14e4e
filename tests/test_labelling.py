"""Iterations from cached features: stored heads, functions and class names; and when one is reused."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from test_embed import ensure, save_backbone

import nslabels
from helpers import CLASSES, CPU, make_folder, rows, save_teacher, snapshot, stored_probabilities, timm_probabilities
from nslabels import NslabelsError
from nslabels.heads import ensemble
from nslabels.progress import Reporter
from nslabels.store import Store, model_files
from nslabels.store.images import Images
from nslabels.store.records import Model
from nslabels.vision import models
from nslabels.vision.backbone import load_backbone
from nslabels.vision.distributed import SINGLE_RANK
from nslabels.vision.label_sources import FunctionSource, Teacher
from nslabels.vision.labelling import Labeller
from nslabels.vision.loader import Loader


@pytest.fixture
def decoded(monkeypatch):
    """The ids whose pixels have been loaded."""
    ids, load = set(), Loader.load
    monkeypatch.setattr(Loader, "load", lambda self, some: ids.update(some.tolist()) or load(self, some))
    return ids


def labeller(**settings):
    return Labeller(
        store=Store.open(), device=CPU, precision="fp32", ranks=SINGLE_RANK, reporter=Reporter(), **settings
    )


def store_head(layer="block3"):
    """Store a random head on a random backbone as the model `head`."""
    store = Store.open()
    backbone = load_backbone(store, save_backbone(), CPU, 32)
    table = labeller().features(backbone)
    values = table.take(table.ids, layer)
    weight = np.random.default_rng(0).normal(size=(3, values.shape[1])) / values.std(0).mean() / 8
    classifier = backbone.with_head(layer, weight, -weight @ values.mean(0), CLASSES)
    record = replace(
        store.catalog.get(Model, "teacher"), digest=classifier.digest, features=backbone.key, layer=layer, job="head"
    )
    model_files.save(store, record, models.model_files(classifier), "head", "teacher")


def assert_equals_timm():
    paths, ours = stored_probabilities()
    assert ours.std(0).max() > 0.1
    assert np.allclose(ours, timm_probabilities("nslabels.db/models/head", paths), atol=0.03)


def test_a_stored_head_decodes_only_the_images_without_features(taught, decoded):
    store_head()
    decoded.clear()
    assert nslabels.infer(teacher="head").images == 120 and not decoded
    assert nslabels.infer(teacher="nslabels.db/models/head").images == 120 and not decoded
    result = nslabels.infer(make_folder("more", {"red": 2}, seed=9), extend=True)
    assert (result.teacher, result.images, decoded) == ("head", 122, {138, 139})
    assert_equals_timm()
    label, conf, margin, entropy = zip(
        *rows("SELECT label, conf, margin, entropy FROM latest ORDER BY id"), strict=True
    )
    probs = stored_probabilities()[1]
    ranked = np.sort(probs)
    assert list(label) == [CLASSES[index] for index in probs.argmax(1)]
    expected = [ranked[:, -1], ranked[:, -1] - ranked[:, -2], -(probs * np.log(probs)).sum(1)]
    assert np.allclose([conf, margin, entropy], expected, atol=1e-5)


def test_a_stored_head_labels_new_images_though_its_backbone_has_gone(taught):
    store_head()
    shutil.rmtree("backbone")
    result = nslabels.infer(make_folder("more", {"red": 2}, seed=9), teacher="head", precision="fp32")
    assert result.images == 122 and "Running head itself" in result.notes[0]
    assert_equals_timm()


def test_fp32_is_not_answered_from_half_precision_features(taught):
    assert nslabels.infer(embeddings=True, precision="bf16").precision == "bf16"
    assert nslabels.infer(embeddings=True, precision="fp32").precision == "fp32"
    nslabels.infer(precision="fp32")
    assert rows("SELECT max(tv) < 1e-6 FROM drift(3, 4)") == [(True,)]


def test_a_function_is_asked_only_for_images_with_features(taught):
    Path("pool/red/03.png").unlink()
    table = ensure(load_backbone(Store.open(), save_backbone(), CPU, 32))

    def by_id(ids):
        table.take(ids, "final")
        return np.eye(3)[ids % 3]

    teacher = Teacher(name="votes", classes=CLASSES, digest="abc")
    done = labeller(top_k=1).write(FunctionSource(teacher, by_id, [table]), table)
    assert (done.iteration.teacher, done.iteration.images, done.failed) == ("votes", 119, 1)
    assert rows("SELECT bool_and(label_id = id % 3), count(distance) FROM latest") == [(True, 119)]
    assert len(rows("FROM failures")) == 1
    with pytest.raises(NslabelsError, match="NaN"):
        labeller().write(FunctionSource(teacher, lambda ids: by_id(ids) * np.nan, [table]))


def test_an_iteration_is_reused_only_while_it_has_all_that_is_asked(taught):
    teacher = models.load(Store.open(), "teacher")

    def number(after, **options):
        return labeller(reuse_after=after).with_model(teacher, **options).iteration.number

    assert number(1) == 1
    assert number(1, own_features=True) == 2  # the first has no distances
    nslabels.add(make_folder("more", {"red": 1}, seed=9))
    assert number(1) == 2  # the caller's own
    assert number(2) == 3  # from before the caller, and the images have changed
    nslabels.infer(teacher=save_teacher("other", CLASSES))
    assert (number(2), number(2, newest=True), number(None)) == (3, 5, 6)
    assert Store.open().iteration().images_version == Images(Store.open()).version


def test_class_names_alone_label_the_pool_starting_from_open_clips_answers(tmp_path, monkeypatch, decoded):
    from PIL import Image
    from test_open_clip import open_clip, save_open_clip, torch

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    make_folder("pool", dict.fromkeys(CLASSES, 4))
    result = nslabels.infer("pool", classes="river,annual crop", teacher=save_open_clip("clip"), precision="fp32")
    assert rows("SELECT label FROM classes ORDER BY label_id") == [("river",), ("annual crop",)]
    assert result.images == 12

    decoded.clear()
    # Or an image's neighbours in the pool could change its label.
    monkeypatch.setattr(ensemble, "refine_names", lambda _, logits: 50 * np.eye(3, dtype="f")[logits.argmax(1)])
    Path("classes.txt").write_text("c0: a wide river\nc1: fields\nc2: an ankle boot\n")
    nslabels.infer(classes="classes.txt", teacher="clip")
    assert not decoded
    model, _, transform = open_clip.create_model_and_transforms("local-dir:clip")
    paths, label_ids = zip(*rows("SELECT path, label_id FROM latest"), strict=True)
    with torch.no_grad():
        images = model.eval().encode_image(torch.stack([transform(Image.open(path)) for path in paths]))
        texts = model.encode_text(open_clip.tokenize(["a wide river", "fields", "an ankle boot"], 16), normalize=True)
    assert (images @ texts.T).argmax(1).tolist() == list(label_ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "c0,c1"}, "do not say what the images show"),
        ({"classes": ["river"]}, "two classes"),
        ({"classes": "river,road", "teacher": "resnet18.a1_in1k"}, "no text tower"),
        ({"classes": "river,road", "extend": True}, "--classes can't be used with --extend"),
    ],
)
def test_class_names_that_cannot_work_are_refused_before_anything_is_added(options, message):
    make_folder("pool", {"a": 1})
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.infer("pool", **options)
    assert snapshot() == before


@pytest.mark.parametrize(("teacher", "embeddings"), [("head", False), ("teacher", True)])
def test_merged_classes_add_their_probabilities_on_cached_features(taught, teacher, embeddings):
    store_head()
    nslabels.infer(teacher=teacher, embeddings=embeddings)
    before = stored_probabilities()[1]
    nslabels.classes("merge", "blue", "green", into="cold")
    with pytest.raises(NslabelsError, match="merged or dropped"):
        nslabels.infer(extend=True)
    nslabels.infer(teacher=teacher, embeddings=embeddings)
    assert np.allclose(stored_probabilities()[1][:, 0], before[:, :2].sum(1), atol=1e-5)
