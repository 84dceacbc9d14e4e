"""What only the pretend device can show: how often the host waits, and that planted faults are caught.

test_pretend_gpu.py runs these in a process of their own.
"""

import contextlib
import sys
import time

import numpy as np
import pretend_cuda
import pytest
import torch
from pretend_cuda import Fault, ledger
from test_gpu import assert_labels_agree, photo_folder, photos, strict  # noqa: F401

import nslabels
from helpers import encoded, picture, rows, write
from nslabels.trainer import checkpoint, data
from nslabels.vision import backend, device, doctor, hardware, libraries, loader

pytestmark = pytest.mark.usefixtures("photos")


@pytest.fixture
def planted(monkeypatch):
    """A `monkeypatch` for a test that expects faults or fallbacks."""
    yield monkeypatch
    libraries.resize_kernel.cache_clear()
    device._kernel_failure.cache_clear()


def more_syncs(small, large):
    """Where the host waits more often in the large job, and how often."""
    counts = []
    for job in (small, large):
        ledger.clear()
        job()
        counts.append(ledger.syncs.copy())
    return dict(counts[1] - counts[0])


def test_the_host_waits_once_for_each_batchs_results():
    # 60 images are 4 batches or 8. The loading threads wait too: in nvJPEG, after it, and for their batch.
    extra = more_syncs(lambda: nslabels.infer(batch_size=16), lambda: nslabels.infer(batch_size=8))
    assert extra.pop("encoder.<lambda>") == 4 and sum(extra.values()) <= 3 * 4
    assert all(place.startswith("loader.") for place in extra)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_host_does_not_wait_within_a_step(monkeypatch, streamed):
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", time.perf_counter())  # so only the first and last are reported
    monkeypatch.setattr(checkpoint, "_CURVE_POINTS", 1)
    if streamed:
        monkeypatch.setattr(data.TrainLoader, "cache", lambda *_: None)
    options = {"model": "nsnet16", "img_size": 16, "batch_size": 18}
    extra = more_syncs(lambda: nslabels.train(steps=2, **options), lambda: nslabels.train(steps=5, **options))
    assert all(place.startswith("loader.") for place in extra) and sum(extra.values()) <= 3 * 3 * streamed, extra


def test_cudnn_tunes_for_two_batch_sizes_at_most(monkeypatch):
    monkeypatch.setattr("nslabels.vision.encoder.BLOCK", 19)  # so that batches end at many sizes
    nslabels.infer(batch_size=16)
    assert ledger.tuned_batches == {16, 2} and ledger.resized == ledger.decoded > 40


def without_waiting(self):
    return torch.cuda.stream(torch.cuda.Stream(self.device))


FAULTS = {
    "Missing record_stream": [(loader.Batch, "claim", lambda self: self.pixels)],
    "Missing stream sync": [(hardware.Cuda, "loading", without_waiting)],
    "Mixed devices": [(backend.Backend, "eager", lambda self, paths: self._plain)],
    "TF32": [(hardware.Cuda, "true_fp32", lambda self: contextlib.nullcontext())],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_pretend_device_catches_a_planted_fault(planted, fault):
    for patch in FAULTS[fault]:
        planted.setattr(*patch)
    with pytest.raises(Fault, match=fault):
        nslabels.infer()


def test_the_pretend_device_spoils_results_that_are_not_waited_for(planted):
    planted.setattr(hardware.Cuda, "download", lambda self, tensor: lambda: tensor.to("cpu", non_blocking=True))
    with contextlib.suppress(Exception), np.errstate(invalid="ignore"):
        nslabels.infer()
    assert rows("SELECT count(*) FROM labels WHERE iteration = 2 AND conf <= 1") == [(0,)]


def test_the_pretend_device_counts_a_planted_sync(planted):
    run = backend.Backend.run
    planted.setattr(backend.Backend, "run", lambda *arguments: (out := run(*arguments), out.sum().item())[0])
    extra = more_syncs(lambda: nslabels.infer(batch_size=16), lambda: nslabels.infer(batch_size=8))
    assert extra["encoder._results"] == 4


def raising(*arguments, **options):
    raise RuntimeError("planted")


def swapping_channels(encoded, mode, device, decode=pretend_cuda.decode_jpegs):
    images = decode(encoded, mode, device)
    for image in images:
        image.values_on_host.copy_(image.values_on_host.flip(0))
    return images


def leaving_black(*arguments):
    pass


def replaying_its_first_input(network, **options):
    seen = []
    return lambda x: network(seen.append(x) or seen[0])


@pytest.mark.parametrize(
    ("target", "stand_in", "notice"),
    [
        ("pretend_cuda.decode_jpegs", raising, "nvJPEG: it failed with RuntimeError: planted"),
        ("pretend_cuda.decode_jpegs", swapping_channels, "nvJPEG: on 16 of the images, its mean total variation"),
        ("pretend_cuda.launch_resize", raising, "the resize kernel: it failed with RuntimeError: planted"),
        ("pretend_cuda.launch_resize", leaving_black, "the resize kernel: on 16 of the images"),
        ("torch.compile", replaying_its_first_input, "compilation: on 16 of the images"),
    ],
)
def test_a_faulty_fast_path_is_dropped_with_one_notice_and_the_labels_are_right(planted, target, stand_in, notice):
    planted.setattr(target, stand_in)
    notes = nslabels.infer(compile=True).notes
    assert [note.startswith(f"Running without {notice}") for note in notes if "Compiling" not in note] == [True]
    assert_labels_agree(1, 2)


def test_a_training_drops_a_faulty_decoder_too(planted):
    planted.setattr(pretend_cuda, "decode_jpegs", swapping_channels)
    notes = nslabels.train(model="nsnet16", img_size=16, steps=1, batch_size=8).notes
    assert sum(note.startswith("Running without nvJPEG") for note in notes) == 1


def test_a_decoder_that_fails_later_says_so_once(planted):
    def progress(event):
        if getattr(event, "task", None) == "Labelling":
            planted.setattr(pretend_cuda, "decode_jpegs", raising)

    (note,) = nslabels.infer(progress=progress).notes
    assert note.startswith("Pillow decodes some JPEGs in place of nvJPEG") and "planted" in note
    assert_labels_agree(1, 2)


def test_a_batch_that_does_not_fit_is_halved(planted):
    compute = pretend_cuda._compute

    def with_little_memory(op, args, kwargs):
        if op is torch.ops.aten.convolution.default and len(args[0]) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return compute(op, args, kwargs)

    planted.setattr(pretend_cuda, "_compute", with_little_memory)
    assert nslabels.infer(batch_size=32).notes == ["cuda:0 ran out of memory, so the batch is now 16."]
    assert_labels_agree(1, 2)


def test_without_triton_the_gpu_still_decodes(planted):
    libraries.resize_kernel.cache_clear()
    planted.setitem(sys.modules, "nslabels.vision.resize_kernel", None)
    (note,) = nslabels.infer().notes
    assert note.startswith("Triton did not load") and "Install" in note and ledger.decoded > 40 and not ledger.resized
    assert_labels_agree(1, 2)


def test_under_rocm_the_host_decodes(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda.get_device_properties(), "gcnArchName", "gfx942", raising=False)
    assert nslabels.infer().notes == [] and not ledger.decoded
    assert_labels_agree(1, 2)


def test_small_jpegs_stay_on_the_host():
    for number in range(20):
        write(f"small/{number}.jpg", encoded(picture(number, (64, 64)), "JPEG"))
    nslabels.infer("small", teacher="nslabels.db/models/teacher", store="small.db")
    assert not ledger.decoded


def test_doctor_fails_a_gpu_that_computes_wrongly(planted):
    compute = pretend_cuda._compute
    planted.setattr(doctor, "STAGE_SECONDS", 0)
    wrong = torch.ops.aten.addmm.default
    planted.setattr(
        pretend_cuda, "_compute", lambda op, *rest: -compute(op, *rest) if op is wrong else compute(op, *rest)
    )
    result = nslabels.doctor()
    assert not result.ok and result.distance_from_cpu > 0.5


def test_a_card_that_torch_has_no_code_for_is_passed_over(planted):
    planted.setattr(device, "_DRIVER_FILES", {"NVIDIA": "nslabels.db"})
    planted.setattr(pretend_cuda, "_compute", raising)
    device._kernel_failure.cache_clear()
    result = nslabels.infer()
    assert result.device == "cpu" and "can't use: planted. Free the card, or install" in result.notes[0]
