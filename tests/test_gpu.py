"""The accelerator path against the CPU path. These skip without one."""

import numpy as np
import pytest
import torch

import nslabels
from helpers import encoded, load_all, picture, rows, view, write
from nslabels.trainer import data
from nslabels.trainer.augment import Augment
from nslabels.vision import loader
from nslabels.vision.device import pick_device

DEVICE = pick_device(None)
pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")


def test_awkward_jpegs_decode_as_on_the_cpu():
    for number in range(20):
        write(f"pool/{number}.jpg", encoded(picture(number, (300 + 11 * (number % 5), 200)), "JPEG"))
    image = picture(0, (300, 200))
    whole = encoded(image, "JPEG")
    broken = bytearray(whole)
    broken[broken.index(b"\xff\xc4") + 5] = 0xFF
    write("pool/broken.jpg", bytes(broken))
    write("pool/half.jpg", whole[: len(whole) // 2])
    write("pool/progressive.jpg", encoded(image, "JPEG", progressive=True))
    write("pool/rgb.jpg", encoded(image, "JPEG", keep_rgb=True))
    write("pool/cmyk.jpg", encoded(image.convert("CMYK"), "JPEG"))
    write("pool/grey.jpg", encoded(image.convert("L"), "JPEG"))
    write("pool/huge.jpg", encoded(picture(0, (6000, 4000)), "JPEG"))
    write("pool/other.png", image)
    nslabels.add("pool")
    on_cpu, on_gpu = load_all(view(64, crop_pct=0.9)), load_all(view(64, crop_pct=0.9), DEVICE)
    assert on_cpu.keys() == on_gpu.keys()
    for name in on_cpu:
        assert np.abs(on_cpu[name] - on_gpu[name]).mean() < 1.5, name


def test_the_resize_kernel_is_in_use_and_kept_crops_give_the_same_labels(taught):
    if DEVICE.type == "cuda":
        assert loader._ragged_kernel(view(224, crop_pct=0.875), DEVICE)
    nslabels.infer()
    nslabels.infer(keep_crops=True)
    assert rows("SELECT count(*), max(tv) < 1e-3 FROM drift(2, 3)") == [(120, True)]


def test_noise_is_the_same_as_on_the_cpu():
    noise = Augment(min_crop=0.4, shift=0.1, hflip=0.5, vflip=0.5, ops=2, magnitude=10, color=True, cutout=0.5)
    canvases = torch.from_numpy(np.stack([picture(n, (40, 32)) for n in range(128)])).permute(0, 3, 1, 2)
    on_cpu, on_gpu = (noise(x, 32, np.random.default_rng(0)).cpu() for x in (canvases, canvases.to(DEVICE)))
    assert (on_cpu - on_gpu).abs().mean() < 0.1


@pytest.mark.parametrize("compile", [False, True])
def test_labels_are_the_same_as_on_the_cpu(taught, compile):
    nslabels.infer(device="cpu", precision="fp32")
    result = nslabels.infer(compile=compile, batch_size=16)
    assert result.device == str(DEVICE) and not any("failed" in note for note in result.notes)
    assert rows("SELECT count(*), avg(tv) < 0.005 FROM drift(2, 3)") == [(120, True)]


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"precision": "fp16"}, {"streamed": True}])
def test_a_student_learns(taught, monkeypatch, options):
    if "streamed" in options:
        monkeypatch.setattr(data.TrainLoader, "cache", lambda *_: None)
        options = {}
    nslabels.query()
    result = nslabels.train("manifest.lance", steps=60, batch_size=16, **options)
    assert result.device == str(DEVICE) and result.val_accuracy > 0.9


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"devices": 2}])
def test_a_run_keeps_its_accuracy(taught, options):
    if options.get("devices", 1) > max(1, torch.cuda.device_count()):
        pytest.skip("needs two GPUs")
    result = nslabels.run(steps=60, batch_size=16, relabels=3, **options)
    assert [score.accuracy > 0.9 for score in result.models] == [True] * 3 and nslabels.verify().ok


def test_robustness_is_the_same_as_on_the_cpu(taught):
    stress = {"corruptions": True, "perturbations": True, "attack": True, "limit": 10, "precision": "fp32"}
    on_cpu, on_gpu = (nslabels.eval(device=device, **stress).robustness for device in ("cpu", None))
    rates = [name not in ("ce", "fr", "mce", "mfr") for name in on_cpu["measure"].to_pylist()]
    assert np.abs(on_cpu["value"].to_numpy() - on_gpu["value"].to_numpy())[rates].mean() < 0.01
