import gc
import os
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import nslabels
from helpers import (
    CLASSES,
    add_tiny,
    peaked,
    picture,
    rows,
    save_teacher,
    snapshot,
    store_iteration,
    stored_probabilities,
    write,
)
from nslabels import ManifestDataset, NslabelsError
from nslabels.vision import dataset


def test_items_are_each_image_with_its_target_as_often_as_it_repeats(taught, monkeypatch):
    monkeypatch.setattr(dataset, "_BLOCK_VALUES", 21)
    nslabels.query(balance=45)
    paths, probs = stored_probabilities()
    by_pixels = {Image.open(path).tobytes(): (path, row) for path, row in zip(paths, probs, strict=True)}
    seen = Counter()
    for image, target, weight in ManifestDataset("manifest.lance", Image.Image.tobytes):
        path, expected = by_pixels[image]
        seen[path] += 1
        assert np.allclose(target, expected, atol=1e-6) and weight == 1
    assert seen == dict(rows("SELECT path, repeats FROM manifest"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_kept_images_while_the_store_is_open(context):
    add_tiny(range(40))
    store_iteration(range(40), peaked(np.arange(40) % 2, [0.9] * 40, 2), ["even", "odd"])
    nslabels.query()
    loader = DataLoader(
        ManifestDataset(img_size=2), 8, True, num_workers=2, multiprocessing_context=context, timeout=120
    )
    for _ in range(2 if context == "fork" else 1):
        images, targets, weights = (torch.cat(parts) for parts in zip(*loader, strict=True))
        assert (images.shape, images.dtype, weights.dtype) == ((40, 3, 2, 2), torch.uint8, torch.float32)
        assert sorted(images[:, 0, 0, 0].tolist()) == list(range(40))
        assert torch.equal(images[:, 0, 0, 0] % 2, targets.argmax(1).byte())


def test_repeats_cost_nothing_and_the_temporary_file_goes(taught):
    nslabels.query(balance=10**9)
    data = ManifestDataset()
    path = data._path
    assert len(data) == 3 * 10**9 and data[-1][0].shape == (3, 24, 24)
    assert os.path.getsize(path) < 100_000
    del data
    gc.collect()
    assert not path.exists()


def test_a_changed_file_is_an_error_and_not_another_image(taught):
    nslabels.query()
    data = ManifestDataset()
    write("pool/blue/00.png", picture(1234))
    with pytest.raises(NslabelsError, match=r"blue/00\.png \(has changed"):
        data[0]


def test_it_writes_nothing_though_the_images_were_imported_unread(taught):
    paths = [write(f"new/{number}.png", picture([7, number])).resolve() for number in range(3)]
    write("new.csv", ("path,label,conf\n" + "".join(f"{path},red,0.9\n" for path in paths)).encode())
    nslabels.import_("new.csv", add_missing=True)
    nslabels.query()
    before = snapshot()
    assert len(list(ManifestDataset(img_size=8))) == 3
    assert snapshot() == before


def test_images_have_the_shape_of_a_wide_teachers_input(taught):
    nslabels.infer(teacher=save_teacher("wide", CLASSES, input_size=(3, 16, 48)))
    nslabels.query()
    assert ManifestDataset()[0][0].shape == (3, 16, 48)
