"""Images, teachers and iterations that tests make for themselves."""

import hashlib
import io
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import nslabels
import nslabels.vision
from nslabels.sources.add import register
from nslabels.sources.entries import Entry, Source
from nslabels.store import Store
from nslabels.store.images import Images
from nslabels.store.labels import LabelWriter, SoftLabels, plan_iteration
from nslabels.store.reader import ImageReader
from nslabels.vision.loader import Loader
from nslabels.vision.preprocessing import Preprocessing

CLASSES = ["blue", "green", "red"]
COLOURS = {"red": (200, 50, 50), "green": (50, 200, 50), "blue": (50, 50, 200)}
CPU = torch.device("cpu")


def picture(seed, size=(24, 24), colour=(128, 128, 128)):
    """Smooth blotches around a colour. `size` is (width, height)."""
    blotches = np.random.default_rng(seed).normal(colour, 40, (6, 6, 3)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else encoded(data))
    return path


def make_folder(path, counts, seed=0):
    for index, (name, count) in enumerate(counts.items()):
        for number in range(count):
            image = picture([seed, index, number], colour=COLOURS.get(name, (128, 128, 128)))
            write(Path(path, name, f"{number:02}.png"), image)
    return Path(path)


def rows(query, **options):
    return [tuple(row) for row in zip(*(c.to_pylist() for c in nslabels.sql(query, **options).columns), strict=True)]


def snapshot(folder="."):
    """Every path below a folder, with each file's digest."""
    return {str(p): p.is_file() and hashlib.sha256(p.read_bytes()).hexdigest() for p in Path(folder).rglob("*")}


def save_teacher(path, classes, architecture="nsnet16", seed=0, change=None, model_args=None, **data_config):
    """A random network in timm's format, whose outputs depend strongly on the image."""
    torch.manual_seed(seed)
    network = timm.create_model(architecture, num_classes=len(classes), **(model_args or {}))
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
                module.weight.fill_(1)
        channels, *size = data_config.get("input_size", network.pretrained_cfg["input_size"])
        samples = np.stack([picture(n, size[::-1]) for n in range(16)])
        network.train()((torch.from_numpy(samples).permute(0, 3, 1, 2)[:, :channels] - 128.0) / 64)
        network.get_classifier().weight.normal_(0, 3 / network.head_hidden_size**0.5)
        if change:
            change(network)
    config = {"label_names": classes}
    timm.models.save_for_hf(network, str(path), config, data_config=data_config, safe_serialization=True)
    return str(path)


def add_tiny(contents, split=None, location="tiny", labels=None, store=None):
    """Add one 1-pixel image for each number in `contents`: equal numbers are equal images."""
    entries = [
        Entry(str(row), labels[row] if labels else "a", encoded(Image.new("RGB", (1, 1), int(content))))
        for row, content in enumerate(contents)
    ]
    source = Source(location=f"{location}#", loose=False, entries=entries, total=len(entries))
    return register(Store(store), source, split, nslabels.progress.Reporter())


def store_iteration(ids, probs, classes, top_k=None, store=None):
    """Store made-up probabilities (n, classes) as the next iteration."""
    opened, probs = Store.open(store), np.asarray(probs, np.float32)
    top_k = top_k or len(classes)
    iteration = plan_iteration(Images(opened), classes, teacher="made-up", top_k=top_k)
    top_ids = np.argsort(-probs, axis=1, stable=True)[:, :top_k].astype(np.int32)
    zeros = np.zeros(len(probs), np.float32)
    writer = LabelWriter(opened, iteration, classes)
    writer.add(SoftLabels(np.asarray(ids, np.int64), top_ids, np.take_along_axis(probs, top_ids, 1), zeros, zeros))
    return writer.finish()


def peaked(label_ids, confs, classes):
    """Probabilities with these top classes and confidences."""
    confs = np.asarray(confs, np.float32)
    probs = np.repeat((1 - confs[:, None]) / max(classes - 1, 1), classes, axis=1)
    probs[np.arange(len(confs)), label_ids] = confs
    return probs


def view(size, **changes):
    height, width = (size, size) if isinstance(size, int) else size
    fields = {"interpolation": "bicubic", "mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_pct": 1.0, "crop_mode": "center"}
    return Preprocessing(input_size=(3, height, width), **fields | changes)


def load_all(preprocessing, device=CPU):
    """{file name: (h, w, 3) pixels} for every image in the store, through the one image path."""
    ids, paths = zip(*rows("SELECT id, path FROM images ORDER BY id"), strict=True)
    batch = Loader(ImageReader(Images(Store.open())), preprocessing, device).load(np.array(ids))
    pixels = batch.claim().permute(0, 2, 3, 1).cpu().numpy().astype(int)
    return {Path(path).name: image for path, image, ok in zip(paths, pixels, batch.usable, strict=True) if ok}


def stored_probabilities(relation="latest"):
    """(paths, (n, classes) probabilities) of an iteration that kept every class."""
    paths, ids, probs = zip(*rows(f"SELECT path, top_ids, top_probs FROM {relation} ORDER BY id"), strict=True)
    return paths, np.take_along_axis(np.array(probs), np.argsort(ids, axis=1), 1)


def timm_probabilities(folder, paths, mode="RGB"):
    """The same from timm alone: its model, its transform, Pillow."""
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        return network(torch.stack([transform(Image.open(path).convert(mode)) for path in paths])).softmax(1).numpy()


def total_variation(a, b):
    return np.abs(a - b).sum(1) / 2


def stop_at(images, task="Training"):
    def progress(event):
        if isinstance(event, nslabels.Progress) and event.task == task and event.done >= images:
            raise KeyboardInterrupt

    return progress
