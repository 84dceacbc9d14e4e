"""`export MODEL FILE.onnx`."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from test_predict import KINDS, make_photos, own_librarys_probabilities, save_kind

import nslabels
from helpers import CLASSES, picture, snapshot, timm_probabilities, total_variation, view, write
from nslabels import NslabelsError
from nslabels.cli.render import exchange
from nslabels.vision import onnx_graph, onnx_int8

CONVERTED = {}


@pytest.fixture(autouse=True)
def convert_each_network_once(monkeypatch):
    convert = onnx_graph.network_graph

    def cached(classifier):
        key = classifier.digest, *classifier.classes
        if key not in CONVERTED:
            CONVERTED[key] = convert(classifier).SerializeToString()
        return onnx.load_from_string(CONVERTED[key])

    monkeypatch.setattr(onnx_graph, "network_graph", cached)


def probabilities(file, paths):
    session = onnx_graph.runtime().InferenceSession(file)
    images = (np.asarray(Image.open(path).convert("RGB"))[None] for path in paths)
    return np.concatenate([session.run(["probs"], {"images": image})[0] for image in images])


def metadata(file):
    return {entry.key: entry.value for entry in onnx.load(file).metadata_props}


@given(
    image=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    size=st.sampled_from([(16, 16), (12, 20), (21, 15)]),
    crop_mode=st.sampled_from(["center", "center_floor", "squash", "border"]),
    crop_pct=st.sampled_from([0.875, 1.0, 1.15]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
)
@example(image=(1, 900), size=(16, 16), crop_mode="center", crop_pct=1.0, interpolation="bicubic")
@example(image=(16, 16), size=(16, 16), crop_mode="center", crop_pct=1.0, interpolation="bicubic")
@example(image=(16, 90), size=(16, 16), crop_mode="squash", crop_pct=1.0, interpolation="bicubic")
@example(image=(90, 16), size=(16, 16), crop_mode="squash", crop_pct=1.0, interpolation="bilinear")
@example(image=(1500, 2000), size=(16, 16), crop_mode="center", crop_pct=0.875, interpolation="bicubic")
def test_the_graph_crops_as_training_does(image, size, **settings):
    preprocessing = view(size, mean=(0.2, 0.5, 0.7), **settings)
    images = np.random.default_rng(0).integers(0, 256, (2, *image, 3), np.uint8)
    expected = preprocessing.crop(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()
    (found,) = onnx_graph.open_session(onnx_graph.crop_graph(preprocessing)).run(None, {"images": images})
    assert np.abs(found - expected).max() <= 2


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_gives_its_own_librarys_probabilities_with_no_store(kind, tmp_path):
    paths = make_photos()
    result = nslabels.export(save_kind(kind), "model.onnx")
    probs = probabilities("model.onnx", paths)
    assert total_variation(probs, own_librarys_probabilities(kind, paths)).mean() < KINDS[kind]
    assert total_variation(probs, nslabels.load_model("model").probabilities(paths)).mean() < 0.002
    assert "generated" in result.notes[0]
    assert not Path("nslabels.db").exists()
    for folder in tmp_path, sys.prefix, Path(torch.__file__).parent:
        assert str(folder).encode() not in Path("model.onnx").read_bytes()


def test_the_printed_lines_run_without_torch_or_nslabels(taught, capsys):
    before = snapshot("nslabels.db")
    result = nslabels.export("model.onnx")
    assert snapshot("nslabels.db") == before
    assert (result.model, result.images, result.agreement) == ("teacher", 48, 1)
    assert result.bytes == Path("model.onnx").stat().st_size
    assert json.loads(metadata("model.onnx")["classes"]) == CLASSES
    onnx.checker.check_model("model.onnx", full_check=True)

    exchange.export(result)
    lines = capsys.readouterr().out.splitlines()[-5:]
    barred = "import sys; sys.modules.update(dict.fromkeys(['torch', 'nslabels', 'timm', 'onnx']))"
    done = subprocess.run([sys.executable, "-c", "\n".join([barred, *lines])], capture_output=True, text=True)
    label, conf = done.stdout.split()
    expected = nslabels.load_model()(lines[2].split("'")[1])
    assert (label, float(conf)) == (expected.label, pytest.approx(expected.conf, abs=1e-3))


def test_merged_classes_are_merged_in_the_file(taught):
    paths = sorted(Path("val").rglob("00.png"))
    blue, green, red = timm_probabilities("nslabels.db/models/teacher", paths).T
    nslabels.classes("merge", "blue", "green", into="cold")
    nslabels.export("teacher", "model.onnx")
    assert json.loads(metadata("model.onnx")["classes"]) == ["cold", "red"]
    assert np.allclose(probabilities("model.onnx", paths), np.column_stack([blue + green, red]), atol=1e-3)


def test_a_graph_that_differs_from_the_model_is_not_written(taught, monkeypatch):
    with_crop = onnx_graph.with_crop
    monkeypatch.setattr(onnx_graph, "with_crop", lambda graph, crop: with_crop(graph, replace(crop, crop_pct=2.0)))
    before = snapshot()
    with pytest.raises(NslabelsError, match="differs from teacher, so nothing was written"):
        nslabels.export("model.onnx")
    assert snapshot() == before


def test_images_that_pillow_alone_would_show_differently_get_a_notice(taught):
    clear = picture(0)
    clear.putalpha(100)
    nslabels.add(write("clear.png", clear), store="other.db")
    (note,) = nslabels.export("nslabels.db/models/teacher", "model.onnx", store="other.db").notes
    assert "clear.png" in note


def test_an_int8_file_is_a_third_of_the_size_and_has_its_own_threshold(taught, capsys, monkeypatch):
    monkeypatch.setattr(onnx_int8, "_MIN_SPEEDUP", 0)
    result = nslabels.export("teacher", "small.onnx", int8=True, min_precision=0.9)
    assert result.bytes < result.int8.fp32_bytes / 3
    assert (result.int8.layers, result.int8.changed, result.int8.val_accuracy) == (1, 0, 1)
    onnx.checker.check_model("small.onnx", full_check=True)
    paths = sorted(Path("val").rglob("*.png"))
    probs = probabilities("small.onnx", paths)
    assert json.loads(metadata("small.onnx")["threshold"])["conf"] == pytest.approx(probs.max(1).min(), abs=1e-6)
    batch = np.stack([Image.open(path) for path in paths])
    together = onnx_graph.runtime().InferenceSession("small.onnx").run(None, {"images": batch})[0]
    assert np.allclose(together, probs, atol=1e-6)
    exchange.export(result)
    assert "On 30 val images: 100.0%" in capsys.readouterr().out


def test_a_transformers_linear_layers_compute_in_int8(taught, monkeypatch):
    monkeypatch.setattr(onnx_int8, "_MIN_SPEEDUP", 0)
    kind = "head on an inner layer"
    assert nslabels.export(save_kind(kind), "small.onnx", int8=True).int8.layers > 0
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("small.onnx").graph.node}
    paths = make_photos()
    assert total_variation(probabilities("small.onnx", paths), own_librarys_probabilities(kind, paths)).mean() < 0.03


def test_where_int8_is_no_faster_only_the_weights_are_stored_so(taught, monkeypatch):
    monkeypatch.setattr(onnx_int8, "_MIN_SPEEDUP", np.inf)
    result = nslabels.export("small.onnx", int8=True)
    assert (result.int8.layers, result.agreement) == (0, 1)
    assert result.bytes < result.int8.fp32_bytes / 2.5
    assert "not worth its errors" in result.notes[0]


@pytest.mark.parametrize(
    ("operator", "shape", "summed"),
    [("Conv", (8, 16, 3, 3), (2, 3)), ("Conv", (8, 64, 1, 1), 1), ("Gemm", (8, 64), 1), ("MatMul", (64, 8), 0)],
)
def test_weights_are_rounded_so_that_their_errors_cancel(operator, shape, summed):
    weights = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    steps, scale = onnx_int8._quantised(weights, operator, 127)
    errors = weights / scale - steps
    assert np.array_equal(steps, steps.astype(np.int8))
    assert (scale.size, np.abs(steps).max()) == (8, 127)
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(summed)).max() < 0.501


def favouring_blue(network):
    """A version of a network that calls everything blue."""
    copy = onnx.load_from_string(network.SerializeToString())
    onnx_int8._add_to_logits(copy, np.array([50, 0, 0], np.float32))
    return onnx_int8.Quantised(copy, 1.0)


def test_int8_gives_way_to_a_more_careful_version(taught, monkeypatch):
    monkeypatch.setattr(onnx_int8, "versions", lambda net, *_: [favouring_blue(net), onnx_int8.Quantised(net, 0.0)])
    assert nslabels.export("small.onnx", int8=True).int8.layers == 0


@pytest.mark.parametrize(
    ("only_blue", "message"),
    [(False, r"changes \d+ of 72 confident labels"), (True, r"costs 66\.7 points on val \(20 of 30")],
)
def test_int8_is_refused_if_it_changes_labels_or_costs_accuracy(taught, monkeypatch, only_blue, message):
    monkeypatch.setattr(onnx_int8, "versions", lambda network, *_: [favouring_blue(network)])
    options = {}
    if only_blue:  # so that only val shows the harm
        for number in range(100):
            write(f"blue/{number}.png", picture([7, number], colour=(50, 50, 200)))
        nslabels.add("blue", store="other.db")
        options = {"store": "other.db", "val_data": "val"}
    with pytest.raises(NslabelsError, match=message):
        nslabels.export("nslabels.db/models/teacher", "small.onnx", int8=True, **options)
    assert not Path("small.onnx").exists()


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        ("teachr", {}, "Did you mean teacher"),
        ("nslabels.db/models/teacher", {"int8": True, "store": "none.db"}, "at least 100 of your images"),
        ("teacher", {"min_precision": 0.98}, "at least 149"),
    ],
)
def test_a_refusal_changes_nothing(taught, what, options, message):
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.export(what, "model.onnx", **options)
    assert snapshot() == before
