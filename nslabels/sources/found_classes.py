"""The classes that `add` finds in a source, and how they compare with the store's."""

import difflib
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

import pyarrow as pa

from nslabels.errors import counted, listing
from nslabels.io.class_files import WORDNET_ID, ClassTable
from nslabels.io.labels import DOUBTFUL_NAMES
from nslabels.limits import MAX_CLASSES
from nslabels.options.images import Split
from nslabels.relations import catalog
from nslabels.sources.entries import Entry, Source
from nslabels.store import Store
from nslabels.store.images import SPLITS, WITH_LABELS, Images


class StoreClasses:
    """The classes that a store has, if it exists."""

    def __init__(self, store: Store) -> None:
        self.training: set[str] = set()
        self.predicted: set[str] = set()  # by the newest iteration's teacher
        self.held_out = Counter[str]()  # the number of val and test images in each
        former: Collection[str] = ()  # names that `classes` has changed, which a source may go on using
        if store.exists:
            former = store.class_changes.aliases
            rows = catalog.classes(store).to_pylist()
            self.training = {row["label"] for row in rows if row["labeled"]}
            self.predicted = {row["label"] for row in rows if row["label_id"] is not None}
            images = Images(store)
            for split in ("val", "test"):
                self.held_out.update(images.with_labels(split)["true_label"].to_pylist())
        self.names = frozenset({*self.training, *self.predicted, *self.held_out, *former})

    def name_for(self, label: str) -> str:
        """Return the store's name for a WordNet id, if it knows the class by an ImageNet teacher's name for it."""
        if label in self.names or not self.names or not WORDNET_ID.fullmatch(label):
            return label
        return self._wordnet_names.get(label, label)

    @cached_property
    def _wordnet_names(self) -> dict[str, str]:
        if any(map(WORDNET_ID.fullmatch, self.names)):
            return {}
        from nslabels.vision.class_names import imagenet_names  # slow to import

        return {code: name for code, name in imagenet_names().items() if name in self.names}


class ClassTally:
    """Counts the images of each class as a source's entries are read."""

    def __init__(self, stored: StoreClasses) -> None:
        self._stored = stored
        self._images = Counter[Split]()
        self._counts = defaultdict[Split, Counter[str]](Counter)
        self._examples: dict[str, str] = {}

    @property
    def found(self) -> dict[str, int]:
        return {split: self._images[split] for split in SPLITS if self._images[split]}

    def counting(self, source: Source, split: Split) -> Source:
        """Return a source that is counted as it is read, with its labels by the store's names."""
        prefix = os.path.join(source.location, "") if source.loose else source.location

        def entries() -> Iterator[Entry]:
            for entry in source.entries:
                if not entry.problem:
                    self._images["unlabeled" if split == "labeled" and entry.label is None else split] += 1
                if entry.label is not None and not entry.problem:
                    entry.label = self._stored.name_for(entry.label)
                    if entry.label in self._examples or len(self._examples) < MAX_CLASSES:
                        self._counts[split][entry.label] += 1
                        self._examples.setdefault(entry.label, prefix + entry.path)
                yield entry

        return replace(source, entries=entries())

    def table(self) -> pa.Table:
        names = sorted(self._examples, key=lambda name: (not name.isdecimal(), name.isdecimal() and len(name), name))
        columns = {"label": pa.array(names, pa.string())}
        for split in SPLITS:
            if split in self._counts:
                columns[split] = pa.array([self._counts[split][name] for name in names], pa.int64())
        return pa.table(columns | {"example": pa.array(map(self._examples.get, names), pa.string())})

    def remarks(self, store: Store, table: ClassTable | None, *, written: bool) -> Iterator[str]:
        """Yield what the user should check about the classes. Images that are not `written` count as if they were."""
        counts = {split: self._counts.get(split, Counter()) for split in SPLITS}
        ours = {name for split in SPLITS if split in WITH_LABELS for name in counts[split]}
        if not ours:
            return
        for name in sorted((ours & DOUBTFUL_NAMES) - self._stored.names):
            total = sum(some[name] for some in counts.values())
            yield (
                f"{name} is taken as a class, with {counted(total, 'image')}. If it stands for a missing label, run "
                f"`nslabels classes drop {shlex.quote(name)}`."
            )
        if commas := sorted(name for name in ours - self._stored.names if ", " in name and not table):
            yield f"Each of these is taken as one class, though it has a comma: {listing(map(repr, commas), 3)}."
        if table and not table.has_ids and counts["labeled"]:
            first, *_, last = table.names.values()
            if last not in ours and first in ours - self._stored.names:
                yield f"No image is of {last}, the last class in {table.origin}. Check that {first} is not a header."
        now = StoreClasses(store) if written else self._stored
        training = now.training
        held_out = now.held_out
        if not written:
            training = training | counts["labeled"].keys()
            found = counts["val"] + counts["test"]
            held_out = held_out + Counter({name: found[name] for name in found.keys() - now.names})
        learnt = training or now.predicted
        if learnt and (lacking := sorted(held_out.keys() - learnt)):
            images = sum(held_out[name] for name in lacking)
            whose = "no labelled image has" if training else "the teacher lacks"
            yield (
                f"{counted(images, 'val or test image', 'are')} of classes that {whose}, so no model "
                "can get them right: "
                f"{listing(lacking)}. {_how_to_match(lacking, learnt)}"
            )
        if len(training) == 1 and counts["labeled"]:
            yield f"There is only one class so far, {min(training)}. Training needs two or more."


def _how_to_match(lacking: list[str], learnt: Collection[str]) -> str:
    by_folded = {name.casefold(): name for name in learnt}
    for name in lacking[:20]:
        for close in difflib.get_close_matches(name.casefold(), by_folded, 1, 0.75):
            old = shlex.quote(name)
            new = shlex.quote(by_folded[close])
            return f"If {name} is {by_folded[close]}, run `nslabels classes merge {old} {new} --into {new}`."
    if all(map(str.isdecimal, lacking)):
        return "If these numbers stand for classes, add the images again with --classes FILE."
    return "Add labelled images of them, or match them to others with `nslabels classes merge`."
