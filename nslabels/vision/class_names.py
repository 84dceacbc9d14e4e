"""What a model's outputs are called: in its own files, and by a store that has other names for the same classes."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import timm.data

from nslabels.errors import require
from nslabels.io.cells import class_name
from nslabels.limits import check_classes
from nslabels.store import Store
from nslabels.store.images import Images

_IMAGENET_CLASSES = 1000
_MIN_IMAGENET_MATCH = 0.98  # libraries word a few of the classes differently


def saved_names(network: Any, model: str, *, listed_by_timm: bool) -> list[str] | None:
    """Return the distinct names that a trained network's config gives its outputs, or None if it gives none."""
    config = network.pretrained_cfg
    count = network.num_classes
    if count < 2:
        return None
    check_classes(count, model)
    if names := config.get("label_names"):
        ordered = [names.get(str(index)) for index in range(len(names))] if isinstance(names, dict) else names
        require(
            len(ordered) == count and None not in ordered,
            f"{model} has {count} outputs, but its label_names do not name each once. Mend its config.json.",
        )
        return _distinct([class_name(str(name)) for name in ordered], range(count))
    # timm knows ImageNet's classes by their count alone, so ask too that the weights' tag says ImageNet.
    subset = timm.data.infer_imagenet_subset(network)
    if subset is None or not (listed_by_timm or "in" in (config.get("tag") or "")):
        return None
    return list(imagenet_names(subset).values())


@cache
def imagenet_names(subset: str = "imagenet-1k") -> dict[str, str]:
    """Return each WordNet id's class name, in the order of a model's outputs."""
    info = timm.data.ImageNetInfo(subset)
    names = _distinct([text.partition(",")[0] for text in info.label_descriptions()], info.label_names())
    return dict(zip(info.label_names(), names, strict=True))


def imagenet_spellings(names: list[str]) -> list[list[str]]:
    """Return the ways to spell a model's classes if they are ImageNet's, and otherwise none.

    They are short names (`goldfish`), WordNet ids (`n01443537`) and full ones (`goldfish, Carassius auratus`).
    """
    subset = timm.data.infer_imagenet_subset({"num_classes": len(names)}) if len(names) >= _IMAGENET_CLASSES else None
    if subset is None:
        return []
    short = imagenet_names(subset)
    full = _distinct(list(timm.data.ImageNetInfo(subset).label_descriptions()), short)
    spellings = [list(short.values()), list(short), full]
    matches = sum(name in ways for name, *ways in zip(names, *spellings, strict=True))
    return spellings if matches >= _MIN_IMAGENET_MATCH * len(names) else []


def spelt_like(names: list[str], wanted: Collection[str]) -> list[str]:
    """Return a model's classes, which if they are ImageNet's are spelt in the way that has most of `wanted`."""
    return max([names, *imagenet_spellings(names)], key=lambda spelling: len(set(wanted).intersection(spelling)))


def in_store(names: list[str], store: Store) -> list[str]:
    """Return a model's classes as a store's labels spell them. Renames and merges are not applied yet."""
    if not store.exists or not imagenet_spellings(names):
        return names
    images = Images(store)
    labels = {*images.class_counts(), *store.class_changes.aliases}
    for split in ("val", "test"):
        labels.update(images.with_labels(split)["true_label"].unique().to_pylist())
    return spelt_like(names, labels)


def current_names(names: list[str], store: Store) -> list[str | None]:
    """Return the class that each of a model's outputs stands for today, or None if that has been dropped."""
    return [store.class_changes.current(name) for name in in_store(names, store)]


def _distinct(names: list[str], codes: Iterable[object]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({code})" for name, code in zip(names, codes, strict=True)]
