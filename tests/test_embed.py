"""`embed`: cached features, against timm alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import nslabels
from helpers import CPU, make_folder, picture, rows, save_teacher, stop_at, timm_probabilities, write
from nslabels import NslabelsError, Progress
from nslabels.progress import Reporter
from nslabels.store import Store, features, labels
from nslabels.vision import models
from nslabels.vision.backbone import load_backbone, planned_input
from nslabels.vision.distributed import SINGLE_RANK
from nslabels.vision.embed import ensure_features


def save_backbone(architecture="test_vit", path="backbone", seed=0, **model_args):
    torch.manual_seed(seed)
    network = timm.create_model(architecture, **{"num_classes": 0} | model_args)
    timm.models.save_for_hf(network, path, safe_serialization=True)
    return path


def ensure(backbone, ids=None):
    return ensure_features(Store.open(), backbone, CPU, "fp32", SINGLE_RANK, Reporter(), ids)


def cached(store=None):
    return features.tables_of(Store.open(store))[-1]


@pytest.fixture
def pool():
    nslabels.add(make_folder("pool", {"red": 10, "blue": 10}))


def test_every_split_gets_timms_own_features_of_the_whole_image():
    for seed, split in enumerate(["labeled", "val", "test", "unlabeled"]):
        write(f"{split}/a/wide.png", picture(seed, (90, 40)))
        nslabels.add(split, as_=split)
    result = nslabels.embed(model=save_backbone(), img_size=64, precision="fp32")
    assert (result.images, result.embedded, list(result.layers)) == (4, 4, ["final", "block3", "block4", "block6"])

    network = timm.create_model("local-dir:backbone", pretrained=True, img_size=64).eval()
    transform = timm.data.create_transform(64, interpolation="bicubic", mean=(0.5,) * 3, std=(0.5,) * 3, crop_pct=1.0)
    paths = [path for (path,) in rows("SELECT path FROM images ORDER BY id")]
    x = torch.stack([transform(Image.open(path).resize((64, 64), Image.Resampling.BICUBIC)) for path in paths])
    after_three = []
    network.blocks[2].register_forward_hook(lambda _, __, tokens: after_three.append(network.norm(tokens)[:, 1:]))
    ids = np.array([3, 0, 2, 0])
    with torch.no_grad():
        assert np.allclose(cached().take(ids, "final"), network(x)[ids], atol=5e-3)
        assert np.allclose(cached().take(ids, "block3"), after_three[0].mean(1)[ids], atol=5e-3)


@pytest.mark.parametrize(
    ("architecture", "model_args", "head_layers"),
    [
        ("test_vit", {}, 4),
        ("test_vit", {"global_pool": "avg", "reg_tokens": 1, "num_classes": 5}, 4),
        ("test_vit", {"global_pool": "map", "class_token": False}, 4),
        ("test_resnet", {}, 1),
        ("test_convnext", {"num_classes": 7}, 1),
        ("deit_tiny_distilled_patch16_224", {"depth": 2, "num_classes": 3}, 0),
    ],
)
def test_a_head_on_a_cached_layer_is_a_plain_timm_model(pool, architecture, model_args, head_layers):
    backbone = load_backbone(Store.open(), save_backbone(architecture, **model_args), CPU, 32)
    table = ensure(backbone)
    assert len(table.head_layers) == head_layers
    paths = [path for (path,) in rows("SELECT path FROM images ORDER BY id")]
    for layer in table.head_layers:
        values = table.take(table.ids, layer)
        weight = np.random.default_rng(0).normal(size=(3, values.shape[1])) / values.std(0).mean() / 8
        bias = -weight @ values.mean(0)
        for name, data in models.model_files(backbone.with_head(layer, weight, bias, ["a", "b", "c"])).items():
            write(f"{layer}/{name}", data)
        expected = torch.tensor(values @ weight.T + bias).softmax(1).numpy()
        assert expected.std(0).max() > 0.1
        assert np.allclose(timm_probabilities(layer, paths), expected, atol=0.03)
    with pytest.raises(NslabelsError, match="can't carry a linear head"):
        backbone.with_head("middle", np.zeros((2, 8)), np.zeros(2), ["a", "b"])


def test_only_what_is_missing_is_embedded_and_the_size_is_kept(pool, monkeypatch):
    model = save_backbone()
    assert ensure(load_backbone(Store.open(), model, CPU, 48), np.array([7, 3, 7])).ids.tolist() == [3, 7]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(labels, "COMMIT_SECONDS", 0)
        nslabels.embed(model=model, batch_size=4, progress=stop_at(8, "Embedding"))
    again = nslabels.embed(model=model)
    assert (again.img_size, again.embedded, again.images) == (48, 10, 20)
    assert nslabels.embed(model=model).embedded == 0
    assert cached().ids.tolist() == list(range(20))
    with pytest.raises(NslabelsError, match="Image 20 has no features"):
        cached().take(np.array([1, 20]), "final")


def test_features_are_keyed_by_weights_and_size_and_not_by_name(pool):
    first = nslabels.embed(model=save_backbone(), img_size=32)
    shutil.copytree("backbone", "copy")
    assert nslabels.embed(model="copy", img_size=32).embedded == 0
    larger = nslabels.embed(model="backbone", img_size=48)
    retrained = nslabels.embed(model=save_backbone(seed=1), img_size=32)
    assert (larger.embedded, retrained.embedded) == (20, 20)
    assert len({first.table, larger.table, retrained.table}) == 3
    shutil.rmtree(retrained.table)
    assert nslabels.embed(model="backbone").embedded == 20


def test_a_published_backbone_that_the_store_knows_is_not_loaded_until_it_is_needed(pool, monkeypatch):
    name, loads, seed = "test_vit.r160_in1k", [], 0

    def create(spec, **options):
        loads.append(spec.pretrained)
        torch.manual_seed(seed)
        return timm.create_model(name, **options)

    monkeypatch.setattr(models, "create", create)
    nslabels.embed(model=name)
    loads.clear()
    assert ensure(load_backbone(Store.open(), name, CPU)).count == 20 and not loads
    seed = 1
    nslabels.add(make_folder("more", {"green": 1}))
    with pytest.raises(NslabelsError, match="no longer has the weights"):
        ensure(load_backbone(Store.open(), name, CPU))
    assert nslabels.embed(model=name).embedded == 21
    assert ensure(load_backbone(Store.open(), name, CPU)).count == 21


@pytest.mark.parametrize(
    ("model", "side", "device", "size"),
    [
        ("vit_small_patch14_dinov2", 28, "cpu", 112),
        ("vit_small_patch14_dinov2", 64, "cpu", 140),
        ("vit_small_patch14_dinov2", 600, "cpu", 224),
        ("vit_small_patch14_dinov2", 32, "cuda", 224),
        ("vit_small_patch14_dinov2", 600, "cuda", 378),
        ("resnet18", 64, "cpu", 128),
        ("vit_base_patch16_siglip_224", 28, "cpu", 224),
        ("levit_128s", 28, "cpu", 224),
        ("nsnet16", 600, "cpu", 32),
    ],
)
def test_the_input_size_suits_the_images_and_the_device(model, side, device, size):
    nslabels.add(write("pool/a.png", picture(0, (side + 9, side))).parent)
    assert planned_input(Store.open(), model, torch.device(device))[0] == size


@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet"])
def test_the_plan_is_what_then_happens(pool, architecture):
    size, flops = planned_input(Store.open(), save_backbone(architecture), CPU)
    backbone = load_backbone(Store.open(), "backbone", CPU)
    assert (size, flops) == (backbone.record.img_size, pytest.approx(backbone.flops, rel=0.2))


def test_an_unreadable_file_is_reported_and_tried_again(pool):
    Path("pool/red/03.png").rename("away.png")
    result = nslabels.embed(model=save_backbone(), img_size=32)
    assert (result.images, result.failed) == (19, 1) and "03.png" in result.notes[0]
    Path("away.png").rename("pool/red/03.png")
    assert nslabels.embed(model="backbone").embedded == 1 and not rows("FROM failures")


def test_two_commands_at_once_store_each_image_once(pool, monkeypatch):
    def rival(event):
        if isinstance(event, Progress) and event.task == "Embedding" and event.done == 4:
            ensure(load_backbone(Store.open(), "backbone", CPU), np.array([5, 17]))

    monkeypatch.setattr(labels, "COMMIT_SECONDS", 0)
    assert nslabels.embed(model=save_backbone(), img_size=32, batch_size=4, progress=rival).images == 20
    assert cached().ids.tolist() == list(range(20))


def test_two_ranks_give_the_features_of_one(pool):
    shutil.copytree("nslabels.db", "alone.db")
    options = {"model": save_backbone(), "img_size": 32, "batch_size": 1, "device": "cpu", "precision": "fp32"}
    nslabels.embed(store="alone.db", **options)
    assert nslabels.embed(devices=2, **options).ranks == 2
    shared, alone = (cached(store).take(np.arange(20), "block3") for store in (None, "alone.db"))
    assert np.allclose(shared, alone, atol=1e-5)


def test_a_backbone_that_cannot_serve_is_refused(pool):
    with pytest.raises(NslabelsError, match=r"untrained.*resnet18\."):
        nslabels.embed(model="resnet18")
    with pytest.raises(NslabelsError, match="can't take images of 8 px"):
        nslabels.embed(model=save_teacher("teacher", ["a", "b"], "test_vit"), img_size=8)
    assert not features.tables_of(Store.open())
