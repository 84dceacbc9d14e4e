"""Each device's defaults, what a machine that lacks something is told, and `doctor`."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from torch.torch_version import TorchVersion

import nslabels
from helpers import CLASSES, encoded, picture, rows, save_teacher, snapshot, write
from nslabels import NslabelsError, cli
from nslabels.vision import device, doctor, libraries
from nslabels.vision.backend import max_training_batch, worth_compiling
from nslabels.vision.device import pick_precision
from nslabels.vision.hardware import hardware, is_out_of_memory

CUDA, MPS = torch.device("cuda", 0), torch.device("mps", 0)
CARDS = {  # capability, GiB, and for AMD's the architecture
    "GTX 1050": ((6, 1), 2, None),
    "T4": ((7, 5), 15, None),
    "A100": ((8, 0), 40, None),
    "RTX 3060 Ti": ((8, 6), 7, None),
    "L4": ((8, 9), 22, None),
    "H100": ((9, 0), 79, None),
    "RTX 5090": ((12, 0), 31, None),
    "RX 6800": ((10, 3), 16, "gfx1030"),
    "MI300X": ((9, 4), 192, "gfx942:sramecc+"),
}


def plug_in(monkeypatch, card):
    (major, minor), gigabytes, architecture = CARDS[card]
    facts = SimpleNamespace(major=major, minor=minor, total_memory=gigabytes << 30, gcnArchName=architecture)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    monkeypatch.setattr(torch.version, "hip", architecture and "7.0")


@pytest.fixture(scope="module")
def resnet50():
    return timm.create_model("resnet50").eval()


@pytest.mark.parametrize(
    ("card", "inference", "training", "batch", "decoders"),
    [
        ("GTX 1050", "fp32", "fp32", 64, 16),
        ("T4", "fp16", "fp16", 256, 16),
        ("A100", "fp16", "bf16", 256, 4),
        ("RTX 3060 Ti", "fp16", "bf16", 128, 16),
        ("L4", "fp16", "bf16", 256, 4),
        ("H100", "fp16", "bf16", 256, 4),
        ("RTX 5090", "fp16", "bf16", 256, 4),
        ("RX 6800", "fp16", "fp16", 256, 0),
        ("MI300X", "fp16", "bf16", 256, 0),
    ],
)
def test_a_cards_defaults(monkeypatch, card, inference, training, batch, decoders):
    plug_in(monkeypatch, card)
    found = hardware(CUDA)
    assert (pick_precision("auto", CUDA), pick_precision("auto", CUDA, training=True)) == (inference, training)
    assert (found.batch_size((224, 224)), found.batch_size((32, 32))) == (batch, 2048)
    assert found.decodes_jpegs * found.jpeg_decoders(16) == decoders


@pytest.mark.parametrize(
    ("card", "precision", "batch"), [("GTX 1050", "fp32", 8), ("RTX 3060 Ti", "bf16", 64), ("T4", "fp16", 128)]
)
def test_a_training_batch_fits_the_card(monkeypatch, resnet50, card, precision, batch):
    plug_in(monkeypatch, card)  # a ResNet-50 keeps about 86 MB of each image in fp32
    assert max_training_batch(resnet50, (3, 224, 224), CUDA, precision) == batch


@pytest.mark.parametrize(("version", "layout"), [("2.11.0", torch.contiguous_format), ("2.14.1", torch.channels_last)])
def test_the_defaults_of_mps(monkeypatch, version, layout):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11 << 30)
    found = hardware(MPS)
    assert (found.precision(training=False), found.precision(training=True)) == ("fp16", "fp32")
    assert (found.training_layout, found.loading_device.type, found.batch_size((224, 224))) == (layout, "cpu", 64)
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)"))
    assert not is_out_of_memory(RuntimeError("MPS backend does not support float64"))


@pytest.mark.parametrize(
    ("name", "precision", "training", "images"),
    [
        ("cpu", "bf16", False, math.inf),
        ("cpu", "bf16", True, math.inf),
        ("cuda", "fp16", False, 1_000_000),
        ("cuda", "bf16", True, 1_000_000),
        ("mps", "fp16", False, math.inf),
    ],
)
def test_how_many_images_repay_compiling_a_resnet50(name, precision, training, images):
    sizes = [1000, 10_000, 100_000, 1_000_000, 300_000_000]
    repaid = [size for size in sizes if worth_compiling(torch.device(name), precision, 8.2e9 * size, training=training)]
    assert min(repaid, default=math.inf) == images


@pytest.mark.parametrize(
    ("maker", "cuda", "hidden", "words"),
    [
        ("NVIDIA", None, None, "built without CUDA. Install a CUDA build"),
        ("NVIDIA", "13.0", None, "needs a driver for CUDA 13.0"),
        ("AMD", "13.0", None, "built without ROCm"),
        ("NVIDIA", "13.0", "", None),
    ],
)
def test_a_machine_is_told_of_a_gpu_that_torch_cannot_use(taught, monkeypatch, maker, cuda, hidden, words):
    monkeypatch.setattr(device, "_DRIVER_FILES", {maker: "pool"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if hidden is None else hidden)
    assert [words in note for note in nslabels.infer(device="cpu").notes] == [True] * bool(words)


def test_without_torchcodec_pillow_decodes_and_each_job_says_so_once(monkeypatch):
    for number in range(12):
        write(f"train/{CLASSES[number % 3]}/{number}.jpg", encoded(picture(number, (40, 30)), "JPEG"))
        write(f"pool/{number}.jpg", encoded(picture(number + 99, (40, 30)), "JPEG"))
    nslabels.add("train", as_="labeled")
    options = {"teacher": save_teacher("teacher", CLASSES), "precision": "fp32", "device": "cpu"}
    nslabels.infer("pool", **options)
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    libraries.torchcodec.cache_clear()
    try:
        results = nslabels.infer(**options), nslabels.run(**options, steps=4, batch_size=8, relabels=2)
    finally:
        libraries.torchcodec.cache_clear()
    for result in results:
        assert sum("torchcodec did not load" in note and "Install the build" in note for note in result.notes) == 1
    assert rows("SELECT count(*), max(tv) < 1e-4 FROM drift(1, 2)") == [(12, True)]


def test_no_module_needs_torchcodec_or_triton_to_be_imported():
    for file in Path(nslabels.__file__).parent.rglob("*.py"):
        lines = [line for line in file.read_text().splitlines() if line.startswith(("import ", "from "))]
        assert file.name == "resize_kernel.py" or not [
            line for line in lines if "torchcodec" in line or "triton" in line
        ]


_KERNEL = """
import numpy as np, torch
from helpers import view
from nslabels.vision.resize_kernel import crop_into

rng = np.random.default_rng(0)
for changes in {}, {"interpolation": "bilinear", "crop_pct": 0.8}, {"crop_mode": "squash", "crop_pct": 0.9}:
    v, shapes, rows = view((12, 15), **changes), [(31, 47), (40, 19), (12, 15), (7, 9)], [4, 1, 2, 3]
    images = [torch.from_numpy(rng.integers(0, 256, (3, *shape), np.uint8)) for shape in shapes]
    images[1] = images[1].permute(1, 2, 0).contiguous().permute(2, 0, 1)
    out = torch.zeros(5, 12, 15, 3, dtype=torch.uint8)
    crop_into(out, rows, images, [(*v.resized(*shape), *v.corner(v.resized(*shape))) for shape in shapes], v)
    gaps = (out[rows].permute(0, 3, 1, 2).int() - torch.cat([v.crop(image[None].float()) for image in images])).abs()
    assert gaps.max() <= 1 and gaps.float().mean() < 0.01 and not out[0].any(), (changes, gaps.max())
"""


def test_the_resize_kernel_equals_torch_in_tritons_interpreter():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", _KERNEL], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_the_resize_kernel_compiles_for_each_nvidia_card(architecture, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from nslabels.vision.resize_kernel import _crop

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for cubic in (True, False) if architecture == 90 else (True,):
        constants = {"height": 224, "width": 224, "cubic": cubic, "block": 256}
        signature = {"plans": "*i64", "out": "*u8"} | dict.fromkeys(constants, "constexpr")
        target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
        kernel = triton.compile(triton.compiler.ASTSource(_crop, signature, constants), target)
        assert kernel.asm["cubin"] and "bar.sync" not in kernel.asm["ptx"]  # its threads never wait for each other


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr(doctor, "STAGE_SECONDS", 0)


def test_doctor_needs_no_store_and_makes_none(quickly, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_MADE_UP", 2)
    monkeypatch.setattr(sys, "argv", ["nslabels", "doctor", "--device", "cpu", "--precision", "fp32", "-b", "1"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    said = capsys.readouterr().out
    assert "made-up images" in said and "it needs an NVIDIA GPU" in said and "Images a second" in said
    assert not os.listdir()
    with pytest.raises(NslabelsError, match="nowhere"):
        nslabels.doctor(store="nowhere")


def test_doctor_checks_the_stores_model_on_its_images_and_changes_nothing(taught, quickly, monkeypatch, capsys):
    before = snapshot()
    monkeypatch.setattr(sys, "argv", ["nslabels", "doctor", "--device", "cpu", "--precision", "bf16", "--json"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    result = json.loads(capsys.readouterr().out)
    assert (result["model"], result["own_images"], list(result["rates"])) == (
        "teacher",
        True,
        ["read", "decode", "model"],
    )
    paths = {row["path"]: row for row in result["paths"]}
    assert paths["batch-norm folding"]["distance"] < 1e-5 and paths["half precision"]["in_use"]
    assert "--compile" in paths["OpenVINO"]["why_not"] and snapshot() == before
