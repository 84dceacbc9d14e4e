import argparse
import fractions
import http.server
import json
import runpy
import threading
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import timm
import timm.utils
import torch
import transformers
from PIL import Image

import nslabels
from helpers import (
    CLASSES,
    COLOURS,
    make_folder,
    picture,
    rows,
    save_teacher,
    stored_probabilities,
    timm_probabilities,
    total_variation,
    view,
    write,
)
from nslabels import NslabelsError
from nslabels.store import Store
from nslabels.vision import hub, models
from nslabels.vision.preprocessing import Preprocessing, warp


def save(classifier, folder="saved"):
    for name, data in models.model_files(classifier).items():
        write(f"{folder}/{name}", data)
    return folder


@pytest.mark.parametrize("pool_later", [False, True])
def test_plain_timm_rebuilds_a_saved_network_with_its_arguments(pool_later):
    arguments = {"img_size": (32, 48), "depth": 2} | ({} if pool_later else {"global_pool": "avg"})
    network = models.create(models.resolve(Store(), "vit_tiny_patch16_224"), **arguments).eval()
    network.reset_classifier(2, "avg")
    preprocessing = Preprocessing.of(network)
    folder = save(models.Classifier(name="vit", network=network, classes=["a", "b"], preprocessing=preprocessing))
    again = save(models.load(Store(), folder), "again")

    pixels = torch.randn(2, 3, 32, 48)
    for each in (folder, again):
        assert torch.equal(timm.create_model(f"local-dir:{each}", pretrained=True).eval()(pixels), network(pixels))


def save_transformers(kind, folder="theirs", head=True, **changes):
    """A tiny random model of the transformers library, with its image processor."""
    labels = {"id2label": dict(enumerate(CLASSES))} | changes
    vit = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "patch_size": 8,
    }
    stages = {"hidden_sizes": [8, 16], "depths": [1, 1]}
    config, processor = {
        "vit": lambda: (
            transformers.ViTConfig(image_size=32, **vit, **labels),
            transformers.ViTImageProcessor(size=32),
        ),
        "wide vit": lambda: (
            transformers.ViTConfig(image_size=(16, 48), **vit, **labels),
            transformers.ViTImageProcessor(size={"height": 16, "width": 48}),
        ),
        "resnet": lambda: (
            transformers.ResNetConfig(embedding_size=8, **stages, **labels),
            transformers.ConvNextImageProcessor(size=32, crop_pct=0.875, image_mean=[0.4, 0.5, 0.6]),
        ),
        "dinov2": lambda: (
            transformers.Dinov2Config(image_size=64, **vit, **labels),
            transformers.BitImageProcessor(size={"shortest_edge": 39}, crop_size=32),
        ),
        "bgr": lambda: (
            transformers.ConvNextConfig(num_stages=2, **stages, **labels),
            transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=32),
        ),
        "nearest": lambda: (
            transformers.ViTConfig(image_size=32, **vit, **labels),
            transformers.ViTImageProcessor(size=32, resample=0),
        ),
    }[kind]()
    torch.manual_seed(0)
    model = (transformers.AutoModelForImageClassification if head else transformers.AutoModel).from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:  # so that the outputs depend strongly on the image
                weight.normal_(0, 1.5 * weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def make_pool():
    for seed, size in enumerate([(96, 32), (47, 36), (36, 43), (32, 32)]):
        write(f"pool/{seed}.png", picture(seed, size, COLOURS[CLASSES[seed % 3]]))


def transformers_probabilities(name, paths):
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    inputs = transformers.AutoImageProcessor.from_pretrained(name)([Image.open(p) for p in paths], return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits.softmax(1).numpy()


@pytest.mark.parametrize("kind", ["vit", "wide vit", "resnet", "dinov2", "bgr"])
def test_a_transformers_teacher_gives_its_own_librarys_probabilities(kind):
    make_pool()
    nslabels.infer("pool", teacher=save_transformers(kind), precision="fp32")
    paths, probs = stored_probabilities()
    assert (
        total_variation(probs, transformers_probabilities("theirs", paths)).max() < 1e-3 < np.ptp(probs, 0).max() / 10
    )
    assert [name for (name,) in rows("SELECT label FROM classes ORDER BY label_id")] == CLASSES


@pytest.mark.parametrize(("kind", "head"), [("vit", True), ("dinov2", False)])
def test_training_starts_from_a_transformers_model_and_the_result_loads_again(kind, head):
    nslabels.add(make_folder("train", dict.fromkeys(CLASSES, 6)), as_="labeled")
    nslabels.add(make_folder("val", dict.fromkeys(CLASSES, 4), seed=1), as_="val")
    start = save_transformers(kind, head=head, id2label={0: "x", 1: "y"})
    trained = nslabels.train(model=start, img_size=24, steps=4, batch_size=8, color=False)
    assert trained.val_accuracy > 0.9
    assert str(Path.cwd()) not in Path(trained.path, "config.json").read_text()
    assert timm.create_model(f"local-dir:{trained.path}", pretrained=True)(torch.zeros(1, 3, 24, 24)).shape == (1, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: save_transformers("nearest"), "ViTImageProcessor of .* is not supported"),
        (lambda: save_transformers("vit", problem_type="multi_label_classification"), "one class"),
        (lambda: save_transformers("vit", head=False), "no trained head .* `id2label`"),
        (lambda: write("m/config.json", b'{"model_type": "vit"}').parent, "has no preprocessor_config.json"),
        (lambda: write("m/config.json", b'{"model_type": "gpt2"}').parent, "not an image classifier"),
        (lambda: write("m/config.json", b'{"hidden": 1}').parent, "neither timm's nor"),
        (lambda: write("m/config.json", b"{").parent, "not valid JSON"),
        (lambda: write("m.pth", b"nonsense"), "not a checkpoint from timm's train.py"),
        (lambda: write("models/a.txt", b"").with_name("typo"), "Unknown model"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_its_cause(make, message):
    with pytest.raises(NslabelsError, match=message):
        models.load(Store(), str(make()))


def save_checkpoint(**args):
    """A checkpoint as timm's train.py writes it. Returns the moving average of its weights, as a model."""
    torch.manual_seed(0)
    shape = {"img_size": (16, 48), "num_classes": 3, "global_pool": "avg", "depth": 2}
    latest, average = (timm.create_model("test_vit", **shape) for _ in range(2))
    torch.nn.init.normal_(average.head.weight)
    defaults = {"model": "test_vit", "num_classes": 3, "gp": "avg", "input_size": [3, 16, 48], "img_size": None}
    defaults |= {
        "mean": [0.3, 0.4, 0.5],
        "std": None,
        "crop_pct": 0.8,
        "interpolation": "",
        "model_kwargs": {"depth": 2},
    }
    optimizer = torch.optim.SGD(latest.parameters())
    Path("output").mkdir()
    namespace = argparse.Namespace(**defaults | args)
    timm.utils.CheckpointSaver(latest, optimizer, namespace, average, checkpoint_dir="output").save_checkpoint(0, 1.0)
    return average.eval()


def test_a_checkpoint_from_timms_training_script_gives_timms_probabilities():
    network = save_checkpoint(data_dir="data", train_split="train")
    make_pool()
    with pytest.raises(NslabelsError, match=r"classes\.txt beside it"):
        nslabels.infer("pool", teacher="output/model_best.pth.tar")
    make_folder("data/train", {"c10": 1, "c9": 1, "b": 1})
    nslabels.infer("pool", teacher="output/model_best.pth.tar", precision="fp32")
    assert [name for (name,) in rows("SELECT label FROM classes ORDER BY label_id")] == ["b", "c9", "c10"]

    paths, probs = stored_probabilities()
    config = timm.data.resolve_data_config(
        {"input_size": (3, 16, 48), "mean": (0.3, 0.4, 0.5), "crop_pct": 0.8}, model=network
    )
    transform = timm.data.create_transform(**config)
    with torch.no_grad():
        expected = network(torch.stack([transform(Image.open(path)) for path in paths])).softmax(1).numpy()
    assert total_variation(probs, expected).max() < 0.005 < np.ptp(probs, 0).max() / 10

    write("output/classes.txt", b"x\ny\nz\n")
    assert models.load(Store(), "output/model_best.pth.tar").classes == ["x", "y", "z"]


def test_a_checkpoint_that_holds_an_object_is_not_unpickled():
    save_checkpoint(when=fractions.Fraction(1, 2))
    with pytest.raises(NslabelsError, match="could run code"):
        models.resolve(Store(), "output/last.pth.tar")


def test_a_grey_teacher_with_three_means_uses_their_mean():
    save_teacher("grey", CLASSES, model_args={"in_chans": 1}, input_size=(1, 32, 32), mean=(0.4,), std=(0.2,))
    make_pool()
    expected = timm_probabilities("grey", sorted(Path("pool").iterdir()), "L")
    config = json.loads(Path("grey/config.json").read_text())
    config["pretrained_cfg"] |= {"mean": [0.3, 0.4, 0.5], "std": [0.1, 0.2, 0.3]}
    Path("grey/config.json").write_text(json.dumps(config))
    nslabels.infer("pool", teacher="grey", precision="fp32")
    assert total_variation(stored_probabilities()[1], expected).max() < 0.03


@pytest.mark.parametrize("label", ["n01443537", "goldfish", "goldfish, Carassius auratus"])
def test_an_imagenet_teacher_spells_its_classes_as_the_store_does(label):
    names = list(models.imagenet_names().values())
    teacher = save_teacher("imagenet", names, change=lambda network: network.head.fc.bias[1].fill_(99))
    digest = models.load(Store(), teacher).digest
    nslabels.add(make_folder("val", {label: 3}), as_="val")
    assert nslabels.eval(teacher).models[0].accuracy == 1
    nslabels.infer(make_folder("pool", {"any": 2}, seed=1), teacher=teacher)
    assert rows("SELECT DISTINCT label FROM latest") == [(label,)]
    assert models.load(Store(), teacher).digest == digest


@pytest.mark.parametrize("architecture", ["nsnet16", "dpn48b"])  # whose classifier is a convolution
def test_merged_classes_add_their_probabilities_and_dropped_ones_go(architecture):
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=4).eval()
    torch.nn.init.normal_(network.get_classifier().bias)
    whole = models.Classifier(name="m", network=network, classes=list("abcd"), preprocessing=view(32))
    merged = whole.with_classes(["x", None, "c", "x"])
    pixels = torch.randn(2, 3, 32, 32)
    a, _, c, d = network(pixels).softmax(1).T
    assert torch.allclose(merged.network(pixels).softmax(1), torch.stack([a + d, c], 1) / (a + c + d)[:, None])
    assert (merged.classes, merged.digest) == (["x", "c"], whole.digest)
    with pytest.raises(NslabelsError, match="merged or dropped"):
        models.model_files(merged)


class FailingHub(http.server.BaseHTTPRequestHandler):
    """Answers as the hub does for a repository that is gated or unknown."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "offline", "message"),
    [
        ("hf-hub:someone/gated", False, "is gated.*hf download someone/gated --local-dir"),
        ("someone/unknown", False, "no such model.*hf download someone/unknown"),
        ("test_resnet.r160_in1k", False, "no such model.*hf download timm/test_resnet.r160_in1k"),
        ("test_resnet.r160_in1k", True, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_failed_download_names_its_cause_and_the_way_round(name, offline, message, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)  # as with some mirrors
    runpy.run_path(hub.__file__)
    with http.server.HTTPServer(("127.0.0.1", 0), FailingHub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(NslabelsError, match=message):
            models.load(Store(), name)
        server.shutdown()


@pytest.mark.hub
def test_a_published_transformers_model_agrees_with_its_library():
    make_pool()
    nslabels.infer("pool", teacher="microsoft/resnet-50", precision="fp32", top_k=1000)
    paths, probs = stored_probabilities()
    assert total_variation(probs, transformers_probabilities("microsoft/resnet-50", paths)).max() < 1e-3
    assert rows("SELECT label FROM classes WHERE label_id = 1") == [("goldfish",)]


@pytest.mark.parametrize("size", [(8, 8), (6, 20)])
def test_warp_is_torchs_affine_resampling(size):
    torch.manual_seed(0)
    pixels, matrices = torch.rand(2, 3, 9, 14), torch.randn(2, 2, 3)
    grid = torch.nn.functional.affine_grid(matrices, [2, 3, *size], align_corners=False)
    expected = torch.nn.functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    assert torch.allclose(warp(pixels, matrices, size), expected, atol=1e-5)
