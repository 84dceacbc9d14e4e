"""The relations over images and labels."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from nslabels.errors import require
from nslabels.store import tables
from nslabels.store.connection import Connection, Relation, define, identifier, literal, register
from nslabels.store.images import GONE, HIDDEN, SCHEMA, Images, prefixes
from nslabels.store.labels import SCHEMA as LABELS
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration

# A metadata column with one of these names gets the prefix `meta_`.
RESERVED = frozenset([*SCHEMA.names, *LABELS.names, "iteration", "label", "prev_label", "repeats", "weight"])
SEEN_WHEN_SELECTING = ("labeled", "val")  # the splits whose true labels may steer a selection

# With one of these words, a statement can read columns that it does not name.
_WHOLE_ROWS = {"columns", "describe", "information_schema", "natural", "pivot", "show", "summarize", "table", "unpivot"}
_IDS_AT_ONCE = 1 << 18
_NOT_JOINED = "To read whole rows of this relation, select * from it in a subquery."


class Views:
    """Defines relations on a connection, for the user's SQL `text` to read. `images` and `corrections` always exist.

    When `selecting`, true labels are hidden on all but labelled and val images: they must not steer a selection.
    """

    def __init__(self, db: Connection, images: Images, text: str = "", *, selecting: bool = False) -> None:
        require(not re.search(r"[\ud800-\udfff]", text), "The SQL is not valid UTF-8. Check the terminal's encoding.")
        self.db = db
        self.images = images
        self.store = images.store
        self.selecting = selecting
        self.defined: set[str] = set()  # the words that `define_relations` has dealt with
        self._class_lists: dict[str, str] = {}
        self._scanned: set[int] = set()
        self._by_id: dict[str, tables.Table] = {}

        metadata = images.schema.names[len(SCHEMA) :]
        self._metadata = [identifier(name) for name in metadata]
        self._reads_images = may_read(text, ["path", "split", "true_label", *metadata])
        roots = define(db, "roots", prefixes(self.store))
        truth = f"if(split IN {SEEN_WHEN_SELECTING}, true_label, NULL)" if selecting else "true_label"
        if images.stored is None:
            stored = register(db, "_stored_images", SCHEMA.empty_table())
        else:
            stored = self.register_by_id("_stored_images", images.stored)
        columns = ["id", f"{roots}[root] || path AS path", "split", f"{truth} AS true_label", "hash"]
        columns += ["width", "height", "excluded", "near_copy_of", *self._metadata]
        self._all_images = self.create("_images", f"SELECT {', '.join(columns)} FROM {stored}")
        self.create("images", f"FROM {self._all_images} WHERE split <> '{GONE}'")
        self.create(
            "corrections",
            f"""SELECT id, {roots}[root] || path AS path, human_label AS label, rejected, corrected_at AS created
                FROM {stored} WHERE (human_label IS NOT NULL OR rejected) AND split <> '{GONE}'""",
        )

    def create(self, name: str, select: str) -> Relation:
        self.db.execute(f"CREATE VIEW {name} AS {select}")
        return Relation(name)

    def register_by_id(self, name: str, table: tables.Table) -> Relation:
        """Make a table that has at most one row for each image readable in SQL."""
        self._by_id[name] = table
        return register(self.db, name, table)

    def in_id_order(self, query: str) -> Iterator[pa.RecordBatch]:
        """Yield a query's rows, of which each comes from one image's. After this the relations are of no more use.

        It runs once for each block of ids, on just their rows, so that its joins and its sort stay small.
        """
        lookups = {name: tables.ById(table) for name, table in self._by_id.items()}
        for start in range(0, self.images.count, _IDS_AT_ONCE):
            ids = np.arange(start, start + _IDS_AT_ONCE)
            for name, lookup in lookups.items():
                positions = lookup.positions(ids)
                columns = [column for column in lookup.table.schema.names if column not in HIDDEN.names]
                register(self.db, name, tables.take(lookup.table, positions[positions >= 0], columns))
            yield from self.db.sql(f"FROM ({query}) ORDER BY id").to_arrow_reader(_IDS_AT_ONCE // 2)

    def class_list(self, key: str) -> str:
        """Return the SQL expression for a stored class list. Classes that have been merged share their new name."""
        if key not in self._class_lists:
            aliases = self.store.class_changes.aliases
            names = [aliases.get(name, name) for name in self.store.classes(key)]
            self._class_lists[key] = define(self.db, f"classes_{key}", names)
        return self._class_lists[key]

    def scan(self, iteration: Iteration) -> Relation:
        """Return the view of an iteration's own columns, with class names."""
        name = Relation(f"_labels_{iteration.number}")
        if iteration.number not in self._scanned:
            stored = self.register_by_id(f"_stored{name}", open_labels(self.store, iteration))
            self.create(name, _with_class_names(stored, iteration.number, *self._class_lists_of(iteration)))
            self._scanned.add(iteration.number)
        return name

    def stored(self, iteration: Iteration) -> Relation:
        """Return an iteration's table as it is stored."""
        return Relation(f"_stored{self.scan(iteration)}")

    def flipped(self, iteration: Iteration) -> str:
        """Return the condition, on an iteration's `stored` table, that a label is not the previous one."""
        now, before = self._class_lists_of(iteration)
        return "label_id <> prev_label_id" if now == before else f"{now}[label_id + 1] <> {before}[prev_label_id + 1]"

    def labels(self, iterations: list[Iteration]) -> str:
        """Return the query for the `labels` relation over these iterations."""
        if iterations:
            rows = " UNION ALL ".join(f"FROM {self.scan(iteration)}" for iteration in iterations)
        else:
            empty = register(self.db, "_no_labels", pa.Table.from_batches([], LABELS))
            rows = _with_class_names(empty, 0, "['']", "['']")
        return self.with_image_columns(rows, ["iteration", "id"], ["path", "split"], ["true_label", *self._metadata])

    def with_path(self, rows: str) -> str:
        """Return the query `rows`, with `path` after its `id`."""
        return self.with_image_columns(rows, ["id"], ["path"], [])

    def with_image_columns(self, rows: str, keys: list[str], before: list[str], after: list[str]) -> str:
        """Return a query for the `keys` of `rows`, then its other columns with those of `images` `before` and `after`.

        Joining `images` costs far more than scanning labels, and DuckDB seldom drops an unused join. So where the
        user's SQL can't be reading its columns, they are stand-ins that raise an error if it does.
        """
        names = [*before, *after]
        if self._reads_images:
            joined = [f"i.{name}" for name in names]
            join = f"LEFT JOIN {self._all_images} i ON r.id = i.id"
        else:
            types = self.db.sql(f"SELECT {', '.join(names)} FROM {self._all_images}").types
            error = f"error({literal(_NOT_JOINED)})"
            joined = [f"CAST({error} AS {kind}) AS {name}" for name, kind in zip(names, types, strict=True)]
            join = ""
        columns = [*(f"r.{key}" for key in keys), *joined[: len(before)]]
        columns += [f"r.* EXCLUDE ({', '.join(keys)})", *joined[len(before) :]]
        return f"SELECT {', '.join(columns)} FROM ({rows}) r {join}"

    def _class_lists_of(self, iteration: Iteration) -> tuple[str, str]:
        """Return the expressions for an iteration's class list, and for that of the iteration before it."""
        previous = self.store.catalog.get(Iteration, iteration.previous or iteration.number)
        return self.class_list(iteration.classes), self.class_list(previous.classes)


def may_read(text: str, columns: list[str]) -> bool:
    """Return whether SQL names one of `columns`, or has a way of reading columns without naming them."""
    text = text.lower()
    words = re.findall(r"\w+", text)
    star = "*" in re.sub(r"count\s*\(\s*\*\s*\)", "", text)
    by_position = "#" in text
    bare_from = words.count("from") > words.count("select")  # which means SELECT *
    named = any(identifier(name.lower())[1:-1] in text for name in columns)
    return bool(star or by_position or bare_from or named or _WHOLE_ROWS & set(words))


def _with_class_names(stored: Relation, number: int, classes: str, previous_classes: str) -> str:
    return f"""
        SELECT {number} AS iteration, id, {classes}[label_id + 1] AS label, label_id, conf, margin, entropy,
               top_ids, top_probs, {previous_classes}[prev_label_id + 1] AS prev_label, prev_conf, flips,
               distance
        FROM {stored}"""
