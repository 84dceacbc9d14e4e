"""A job checks its fast paths on its own images, and does without those that fail."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nslabels
from helpers import CLASSES, CPU, encoded, picture, rows, save_teacher, total_variation, view, write
from nslabels.io import decode
from nslabels.progress import Reporter
from nslabels.store.reader import PathReader
from nslabels.vision import backend, libraries
from nslabels.vision.encoder import Encoder
from nslabels.vision.fast_paths import FastPath, FastPaths, compare

ON_CPU = {"device": "cpu", "precision": "fp32"}
TRAINING = {"model": "nsnet16", "steps": 4, "batch_size": 8, "device": "cpu"}


@given(st.integers(0, 1000))
def test_between_probabilities_the_distance_is_total_variation(seed):
    ours, theirs = np.random.default_rng(seed).dirichlet(np.ones(5), (2, 7))
    assert compare(ours, theirs, 1).distance == pytest.approx(total_variation(ours, theirs).mean())


@pytest.mark.parametrize(
    ("errors", "kept"),
    [
        ({"FOLDING": 0.002, "LIBJPEG": 0.002}, ["FOLDING", "LIBJPEG"]),
        ({"FOLDING": 0.003, "LIBJPEG": 0.003, "NVJPEG": 0.001}, ["FOLDING", "NVJPEG"]),  # the limit is for all together
        ({"HALF": 0.01, "NVJPEG": 0.015}, ["HALF", "NVJPEG"]),
        ({"HALF": 0.031, "NVJPEG": 0.015}, []),  # without half precision, fp32's limit holds
        ({"HALF": np.nan, "KERNEL": 0}, ["KERNEL"]),
    ],
)
def test_a_path_is_dropped_when_the_distance_passes_the_limit(errors, kept):
    def run(paths):
        error = sum(errors[path.name] for path in paths)
        return np.array([[0.5 + error, 0.5 - error]])

    paths = FastPaths(reporter := Reporter())
    paths.check(dict.fromkeys(FastPath[name] for name in errors), run, run([]))
    assert sorted(path.name for path in paths.in_use) == kept and len(reporter.notes) == len(errors) - len(kept)


@pytest.fixture
def jpegs():
    """A pool of JPEGs, labelled once."""
    for number in range(20):
        write(f"pool/{number}.jpg", encoded(picture(number, (40, 30)), "JPEG"))
    nslabels.infer("pool", teacher=save_teacher("teacher", CLASSES), **ON_CPU)


def assert_same_labels():
    assert rows("SELECT count(*), max(tv) < 1e-4 FROM drift(1, 2)") == [(20, True)]


def test_a_decoder_that_changes_the_labels_is_dropped(jpegs, monkeypatch):
    decoders = libraries.torchcodec().module
    real = decoders.decode_jpeg
    monkeypatch.setattr(decoders, "decode_jpeg", lambda *a, **k: [image.flip(0) for image in real(*a, **k)])
    (note,) = nslabels.infer(teacher="teacher", **ON_CPU).notes
    assert note.startswith("Running without torchcodec's JPEG decoder: on 16 of the images") and "0.005" in note
    assert_same_labels()


def test_half_precision_that_overflows_is_dropped_and_the_iteration_says_so(jpegs):
    teacher = save_teacher("large", CLASSES, change=lambda network: network.stem[0].weight.mul_(1e6))
    result = nslabels.infer(teacher=teacher, precision="fp16", device="cpu")
    assert result.precision == "fp32" and result.notes[0].startswith("Running without half precision: it gives NaN")
    assert rows("SELECT precision FROM iterations WHERE iteration = 2") == [("fp32",)]


def test_compiled_code_that_is_wrong_is_dropped(jpegs, monkeypatch):
    monkeypatch.setattr(backend.Backend, "compiler", FastPath.COMPILED)
    monkeypatch.setattr(torch, "compile", lambda network, **_: lambda x: -network(x))
    assert "Running without compilation: on 16" in nslabels.infer(teacher="teacher", compile=True, **ON_CPU).notes[1]
    assert_same_labels()


def test_one_broken_file_takes_no_other_to_pillow(jpegs, monkeypatch):
    data = bytearray(encoded(picture(99, (40, 30)), "JPEG"))
    data[data.index(b"\xff\xc4") + 5] = 0xFF
    paths = [write("broken.jpg", bytes(data)), *(f"pool/{number}.jpg" for number in range(20))]
    files, ids = PathReader(list(map(str, paths))), np.arange(21)
    encoder = Encoder(nn.Flatten(), view(8), CPU, "fp32", reporter := Reporter(), name="flat")
    encoder.prepare(files, ids)
    decoded, real = [], decode.decode
    monkeypatch.setattr(decode, "decode", lambda *arguments: decoded.append(1) or real(*arguments))
    (batch,) = encoder.encode(files, ids)
    assert (batch.rows.shape, len(batch.failures), len(decoded), reporter.notes) == ((20, 192), 1, 1, [])


def test_a_rare_overflow_is_redone_in_fp32_with_one_notice():
    paths = [
        str(write(f"{n}.png", picture(n, colour=(128,) * 3).point(lambda _, n=n: 255 if n > 17 else 128)))
        for n in range(20)
    ]
    network = nn.Sequential(nn.Conv2d(3, 1, 8, bias=False), nn.Flatten())
    nn.init.constant_(network[0].weight, 1000)  # a white image gives 192,000, which fp16 can't hold
    encoder = Encoder(network, view(8), CPU, "fp16", reporter := Reporter(), name="large", batch_size=1)
    encoder.prepare(PathReader(paths), np.arange(18))
    found = np.concatenate([batch.rows for batch in encoder.encode(PathReader(paths), np.arange(20))])
    assert found[18:, 0] == pytest.approx(192_000, rel=1e-4) and encoder.precision == "fp16"
    assert ["overflow in fp16" in note for note in reporter.notes] == [True]


@pytest.mark.parametrize(("count", "checked"), [(1, 1), (100, 2), (6000, 20), (10**6, 64)])
def test_the_check_of_a_large_model_is_a_small_share_of_its_job(count, checked):
    network = nn.Flatten()
    network.unused = nn.Parameter(torch.empty(1).expand(10**11))
    encoder = Encoder(network.eval(), view(8), CPU, "fp32", Reporter(), name="large", compile=False)
    encoder.prepare(PathReader([str(write("a.png", picture(0)))] * count), np.arange(count))
    assert len(encoder.sample.pixels(encoder.paths.in_use)) == checked


def test_a_training_whose_compiled_code_is_wrong_runs_eagerly(taught, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda network, **_: network)
    assert not any("without" in note for note in nslabels.train(compile=True, **TRAINING).notes)
    monkeypatch.setattr(torch, "compile", lambda network, **_: lambda x: network(x) + torch.arange(3))
    assert (
        sum("Running without compilation: on 8" in note for note in nslabels.train(compile=True, **TRAINING).notes) == 1
    )


def test_a_backward_pass_that_does_not_compile_falls_back(monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    def refuse(*_):
        raise RuntimeError("no backward")

    compile, failing = torch.compile, aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=refuse)
    monkeypatch.setattr(torch, "compile", lambda network, **options: compile(network, backend=failing, **options))
    forward = backend.Compiled(nn.Linear(3, 2), reporter := Reporter(), frozen=False, graphs=False)
    forward(torch.ones(4, 3)).sum().backward()
    torch.compiler.reset()
    assert reporter.notes[1].startswith("Running without compilation: it failed")


def test_a_training_drops_half_precision_that_fails(taught):
    start = save_teacher("large", CLASSES, change=lambda network: network.stem[0].weight.mul_(1e7))
    result = nslabels.train(**TRAINING | {"model": start}, precision="fp16")
    assert result.recipe["precision"] == "fp32" and "Running without half precision" in result.notes[0]
