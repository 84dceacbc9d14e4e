from pathlib import Path

import lancedb
import numpy as np
import pytest
import timm
import torch
from PIL import Image

import nslabels
from helpers import add_tiny, encoded, make_folder, picture, rows, save_teacher, write
from nslabels import NslabelsError, Progress
from nslabels.store import embeddings, labels

CLAUSE = "distance <= (SELECT quantile_cont(distance, 0.95) FROM latest WHERE split = 'val')"


@torch.no_grad()
def timm_features(paths):
    network = timm.create_model("local-dir:nslabels.db/models/teacher", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batch, stage = torch.stack([transform(Image.open(path)) for path in paths]), []
    network.stages[1].register_forward_hook(lambda _, __, output: stage.append(output.mean((2, 3))))
    return (torch.nn.functional.normalize(features).double().numpy() for features in (network(batch), stage[0]))


def test_distances_and_neighbours_equal_a_plain_calculation(taught):
    nslabels.infer(embeddings=True, precision="fp32")
    assert rows("SELECT max(tv) < 1e-2 FROM drift(1, 2)") == [(True,)]
    paths, splits = zip(*rows("SELECT path, split FROM images ORDER BY id"), strict=True)
    features, middle = timm_features(paths)
    apart = 1 - features @ features.T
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
    assert CLAUSE in (Path(__file__).parents[1] / "docs/views.md").read_text()


def test_near_copies_of_held_out_images_stay_out_of_training(taught):
    nslabels.add(make_folder("test", {"red": 2}, seed=5), as_="test")
    write("pool/resized.png", Image.open("val/red/03.png").resize((50, 50), Image.Resampling.BICUBIC))
    write("pool/jpeg.jpg", encoded(Image.open("test/red/01.png"), "JPEG", quality=90))
    nslabels.infer("pool")
    assert nslabels.query().images == 92
    assert "2 pool images are near-copies" in nslabels.infer(embeddings=True).notes[0]
    assert rows(
        "SELECT parse_filename(a.path), b.split, parse_filename(b.path) FROM images a "
        "JOIN images b ON a.near_copy_of = b.id WHERE a.excluded = 'near-copy' ORDER BY 1"
    ) == [("jpeg.jpg", "test", "01.png"), ("resized.png", "val", "03.png")]
    with pytest.raises(NslabelsError, match="2 of the manifest's images"):
        nslabels.train("manifest.lance")
    nslabels.infer()
    assert nslabels.query().images == 90


def test_a_resumed_and_extended_iteration_embeds_each_image_once(taught, monkeypatch):
    def interrupt(event):
        if isinstance(event, Progress) and event.task == "Labelling" and event.done >= 50:
            raise KeyboardInterrupt

    monkeypatch.setattr(labels, "COMMIT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        nslabels.infer(embeddings=True, batch_size=16, progress=interrupt)
    assert nslabels.infer(embeddings=True).resumed
    nslabels.infer(make_folder("more", {"red": 2}, seed=9), extend=True)
    ids = lancedb.connect("nslabels.db").open_table("embeddings_2").to_arrow()["id"].to_pylist()
    assert sorted(ids) == list(range(140))
    assert rows("SELECT count(distance) FROM latest") == [(122,)]


def test_a_larger_table_is_searched_through_its_index(monkeypatch):
    add_tiny(np.random.default_rng(0).choice(2**24, 600, replace=False))
    teacher = save_teacher("teacher", ["x", "y"], input_size=(3, 8, 8))
    nslabels.infer(teacher=teacher, embeddings=True)
    monkeypatch.setattr(embeddings, "INDEXED_FROM", 500)
    nslabels.infer(teacher=teacher, embeddings=True)
    assert [len(lancedb.connect("nslabels.db").open_table(f"embeddings_{n}").list_indices()) for n in (1, 2)] == [0, 1]
    exact, indexed = (set(nslabels.similar(7, iteration=number).images["id"].to_pylist()) for number in (1, 2))
    assert len(exact & indexed) >= 18


def test_without_embeddings_each_use_says_how_to_get_them(taught):
    for use in (lambda: nslabels.similar(60), lambda: nslabels.query(CLAUSE), lambda: nslabels.show(order="distance")):
        with pytest.raises(NslabelsError, match="infer --embeddings"):
            use()
    nslabels.infer(embeddings=True)
    with pytest.raises(NslabelsError, match="neither a file nor an image"):
        nslabels.similar("nowhere.png")
