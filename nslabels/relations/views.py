"""The relations over images and labels."""

import pyarrow as pa

from nslabels.relations.session import Connection, define, identifier
from nslabels.store.images import GONE, SCHEMA, Images, prefixes
from nslabels.store.labels import SCHEMA as LABELS
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration

# A metadata column with one of these names gets the prefix `meta_`.
RESERVED = frozenset([*SCHEMA.names, *LABELS.names, "iteration", "label", "prev_label", "repeats", "weight"])


class Views:
    """Defines relations on a connection.

    When `selecting`, true labels are hidden on all but labelled and val images: they must not steer a selection.
    """

    def __init__(self, db: Connection, images: Images, *, selecting: bool = False) -> None:
        self.db, self.images, self.store = db, images, images.store
        self._metadata = [identifier(name) for name in images.schema.names[len(SCHEMA) :]]
        self._class_lists: dict[str, str] = {}
        self._scans: dict[int, str] = {}

        roots = define(db, "roots", prefixes(self.store))
        truth = "if(split IN ('labeled', 'val'), true_label, NULL)" if selecting else "true_label"
        db.register("_stored_images", SCHEMA.empty_table() if images.stored is None else images.stored)
        columns = ["id", f"{roots}[root] || path AS path", "split", f"{truth} AS true_label", "hash"]
        columns += ["width", "height", "excluded", "near_copy_of", *self._metadata]
        self.create("_images", f"SELECT {', '.join(columns)} FROM _stored_images")
        self.create("images", f"FROM _images WHERE split <> '{GONE}'")
        self.create(
            "corrections",
            f"""SELECT id, {roots}[root] || path AS path, human_label AS label, rejected, corrected_at AS created
                FROM _stored_images WHERE (human_label IS NOT NULL OR rejected) AND split <> '{GONE}'""",
        )
        # Grouping tells DuckDB that ids are unique, so it drops the join when a statement uses none of these.
        details = ", ".join(f"first({name}) AS {name}" for name in ["path", "split", "true_label", *self._metadata])
        self.create("_details", f"SELECT id, {details} FROM _images GROUP BY id")

    def create(self, name: str, select: str) -> None:
        self.db.execute(f"CREATE VIEW {name} AS {select}")

    def class_list(self, key: str) -> str:
        """The SQL expression for a stored class list."""
        if key not in self._class_lists:
            self._class_lists[key] = define(self.db, f"classes_{key}", self.store.classes(key))
        return self._class_lists[key]

    def scan(self, iteration: Iteration) -> str:
        """Define a view of an iteration's own columns, with class names, and return its name."""
        number = iteration.number
        if number not in self._scans:
            self.db.register(f"_stored_labels_{number}", open_labels(self.store, iteration))
            previous = self.store.iteration(iteration.previous) if iteration.previous else iteration
            names = self.class_list(iteration.classes), self.class_list(previous.classes)
            self.create(f"_labels_{number}", _named(f"_stored_labels_{number}", number, *names))
            self._scans[number] = f"_labels_{number}"
        return self._scans[number]

    def labels(self, iterations: list[Iteration]) -> str:
        """The query for the `labels` relation over these iterations."""
        if iterations:
            rows = " UNION ALL ".join(f"FROM {self.scan(iteration)}" for iteration in iterations)
        else:
            self.db.register("_no_labels", pa.Table.from_batches([], LABELS))
            rows = _named("_no_labels", 0, "['']", "['']")
        return f"""
            SELECT l.iteration, l.id, i.path, i.split, l.* EXCLUDE (iteration, id), i.* EXCLUDE (id, path, split)
            FROM ({rows}) l LEFT JOIN _details i ON l.id = i.id"""


def _named(table: str, number: int, classes: str, previous_classes: str) -> str:
    return f"""
        SELECT {number} AS iteration, id, {classes}[label_id + 1] AS label, label_id, conf, margin, entropy,
               top_ids, top_probs, {previous_classes}[prev_label_id + 1] AS prev_label, prev_conf, flips,
               distance
        FROM {table}"""
