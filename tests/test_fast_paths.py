"""Each shortcut against the plain way that it replaces."""

from pathlib import Path

import duckdb
import lance
import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nslabels
from helpers import CLASSES, CPU, add_tiny, picture, rows, save_teacher, store_iteration, view, write
from nslabels import NslabelsError
from nslabels.inspection import drift
from nslabels.io import decode as pixels
from nslabels.progress import Reporter
from nslabels.selection import leaks
from nslabels.store import manifests, tables
from nslabels.trainer.cpu_fixes import FasterConvolutions
from nslabels.vision import winograd
from nslabels.vision.backend import Backend
from nslabels.vision.fast_paths import FastPath
from nslabels.vision.fuse_conv_bn import folded
from nslabels.vision.predictor import _head_modules


def with_statistics(network):
    torch.manual_seed(0)
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            tensor.data.uniform_(0.5, 1.5)
    return network.eval()


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(x := self.conv(x)) + x


@pytest.mark.parametrize(("name", "norms_left"), [("resnet10t", 0), ("tf_mobilenetv3_small_075", 0), ("nsnet16", 3)])
def test_folding_removes_the_norms_and_changes_no_output(name, norms_left):
    network, x = with_statistics(timm.create_model(name)), 255 * torch.rand(3, 3, 32, 32)
    before, result = network(x), folded(network, (32, 32))
    assert sum(isinstance(module, nn.BatchNorm2d) for module in result.modules()) == norms_left
    assert (result(x) - before).abs().max() < 1e-4 * before.abs().max() and torch.equal(network(x), before)


def test_a_convolution_with_a_second_use_is_not_folded():
    for network in Shortcut(), nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(4)):
        x = torch.randn(2, 3, 8, 8)
        assert torch.equal(folded(with_statistics(network), (8, 8))(x), network(x))


def close(ours, theirs):
    return ours.shape == theirs.shape and (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


@given(sizes=st.tuples(*[st.integers(1, 3)] * 3, *[st.integers(1, 13)] * 2), bias=st.booleans(), last=st.booleans())
def test_winograd_gives_torchs_outputs_and_gradients(sizes, bias, last):
    torch.manual_seed(0)
    count, inputs, outputs, *sides = sizes
    layer, x = nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias), torch.randn(count, inputs, *sides)
    x = x.to(memory_format=torch.channels_last if last else torch.contiguous_format).requires_grad_()
    ours, theirs = winograd.convolve(x, winograd.transformed(layer.weight), layer.bias), layer(x)
    gradients = (torch.autograd.grad((y + 9).square().sum(), [x, *layer.parameters()]) for y in (ours, theirs))
    assert (ours - theirs).abs().max() < 1e-4 and all(map(close, *gradients))


@pytest.mark.parametrize(
    ("changes", "used"),
    [
        ({}, True),
        ({"stride": 2}, False),
        ({"padding": 0}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"padding_mode": "reflect"}, False),
    ],
)
def test_winograd_stands_in_for_plain_convolutions_only(changes, used, monkeypatch):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: calls.append(1) or convolve(*arguments))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(128, 128, 3, **{"padding": 1} | changes), nn.ReLU(inplace=True))
    expected = network(x := torch.randn(5, 128, 15, 16))
    with FasterConvolutions(torch.float32):
        trained = network(x)
    trained.sum().backward()
    assert close(trained, expected)
    assert len(calls) == used


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "dla34", "levit_128s"])
def test_every_kind_of_head_stays_in_full_precision(name):
    size, network = 224 if "levit" in name else 32, timm.create_model(name, num_classes=3)
    options = {"name": name, "batch_size": 1, "head": _head_modules(network)}
    served = Backend(network, view(size), CPU, "bf16", Reporter(), **options).eager({FastPath.FOLDING, FastPath.HALF})
    with torch.autocast("cpu", torch.bfloat16):
        assert served(torch.zeros(1, 3, size, size)).dtype == torch.float32


def test_kept_crops_give_the_same_labels_without_decoding(taught, monkeypatch):
    write("pool/red/00.png", b"no longer an image")
    nslabels.infer(keep_crops=True)
    nslabels.add(write("more/new.png", picture(5)).parent)
    decoded, decode = set(), pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda data, *rest: decoded.add(data) or decode(data, *rest))
    assert nslabels.infer().failed == 1 and len(decoded) == 1
    assert rows("SELECT count(*), max(tv) < 1e-5 FROM drift(1, 3)") == [(119, True)]
    nslabels.infer(keep_crops=True)
    nslabels.infer()
    assert len(decoded) == 1 and nslabels.verify().ok

    nslabels.infer(teacher=save_teacher("other", CLASSES, input_size=(3, 24, 24), crop_pct=0.8))
    assert len(decoded) == 120
    nslabels.gc(idle=0, yes=True)
    (table,) = Path("nslabels.db").glob("crops_*")
    next(table.glob("data/*")).write_bytes(b"damaged")
    assert not nslabels.verify().ok
    nslabels.gc(crops=True, yes=True)
    assert not table.exists() and nslabels.verify().ok


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    uri, table = str(tmp_path_factory.mktemp("take") / "t.lance"), None
    for start in range(0, 300, 100):
        values = np.arange(start, start + 100)
        table = tables.append(uri, pa.table({"id": values, "list": tables.list_column(values[:, None])}), table)
    return table


runs = st.builds(lambda start, length: list(range(start, start + length)), st.integers(0, 200), st.integers(0, 100))


@given(runs | st.lists(st.integers(-1, 299)) | st.lists(st.integers(90, 110)))
def test_take_gives_the_rows_asked_for_in_their_order(numbers, positions):
    wanted = np.array(positions, np.int64)
    assert tables.take(numbers, wanted, ["id"])["id"].to_pylist() == [None if n < 0 else n for n in positions]
    assert tables.take(numbers, wanted, ["list"])["list"].to_pylist() == [None if n < 0 else [n] for n in positions]


@pytest.mark.parametrize("first", [0, 100])
def test_a_sampled_variation_says_so_and_is_close(monkeypatch, first):
    add_tiny(range(1000))
    for seed, ids in enumerate([range(first, 1000), range(1000)]):
        store_iteration(ids, np.random.default_rng(seed).dirichlet(np.ones(3), len(ids)), CLASSES)
    exact = nslabels.drift(1, 2)
    assert [(exact.tv_images, pytest.approx(exact.tv))] == rows("SELECT count(*), avg(tv) FROM drift(1, 2)")
    monkeypatch.setattr(drift, "_MAX_COMPARED", 500)
    monkeypatch.setattr(drift, "_SAMPLE", 300)
    sampled = nslabels.drift(1, 2)
    assert abs(sampled.tv_images - 300) <= 2 and abs(sampled.tv - exact.tv) < 0.03 and sampled.flipped == exact.flipped


def test_many_unread_images_are_screened_as_training_reads_them(taught, monkeypatch):
    monkeypatch.setattr(leaks, "_MAX_READ_FIRST", 0)
    paths = [write(f"more/{number}.png", picture(number)) for number in range(8)]
    paths.append(write("more/leak.png", Path("val/red/00.png").read_bytes()))
    Path("p.csv").write_text("path,label,conf\n" + "".join(f"{path},red,0.9\n" for path in paths))
    nslabels.import_("p.csv", add_missing=True)
    nslabels.query()
    student = nslabels.train("manifest.lance", model="nsnet16", steps=3, batch_size=16)
    assert student.recipe["img_size"] == 24 and rows("SELECT count(*) FROM images WHERE hash IS NULL") == [(9,)]
    ((path, reason),) = rows("FROM failures")
    assert path.endswith("leak.png") and "copy of a held-out" in reason

    # An image that is held out later can be told from those that were learnt only by reading them.
    write("test/red/0.png", paths[0].read_bytes())
    write("test/red/1.png", picture(99))
    nslabels.add("test", as_="test")
    assert nslabels.eval(student.name, split="test").trained_on == 1
    assert nslabels.eval(student.name).trained_on == 0
    nslabels.add("more")
    with pytest.raises(NslabelsError, match="held out"):
        nslabels.train("manifest.lance", steps=1)


def test_a_large_manifest_reads_as_plain_strings_in_lance_and_duckdb(taught, monkeypatch):
    nslabels.query(balance=45, out="plain.lance")
    monkeypatch.setattr(manifests, "_CODED_FROM", 0)
    nslabels.query(balance=45)
    coded, plain = lance.dataset("manifest.lance"), lance.dataset("plain.lance").to_table()
    assert coded.to_table().equals(plain) and coded.take([5, 2]).equals(plain.take([5, 2]))
    assert duckdb.sql("SELECT sum(repeats) FROM coded WHERE label = 'red'").fetchall() == [(45,)]
    coded.validate()
    assert rows("SELECT count(DISTINCT digest) FROM manifests") == [(1,)] and nslabels.verify().ok
