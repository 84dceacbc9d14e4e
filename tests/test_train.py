import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import nslabels
from helpers import (
    CLASSES,
    CPU,
    add_tiny,
    make_folder,
    picture,
    rows,
    save_teacher,
    snapshot,
    stop_at,
    store_iteration,
    stored_probabilities,
    timm_probabilities,
    total_variation,
    write,
)
from nslabels import NslabelsError
from nslabels.options.training import TrainOptions
from nslabels.store import Store, manifests
from nslabels.store.targets import Targets
from nslabels.trainer import checkpoint, config, cpu_fixes, loop, train
from nslabels.trainer.config import DataStats
from nslabels.vision import cache, models

QUICK = {"steps": 3, "batch_size": 8}
FROZEN = {"steps": 1, "batch_size": 8, "lr": 1e-12, "calibrate": False}


def weights(result):
    return load_file(Path(result.path, "model.safetensors"))


def equal(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.fixture
def batches(monkeypatch):
    """The (images, targets, weights) that reach the step loop."""
    seen = []

    def spy(self, batch, **options):
        seen.append(batch)
        return train_step(self, batch, **options)

    train_step = loop.Trainer.train_step
    monkeypatch.setattr(loop.Trainer, "train_step", spy)
    return seen


def test_a_student_learns_and_its_lineage_is_recorded(taught):
    nslabels.query("conf > 0.3", balance=130_000)
    result = nslabels.train("manifest.lance", steps=40, batch_size=16)
    assert (result.name, result.teacher, result.init, result.architecture) == (
        "student-1",
        "teacher",
        "scratch",
        "nsnet16",
    )
    assert result.val_accuracy > 0.9
    assert result.recipe["color"] is False  # as its teacher
    assert nslabels.infer().teacher == "student-1"
    assert rows(
        "SELECT m.teacher, iteration, predicate, balance, contains(sql, 'conf > 0.3') "
        "FROM models m JOIN manifests USING (manifest, iteration)"
    ) == [("teacher", 1, "conf > 0.3", "130000", True)]


def test_the_whole_loop_with_no_labelled_image_keeps_classes_by_name(taught):
    """The teacher's classes are not in sorted order, and the student must not sort them."""
    shutil.copytree("nslabels.db/models/teacher", "outside")
    config = Path("outside/config.json")
    config.write_text(config.read_text().replace('"blue"', '"zebra"').replace('"red"', '"ant"'))
    shutil.rmtree("nslabels.db")
    nslabels.infer("pool", teacher="outside")
    nslabels.query("conf > 0.3")
    result = nslabels.train("manifest.lance", init="scratch", steps=40, batch_size=16, color=False)
    assert (result.labeled, result.pseudo_labeled, result.val_accuracy) == (0, 90, None)
    nslabels.infer()
    assert rows("SELECT true_label, mode(label) FROM latest GROUP BY ALL ORDER BY 1") == [
        ("blue", "zebra"),
        ("green", "green"),
        ("red", "ant"),
    ]


def test_batches_mix_at_the_ratio_with_each_images_own_target(taught, batches):
    save_teacher("other", CLASSES[::-1])
    nslabels.infer(teacher="other")
    nslabels.query()
    nslabels.train("manifest.lance", ratio=3, steps=2, batch_size=16, img_size=24)
    paths, probs = stored_probabilities()
    by_pixels = {np.asarray(Image.open(p)).tobytes(): row for p, row in zip(paths, probs, strict=True)}
    for images, targets, _ in batches:
        # A labelled image's brightest channel is its class: red, green, blue, as the teacher lists them.
        assert torch.equal(images[:4].float().mean((2, 3)).argmax(1), targets[:4].argmax(1))
        assert np.allclose(targets[:4].amax(1), 0.9 + 0.1 / 3)
        expected = [by_pixels[image.permute(1, 2, 0).numpy().tobytes()] for image in images[4:]]
        assert np.allclose(targets[4:], expected, atol=1e-6)


def test_targets_are_rebuilt_from_the_top_k():
    add_tiny([0])
    store_iteration([0], [[0.1, 0.5, 0.3, 0.06, 0.04]], list("abcde"), top_k=2)
    nslabels.query()

    def target(**options):
        return Targets(Store(), manifests.identify(Store(), "manifest.lance"), **options)(np.array([0]))[0]

    soft = np.array([0.2 / 3, 0.5, 0.3, 0.2 / 3, 0.2 / 3])
    assert np.allclose(target(), soft)
    assert np.allclose(target(temperature=0.5), soft**2 / (soft**2).sum())
    assert np.allclose(target(temperature=0.001), [0, 1, 0, 0, 0])
    assert np.allclose(target(hard=True), [0.02, 0.92, 0.02, 0.02, 0.02])


def test_a_seed_fixes_the_weights_whether_images_are_held_or_streamed(taught, monkeypatch):
    nslabels.query(balance=40)
    options = {"steps": 8, "batch_size": 16}
    held = weights(nslabels.train("manifest.lance", **options))
    assert not equal(held, weights(nslabels.train("manifest.lance", seed=1, **options)))
    monkeypatch.setattr(cache, "CACHE_BYTES", 0)
    assert equal(held, weights(nslabels.train("manifest.lance", **options)))


@pytest.mark.parametrize(
    "change", [{"drop": 0}, {"drop_path": 0}, {"ops": 0}, {"hflip": 0}, {"cutout": 0}, {"aug": False}, {"smoothing": 0}]
)
def test_each_kind_of_noise_has_an_effect(taught, change):
    assert not equal(weights(nslabels.train(**QUICK)), weights(nslabels.train(**QUICK, **change)))


@pytest.mark.parametrize(("model", "size"), [("test_resnet", 40), ("test_vit", 48), ("nsnet16", 28)])
def test_a_saved_model_gives_the_same_outputs_in_timm(taught, model, size):
    result = nslabels.train(model=model, img_size=size, **QUICK)
    nslabels.infer(precision="fp32")
    paths, ours = stored_probabilities()
    assert total_variation(ours, timm_probabilities(result.path, paths)).max() < 0.002
    config = timm.create_model(f"local-dir:{result.path}").pretrained_cfg
    assert (config["label_names"], tuple(config["input_size"])) == (CLASSES, (3, size, size))


def test_a_stock_architecture_loads_without_nslabels(taught):
    path = nslabels.train(model="test_resnet", **QUICK).path
    load = f"import timm; print(timm.create_model('local-dir:{path}', pretrained=True).num_classes)"
    assert subprocess.run([sys.executable, "-c", load], capture_output=True, text=True).stdout == "3\n"


def test_starting_weights(taught):
    outside = save_teacher("outside", ["red", "pink", "blue", "green"])
    stored, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("nslabels.db/models/teacher", outside))
    stem, head = "stem.0.weight", "head.fc.weight"
    assert torch.allclose(weights(nslabels.train(init="teacher", **FROZEN))[head], stored[head])
    assert not torch.allclose(weights(nslabels.train(model="teacher", init="scratch", **FROZEN))[stem], stored[stem])
    assert torch.allclose(weights(nslabels.train(model=outside, **FROZEN))[head], theirs[head][[2, 3, 0]])
    # Its student starts from the same weights as it did.
    nslabels.infer()
    nslabels.query()
    student = nslabels.train("manifest.lance", **FROZEN)
    assert student.init == str(Path(outside).resolve())
    assert torch.allclose(weights(student)[stem], theirs[stem])


def test_a_head_of_the_same_size_for_other_classes_is_not_kept(taught):
    outside = save_teacher("outside", ["x", "y", "z"])
    head = weights(nslabels.train(model=outside, **FROZEN))["head.fc.weight"]
    assert not torch.allclose(head, load_file("outside/model.safetensors")["head.fc.weight"])


def test_the_average_follows_the_weights_with_a_lag():
    network = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    average = loop.ModelEma(network, 0.9)
    for step in range(4, 401, 4):
        network.weight.fill_(step)
        average.update(step)
    assert average.network.weight.item() == pytest.approx(400 - 4 * 0.9**4 / (1 - 0.9**4), abs=0.01)


def test_defaults_follow_distinct_images_and_are_announced(taught, monkeypatch):
    def stop(_, job, *__):
        raise LookupError(job.config)

    monkeypatch.setattr(train, "fit", stop)
    recipes, events = [], []
    for balance in (30, 130_000):
        nslabels.query(balance=balance)
        with pytest.raises(LookupError) as stopped:
            nslabels.train("manifest.lance", progress=events.append)
        recipes.append(stopped.value.args[0])
    assert recipes[0].recipe() == recipes[1].recipe()
    assert "a student from scratch (nsnet16) at 24 px" in events[0].text
    assert f"{recipes[0].steps:,} steps of {recipes[0].batch_size} images" in events[0].text


@pytest.mark.parametrize(
    ("side", "device", "model", "size"),
    [(28, "cpu", "nsnet16", 28), (64, "cpu", "resnet18.a1_in1k", 64), (500, "cuda", "resnet50.a1_in1k", 224)],
)
def test_the_first_teacher_suits_the_data_and_the_device(side, device, model, size):
    stats, device = DataStats(labeled=100, pseudo_labeled=0, side=side, aspect=1), torch.device(device)
    assert config.default_model(stats, device) == model
    assert config.default_img_size(Store(), models.resolve(Store(), model), None, stats, device) == size


def test_on_a_cpu_a_large_model_gets_fewer_passes_but_always_one(monkeypatch):
    monkeypatch.setattr(config, "cores", lambda: 2)

    def passes(images, size):
        stats = DataStats(labeled=images, pseudo_labeled=0, side=500, aspect=1)
        recipe = config.resolve(
            TrainOptions(img_size=size), stats, network, (size, size), CPU, 1, config.InitialWeights(pretrained=True)
        )
        return round(recipe.steps * recipe.batch_size / images)

    network = timm.create_model("resnet18")
    assert (passes(2500, 64), passes(2500, 224), passes(100_000, 224)) == (12, 5, 1)


def test_wide_photos_are_cropped_from_a_wide_image(batches):
    for number in range(4):
        write(f"train/{number % 2}/{number}.png", picture(number, (300, 200)))
    nslabels.add("train", as_="labeled")
    result = nslabels.train(model="test_resnet", img_size=38, **QUICK)
    assert batches[0][0].shape == (8, 3, 40, 60)
    assert result.recipe["min_crop"] < 1


def test_a_smaller_student_gets_a_notice(taught):
    nslabels.infer(teacher=save_teacher("big", CLASSES, "nsnet32"))
    nslabels.query()
    assert "smaller than its teacher" in nslabels.train("manifest.lance", model="nsnet16", **QUICK).notes[1]
    assert not any("smaller than" in note for note in nslabels.train("manifest.lance", **QUICK).notes)


def test_noise_that_an_architecture_lacks_is_not_claimed(taught):
    result = nslabels.train(model="hrnet_w18_small", img_size=32, steps=1, batch_size=2)
    assert result.recipe["drop_path"] == 0
    assert "has no stochastic depth" in result.notes[0]
    with pytest.raises(NslabelsError, match="has no stochastic depth"):
        nslabels.train(model="hrnet_w18_small", img_size=32, drop_path=0.1)


def test_a_changed_file_is_left_out_and_recorded(taught, batches):
    write("train/red/00.png", picture(1234))
    result = nslabels.train(steps=1, batch_size=18)
    assert sorted(batches[0][2].tolist()) == [0] + [1] * 17
    assert "1 file could not be used" in result.notes[-1]
    assert len(rows("FROM failures")) == 1


@pytest.fixture
def checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)


def test_a_stopped_run_resumes_to_the_same_weights(taught, checkpoint_every_step):
    nslabels.query()
    options = {"steps": 14, "batch_size": 8, "device": "cpu"}
    unbroken = weights(nslabels.train("manifest.lance", **options))
    with pytest.raises(KeyboardInterrupt):
        nslabels.train("manifest.lance", progress=stop_at(6 * 8), **options)
    nslabels.query("conf > 0.5", balance=20, out="other.lance")
    assert not any("Resuming" in note for note in nslabels.train("other.lance", **options).notes)
    resumed = nslabels.train("manifest.lance", **options)
    assert "Resuming after step 6 of 14." in resumed.notes
    assert equal(unbroken, weights(resumed))
    assert not any(Path("nslabels.db/checkpoints").iterdir())


def test_a_changed_manifest_is_refused_on_resuming(taught, checkpoint_every_step):
    nslabels.query()
    with pytest.raises(KeyboardInterrupt):
        nslabels.train("manifest.lance", progress=stop_at(2 * 8), **QUICK)
    nslabels.query(balance=20)
    with pytest.raises(NslabelsError, match=r"after step 2, and its manifest has changed.*--restart") as refusal:
        nslabels.train("manifest.lance", **QUICK)
    shutil.move("manifest.lance", "new.lance")
    shutil.copytree(str(refusal.value).rpartition("it is ")[2][:-1], "manifest.lance")
    shutil.copytree("nslabels.db/checkpoints", "kept")
    assert "Resuming after step 2 of 3." in nslabels.train("manifest.lance", **QUICK).notes

    shutil.copytree("kept", "nslabels.db/checkpoints", dirs_exist_ok=True)
    nslabels.query(balance=20)
    assert nslabels.train("manifest.lance", restart=True, **QUICK).pseudo_labeled == 60


def test_a_new_head_starts_from_the_classes_mean_features(taught):
    shutil.copytree("nslabels.db/models/teacher", "outside")
    config = Path("outside/config.json")
    config.write_text(config.read_text().replace('"blue"', '"zebra"'))
    assert nslabels.train(model="outside", img_size=24, color=False, **FROZEN).val_accuracy > 0.9


@pytest.mark.parametrize(
    ("dtype", "layer"),
    [
        (torch.float32, lambda: torch.nn.Conv2d(256, 256, 3, 2, 1, bias=False)),
        (torch.float32, lambda: torch.nn.Conv2d(256, 256, (1, 3), 1, (0, 1))),
        (torch.float32, lambda: torch.nn.Conv2d(256, 256, 1, 2)),
        (torch.bfloat16, lambda: torch.nn.Conv2d(256, 256, 3, 1, 1)),
        (torch.bfloat16, lambda: torch.nn.Conv2d(256, 256, 5, 1, 2, groups=256)),
        (torch.bfloat16, lambda: timm.layers.Conv2dSame(256, 256, 3, 2, groups=256, bias=False)),
    ],
)
def test_the_cpu_kernels_give_torchs_own_gradients(dtype, layer):
    torch.manual_seed(0)
    layer, x = layer(), torch.randn(3, 256, 7, 6, requires_grad=True)
    with cpu_fixes.FasterConvolutions(dtype):
        fast = layer(x)
    assert "_Convolution" in type(fast.grad_fn).__name__ and fast.dtype == dtype
    theirs, ours = (torch.autograd.grad(y.float().square().sum(), [x, *layer.parameters()]) for y in (layer(x), fast))
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    assert all((a - b).abs().max() < tolerance * a.abs().max() for a, b in zip(theirs, ours, strict=True))


def test_a_strided_1x1_stem_trains_with_true_gradients(taught):
    torch.manual_seed(0)
    layer, x = torch.nn.Conv2d(3, 48, 1, 2), torch.randn(4, 3, 63, 64)
    (true,) = torch.autograd.grad(layer.double()(x.double()).square().sum(), layer.weight)
    cpu_fixes.unstride_narrow_layers(layer.to(torch.float32, memory_format=torch.channels_last))
    (ours,) = torch.autograd.grad(layer(x.to(memory_format=torch.channels_last)).square().sum(), layer.weight)
    assert (ours - true).abs().max() < 1e-4 * true.abs().max()
    line = [sys.executable, "-m", "nslabels", "train", "--model", "repvgg_a0", "--img-size", "64", "--steps", "2"]
    subprocess.run([*line, "-b", "8"], check=True, timeout=120)  # apart, since the failure is a crash or a hang


def test_a_nan_loss_stops_training_and_keeps_the_last_good_checkpoint(taught, checkpoint_every_step, monkeypatch):
    monkeypatch.setattr(loop, "lr_schedule", lambda step, _: 1 if step < 5 else float("nan"))
    with pytest.raises(NslabelsError, match=r"diverged .* by step 6.* of step 5, are kept") as error:
        nslabels.train(steps=20, batch_size=8)
    assert rows("SELECT name FROM models") == [("teacher",)]
    kept = nslabels.train(init=str(error.value).rpartition("--init ")[2], **FROZEN)
    assert all(tensor.isfinite().all() for tensor in weights(kept).values())


def hold_out_a_pool_image():
    Path("test/red").mkdir(parents=True)
    shutil.copy("pool/red/00.png", "test/red/renamed.png")
    nslabels.add("test", as_="test")


def lose_the_labelled_files():
    nslabels.add("train", as_="labeled")  # or this copy of the store would still find the original files
    shutil.rmtree("train")


@pytest.mark.parametrize(
    ("before", "options", "message"),
    [
        (None, {"name": "teacher"}, "never overwritten"),
        (None, {"name": "../x"}, "can't be a model's name"),
        (None, {"name": "resnet18"}, "already has a meaning"),
        (None, {"model": "resnet81"}, "Unknown model"),
        (None, {"init": "resnet18"}, "has no weights"),
        (None, {"init": "teacher", "model": "nsnet32"}, "is not a nsnet32"),
        (None, {"init": "pretrained"}, "no pretrained weights for nsnet16"),
        (None, {"steps": 0}, "--steps must be at least 1"),
        (None, {"temperature": float("nan")}, "--temperature must be"),
        (None, {"device": "cuda:99"}, "not available"),
        (None, {"model": "inception_v3", "img_size": 16}, "can't take images of 16 px"),
        (None, {"lr": 1e30, "steps": 20}, "diverged"),
        (None, {"manifest": "nowhere.lance"}, "no manifest at"),
        (hold_out_a_pool_image, {}, r"1 of the manifest's .* nslabels query 'conf > 0\.3' --iteration 1 --balance 50"),
        (lambda: nslabels.add(make_folder("new", {"pink": 1}, 7), as_="labeled"), {}, "different classes"),
        (lose_the_labelled_files, {}, "could not be used"),
    ],
)
def test_bad_input_writes_nothing(taught, before, options, message):
    nslabels.query("conf > 0.3", balance=50)
    if before:
        before()
    state = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.train(**{"manifest": "manifest.lance", **QUICK, **options})
    assert snapshot() == state


def test_a_persons_label_on_a_pool_image_is_learnt_from(taught, batches):
    nslabels.correct(pa.table({"path": ["pool/red/00.png"], "label": ["blue"]}))
    assert nslabels.train(steps=1, batch_size=19).labeled == 19
    assert batches[0][1].argmax(1).bincount().tolist() == [7, 6, 6]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_where_a_notebook_has_turned_gradients_off(taught, mode):
    with mode():
        inside = weights(nslabels.train(**QUICK))
        assert not torch.is_grad_enabled()
    assert equal(inside, weights(nslabels.train(**QUICK)))
