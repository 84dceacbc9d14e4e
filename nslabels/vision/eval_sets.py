"""Matching models with the images that they are to be scored on: by class name, and without what they learnt from."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from nslabels.errors import listing, require
from nslabels.io.decode import content_hash
from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.selection.leaks import contents_trained_on
from nslabels.store import Store
from nslabels.store.images import Images
from nslabels.store.reader import File, PathReader
from nslabels.store.records import Model
from nslabels.vision.models import Classifier, imagenet_names, records_of
from nslabels.vision.robustness.published import CIFAR_CLASSES, Folder, Stressed
from nslabels.vision.scoring import EvalSet, from_split


def choose(
    store: Store, split: Split, name: str, folder: Folder | None, classifiers: list[Classifier], reporter: Reporter
) -> tuple[EvalSet, list[Classifier]]:
    """The exam on `folder` or else on the split, and the classifiers as they sit it."""
    records = records_of(store, classifiers)
    if folder:
        exam = _folder_exam(store, name, folder, records, reporter)
        classifiers = [for_folder(each, sorted(set(folder.classes)), reporter, only=True) for each in classifiers]
    else:
        exam = from_split(Images(store), split, records, reporter)
    _check(exam, classifiers, reporter)
    return exam, classifiers


def _folder_exam(store: Store, name: str, folder: Folder, models: list[Model], reporter: Reporter) -> EvalSet:
    files, ids = PathReader(folder.paths), np.arange(len(folder.paths))
    seen = np.zeros(len(ids), bool)
    if models:
        read = (files.read(one)[0] for one in ids[:, None])
        hashes = [content_hash(file.data) if isinstance(file, File) else "" for file in read]
        seen = contents_trained_on(Images(store), models, pa.array(hashes), reporter)
    truth = np.array(folder.classes, object)
    return EvalSet(name=name, store=None, files=files, ids=ids[~seen], truth=truth[~seen], trained_on=int(seen.sum()))


def for_folder(classifier: Classifier, names: list[str], reporter: Reporter, *, only: bool) -> Classifier:
    """The classifier with a folder's `names` for its classes and, with `only`, no others.

    A WordNet id stands for its ImageNet class, and a CIFAR-10 class for its number.
    """
    aliases = {name: str(number) for number, name in enumerate(CIFAR_CLASSES)} if names == CIFAR_CLASSES else {}
    aliases |= imagenet_names()
    places = {name: place for place, name in enumerate(classifier.classes)}
    matched = {places[ours]: name for name in names for ours in (aliases.get(name, name), name) if ours in places}
    _require_known(classifier, set(names), set(matched.values()), "the folder's", reporter)
    if only:
        require(len(matched) > 1, f"The folder has only one class of {classifier.name}'s, so no answer could be wrong.")
        renamed = replace(classifier, classes=list(matched.values()), columns=list(matched))
        if len(matched) < len(places):
            reporter.note(
                f"{classifier.name} chooses among the folder's {len(matched):,} of its {len(places):,} classes."
            )
    else:
        renamed = replace(classifier, classes=[matched.get(place, name) for name, place in places.items()])
    vars(renamed)["digest"] = classifier.digest  # it is still the same model
    return renamed


def is_imagenet_c(stressed: Stressed, classifiers: list[Classifier]) -> bool:
    """Whether AlexNet's published errors are the ones to divide by."""
    wordnet = imagenet_names()
    whole = all(set(each.classes) in (set(wordnet), set(wordnet.values())) for each in classifiers)
    return stressed.trials.suite == "corruptions" and whole and set(stressed.classes) <= wordnet.keys()


def _check(exam: EvalSet, classifiers: list[Classifier], reporter: Reporter) -> None:
    name, seen = exam.name, exam.trained_on
    mend = f"`nslabels add FOLDER --as {name}`" if exam.store else "another --data"
    require(
        len(exam.ids),
        f"The models trained on all {seen:,} {name} images. Add others with {mend}."
        if seen
        else f"The store has no {name} images. Add some with {mend}.",
    )
    for classifier in classifiers if exam.store else []:
        _require_known(classifier, set(exam.truth), set(classifier.classes), f"the {name}", reporter)
    if seen:
        reporter.note(f"{seen:,} {name} images are left out, because a model or one of its ancestors trained on them.")


def _require_known(classifier: Classifier, wanted: set[str], known: set[str], whose: str, reporter: Reporter) -> None:
    unknown = sorted(wanted - known)
    require(
        len(unknown) < len(wanted),
        f"{classifier.name} knows none of {whose} classes. Classes are matched by name.\n"
        f"  {classifier.name}: {listing(classifier.classes)}\n  the images: {listing(unknown)}",
    )
    if unknown:
        reporter.note(
            f"{classifier.name} lacks some of {whose} classes, whose images count as wrong: {listing(unknown)}."
        )
