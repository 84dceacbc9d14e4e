import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import safetensors.torch
import timm
import tokenizers
import torch
import transformers

from helpers import picture, write
from nslabels import NslabelsError
from nslabels.store import Store
from nslabels.vision import models, text
from nslabels.vision.preprocessing import Normalize, Preprocessing

CLASSES = ["AnnualCrop", "ankle_boot", "river"]
TEXT = {"context_length": 16, "width": 16, "heads": 2, "layers": 1}
TINY_VIT = {"img_size": 32, "embed_dim": 24, "depth": 1, "num_heads": 2}
CONFIGS = {
    "clip": {
        "embed_dim": 8,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 24, "head_width": 12, "layers": 2},
        "text_cfg": TEXT,
    },
    "siglip": {
        "embed_dim": 24,
        "custom_text": True,
        "init_logit_bias": -10,
        "vision_cfg": {
            "image_size": 32,
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_model_kwargs": TINY_VIT,
            "timm_pool": "map",
            "timm_proj": "none",
        },
        "text_cfg": TEXT
        | {
            "vocab_size": 64,
            "hf_tokenizer_name": "ignored/for-a-folder",
            "tokenizer_kwargs": {"clean": "canonicalize"},
            "no_causal_mask": True,
            "proj_bias": True,
            "pool_type": "last",
        },
    },
    "convnext": {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 32, "timm_model_name": "test_convnext", "timm_pool": "", "timm_proj_bias": True},
        "text_cfg": TEXT,
    },
    "head as projection": {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 32, "timm_model_name": "test_convnext", "timm_proj": None},
        "text_cfg": TEXT,
    },
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def save_open_clip(kind, folder="clip", seed=0):
    config = CONFIGS[kind]
    preprocess = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"} if kind == "siglip" else {}
    write(f"{folder}/open_clip_config.json", json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}).encode())
    torch.manual_seed(seed)
    model = open_clip.create_model(f"local-dir:{folder}", load_weights=False)
    safetensors.torch.save_file(model.state_dict(), f"{folder}/open_clip_model.safetensors")
    if kind == "siglip":
        words = ["<unk>", "</s>", *"a photo of the image annual crop ankle boot river".split(" ")]  # noqa: SIM905
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
        wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="</s>", eos_token="</s>")
        wrapper.save_pretrained(folder)
    return folder


def pooled_features(network, images):
    preprocessing = Preprocessing.of(network)
    pixels = Normalize(preprocessing)(torch.stack([preprocessing.crop_one(image) for image in images]))
    with torch.no_grad():
        return network.forward_head(network.eval().forward_features(pixels), pre_logits=True).numpy()


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_zero_shot_head_gives_open_clips_probabilities(kind):
    folder = save_open_clip(kind)
    images = [picture(seed, size) for seed, size in enumerate([(48, 32), (40, 65), (32, 32)])]
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
    with torch.no_grad():
        names = ["annual crop", "ankle boot", "river"]
        texts = open_clip.build_zero_shot_classifier(model.eval(), tokenizer, names, text.TEMPLATES)
        embeddings = model.encode_image(torch.stack([transform(image) for image in images]), normalize=True)
        expected = (model.logit_scale.exp() * embeddings @ texts).numpy()

    features = pooled_features(models.create(models.resolve(Store(), folder)), images)
    for row, wanted in zip(features, expected, strict=True):
        weight, bias = text.zero_shot_head(Store(), folder, dict.fromkeys(CLASSES), row[None])
        assert weight @ row + bias == pytest.approx(wanted - wanted.mean(), abs=0.02 * float(np.ptp(wanted)))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_an_image_tower_at_another_size_is_saved_as_a_plain_timm_model(kind):
    network = models.create(models.resolve(Store(), save_open_clip(kind)), img_size=(16, 48)).eval()
    network.reset_classifier(2)
    classifier = models.Classifier(
        name="x", network=network, classes=["a", "b"], preprocessing=Preprocessing.of(network)
    )
    for name, data in models.model_files(classifier).items():
        write(f"saved/{name}", data)
    pixels = torch.randn(2, 3, 16, 48)
    assert torch.equal(timm.create_model("local-dir:saved", pretrained=True).eval()(pixels), network(pixels))


def test_only_new_classes_and_new_weights_run_the_text_tower(monkeypatch):
    folder, encode, encoded = save_open_clip("clip"), text._encode, []
    monkeypatch.setattr(text, "_encode", lambda model, texts, _: encoded.append(texts) or encode(model, texts, _))
    first, _ = text.zero_shot_head(Store(), folder, dict.fromkeys(CLASSES))
    assert np.array_equal(text.zero_shot_head(Store(), folder, dict.fromkeys(CLASSES))[0], first)
    text.zero_shot_head(Store(), folder, dict.fromkeys(CLASSES) | {"c1": "a rusty bolt"})
    assert encoded[1:] == [["a rusty bolt"]]
    save_open_clip("clip", seed=1)
    text.zero_shot_head(Store(), folder, dict.fromkeys(CLASSES))
    assert encoded[2] == encoded[0]


def test_what_cannot_be_done_is_refused():
    with pytest.raises(NslabelsError, match="no text tower"):
        text.zero_shot_head(Store(), "resnet18.a1_in1k", dict.fromkeys(CLASSES))
    with pytest.raises(NslabelsError, match="apart: Cat, cat"):
        text.zero_shot_head(Store(), save_open_clip("clip"), dict.fromkeys(["Cat", "cat", "dog"]))
    Path("clip/open_clip_config.json").write_text(json.dumps({"model_cfg": {"vision_cfg": {"layers": [3, 4, 6, 3]}}}))
    with pytest.raises(NslabelsError, match="modified ResNet"):
        models.resolve(Store(), "clip")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("AnnualCrop", "annual crop"),
        ("Apple___Black_rot", "apple black rot"),
        ("T-shirt/top", "t shirt or top"),
        ("001.Black_footed_Albatross", "black footed albatross"),
        ("n02085620-Chihuahua", "chihuahua"),
        ("n01443537", "goldfish"),
        ("PETBottle", "pet bottle"),
        ("LEDs", "leds"),
        ("747 jet", "747 jet"),
    ],
)
def test_names_are_made_readable(name, words):
    assert text.readable(name) == words


@pytest.mark.parametrize(
    "classes", ["cat dog", "CAT DOG", "SeaLake River", "n01443537 n01440764", "猫 犬", "ox cow sheep goat"]
)
def test_words_have_meaning(classes):
    assert text.names_have_meaning(classes.split())


@pytest.mark.parametrize(
    "classes",
    [
        "c0 c1",
        "0 1 2",
        "class_a class_b",
        "LABEL_0 LABEL_1",
        "defect1 defect2",
        "Cr In Pa",
        "MEL NV BCC",
        "3fade 9abe1",
    ],
)
def test_codes_have_none(classes):
    assert not text.names_have_meaning(classes.split())
