"""Every command that runs a model, on a GPU against the CPU. Without one, test_pretend_gpu.py runs these."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import nslabels
from helpers import CLASSES, COLOURS, encoded, picture, rows, stop_at, view, write
from nslabels.progress import Reporter
from nslabels.store import Store, features
from nslabels.store.images import Images
from nslabels.store.reader import ImageReader
from nslabels.trainer import checkpoint, data
from nslabels.trainer.augment import Augment
from nslabels.vision import doctor, models
from nslabels.vision.device import pick_device
from nslabels.vision.fast_paths import HALF_LIMIT, PLAIN, FastPath, compare
from nslabels.vision.loader import LOADING_PATHS, Loader
from nslabels.vision.predictor import Predictor

DEVICE = pick_device(None)
NVIDIA = DEVICE.type == "cuda" and not torch.version.hip
PRETEND = sys.modules.get("pretend_cuda")
STUDENT = {"steps": 12 if PRETEND else 60, "batch_size": 16}
FALLBACKS = ("Running without", "Pillow decodes", "did not load", "overflow", "ran out of memory", "can't use")
pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")


@pytest.fixture(scope="session")
def photo_folder(tmp_path_factory):
    """A store of JPEGs of several sizes and some PNGs, with a teacher and its labels from the CPU in fp32."""
    folder = tmp_path_factory.getbasetemp() / "photos"
    if folder.exists():  # pytest calls this again for each file that imports it
        return folder
    options = {"store": folder / "nslabels.db", "device": "cpu", "precision": "fp32"}
    for seed, (split, count) in enumerate({"labeled": 6, "val": 6, "unlabeled": 14}.items()):
        for index, name in enumerate(CLASSES):
            for number in range(count):
                image = picture([seed, index, number], (140 + 8 * (number % 3), 130), COLOURS[name])
                format = "JPEG" if number % 5 else "PNG"
                write(folder / split / name / f"{number}.{format}", encoded(image, format))
        nslabels.add(folder / split, as_=split, store=options["store"])
    nslabels.train(name="teacher", model="nsnet16", img_size=24, steps=40, batch_size=16, color=False, **options)
    nslabels.infer(**options)
    return folder


@pytest.fixture
def photos(photo_folder, tmp_path):
    shutil.copytree(photo_folder, tmp_path, dirs_exist_ok=True)


@pytest.fixture(autouse=True)
def strict(request, monkeypatch):
    """Fail on a fault that the pretend device has seen, and on any fallback, unless the test has planted it."""
    notes, note = [], Reporter.note
    monkeypatch.setattr(Reporter, "note", lambda self, text: notes.append(text) or note(self, text))
    if PRETEND:
        PRETEND.ledger.clear()
    yield notes
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    if "planted" not in request.fixturenames:
        assert not (PRETEND and PRETEND.ledger.faults)
        assert not [text for text in notes if any(words in text for words in FALLBACKS)]


@pytest.fixture
def backbone(photos):
    """The options that name a small untrained vision transformer."""
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=0, depth=2)
    timm.models.save_for_hf(network, "backbone", safe_serialization=True)
    return {"model": "backbone", "img_size": 32}


@pytest.fixture
def on_cpu(photos):
    """The options with which a command does the same on the CPU, in a copy of the store."""
    shutil.copytree("nslabels.db", "cpu.db")
    return {"store": "cpu.db", "device": "cpu", "precision": "fp32"}


def assert_labels_agree(first, second, limit=0.005):
    ((count, tv),) = rows(f"SELECT count(*), avg(tv) FROM drift({first}, {second})")
    assert count == 60 and tv < limit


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
    write("pool/small.jpg", encoded(picture(0, (64, 64)), "JPEG"))
    write("pool/sliver.jpg", encoded(picture(0, (2600, 130)), "JPEG"))
    write("pool/huge.jpg", encoded(picture(0, (2400, 1800)), "JPEG"))
    write("pool/other.png", image)
    nslabels.add("pool")
    images = Images(Store.open())
    paths = LOADING_PATHS if NVIDIA else None
    loader = Loader(ImageReader(images), view(64, crop_pct=0.9), DEVICE, paths)
    on_gpu = loader.load(images.ids("true"))
    on_cpu = Loader(ImageReader(images), view(64, crop_pct=0.9), torch.device("cpu"), PLAIN).load(on_gpu.ids)
    assert [Path(failure.path).name for failure in on_gpu.failures] == ["broken.jpg"]
    assert (on_cpu.pixels.float() - on_gpu.claim().cpu()).abs().mean((1, 2, 3)).max() < 1.5
    # The broken file has taken no other with it. The sliver is resized by torch.
    assert not NVIDIA or (loader.used[FastPath.NVJPEG], loader.used[FastPath.KERNEL]) == (22, 21)


def test_augmentation_is_the_same_as_on_the_cpu():
    augment = Augment(min_crop=0.4, shift=0.1, hflip=0.5, vflip=0.5, ops=2, magnitude=10, color=True, cutout=0.5)
    images = torch.from_numpy(np.stack([picture(n, (40, 32)) for n in range(128)])).permute(0, 3, 1, 2)
    on_cpu, on_gpu = (augment(x, (32, 32), np.random.default_rng(0)).cpu() for x in (images, images.to(DEVICE)))
    assert (on_cpu - on_gpu).abs().mean() < 0.1


@pytest.mark.parametrize("options", [{}, {"precision": "fp32"}, {"compile": True}, {"keep_crops": True}], ids=str)
def test_infer_gives_the_cpus_labels(photos, options):
    result = nslabels.infer(batch_size=16, **options)
    assert result.device == str(DEVICE) and result.precision == options.get("precision", "fp16")
    assert_labels_agree(1, 2)


@pytest.mark.parametrize("gpus", [{"device": "cuda:1"}, {"devices": 2}], ids=str)
def test_infer_on_a_second_gpu(photos, gpus):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    nslabels.infer(batch_size=8, **gpus)
    assert_labels_agree(1, 2)
    assert not PRETEND or (PRETEND.ledger.gpus == {1 if "device" in gpus else 0} and PRETEND.ledger.resized)


def test_the_main_job(photos):
    nslabels.infer(batch_size=16)
    nslabels.query("conf > 0.3", balance=130_000)
    result = nslabels.train("manifest.lance", **STUDENT)
    assert result.device == str(DEVICE) and result.val_accuracy > 0.9


@pytest.mark.parametrize("options", [{"compile": True}, {"precision": "fp16"}, {"precision": "fp32"}], ids=str)
def test_a_student_learns_from_streamed_images(photos, monkeypatch, options):
    monkeypatch.setattr(data.TrainLoader, "cache", lambda *_: None)
    nslabels.query()
    assert nslabels.train("manifest.lance", **STUDENT, **options).val_accuracy > 0.9
    assert not PRETEND or PRETEND.ledger.resized > 100


def test_a_stopped_training_resumes(backbone, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)
    options = {"steps": 3, "batch_size": 8, "precision": "fp16"} | backbone  # which has a loss scaler to restore
    with pytest.raises(KeyboardInterrupt):
        nslabels.train(progress=stop_at(8), **options)
    result = nslabels.train(**options)
    assert "Resuming after step 1 of 3." in result.notes and result.val_accuracy > 0.9


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"devices": 2}], ids=str)
def test_a_run_keeps_its_accuracy(photos, options):
    if options and PRETEND:
        pytest.skip("needs NCCL and real compilation")
    if options.get("devices", 1) > max(1, torch.cuda.device_count()):
        pytest.skip("needs two GPUs")
    result = nslabels.run(teacher="teacher", relabels=2, **STUDENT, **options)
    assert min(score.accuracy for score in result.models) > 0.9 and nslabels.verify().ok


def test_eval_and_robustness_are_the_same_as_on_the_cpu(photos):
    slow = not PRETEND and find_spec("imagecorruptions") is not None
    stress = {"corruptions": slow, "perturbations": slow, "attack": True, "pgd_steps": 2, "limit": 3}
    on_cpu, on_gpu = (nslabels.eval(device=name, precision="fp32", **stress) for name in ("cpu", None))
    assert on_cpu.models[0].accuracy == on_gpu.models[0].accuracy
    rates = [name not in ("ce", "fr", "mce", "mfr") for name in on_cpu.robustness["measure"].to_pylist()]
    assert np.abs(on_cpu.robustness["value"].to_numpy() - on_gpu.robustness["value"].to_numpy())[rates].mean() < 0.01


def test_pixels_that_are_already_cropped_get_the_cpus_classes(photos):
    teacher = models.load(Store.open(), "teacher")
    pixels = torch.from_numpy(np.stack([picture(0, colour=COLOURS[name]) for name in CLASSES])).permute(0, 3, 1, 2)
    assert Predictor(teacher, DEVICE, "fp16", Reporter()).classify(pixels).tolist() == [0, 1, 2]


def test_predict_and_load_model_give_the_cpus_labels(on_cpu):
    expected = nslabels.predict("unlabeled", **on_cpu).rows
    result = nslabels.predict("unlabeled", batch_size=16)
    assert result.device == str(DEVICE) and (not PRETEND or PRETEND.ledger.resized > 30)
    assert result.rows["label"] == expected["label"]
    assert np.abs(result.rows["conf"].to_numpy() - expected["conf"].to_numpy()).mean() < 0.005
    loaded = nslabels.load_model()
    assert str(DEVICE) in repr(loaded)
    assert [each.label for each in loaded(expected["path"].to_pylist())] == expected["label"].to_pylist()


def test_embed_gives_the_cpus_features(backbone, on_cpu):
    assert nslabels.embed(**backbone).device == str(DEVICE)
    nslabels.embed(**backbone, **on_cpu)
    ours, theirs = (features.tables_of(Store.open(store))[-1] for store in (None, "cpu.db"))
    ids = np.arange(78)
    assert (
        max(compare(ours.take(ids, name), theirs.take(ids, name), HALF_LIMIT).distance for name in ours.layers) < 0.01
    )


def test_a_head_on_frozen_features_gives_the_cpus_labels(backbone, on_cpu):
    for where in ({}, on_cpu):
        assert nslabels.train(frozen=True, name="head", **backbone, **where).val_accuracy > 0.9
        nslabels.infer(teacher="head", **where)
    ours, theirs = (
        np.array(rows("SELECT label_id, conf FROM latest ORDER BY id", store=at)) for at in (None, "cpu.db")
    )
    assert (ours[:, 0] == theirs[:, 0]).all() and np.abs(ours - theirs)[:, 1].mean() < HALF_LIMIT


def test_a_run_from_frozen_features_fine_tunes_the_backbone(backbone):
    result = nslabels.run(frozen=True, relabels=1, control=False, **backbone, **STUDENT | {"steps": 4})
    assert min(score.accuracy for score in result.models) > 0.9 and len(result.models) == 2


def test_features_and_their_distances_are_the_same_as_on_the_cpu(on_cpu):
    nslabels.infer(embeddings=True, **on_cpu)
    nslabels.infer(embeddings=True, batch_size=16)
    assert_labels_agree(1, 2)
    ours, theirs = (np.array(rows("SELECT distance FROM latest ORDER BY id", store=at)) for at in (None, "cpu.db"))
    assert np.abs(ours - theirs).mean() < 0.05 * theirs.mean()


def test_doctor_finds_every_path_in_use(photos, monkeypatch):
    monkeypatch.setattr(doctor, "STAGE_SECONDS", 0)
    result = nslabels.doctor(batch_size=16, compile=DEVICE.type == "cuda")
    assert result.ok and result.distance_from_cpu < 1e-3 and min(result.rates.values()) > 0
    off = [row["path"] for row in result.paths.to_pylist() if not row["in_use"]]
    assert not NVIDIA or off == [FastPath.OPENVINO.value, FastPath.INT8.value]
