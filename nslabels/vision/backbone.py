"""A frozen network as a feature extractor: its input size, its layers, and the plain model that a head makes of it."""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
import xxhash
from numpy.typing import NDArray
from timm.models import VisionTransformer
from torch import Tensor, nn

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.options.inference import DEFAULT_BACKBONE
from nslabels.store import Store
from nslabels.store.features import FINAL, Features
from nslabels.store.images import GONE, Images
from nslabels.store.reader import File, ImageReader
from nslabels.vision import models
from nslabels.vision.backend import count_flops
from nslabels.vision.models import Classifier, ModelSpec
from nslabels.vision.preprocessing import Preprocessing

Size = tuple[int, ...]  # height, width

_MIDDLE = "middle"
# The last layers have learnt the classes of pretraining. Earlier ones often suit other kinds of image better, and
# tell foreign images better.
_BLOCK_DEPTHS = (0.5, 0.75, 1.0)
_MIDDLE_DEPTH = 0.7
# On a CPU: for images whose shorter side is up to the first number, the input size. Tiny ones gain from enlarging.
_CPU_SIZES = ((31, 112), (64, 140), (128, 168))
_USUAL_SIZE = 224
_MAX_GPU_SIZE = 384
_MIN_PATCH = 8  # px: smaller patches are the stem of a hierarchical network, such as Swin
_STRIDE = 32  # of most convolutional networks
_SIZE_SAMPLE = 200  # images
# timm resamples these to the input size, and the last bits of the result can differ between machines.
_RESAMPLED = re.compile(r"pos_embed|rel_pos|relative_position")


class BackboneUnavailable(NslabelsError):
    """The weights that some stored features came from can't be had, so no image can be added to those."""


class Backbone:
    """A network whose features are cached. If the store knows it by name, its weights load only when needed."""

    def __init__(self, store: Store, record: Features, network: nn.Module | None = None) -> None:
        self.record = record
        self.key = record.key
        self.name = record.backbone
        self.flops = record.flops
        fields: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in record.preprocessing.items()}
        self.preprocessing = Preprocessing(**fields)
        self._store = store
        self._network = network

    @classmethod
    def of(cls, store: Store, name: str, network: nn.Module, preprocessing: Preprocessing) -> "Backbone":
        """Return the backbone of a loaded network. Its classifier, if it has one, is no part of it."""
        key = _digest(network, preprocessing)
        known = store.catalog.find(Features, key)
        return cls(
            store, replace(known, backbone=name) if known else _describe(key, name, network, preprocessing), network
        )

    @property
    def network(self) -> nn.Module:
        if self._network is None:
            try:
                network = _create(models.resolve(self._store, self.name), self.preprocessing.size)
            except NslabelsError as error:
                raise BackboneUnavailable(str(error)) from error
            if _digest(network, self.preprocessing) != self.key:
                raise BackboneUnavailable(
                    f"{self.name} no longer has the weights that its stored features came from. "
                    f"Run `nslabels embed --model {self.name}`."
                )
            self._network = network
        return self._network

    def extractor(self) -> nn.Module:
        """Return a module that gives each image's layers side by side, in the order of `record.layers`."""
        return _Layers(self.network)

    def with_head(self, layer: str, weight: NDArray[Any], bias: NDArray[Any], classes: list[str]) -> Classifier:
        """Return the plain timm model whose logits are `features @ weight.T + bias`, for the features of `layer`."""
        require(
            layer in self.record.head_layers,
            f"The layer {layer} of {self.name} can't carry a linear head. "
            f"Those that can: {listing(self.record.head_layers) or 'none, so use another --model'}.",
        )
        network = _with_head(self.network, layer, torch.tensor(weight).float(), torch.tensor(bias).float())
        return Classifier(name=self.name, network=network, classes=classes, preprocessing=self.preprocessing)


def load_backbone(
    store: Store, name: str | None, device: torch.device, img_size: int | None = None, *, check_weights: bool = False
) -> Backbone:
    """Return a backbone at `img_size`, else at the size of its stored features, else at one that suits the images.

    A published name is taken to mean the weights that it meant before, unless we `check_weights`.
    """
    name = name or DEFAULT_BACKBONE
    known = _newest_record(store, name, img_size)
    if known and not check_weights and (name.startswith("hf-hub:") or timm.is_model(name)):
        return Backbone(store, known)
    spec = models.resolve(store, name)
    require(
        spec.pretrained,
        f"{name} has no weights tag, so it is untrained and its features would be noise. "
        f"Name its weights, such as {next(iter(timm.list_pretrained(f'{name}.*')), DEFAULT_BACKBONE)}.",
    )
    if known := _newest_record(store, spec.name, img_size):
        preprocessing = Backbone(store, known).preprocessing
        return Backbone.of(store, spec.name, _create(spec, preprocessing.size), preprocessing)
    return _at_best_size(store, spec, device, img_size, partial(_at_size, store, spec))


def planned_input(store: Store, name: str | None, device: torch.device, img_size: int | None = None) -> tuple[int, int]:
    """Return the input size that `load_backbone` would pick, and the FLOPs of one image. No weights are loaded."""
    name = name or DEFAULT_BACKBONE
    if known := _newest_record(store, name, img_size):
        return known.img_size, known.flops
    spec = replace(models.resolve(store, name), pretrained=False)
    if known := _newest_record(store, spec.name, img_size):
        return known.img_size, known.flops

    def cost(size: Size) -> tuple[int, int]:
        with torch.device("meta"):
            return size[1], count_flops(_create(spec, size), (spec.config["input_size"][0], size[0], size[1]))

    return _at_best_size(store, spec, device, img_size, cost)


def _newest_record(store: Store, name: str, img_size: int | None) -> Features | None:
    records = reversed(store.catalog.all(Features))
    return next((each for each in records if each.backbone == name and img_size in (None, each.img_size)), None)


def _at_best_size[Built](
    store: Store, spec: ModelSpec, device: torch.device, img_size: int | None, build: Callable[[Size], Built]
) -> Built:
    """Build at `img_size`, else at a suitable size, else at the network's own if it can't take that one."""
    native = tuple(spec.config["input_size"][1:])
    size = (img_size, img_size) if img_size else _suitable_size(store, spec, device)
    try:
        return build(size)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:  # each architecture objects in its own way
        if not img_size and size != native:
            return build(native)
        raise NslabelsError(
            f"{spec.name} can't take images of {size[1]} px ({first_line(error)}). Change --img-size."
        ) from None


def _at_size(store: Store, spec: ModelSpec, size: Size) -> Backbone:
    network = _create(spec, size)
    native = Preprocessing.of(network)
    preprocessing = replace(native, input_size=(native.input_size[0], size[0], size[1]))
    if not spec.record:  # a model of the store's own keeps the view that it was trained on
        preprocessing = replace(preprocessing, crop_pct=1.0, crop_mode="squash")
    return Backbone.of(store, spec.name, network, preprocessing)


def _create(spec: ModelSpec, size: Size) -> nn.Module:
    resized = spec.config.get("fixed_input_size") and size != tuple(spec.config["input_size"][1:])
    return (models.create(spec, img_size=size) if resized else models.create(spec)).eval()


def _suitable_size(store: Store, spec: ModelSpec, device: torch.device) -> Size:
    """Return an input size for the store's images and the device. It is never above the network's own."""
    native = tuple(spec.config["input_size"][1:])
    architecture = spec.config["architecture"]
    found = re.search(r"patch(\d+)", architecture)
    patch = int(found[1]) if found and int(found[1]) >= _MIN_PATCH else None
    # A model of the store's own was trained at its size, and a CLIP or SigLIP one is far less accurate below its own.
    # Of the networks that are built for one size, only plain vision transformers take well to another.
    image_text = spec.open_clip or re.search("clip|siglip", architecture)
    if spec.record or image_text or (spec.config.get("fixed_input_size") and not patch):
        return native
    side = _typical_side(Images(store))
    if device.type == "cpu":
        wanted = next((size for most, size in _CPU_SIZES if side <= most), _USUAL_SIZE)
    else:
        wanted = min(max(side, _USUAL_SIZE), _MAX_GPU_SIZE)
    if wanted >= min(native):
        return native
    step = patch or _STRIDE
    return (step * round(wanted / step),) * 2


def _typical_side(images: Images) -> int:
    """Return the median shorter side of a sample of the images."""
    ids = images.ids(f"split <> '{GONE}'")
    require(len(ids), "The store has no images yet. Add some with `nslabels add FOLDER`.")
    sample = ids[:: len(ids) // _SIZE_SAMPLE + 1]
    rows = images.by_id.take(sample, ["width", "height"])
    sides = [min(row.values()) for row in rows.drop_null().to_pylist()]
    unread = ImageReader(images).read(sample[rows["width"].is_null().to_numpy()])
    sides += [min(file.width, file.height) for file in unread if isinstance(file, File)]
    return int(np.median(sides)) if sides else _USUAL_SIZE


def _digest(network: Any, preprocessing: Preprocessing) -> str:
    digest = xxhash.xxh3_128(json.dumps(asdict(preprocessing)).encode())
    classifiers = network.get_classifier()
    classifiers = classifiers if isinstance(classifiers, tuple) else (classifiers,)
    heads = tuple(f"{name}." for name, module in network.named_modules() if module in classifiers)
    for name, tensor in sorted(network.state_dict().items()):
        if not name.startswith(heads) and not _RESAMPLED.search(name):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


@torch.no_grad()
def _describe(key: str, name: str, network: nn.Module, preprocessing: Preprocessing) -> Features:
    """Find a network's layers by running it, and try a head on each."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(1, *preprocessing.input_size, generator=generator)
    extractor = _Layers(network)
    layers = extractor.by_name(probe)

    def carries_head(layer: str) -> bool:
        weight = torch.randn(2, layers[layer].shape[1], generator=generator)
        expected = layers[layer] @ weight.T + 1
        try:
            logits = _with_head(network, layer, weight, torch.ones(2))(probe)
        except (RuntimeError, AttributeError, TypeError):  # its classifier is not one linear map, or it has none
            return False
        return bool((logits - expected).abs().max() <= 1e-3 * expected.abs().max())

    return Features(
        digest=key,
        backbone=name,
        preprocessing=json.loads(json.dumps(asdict(preprocessing))),
        layers={layer: values.shape[1] for layer, values in layers.items()},
        head_layers=[layer for layer in layers if layer != _MIDDLE and carries_head(layer)],
        distance_layer=extractor.distance_layer,
        flops=count_flops(network, preprocessing.input_size),
    )


class _Layers(nn.Module):
    """Gives several pooled layers of a timm network from one forward pass.

    `final` is what its classifier reads. A vision transformer adds `blockN`, the mean patch token after N blocks and
    the final norm. Other networks add `middle`, the mean of one stage's feature map, if they can give it.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self._transformer = type(network) is VisionTransformer
        stages = len(getattr(network, "feature_info", [])) if hasattr(network, "forward_intermediates") else 0
        self._indices: dict[str, int] = {}
        self.distance_layer = FINAL
        if self._transformer:
            depths = sorted({max(1, round(share * stages)) for share in _BLOCK_DEPTHS})
            self._indices = {f"block{depth}": depth - 1 for depth in depths}
            self.distance_layer = f"block{depths[0]}"
        elif stages:
            self._indices = {_MIDDLE: round(_MIDDLE_DEPTH * (stages - 1))}
            self.distance_layer = _MIDDLE

    def by_name(self, x: Tensor) -> dict[str, Tensor]:
        indices = list(self._indices.values())
        if self._transformer:
            last, tokens = self.network.forward_intermediates(x, indices=indices, norm=True, output_fmt="NLC")
            pooled = [each.float().mean(1) for each in tokens]
        elif indices:
            last, maps = self.network.forward_intermediates(x, indices=indices)
            pooled = [each.float().mean((2, 3)) for each in maps]
        else:
            last = self.network.forward_features(x)
            pooled = []
        final = self.network.forward_head(last, pre_logits=True).flatten(1).float()
        return {FINAL: final} | dict(zip(self._indices, pooled, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(list(self.by_name(x).values()), 1)


@torch.no_grad()
def _with_head(backbone: Any, layer: str, weight: Tensor, bias: Tensor) -> nn.Module:
    """Return a copy of a network that ends at `layer`, with this linear classifier."""
    network = copy.deepcopy(backbone) if layer == FINAL else _truncated(backbone, int(layer.removeprefix("block")))
    with torch.random.fork_rng([]):  # a new classifier starts at random, which must not move the caller's generator
        network.reset_classifier(len(weight))
    head = network.get_classifier()
    head.load_state_dict({"weight": weight.reshape(head.weight.shape), "bias": bias})
    result: nn.Module = network.eval()
    return result


def _truncated(transformer: Any, depth: int) -> Any:
    """Return the first blocks of a vision transformer, with average pooling and no classifier.

    timm builds it, and so records the arguments that build it again from a saved folder.
    """
    arguments: dict[str, Any] = timm.models.get_model_args(transformer) | {
        "depth": depth,
        "global_pool": "avg",
        "fc_norm": False,
        "num_classes": 0,
    }
    if isinstance(transformer.norm, nn.Identity):
        arguments["final_norm"] = False
    if transformer.pool_include_prefix:
        arguments["pool_include_prefix"] = False
    config = dict(transformer.pretrained_cfg)
    with torch.device("meta"):
        network = timm.create_model(config["architecture"], pretrained_cfg=config, **arguments)
    weights = transformer.state_dict()
    network.load_state_dict({name: weights[name].clone() for name in network.state_dict()}, assign=True)
    return network
