from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageEnhance, ImageOps

from helpers import picture
from nslabels.trainer import augment
from nslabels.trainer.data import sample_rows

NONE = augment.Augment(min_crop=1, shift=0, hflip=0, vflip=0, ops=0, magnitude=10, color=True, cutout=0)


def tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]


def apply(image=None, count=200, seed=0, **settings):
    batch = tensor(image or picture(0, (32, 32))).expand(count, -1, -1, -1)
    return batch.float(), replace(NONE, **settings)(batch, (32, 32), np.random.default_rng(seed))


def same(a, b):
    return (a - b).abs().amax((1, 2, 3)) < 0.01


def test_no_noise_changes_nothing():
    assert same(*apply()).all()


@pytest.mark.parametrize(("setting", "axis"), [("hflip", 3), ("vflip", 2)])
def test_flips_are_drawn_for_each_image(setting, axis):
    before, after = apply(**{setting: 0.25})
    flipped = same(before.flip(axis), after)
    assert (flipped ^ same(before, after)).all()
    assert 30 < flipped.sum() < 70


def test_ops_are_drawn_for_each_image_and_follow_the_seed():
    _, after = apply(ops=2)
    assert len(after.flatten(1).round().unique(dim=0)) > 170
    assert 0 <= after.min() < after.max() <= 255
    assert torch.equal(after, apply(ops=2)[1])
    assert not torch.equal(after, apply(ops=2, seed=1)[1])


def test_without_colour_ops_a_flat_colour_survives_everything():
    flat = picture(0, (1, 1)).resize((32, 32))
    settings = {"ops": 3, "min_crop": 0.3, "shift": 0.2, "hflip": 0.5}
    assert same(*apply(flat, color=False, **settings)).all()
    assert not same(*apply(flat, color=True, **settings)).all()


def test_crops_of_a_wide_canvas_are_undistorted_windows_from_all_along_it():
    before, after = apply(picture(0, (40, 32)))
    matches = torch.stack([same(before[..., left : left + 32], after) for left in range(9)])
    assert matches.any(0).all() and matches.any(1).all()


def test_cutout_greys_one_square():
    before, after = apply(cutout=0.5)
    changed = ((before - after).abs() > 0.01).any(1)
    assert (after.permute(0, 2, 3, 1)[changed] == 128).all()
    assert 150 < changed.sum((1, 2)).max() <= 16 * 16


@pytest.mark.parametrize(
    ("op", "strength", "reference"),
    [
        ("autocontrast", 0, ImageOps.autocontrast),
        ("equalize", 0, ImageOps.equalize),
        ("posterize", -0.75, lambda image: ImageOps.posterize(image, 5)),
        ("solarize", 0.5, lambda image: ImageOps.solarize(image, 128)),
        ("brightness", -0.5, lambda image: ImageEnhance.Brightness(image).enhance(0.55)),
        ("color", 1, lambda image: ImageEnhance.Color(image).enhance(1.9)),
        ("contrast", 0.5, lambda image: ImageEnhance.Contrast(image).enhance(1.45)),
        ("sharpness", -1, lambda image: ImageEnhance.Sharpness(image).enhance(0.1)),
    ],
)
def test_colour_ops_equal_pillows(op, strength, reference):
    image = picture(0, (128, 128))
    if op == "sharpness":
        image = picture(0, (6, 6)).resize((48, 48), 0)
    ours = augment._COLOR[op](tensor(image).float(), torch.tensor(strength).view(1, 1, 1, 1).float()).clamp(0, 255)
    theirs = tensor(reference(image))
    assert (ours - theirs).abs().mean() < 1.1 < (tensor(image).float() - theirs).abs().mean()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=40), st.integers(1, 50))
def test_each_pass_has_each_row_exactly_its_repeats(repeats, count):
    total = sum(repeats)
    stream = np.concatenate(
        [sample_rows(np.cumsum(repeats), [0], step, count) for step in range(2 * total // count + 1)]
    )
    for one_pass in stream[: 2 * total].reshape(2, total):
        assert np.bincount(one_pass).tolist() == repeats


def test_a_huge_manifest_is_sampled_evenly_without_expanding_it():
    assert 0.73 < sample_rows(np.cumsum([10**12, 3 * 10**12]), [0], 0, 10_000).mean() < 0.77
    passes = [sample_rows(np.arange(1000) + 1, [0], step, 1000) for step in (0, 1)]
    assert abs(np.corrcoef([np.arange(1000), *passes]) - np.eye(3)).max() < 0.1
