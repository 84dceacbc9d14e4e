"""What is measured in cached features: `distance`, foreign images and `similar`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from test_embed import save_backbone

import nslabels
from helpers import CLASSES, add_tiny, encoded, make_folder, picture, rows, save_teacher, stop_at, write
from nslabels import NslabelsError
from nslabels.selection.distance import Distances
from nslabels.store import Store, features, labels
from nslabels.store.images import Images

CLAUSE = "distance <= (SELECT quantile_cont(distance, 0.95) FROM latest WHERE split = 'val')"


@torch.no_grad()
def timm_features(paths):
    network = timm.create_model("local-dir:nslabels.db/models/teacher", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batch, stage = torch.stack([transform(Image.open(path)) for path in paths]), []
    network.stages[1].register_forward_hook(lambda _, __, output: stage.append(output.mean((2, 3))))
    return (torch.nn.functional.normalize(each).double().numpy() for each in (network(batch), stage[0]))


def test_distances_and_neighbours_equal_a_plain_calculation(taught):
    nslabels.infer(embeddings=True, precision="fp32")
    assert rows("SELECT max(tv) < 1e-2 FROM drift(1, 2)") == [(True,)]
    paths, splits = zip(*rows("SELECT path, split FROM images ORDER BY id"), strict=True)
    final, middle = timm_features(paths)
    apart = 1 - final @ final.T
    ids, distances = zip(*rows("SELECT id, distance FROM latest"), strict=True)
    labeled = middle[np.array(splits) == "labeled"]
    covariance, gaps = np.cov(labeled.T, bias=True), middle[list(ids), None] - labeled
    inverse = np.linalg.inv(covariance + 0.03 * covariance.diagonal().mean() * np.eye(64))
    assert np.allclose(distances, np.sqrt((gaps @ inverse * gaps).sum(2).min(1) / 64), rtol=0.01)

    write("outside.png", Path(paths[60]).read_bytes())
    for image, expected in [(60, slice(1, 6)), (paths[60], slice(1, 6)), ("outside.png", slice(5))]:
        found = nslabels.similar(image, limit=5).images
        nearest = np.sort(apart[60])[expected]
        assert np.allclose([found["distance"], apart[60][found["id"].to_numpy()]], nearest, atol=1e-5)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_efficientnet", "test_vit", "test_convnext", "dla46x_c"])
def test_embeddings_change_no_label_whatever_the_architecture(architecture):
    size = {} if architecture == "test_vit" else {"input_size": (3, 32, 32)}
    nslabels.add(make_folder("train", {"x": 1, "y": 1}), as_="labeled")
    teacher = save_teacher("teacher", ["x", "y"], architecture, **size)
    nslabels.infer(make_folder("pool", {"x": 3}, seed=1), teacher=teacher, precision="fp32")
    nslabels.infer(teacher=teacher, embeddings=True, precision="fp32")
    assert rows("SELECT max(tv) < 1e-5, min(distance) > 0 FROM drift(1, 2) JOIN latest USING (id)") == [(True, True)]


def test_foreign_images_can_be_seen_and_one_clause_removes_most(taught):
    for number in range(39):
        write(
            f"pool/foreign/{number}.png",
            picture(number, colour=[(200, 200, 50), (50, 200, 200), (40,) * 3][number % 3]),
        )
    nslabels.infer("pool", embeddings=True)
    furthest = nslabels.show(order="distance", limit=20).images["path"].to_pylist()
    assert all("/foreign/" in path for path in furthest)
    nslabels.query(CLAUSE)
    ((foreign, true),) = rows(
        "SELECT count_if(contains(path, '/foreign/')), count_if(NOT contains(path, '/foreign/')) FROM manifest"
    )
    assert foreign < 8 and true > 75
    assert CLAUSE in (Path(__file__).parents[1] / "docs/features.md").read_text()


def test_three_labels_a_class_and_no_val_are_enough_to_leave_out_foreign_images(taught):
    shutil.copytree("nslabels.db/models/teacher", "outside")
    shutil.rmtree("nslabels.db")
    nslabels.add(make_folder("few", dict.fromkeys(CLASSES, 3)), as_="labeled")
    nslabels.infer("pool", teacher="outside", embeddings=True)
    assert nslabels.query(in_domain=True).images == 90
    for number in range(39):
        write(f"static/{number}.png", Image.fromarray(np.random.default_rng(number).integers(0, 256, (32, 32), "u1")))
    nslabels.infer("static", teacher="outside", embeddings=True)
    nslabels.query(in_domain=True)
    ((foreign, all_kept),) = rows("SELECT count_if(contains(path, '/static/')), count(*) FROM manifest")
    assert foreign == 0 and all_kept > 75
    images = Images(Store.open())
    pool = images.ids("selectable")
    kept = pool[~Distances(images, features.tables_of(images.store)[0]).foreign(pool)]
    assert kept.tolist() == [image for (image,) in rows("SELECT id FROM manifest ORDER BY id")]


def test_a_resumed_and_extended_iteration_measures_from_the_same_labelled_images(taught, monkeypatch):
    monkeypatch.setattr(labels, "COMMIT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        nslabels.infer(embeddings=True, batch_size=16, progress=stop_at(50, "Embedding"))
    nslabels.infer(embeddings=True)
    nslabels.add(make_folder("few", {"red": 5}, seed=8), as_="labeled")
    write("more/twin.bmp", encoded(Image.open("pool/red/00.png"), "BMP"))
    nslabels.infer("more", extend=True)
    assert features.tables_of(Store.open())[0].ids.tolist() == list(range(144))
    first, twin = rows("SELECT distance FROM latest WHERE path LIKE '%pool/red/00.png' OR path LIKE '%twin.bmp'")
    assert first == pytest.approx(twin, rel=0.05)


def test_a_larger_table_is_searched_through_its_index(monkeypatch):
    add_tiny(np.random.default_rng(0).choice(2**24, 600, replace=False))
    teacher = save_teacher("teacher", ["x", "y"], input_size=(3, 8, 8))
    nslabels.infer(teacher=teacher, embeddings=True)
    exact = set(nslabels.similar(7).images["id"].to_pylist())
    monkeypatch.setattr(features, "INDEXED_FROM", 500)
    nslabels.infer(teacher=teacher, embeddings=True)
    assert features.tables_of(Store.open())[0].table.has_index
    assert len(exact & set(nslabels.similar(7).images["id"].to_pylist())) >= 18
    assert nslabels.verify().ok


def test_similar_needs_no_teacher_and_embeds_what_is_new():
    nslabels.add(make_folder("pool", dict.fromkeys(CLASSES, 3)))
    found = nslabels.similar("pool/red/00.png", model=save_backbone(), limit=2, out="near.png").images
    assert all("/red/" in path for path in found["path"].to_pylist()) and found["label"].null_count == 2
    nslabels.add(write("more/twin.bmp", encoded(Image.open("pool/red/00.png"), "BMP")).parent)
    assert nslabels.similar("pool/red/00.png", limit=1).images["path"][0].as_py().endswith("twin.bmp")


def test_an_older_stores_embeddings_still_serve_similar():
    shutil.unpack_archive(Path(__file__).parent / "stores/format-2.zip")
    shutil.copy("pool/blue/01.png", "outside.png")
    inside, outside = (nslabels.similar(image, limit=3).images for image in ("pool/blue/01.png", "outside.png"))
    assert outside["path"][0].as_py().endswith("pool/blue/01.png")
    assert outside["id"][1:].to_pylist() == inside["id"][:2].to_pylist()
    assert not features.tables_of(Store.open())


def test_without_embeddings_each_use_says_how_to_get_them(taught):
    uses = [
        lambda: nslabels.similar(60, iteration=1),
        lambda: nslabels.similar(60, model="hf-hub:nobody/nothing"),
        lambda: nslabels.query(CLAUSE),
        lambda: nslabels.show(order="distance"),
    ]
    for use in uses:
        with pytest.raises(NslabelsError, match="infer --embeddings"):
            use()
    nslabels.infer(embeddings=True)
    with pytest.raises(NslabelsError, match="neither a file nor an image"):
        nslabels.similar("nowhere.png")
    with pytest.raises(NslabelsError, match=r"Can't use .*notes\.png: not an image"):
        nslabels.similar(write("notes.png", b"words"))
