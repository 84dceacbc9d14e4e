import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import nslabels
from helpers import (
    CLASSES,
    encoded,
    make_folder,
    picture,
    rows,
    save_teacher,
    snapshot,
    stored_probabilities,
    timm_probabilities,
    total_variation,
    write,
)
from nslabels import NslabelsError, Progress
from nslabels.store import labels
from nslabels.vision import backend, encoder

LETTERS = list("abcde")


@pytest.fixture
def photos():
    for number in range(12):
        image = picture(number, (40 + 7 * number, 90 - 3 * number))
        write(f"photos/{number:02}.{('png', 'jpg')[number % 2]}", encoded(image, ("PNG", "JPEG")[number % 2]))
    return "photos"


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("nsnet16", {"mean": (0.3, 0.5, 0.6), "std": (0.2, 0.3, 0.4), "crop_pct": 0.9}),
        ("test_resnet", {"input_size": (3, 64, 64), "crop_pct": 0.875, "interpolation": "bilinear"}),
        ("test_efficientnet", {"input_size": (3, 64, 64), "crop_mode": "squash"}),
        ("test_vit", {}),
    ],
)
def test_labels_equal_timms_own(photos, architecture, config):
    teacher = save_teacher("teacher", LETTERS, architecture, **config)
    nslabels.infer(photos, teacher=teacher, precision="fp32", batch_size=5)
    paths, ours = stored_probabilities()
    theirs = timm_probabilities(teacher, paths)
    # A random network magnifies the resize's rounding, so the bar is the distance between different images.
    assert total_variation(ours, theirs).mean() < total_variation(ours, np.roll(theirs, 1, 0)).mean() / 30

    label, conf, margin, entropy = zip(
        *rows("SELECT label, conf, margin, entropy FROM latest ORDER BY id"), strict=True
    )
    ranked = np.sort(ours, axis=1)
    assert list(label) == [LETTERS[index] for index in ours.argmax(1)]
    assert np.allclose([conf, margin], [ranked[:, -1], ranked[:, -1] - ranked[:, -2]], atol=1e-6)
    assert np.allclose(entropy, -(ours * np.log(ours)).sum(1), atol=1e-5)


def test_a_grey_teacher(photos):
    config = {"input_size": (1, 32, 32), "mean": (0.5,), "std": (0.25,)}
    teacher = save_teacher("teacher", LETTERS, model_args={"in_chans": 1}, **config)
    nslabels.infer(photos, teacher=teacher, precision="fp32")
    paths, ours = stored_probabilities()
    assert total_variation(ours, timm_probabilities(teacher, paths, "L")).mean() < 0.02


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close(photos, precision):
    teacher = save_teacher("teacher", LETTERS)
    nslabels.infer(photos, teacher=teacher, precision="fp32")
    nslabels.infer(teacher=teacher, precision=precision)
    assert 0 < rows("SELECT avg(tv) FROM drift(1, 2)")[0][0] < 0.03


def test_an_overflow_in_half_precision_is_redone_in_full(photos):
    teacher = save_teacher("teacher", LETTERS, change=lambda network: network.stem[0].weight.mul_(1e6))
    nslabels.infer(photos, teacher=teacher, precision="fp32")
    nslabels.infer(teacher=teacher, precision="fp16")
    assert rows("SELECT count(*), max(tv) < 1e-4 FROM drift(1, 2)") == [(12, True)]


def test_imagenet_classes_get_distinct_readable_names(photos):
    network = timm.create_model("test_resnet.r160_in1k")
    timm.models.save_for_hf(network, "teacher", safe_serialization=True)
    assert nslabels.infer(photos, teacher="teacher").top_k == 16
    names = [name for (name,) in rows("SELECT label FROM classes ORDER BY label_id")]
    assert (len(set(names)), names[1], names[134]) == (1000, "goldfish", "crane (n02012849)")


def test_pool_and_val_are_labelled_and_history_follows_names(taught):
    write("pool/new.png", picture(99))
    save_teacher("other", CLASSES[::-1], seed=3)
    nslabels.infer("pool", teacher="other")
    nslabels.infer(teacher="teacher")
    assert rows("SELECT split, count(*) FROM latest GROUP BY ALL ORDER BY 1") == [("unlabeled", 91), ("val", 30)]
    select = "SELECT id, label, conf, prev_label, prev_conf, flips FROM labels WHERE iteration = {}"
    first, second, third = ({row[0]: row[1:] for row in rows(select.format(number))} for number in (1, 2, 3))
    for image, (label, _, *history) in second.items():
        assert history == ([*first[image][:2], int(label != first[image][0])] if image in first else [None] * 3)
    assert all(third[image][4] == 2 * second[image][4] for image in first)
    assert any(third[image][4] for image in first)


def test_changed_and_missing_files_are_reported_and_shift_nothing(taught):
    write("pool/red/03.png", picture(1234))
    os.rename("pool/blue/07.png", "aside.png")
    assert nslabels.infer().failed == 2
    assert rows("SELECT count(*), max(tv) < 1e-2 FROM drift(1, 2)") == [(118, True)]
    assert [reason[:7] for (reason,) in rows("SELECT reason FROM failures ORDER BY path")] == ["can't b", "has cha"]
    os.rename("aside.png", "pool/blue/07.png")
    nslabels.infer()
    assert len(rows("FROM failures")) == 1


def test_a_jpeg_that_is_broken_inside_fails_alone(photos):
    data = bytearray(Path("photos/03.jpg").read_bytes())
    data[data.index(b"\xff\xc4") + 5] = 0xFF  # a Huffman table, which `add` does not read
    write("photos/03.jpg", bytes(data))
    teacher = save_teacher("teacher", LETTERS)
    result = nslabels.infer(photos, teacher=teacher, precision="fp32")
    assert (result.added.added, result.images, result.failed) == (12, 11, 1)
    paths, ours = stored_probabilities()
    assert total_variation(ours, timm_probabilities(teacher, paths)).max() < 0.01


def interrupt_after(images):
    def progress(event):
        if isinstance(event, Progress) and event.done >= images:
            raise KeyboardInterrupt

    return progress


def test_an_interrupted_iteration_is_hidden_and_then_resumed(taught, monkeypatch):
    monkeypatch.setattr(labels, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(encoder, "BLOCK", 16)
    with pytest.raises(KeyboardInterrupt):
        nslabels.infer(batch_size=4, progress=interrupt_after(50))
    assert rows("SELECT iteration, complete FROM iterations") == [(1, True), (2, False)]
    assert rows("SELECT DISTINCT iteration FROM labels") == [(1,)]
    assert nslabels.query(dry_run=True).iteration == 1

    write("pool/new.png", picture(99))
    result = nslabels.infer("pool", batch_size=4)
    assert (result.iteration, result.images) == (2, 121)
    assert 50 <= result.resumed < 60
    assert rows("SELECT count(DISTINCT id), max(tv) < 1e-2 FROM drift(1, 2)") == [(120, True)]
    assert rows("SELECT count(*), count(prev_label) FROM latest") == [(121, 120)]


def test_another_teacher_does_not_resume_it(taught, monkeypatch):
    monkeypatch.setattr(labels, "COMMIT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        nslabels.infer(batch_size=4, progress=interrupt_after(20))
    result = nslabels.infer(teacher=save_teacher("other", CLASSES))
    assert (result.iteration, result.resumed, result.images) == (3, 0, 120)


@pytest.fixture
def torch_compiles(monkeypatch):
    """Have the CPU take a GPU's way of compiling."""
    monkeypatch.setattr(backend.Backend, "compiler", backend.FastPath.COMPILED)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_labels_equal_eager_ones(taught, torch_compiles):
    result = nslabels.infer(compile=True, batch_size=32)
    assert result.notes == ["Compiling the model, which this job is long enough to repay."]
    assert rows("SELECT count(*), max(tv) < 1e-2 FROM drift(1, 2)") == [(120, True)]


def test_a_failed_compilation_falls_back(taught, torch_compiles, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(backend.torch, "compile", lambda *_, **__: no_compiler)
    assert "no C++ compiler" in nslabels.infer(compile=True).notes[1]
    assert rows("SELECT count(*), max(tv) < 1e-2 FROM drift(1, 2)") == [(120, True)]


class Custom:
    pass


def pickled():
    save_teacher("other", CLASSES)
    os.remove("other/model.safetensors")
    torch.save({"state_dict": {}, "extra": Custom()}, "other/model.pth", pickle_module=pickle)
    return "other"


def unnamed():
    config = Path(save_teacher("other", CLASSES), "config.json")
    config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k != "label_names"}))
    return "other"


def tampered():
    with open("nslabels.db/models/teacher/model.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    return "teacher"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "resnet18", r"untrained.*resnet18\.a1_in1k"),
        (lambda: "resnet18x", "Unknown model resnet18x. Did you mean resnet18"),
        (lambda: "resnet18.nope", "no weights resnet18.nope"),
        (lambda: "hf-hub:nobody/nothing", "Can't load model"),
        (lambda: save_teacher("other", ["red", "mauve"]), r"(?s)different classes.*mauve, red.*blue, green, red"),
        (lambda: save_teacher("other", CLASSES, change=lambda n: n.head.fc.bias.fill_(np.nan)), "NaN"),
        (pickled, "could run code"),
        (unnamed, "no trained head with named classes"),
        (tampered, "missing or have changed"),
    ],
)
def test_a_bad_teacher_is_refused_and_nothing_is_written(taught, make, message):
    teacher = make()
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.infer(teacher=teacher)
    assert snapshot() == before


def test_an_unknown_teacher_does_not_even_add_the_source():
    make_folder("photos", {"a": 1})
    with pytest.raises(NslabelsError, match="Unknown model"):
        nslabels.infer("photos", teacher="nope")
    assert not Path("nslabels.db").exists()


def test_a_lost_folder_is_an_error_and_not_an_empty_iteration(photos):
    nslabels.add(photos)
    shutil.rmtree(photos)
    with pytest.raises(NslabelsError, match="12 files could not be used"):
        nslabels.infer(teacher=save_teacher("teacher", LETTERS))
    assert rows("FROM iterations") == []
