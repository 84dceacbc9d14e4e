"""OpenVINO behind the inference pipeline: the same answers, its cache, its fallback, and no telemetry."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import nslabels
from helpers import CLASSES, CPU, make_folder, rows, save_teacher, view
from nslabels.progress import Reporter
from nslabels.store import Store, features
from nslabels.vision import backend, cpu_runtime, fast_paths
from nslabels.vision.backbone import _Layers
from nslabels.vision.backend import Backend
from nslabels.vision.fast_paths import HALF_LIMIT, PLAIN, FastPath, compare
from nslabels.vision.hardware import Hardware

OPENVINO = frozenset({FastPath.OPENVINO})
PIXELS = torch.randint(256, (5, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
TINY_VIT = {"img_size": 32, "patch_size": 8, "depth": 2, "embed_dim": 48}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "nslabels" / "openvino"


@pytest.fixture
def traces(monkeypatch):
    calls, trace = [], cpu_runtime._trace
    monkeypatch.setattr(cpu_runtime, "_trace", lambda *arguments: calls.append(1) or trace(*arguments))
    return calls


def create(name="nsnet16", seed=0, **options):
    torch.manual_seed(seed)
    return timm.create_model(name, **options).eval()


def test_a_signal_is_still_handled_after_runners_are_freed_in_any_order():
    graph = cpu_runtime.convert(torch.nn.Conv2d(3, 2, 1), (1, 3, 4, 4), keep=False)
    first, second = (cpu_runtime.Runner(graph, "fp32", 1, 1) for _ in range(2))
    del first, second
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert seen == [signal.SIGUSR1]


def backend_of(network, precision="fp32", preprocessing=None, **options):
    return Backend(network, preprocessing or view(32), CPU, precision, Reporter(), name="it", batch_size=4, **options)


@torch.no_grad()
def agrees(ways):
    ours, plain = ways.run(OPENVINO, PIXELS), ways.run(PLAIN, PIXELS)
    return ours.shape == plain.shape and (ours - plain).abs().max() < 1e-4 * plain.abs().max()


@pytest.mark.parametrize(("name", "options"), [("test_efficientnet", {}), ("vit_tiny_patch16_224", TINY_VIT)])
def test_every_layer_of_a_backbone_agrees_in_whole_and_short_batches(name, options):
    assert agrees(backend_of(_Layers(create(name, **options))))


def test_half_precision_leaves_the_logits_all_their_digits():
    logits = backend_of(create(num_classes=50), "bf16").run(OPENVINO | {FastPath.HALF}, PIXELS)
    assert (logits.bfloat16() != logits).float().mean() > 0.9


def test_it_is_chosen_by_the_size_of_the_job():
    with torch.device("meta"):
        resnet = backend_of(timm.create_model("resnet50"), preprocessing=view(224))
    assert not resnet.repays_compiling("fp32", 50, 50) and resnet.repays_compiling("fp32", 1000, 1)


def test_a_conversion_is_reused_for_the_same_network_only(traces, cache):
    assert agrees(backend_of(create())) and agrees(backend_of(create())) and len(traces) == 1
    assert agrees(backend_of(create(seed=1))) and len(traces) == 2
    tokens, means = (create("vit_tiny_patch16_224", **TINY_VIT) for _ in range(2))
    means.global_pool = "avg"
    assert agrees(backend_of(tokens)) and agrees(backend_of(means)) and len(traces) == 4
    assert agrees(backend_of(create(seed=2), frozen=False)) and len(list(cache.iterdir())) == 4


@pytest.mark.parametrize("file", ["model.xml", "model.bin"])
def test_a_damaged_conversion_is_made_again(traces, cache, file):
    assert agrees(backend_of(create()))
    (entry,) = cache.iterdir()
    (entry / file).write_bytes((entry / file).read_bytes()[:100])
    assert agrees(backend_of(create())) and agrees(backend_of(create())) and len(traces) == 2


def test_the_cache_drops_the_least_recently_used_and_may_be_unwritable(cache, traces, monkeypatch):
    agrees(backend_of(create()))
    (first,) = cache.iterdir()
    monkeypatch.setattr(cpu_runtime, "CACHE_BYTES", 2.5 * sum(map(os.path.getsize, first.iterdir())))
    for seed in (1, 0, 2):
        agrees(backend_of(create(seed=seed)))
    assert len(traces) == 3 and len(list(cache.iterdir())) == 2 and first.exists()
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    assert agrees(backend_of(create()))


def test_infer_and_embed_give_torchs_answers(taught):
    torch.set_num_threads(2)
    nslabels.infer(precision="fp32")
    by_openvino = nslabels.infer(precision="fp32", compile=True, batch_size=7)
    assert (by_openvino.runtime, by_openvino.notes) == ("openvino", [])
    assert rows("SELECT runtime FROM iterations WHERE iteration > 1 ORDER BY iteration") == [("torch",), ("openvino",)]
    assert rows("SELECT count(*), max(tv) < 1e-4 FROM drift(2, 3)") == [(120, True)]
    embedded = nslabels.embed(model="teacher", compile=True)
    assert (embedded.runtime, embedded.images, embedded.notes) == ("openvino", 138, [])


_THREE_CONVERSIONS = """
import torch
from nslabels.vision import cpu_runtime

class Network(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward

# torch can't export the second, and OpenVINO lacks the operation of the third.
for forward in lambda x: x + 1, lambda x: x if x.sum() > 0 else -x, lambda x: torch.special.airy_ai(x):
    try:
        graph = cpu_runtime.convert(Network(forward), (1, 3, 4, 4), keep=False)
        cpu_runtime.Runner(graph, "fp32", 1, 1)(torch.zeros(1, 3, 4, 4))
        print("ran")
    except Exception:
        print("failed")
"""


def refuse(*_):
    raise RuntimeError("no such operation")


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [
        ("__init__", refuse, "no such operation"),
        ("__call__", lambda _, pixels: torch.zeros(len(pixels), 3), "total variation"),
    ],
)
def test_torch_takes_over_with_a_notice(taught, monkeypatch, method, fault, reason):
    monkeypatch.setattr(cpu_runtime.Runner, method, fault)
    result = nslabels.infer(compile=True)
    (note,) = result.notes
    assert result.runtime == "torch" and note.startswith("Running without OpenVINO") and reason in note
    assert np.max(rows("SELECT tv FROM drift(1, 2)")) < 1e-2


def test_no_library_prints_when_a_conversion_works_or_fails():
    """In a process of its own, since pytest takes over the loggers and the warnings."""
    done = subprocess.run([sys.executable, "-c", _THREE_CONVERSIONS], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("ran\nfailed\nfailed\n", "")


@pytest.fixture
def transformer(monkeypatch):
    """The options that embed with a small transformer, on a CPU with VNNI and no bf16, for which every job is long."""
    monkeypatch.setattr(cpu_runtime, "has_int8", lambda: True)
    monkeypatch.setattr(Hardware, "precision", lambda *_, **__: "fp32")
    monkeypatch.setattr(backend, "_OPENVINO_FROM", 0)
    network = create("vit_tiny_patch16_224", **TINY_VIT | {"embed_dim": 192})
    network.pretrained_cfg["input_size"] = 3, 32, 32
    timm.models.save_for_hf(network, "vit", model_args=TINY_VIT | {"embed_dim": 192}, safe_serialization=True)
    nslabels.add(make_folder(Path("pool"), {"red": 6}, 0))
    return {"model": "vit", "device": "cpu"}


def final_features(store=None):
    (table,) = features.tables_of(Store.open(store))
    return table.take(table.ids, "final")


def test_int8_features_are_close_and_do_not_depend_on_the_job(transformer, monkeypatch):
    assert nslabels.embed(**transformer).precision == "int8"
    nslabels.add(make_folder(Path("more"), {"blue": 3}, 1))
    monkeypatch.setattr(backend, "_OPENVINO_FROM", np.inf)
    more = nslabels.embed(**transformer, int8=False)
    assert more.embedded == 3 and "New ones are in int8 too" in more.notes[0]
    for store, options in {"whole.db": {"int8": True}, "exact.db": {"precision": "fp32", "compile": True}}.items():
        nslabels.add("pool", store=store)
        nslabels.add("more", store=store)
        nslabels.embed(**transformer, **options, store=store)
    assert compare(final_features(), final_features("whole.db"), 1).distance < 1e-5
    assert 1e-3 < compare(final_features(), final_features("exact.db"), 1).distance < HALF_LIMIT


def test_a_table_in_fp32_gets_no_rows_in_int8(transformer, monkeypatch):
    monkeypatch.setattr(cpu_runtime, "quantized", refuse)
    assert nslabels.embed(**transformer, int8=False).notes == []
    nslabels.add(make_folder(Path("more"), {"blue": 3}, 1))
    result = nslabels.embed(**transformer, int8=True)
    assert result.embedded == 3 and result.precision == "fp32"
    (note,) = result.notes
    assert note.startswith("6 images had features already, which stay in fp32.")


def test_int8_that_is_too_far_off_or_no_faster_is_dropped(transformer, monkeypatch):
    monkeypatch.setattr(fast_paths, "HALF_LIMIT", 1e-4)
    result = nslabels.embed(**transformer)
    assert (result.precision, result.runtime) == ("fp32", "openvino") and "without int8: on 6" in result.notes[0]
    result = nslabels.embed(model=save_teacher("convolutional", CLASSES), int8=True, device="cpu")
    assert result.precision == "fp32" and "mostly linear layers" in result.notes[0]


_FAKE_TELEMETRY = """
calls = []
class Telemetry:
    def __init__(self, *_, **__): calls.append("start")
    def send_event(self, *event, **_): calls.append(event)
"""
_WITH_AND_WITHOUT_THE_CALLERS_IMPORT = """
import importlib, sys
import torch
from nslabels.vision import cpu_runtime

def run():
    graph = cpu_runtime.convert(torch.nn.Conv2d(3, 2, 1), (1, 3, 4, 4), keep=True)
    cpu_runtime.Runner(graph, "fp32", 1, 1)(torch.zeros(1, 3, 4, 4, dtype=torch.uint8))

assert "openvino" not in sys.modules
run()
assert sys.modules.pop("openvino_telemetry") is None

for name in [name for name in sys.modules if name.startswith("openvino.tools.ovc")]:
    del sys.modules[name]
cpu_runtime.openvino().convert_model = importlib.import_module("openvino.tools.ovc").convert_model
from openvino_telemetry import calls
assert calls, "OpenVINO no longer reports through this package, so this test sees nothing"
calls.clear()
run()
assert not calls
"""


def test_no_telemetry_is_sent():
    """A package that only records its calls stands in for the one that sends them."""
    Path("openvino_telemetry").mkdir()
    Path("openvino_telemetry/__init__.py").write_text(_FAKE_TELEMETRY)
    Path("openvino_telemetry/backend.py").write_text("backend_ga4 = None")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), *sys.path])}
    subprocess.run([sys.executable, "-c", _WITH_AND_WITHOUT_THE_CALLERS_IMPORT], check=True, env=environment)
