"""Random sequences of commands, checked after each against a plain model of what must hold."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import nslabels
from helpers import peaked, picture, rows, store_iteration, write
from nslabels import NslabelsError
from nslabels.store import Store, row_updates, tables
from nslabels.store.images import Images

SPLITS = {"train": "labeled", "val": "val", "test": "test", "pool": "unlabeled"}


@dataclass
class Model:
    """Pictures are numbers. A picture keeps its number when its file is renamed, copied or saved again."""

    files: dict = field(default_factory=dict)  # path -> picture
    labels: dict = field(default_factory=dict)  # picture -> the class of its folder, if it was added with one
    held: dict = field(default_factory=dict)  # picture -> val or test
    retired: set = field(default_factory=set)
    corrections: dict = field(default_factory=dict)  # picture -> a class, or "reject"
    names: dict = field(default_factory=lambda: {name: name for name in "abcd"})  # folder's name -> class, or None
    earlier: list = field(default_factory=list)  # for each command that can be undone: its batch, and how to

    def classes(self):
        return sorted(set(self.names.values()) - {None})

    def label(self, number):
        given = self.corrections.get(number)
        return self.names.get(self.labels.get(number) if given in (None, "reject") else given)

    def usable(self, number):
        has_class = number in self.labels or number in self.corrections
        return self.corrections.get(number) != "reject" and (self.label(number) is not None or not has_class)


class User:
    def __init__(self, seed):
        self.random = Random(seed)
        self.model = Model()
        self.serial = 0
        self.manifests = 0
        for folder, counts in {"test": 1, "val": 1, "train": 2, "pool": 3}.items():
            for name in "abcd" * counts:
                self.create(folder, name)
            self.sync(folder)

    def fresh(self):
        self.serial += 1
        return self.serial

    def create(self, folder, name):
        number = self.fresh()
        path = write(f"{folder}/{name}/{number}.png", picture(number))
        self.model.files[str(path)] = number
        if folder != "pool":
            self.model.labels[number] = name
        if folder in ("val", "test"):
            self.model.held[number] = folder

    def sync(self, folder, named=True):
        """Adding val or test by name holds out whatever is in it."""
        nslabels.add(folder, as_=SPLITS[folder] if named else None)
        if named and folder in ("val", "test"):
            self.model.held |= {n: folder for path, n in self.model.files.items() if path.startswith(folder)}

    def some_file(self, *folders):
        return self.random.choice(
            sorted(path for path in self.model.files if path.startswith(folders or tuple(SPLITS)))
        )

    def copies(self, number):
        return [path for path, other in self.model.files.items() if other == number]

    def add(self):
        folder = self.random.choice(list(SPLITS))
        self.create(folder, self.random.choice("abcd"))
        self.sync(folder)

    def add_again(self):
        self.sync(self.random.choice(list(SPLITS)), named=self.random.random() < 0.7)

    def add_overlapping_list(self):
        """Held-out files turn up in a list for training, with a wrong label or none."""
        paths = [
            path for path, n in self.model.files.items() if n in self.model.held and path.startswith(("val", "test"))
        ]
        if paths:
            lines = [
                f"{path},{self.random.choice(['', 'a'])}" for path in self.random.sample(paths, min(3, len(paths)))
            ]
            Path("list.csv").write_text("\n".join(["path,label", *lines, f"{self.some_file('train')},"]))
            if any(line.endswith("a") for line in lines):
                nslabels.add("list.csv", as_="labeled")

    def hold_out_fraction(self):
        before = self.held_in_store()
        nslabels.add("train", as_="labeled", val_fraction=0.3)
        self.model.held |= dict.fromkeys(self.held_in_store().keys() - before.keys(), "val")

    def copy_to_pool(self):
        path = self.some_file()
        copy = f"pool/a/copy{self.fresh()}.png"
        shutil.copy(path, copy)
        self.model.files[copy] = self.model.files[path]
        self.sync("pool")

    def rename(self):
        path = self.some_file()
        new = f"{os.path.dirname(path)}/renamed{self.fresh()}.png"
        os.rename(path, new)
        self.model.files[new] = self.model.files.pop(path)
        self.sync(path.partition("/")[0], named=self.random.random() < 0.5)

    def resave(self):
        path = self.some_file()
        if len(self.copies(self.model.files[path])) == 1:
            info = PngImagePlugin.PngInfo()
            info.add_text("saved", str(self.fresh()))
            Image.open(path).copy().save(path, pnginfo=info)
            self.sync(path.partition("/")[0], named=self.random.random() < 0.5)

    def correct(self):
        model = self.model
        paths = {model.files[path]: path for path in (self.some_file() for _ in range(3))}
        today = {self.current(name): name for name in model.names if model.names[name]}
        answers = {number: self.random.choice([*sorted(today), "reject", "false"]) for number in paths}
        cells = {"reject": ",true", "false": ",false"}
        lines = [f"{paths[number]},{cells.get(answer, answer + ',')}" for number, answer in answers.items()]
        Path("fixes.csv").write_text("\n".join(["path,label,reject", *lines]))
        before = dict(model.corrections)
        shown = {number: self.shown(paths[number]) for number in paths}
        batch = nslabels.correct("fixes.csv").batch
        for number, answer in answers.items():
            if answer == "false":
                model.corrections.pop(number, None)
            elif answer == "reject" or answer != shown[number]:
                model.corrections[number] = today.get(answer, answer)
        self.remember(batch, lambda: setattr(model, "corrections", before))

    def current(self, name):
        return self.model.names[name]

    def shown(self, path):
        """The label that a row must have to say nothing new."""
        number = self.model.files[path]
        is_example = number in self.model.corrections or self.split_of(path) in ("labeled", "val", "test")
        return self.model.label(number) if is_example and self.model.corrections.get(number) != "reject" else None

    def split_of(self, path):
        return rows(f"SELECT split FROM images WHERE path = '{os.path.realpath(path)}'")[0][0]

    def retire(self):
        path = self.some_file("pool")
        number = self.model.files[path]
        if self.split_of(path) == "unlabeled" and number not in self.model.retired:
            self.model.retired.add(number)
            self.remember(nslabels.retire(path).batch, lambda: self.model.retired.discard(number))

    def release(self):
        model = self.model
        path = self.some_file()
        number = model.files[path]
        split = self.split_of(path)
        if split == "retired":
            model.retired.remove(number)
            self.remember(nslabels.release(path).batch, lambda: model.retired.add(number))
        elif split in ("val", "test") and path.startswith("train"):
            del model.held[number]
            self.remember(nslabels.release(path).batch, lambda: model.held.update({number: split}))

    def change_classes(self):
        model = self.model
        before = dict(model.names)
        first, *others = self.random.sample(model.classes(), len(model.classes()))
        action = self.random.choice(["rename", "merge", "drop"] if len(others) > 1 else ["rename"])
        new = {"rename": f"class{self.fresh()}", "merge": others[0], "drop": None}[action]
        arguments = [first, new] if action == "rename" else [first]
        batch = nslabels.classes(action, *arguments, into=new if action == "merge" else None).batch
        model.names = {name: new if now == first else now for name, now in before.items()}
        self.remember(batch, lambda: setattr(model, "names", before))

    def remember(self, batch, restore):
        if batch:
            self.model.earlier.append((batch, restore))

    def undo(self):
        if self.model.earlier:
            batch, restore = self.model.earlier.pop()
            assert nslabels.undo().batch == batch
            restore()

    def query(self):
        model = self.model
        images = Images(Store.open())
        ids = images.ids("split IN ('unlabeled', 'val')")
        store_iteration(ids, peaked(np.zeros(len(ids), int), [0.9] * len(ids), len(model.classes())), model.classes())
        free = {n for n in model.files.values() if n not in model.held and n not in model.labels and model.usable(n)}
        try:
            nslabels.query()
        except NslabelsError:
            assert not free - model.retired
            return
        found = [(self.number_of(path), label) for path, label in rows("SELECT path, label FROM manifest")]
        assert sorted(found) == sorted((n, model.label(n) or model.classes()[0]) for n in free - model.retired)

    def gc(self):
        nslabels.gc(idle=0, yes=True)
        assert nslabels.verify(images=True).problems.to_pylist() == []

    def number_of(self, path):
        return self.model.files[os.path.relpath(path)]

    def held_in_store(self):
        return {
            self.number_of(path): split
            for path, split in rows("SELECT path, split FROM images WHERE split IN ('val', 'test')")
        }

    def check(self):
        model = self.model
        images = Images(Store.open())

        def pictures(table, column):
            paths = images.paths(table["id"].to_numpy()).to_pylist()
            return set(zip(map(self.number_of, paths), table[column].to_pylist(), strict=True))

        assert pictures(images.read(["split"], "split IN ('val', 'test')"), "split") == set(model.held.items())
        for split in ("val", "test"):
            scored = {(n, model.label(n)) for n in model.held if model.held[n] == split and model.usable(n)}
            assert pictures(images.with_labels(split), "true_label") == scored
        examples = {*model.labels, *(model.corrections.keys() - model.retired)} - model.held.keys()
        assert pictures(images.labeled(), "label") == {(n, model.label(n)) for n in examples if model.usable(n)}
        selectable = {number for number, _ in pictures(images.read(["split"], "selectable"), "split")}
        pool = set(model.files.values()) - model.labels.keys() - model.retired
        assert selectable == set(filter(model.usable, pool))


COMMANDS = {"add": 1, "add_again": 1, "add_overlapping_list": 1, "hold_out_fraction": 0.5, "copy_to_pool": 1}
COMMANDS |= {"rename": 2, "resave": 2, "correct": 3, "retire": 1, "release": 2, "change_classes": 1, "undo": 2.5}
COMMANDS |= {"query": 0.7, "gc": 0.4}


@pytest.mark.parametrize("seed", range(int(os.environ.get("NSLABELS_TEST_SEEDS", "2"))))
def test_no_decision_is_lost_and_nothing_held_out_is_trained_on(seed, monkeypatch):
    if seed % 2:  # as in a large store, where changed rows are deleted and move to the end
        monkeypatch.setattr(row_updates, "_REWRITTEN_UP_TO", 2)
        monkeypatch.setattr(row_updates, "_REWRITTEN_FROM", 0.5)
        monkeypatch.setattr(tables, "_MAX_SMALL_FRAGMENTS", 6)
        monkeypatch.setattr(tables, "_TINY_FRAGMENT", 6)
    user = User(seed)
    for command in [*user.random.choices(list(COMMANDS), list(COMMANDS.values()), k=45), "query", "gc"]:
        print(command)
        getattr(user, command)()
        user.check()
