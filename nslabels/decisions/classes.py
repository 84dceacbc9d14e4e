"""`classes`: list the classes, or add, rename, merge or drop some."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.decisions.record import checked_name
from nslabels.errors import listing, require
from nslabels.io.cells import class_name
from nslabels.limits import check_classes
from nslabels.maintenance.jobs import writing
from nslabels.notebook import NotebookDisplay
from nslabels.options.decisions import ClassesOptions
from nslabels.store import Store, decisions, tables
from nslabels.store.images import HELD_OUT, Images
from nslabels.store.records import ClassList
from nslabels.store.revision import Revision, revise


@dataclass(frozen=True, kw_only=True)
class Classes(NotebookDisplay):
    classes: pa.Table  # label, labeled, val, test, former_names
    dropped: list[str]
    action: str | None
    batch: int | None  # for `undo`


def classes(options: ClassesOptions) -> Classes:
    """Change the classes of labelled, val, test and corrected images in one commit, and list them as they then are."""
    store = Store.open(options.store)
    batch = None
    if options.action:
        require(Images(store).count, "The store has no images yet. Add some with `nslabels add FOLDER`.")
        with writing(store.path):
            batch = revise(
                store, lambda images: Revision(decided=_Planner(images).plan(options), command="classes")
            ).batch
    table = _listed(Images(store))
    return Classes(classes=table, dropped=store.class_changes.dropped, action=options.action, batch=batch)


def _listed(images: Images) -> pa.Table:
    names = sorted(images.classes())
    labeled = images.class_counts()
    columns = {"label": pa.array(names, pa.string()), "labeled": pa.array([labeled[n] for n in names], pa.int64())}
    for split in HELD_OUT:
        counts = {
            r["values"]: r["counts"] for r in pc.value_counts(images.with_labels(split)["true_label"]).to_pylist()
        }
        columns[split] = pa.array([counts.get(name, 0) for name in names], pa.int64())
    former: dict[str, list[str]] = {name: [] for name in names}
    for old, new in images.store.class_changes.aliases.items():
        former.get(new, []).append(old)
    return pa.table(columns | {"former_names": pa.array(former.values(), pa.list_(pa.string()))})


class _Planner:
    """This checks a change against the classes that one version of the images has."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._changes = images.store.class_changes
        self._classes = images.classes()
        self._spellings = {class_name(name): name for name in self._classes}

    def plan(self, options: ClassesOptions) -> list[pa.Table]:
        match options.action:
            case "add":
                return self._add(list(dict.fromkeys(map(checked_name, options.names))))
            case "rename":
                return self._rename(self._existing(options.names[0]), checked_name(options.names[1]))
            case "merge":
                assert options.into is not None
                return self._merge(list(dict.fromkeys(map(self._existing, options.names))), checked_name(options.into))
        names = dict.fromkeys(map(self._existing, options.names))
        return [decisions.new(decisions.DROP_CLASS, label=name) for name in names]

    def _add(self, names: list[str]) -> list[pa.Table]:
        new = [name for name in names if name not in self._spellings]
        for name in new:
            self._require_free(name, heirs=[])
        check_classes(len(self._classes) + len(new), "The store")
        return [decisions.new(decisions.ADD_CLASS, label=name) for name in new]

    def _rename(self, old: str, new: str) -> list[pa.Table]:
        if old == new:
            return []
        require(
            self._spellings.get(new, old) == old,
            f"There is a class {new} already. To join the two, use `nslabels classes merge`.",
        )
        self._require_not_dropped(new)
        self._require_free(new, heirs=[old])
        return [decisions.new(decisions.RENAME_CLASS, label=old, value=new)]

    def _merge(self, names: list[str], into: str) -> list[pa.Table]:
        into = self._spellings.get(into, into)
        merged = [name for name in names if name != into]
        require(merged, f"Name a class other than {into} to merge into it.")
        self._require_not_dropped(into)
        self._require_free(into, heirs=names)
        return [decisions.new(decisions.MERGE_CLASS, label=name, value=into) for name in merged]

    def _existing(self, text: str) -> str:
        name = text if text in self._classes else self._spellings.get(class_name(text))
        now = f" It is now {self._changes.aliases[text]}." if text in self._changes.aliases else ""
        require(name is not None, f"There is no class {text}.{now} The classes are: {listing(self._classes)}.")
        assert name is not None
        return name

    def _require_not_dropped(self, name: str) -> None:
        require(
            name not in self._changes.dropped,
            f"{name} is a dropped class, whose images would come back. Restore it with `nslabels classes add` first, "
            "or choose another name.",
        )

    def _require_free(self, name: str, heirs: list[str]) -> None:
        """Refuse a former name of any class but `heirs` while something still uses it: it can't mean two classes."""
        meaning = self._changes.aliases.get(name)
        require(
            meaning is None or meaning in heirs or not self._is_written(name),
            f"{name} is a former name of {meaning}, and folders, labels or models still use it for that class. "
            "Choose another name, or take that change back with `nslabels undo`.",
        )

    def _is_written(self, name: str) -> bool:
        images = self._images
        wanted = pa.array([name])
        return bool(
            any(name in record.names for record in images.store.catalog.all(ClassList))
            or len(decisions.read(images, {"label": wanted}).filter(pc.field("action") == decisions.LABEL))
            or len(tables.positions_of(images.table, {"_source_label": wanted}))
        )
