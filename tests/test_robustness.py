import json
import sys
from pathlib import Path

import cv2
import foolbox
import imagecorruptions
import numpy as np
import pytest
import timm
import torch
from PIL import Image

import nslabels
from helpers import CLASSES, COLOURS, CPU, make_folder, picture, rows, save_teacher, snapshot, view, write
from nslabels import NslabelsError
from nslabels.cli import commands
from nslabels.progress import Reporter
from nslabels.vision import models
from nslabels.vision.predictor import Predictor
from nslabels.vision.robustness import attacks, corruptions, perturbations, suites
from nslabels.vision.robustness.published import CIFAR_CLASSES

WORDNET = list(models.imagenet_names())


def by_timm(folder):
    """From uint8 (n, 32, 32, 3) to class names, with none of our code."""
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    names = np.array(network.pretrained_cfg["label_names"])

    @torch.no_grad()
    def say(images, among=slice(None)):
        pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 255
        return names[among][network((pixels - 0.5) / 0.25)[:, among].argmax(1).numpy()]

    return say


def figures(model, measure, where="level IS NULL"):
    return dict(
        rows(f"SELECT kind, value FROM robustness WHERE model LIKE '%{model}' AND measure = '{measure}' AND {where}")
    )


@pytest.fixture
def six():
    """Six val images of 32 px, their classes, and two random teachers."""
    truth = np.repeat(CLASSES, 2)
    images = np.stack([picture(n, (32, 32), COLOURS[name]) for n, name in enumerate(truth)])
    for number, (name, image) in enumerate(zip(truth, images, strict=True)):
        write(f"val/{name}/{number}.png", Image.fromarray(image))
    nslabels.add("val", as_="val")

    def undecided(network):
        """So that small changes tip it, and cross-entropy has a gradient that fp32 can hold."""
        network.head.fc.weight *= 0.1
        network.head.fc.bias -= network.eval()(torch.from_numpy(images).permute(0, 3, 1, 2) / 63.75 - 2).median(0)[0]

    first = save_teacher("first", CLASSES, change=undecided)
    return images, truth, first, save_teacher("second", CLASSES[::-1], seed=3, change=undecided)


def test_corruption_errors_and_mce_equal_a_count_by_hand(six):
    images, truth, *names = six
    result = nslabels.eval(*names, corruptions=True, seed=4, precision="fp32")
    made = {kind: corruptions.corrupt(images, list(range(6)), kind, 4) for kind in corruptions.KINDS}
    assert list(made) == imagecorruptions.get_corruption_names("common")
    assert np.array_equal(made["contrast"][2, 1], imagecorruptions.corrupt(images[1], 3, "contrast"))
    says = list(map(by_timm, names))
    first, second = ({kind: np.mean([say(x) != truth for x in five]) for kind, five in made.items()} for say in says)
    assert figures("first", "error") == pytest.approx(first) and figures("second", "error") == pytest.approx(second)
    assert first != second
    expected = 100 * np.mean([second[kind] / first[kind] for kind in first])
    assert [score.mce for score in result.models] == pytest.approx([100, expected])
    assert figures("first", "error", "level = 5")["fog"] == pytest.approx(np.mean(says[0](made["fog"][4]) != truth))


@pytest.mark.parametrize("kind", ["gaussian_noise", "impulse_noise", "glass_blur", "frost"])
def test_an_images_corruption_follows_from_the_seed_and_its_id_alone(kind):
    images, state = np.stack([picture(0, (32, 32))] * 2), np.random.get_state()[1].copy()
    both = corruptions.corrupt(images, [5, 9], kind, 0)
    assert np.array_equal(both[:, 1:], corruptions.corrupt(images[1:], [9], kind, 0))
    assert not np.array_equal(both[:, 0], both[:, 1])
    assert not np.array_equal(both, corruptions.corrupt(images, [5, 9], kind, 1))
    assert np.array_equal(state, np.random.get_state()[1])


def test_processes_make_the_same_corruptions(six, monkeypatch):
    alone = nslabels.eval("first", corruptions=True, limit=2).robustness
    monkeypatch.setattr(suites, "_WORTH_PROCESSES", 0)
    assert nslabels.eval("first", corruptions=True, limit=2).robustness == alone


def test_flips_are_against_the_first_frame_for_noise_and_the_last_otherwise():
    said = np.array([0, 1, 1, 1, 0])
    assert perturbations.flips(said, "gaussian_noise").mean() == 3 / 4
    assert perturbations.flips(said, "rotation").mean() == 2 / 4


def test_sequences_are_what_they_are_called():
    image = picture(0, (224, 224))
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def frame(kind, number):
        return (
            perturbations.sequence(pixels, kind, np.random.default_rng(0))[number].permute(1, 2, 0).numpy().astype(int)
        )

    def gap(ours, theirs):
        return np.abs(ours - np.array(theirs, int))[50:-50, 50:-50].mean()

    for kind, clean in {"noise": 0, "shift": 15, "rotation": 15, "scale": 0, "brightness": 15, "blur": 0}.items():
        assert gap(frame(kind, clean), image) == 0
    assert gap(frame("shift", 20), np.roll(image, -5, 1)) == 0
    assert gap(frame("rotation", 30), image.rotate(15, Image.Resampling.BILINEAR)) < 0.6
    assert gap(frame("scale", 12), image.crop((12, 12, 212, 212)).resize((224, 224))) < 0.6
    assert gap(frame("brightness", 25), (np.array(image, int) + 51).clip(0, 255)) == 0
    assert gap(frame("blur", 30), cv2.GaussianBlur(np.array(image), (9, 9), 1.3)) < 0.3
    assert (frame("noise", 7) - np.array(image)).std() == pytest.approx(0.03 * 255, rel=0.05)


def test_flip_probability_and_mfr_equal_a_count_by_hand(six):
    images, _, *names = six
    result = nslabels.eval(*names, perturbations=True, precision="fp32")
    found = [{}, {}]
    for rates, say in zip(found, map(by_timm, names), strict=True):
        for kind in perturbations.KINDS:
            count = 0
            for number, image in enumerate(torch.from_numpy(images).permute(0, 3, 1, 2)):
                said = say(perturbations.sequence(image, kind, np.random.default_rng([0, number])).permute(0, 2, 3, 1))
                count += sum(said[n] != said[0 if kind == "noise" else n - 1] for n in range(1, 31))
            rates[kind] = count / 180
    assert [figures(name, "flip_probability") for name in names] == [pytest.approx(rates) for rates in found]
    assert any(found[0].values()) and found[0] != found[1]
    ratios = [max(found[1][kind], 0.5 / 180) / max(found[0][kind], 0.5 / 180) for kind in found[0]]
    assert [score.mfr for score in result.models] == pytest.approx([100, 100 * np.mean(ratios)])


@pytest.mark.parametrize("eps", [1, 8])
def test_attacks_match_foolbox(eps):
    torch.manual_seed(0)
    # It has no max pooling, whose ties two libraries' roundings would break differently.
    network = timm.create_model("test_vit", img_size=32, num_classes=3).eval()
    theirs = foolbox.PyTorchModel(network, (0, 255), CPU, {"mean": 127.5, "std": 127.5})
    classifier = models.Classifier(name="vit", network=network, classes=CLASSES, preprocessing=view(32))
    ours = Predictor(classifier, CPU, "fp32", Reporter()).exact
    pixels = torch.from_numpy(np.stack([picture(n, (32, 32)) for n in range(6)])).permute(0, 3, 1, 2).float()
    pixels[0, :, :4], pixels[0, :, -4:] = 0, 255
    labels = theirs(pixels).argmax(1)
    stepped = foolbox.attacks.LinfPGD(abs_stepsize=2.5 * eps / 10, steps=10, random_start=False)
    for attacked, attack in (
        (attacks.fgsm(ours, pixels, labels, eps), foolbox.attacks.FGSM()),
        (attacks.pgd(ours, pixels, labels, eps, torch.zeros_like(pixels), 10), stepped),
    ):
        expected = attack(theirs, pixels, labels, epsilons=eps)[1]
        assert ((attacked - expected).abs() < 1e-3).float().mean() > 0.999
        assert torch.equal(ours(attacked).argmax(1), theirs(expected).argmax(1))
        assert (attacked - pixels).abs().max() == pytest.approx(eps) and 0 <= attacked.min() <= attacked.max() <= 255


def test_a_very_sure_model_does_not_hide_its_gradient():
    sure = torch.nn.Linear(1, 2).requires_grad_(False)
    sure.weight.copy_(torch.tensor([[1e3], [-1e3]]))
    assert attacks.fgsm(sure, torch.tensor([[100.0]]), torch.tensor([0]), 4).item() == 96


def test_the_command_gives_all_four_figures_and_the_report_shows_them(taught, monkeypatch, capsys):
    nslabels.query()
    nslabels.train("manifest.lance", steps=30, batch_size=16, color=True, name="student")
    line = "nslabels eval student --corruptions --perturbations --attack --eps 12 --eps 0 --limit 4"
    monkeypatch.setattr(sys, "argv", [*line.split(), "--json"])
    commands.app(standalone_mode=False)
    (score,) = json.loads(capsys.readouterr().out)["models"]
    attacked = {row[:2]: row[2] for row in rows("SELECT measure, level, value FROM robustness WHERE suite = 'attack'")}
    assert (score["fgsm"], score["pgd"]) == (attacked["fgsm", 12], attacked["pgd", 12])
    assert attacked["clean", 0] == attacked["pgd", 0] >= score["fgsm"] >= score["pgd"]
    assert rows("SELECT model, measure, value, reference, images FROM robustness WHERE measure IN ('mce', 'mfr')") == [
        (model, measure, value, "teacher", 4)
        for measure in ("mce", "mfr")
        for model, value in (("student", score[measure]), ("teacher", 100))
    ]
    marked = (
        "SELECT model, list(kind ORDER BY kind) FROM robustness WHERE measure = 'ce' AND in_training_noise GROUP BY 1"
    )
    assert rows(marked) == [("student", ["brightness", "contrast", "defocus_blur"])]
    monkeypatch.setattr(sys, "argv", line.split())
    commands.app(standalone_mode=False)
    for text in (capsys.readouterr().out, nslabels.report().html):
        assert all(word in text for word in ("mCE", "mFR", "FGSM at 12", "PGD at 12", "teacher is 100", "glass_blur"))
    assert rows("SELECT count(*) FROM robustness WHERE measure = 'mce'") == [(2,)]


def imagenet_teacher():
    return save_teacher("imagenet", list(models.imagenet_names().values()))


def test_imagenet_a_keeps_only_its_own_classes_logits():
    among, images = [3, 500, 998], np.stack([picture(n, (32, 32)) for n in range(12)])
    for number, image in enumerate(images):
        write(f"imagenet-a/{WORDNET[among[number % 3]]}/{number}.png", Image.fromarray(image))
    write("imagenet-a/README.txt", b"about")
    say, names = by_timm(imagenet_teacher()), np.array(list(models.imagenet_names().values()))
    right = say(images, among) == names[among * 4]
    assert right.sum() > (say(images) == names[among * 4]).sum()
    result = nslabels.eval("imagenet", data="imagenet-a", attack=True, eps=0)
    assert result.models[0].accuracy == result.models[0].pgd == pytest.approx(right.mean())
    assert "among the data's 3 of its 1,000 classes" in result.notes[0] and not Path("nslabels.db").exists()


def test_a_folder_leaves_out_what_the_model_trained_on(taught):
    make_folder("extra", {"red": 3, "blue": 2}, seed=5)
    write("extra/red/seen.png", Path("train/red/00.png").read_bytes())
    write("extra/blue/resized.png", Image.open("train/blue/01.png").resize((48, 48)))
    write("extra/red/broken.png", b"")
    result = nslabels.eval(data="extra")
    assert (result.images, result.trained_on, result.failed, result.models[0].accuracy) == (5, 2, 1, 1)


def test_imagenet_c_is_divided_by_alexnets_errors():
    say, by_name = by_timm(imagenet_teacher()), {name: wnid for wnid, name in models.imagenet_names().items()}
    images = np.stack([picture(n, (32, 32)) for n in range(5)])
    said = [by_name[name] for name in say(images)]
    # At severity s, s images of fog are filed under a wrong class; one of the others always is.
    for kind, wrong in (
        ("weather/fog", lambda s: s),
        ("digital/pixelate", lambda _: 1),
        ("extra/spatter", lambda _: 1),
    ):
        for severity in range(1, 6):
            for number, image in enumerate(images):
                wnid = WORDNET[WORDNET.index(said[number]) - (number < wrong(severity))]
                write(f"imagenet-c/{kind}/{severity}/{wnid}/{number}.png", Image.fromarray(image))
    result = nslabels.eval("imagenet", data="imagenet-c")
    assert result.models[0].mce == pytest.approx(100 * (0.6 / 0.819324 + 0.2 / 0.717840) / 2)
    assert (
        result.robustness["reference"][0].as_py() == "AlexNet" and "lacks 13 of the benchmark's 15" in result.notes[0]
    )
    assert nslabels.eval("imagenet", data="imagenet-c/weather/fog").models[0].accuracy == pytest.approx(0.4)
    for file in Path("imagenet-c/weather/fog/3").rglob("*.png"):
        file.unlink()
    with pytest.raises(NslabelsError, match="Some are missing: fog"):
        nslabels.eval("imagenet", data="imagenet-c")


def test_cifar_10_c_is_five_severities_in_one_array():
    say = by_timm(save_teacher("cifar", CIFAR_CLASSES[::-1]))
    images = np.stack([picture(n, (32, 32)) for n in range(20)])
    labels = np.array([CIFAR_CLASSES.index(name) for name in say(images)], np.uint8)
    labels[[4, 8, 9, 16, 17, 18, 19]] += 1
    Path("c").mkdir()
    np.save("c/labels.npy", labels % 10)
    np.save("c/snow.npy", images)
    result = nslabels.eval("cifar", data="c").robustness.to_pylist()
    assert [row["value"] for row in result if row["level"]] == [0, 0.25, 0.5, 0, 1]
    np.save("c/fog.npy", images[:19])
    with pytest.raises(NslabelsError, match=r"fog\.npy should be uint8 of shape \(20"):
        nslabels.eval("cifar", data="c")


def test_imagenet_p_clips_are_read_frame_by_frame(taught):
    for kind in ("gaussian_noise", "translate"):
        Path(f"p/{kind}/red").mkdir(parents=True)
        clip = cv2.VideoWriter(f"p/{kind}/red/clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 1, (32, 32))
        for name in ["red"] * 25 + ["green"] * 6:
            clip.write(np.array(picture(0, (32, 32), COLOURS[name]))[:, :, ::-1].copy())
        clip.release()
    assert nslabels.eval(data="p").models[0].accuracy == 1  # so red was not read as blue
    assert figures("teacher", "flip_probability") == pytest.approx({"gaussian_noise": 6 / 30, "translate": 1 / 30})
    write("p/translate/red/clip.mp4", b"not a clip")
    with pytest.raises(NslabelsError, match="not a clip of two frames"):
        nslabels.eval(data="p")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 300}, "0 to 255"),
        ({"attack": True, "pgd_steps": 0}, "--pgd-steps"),
        ({"corruptions": True, "reference": "nobody"}, "Unknown model"),
        ({"data": "nowhere"}, "no folder"),
        ({"data": "val/red"}, "have no class"),
        ({"data": ".", "split": "test"}, "has no test split"),
        ({"data": "val", "label_pattern": "("}, "not a regular expression"),
        ({"label_column": "y"}, "goes with --data"),
    ],
)
def test_bad_input_writes_nothing(taught, options, message):
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.eval(**options)
    assert snapshot() == before


def test_a_missing_extra_says_how_to_install_it(taught, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(NslabelsError, match="pip install imagecorruptions"):
        nslabels.eval(corruptions=True)
