"""The relations over images and labels."""

import re

import pyarrow as pa

from nslabels.store.connection import Connection, define, identifier, literal
from nslabels.store.images import GONE, SCHEMA, Images, prefixes
from nslabels.store.labels import SCHEMA as LABELS
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration

# A metadata column with one of these names gets the prefix `meta_`.
RESERVED = frozenset([*SCHEMA.names, *LABELS.names, "iteration", "label", "prev_label", "repeats", "weight"])

_WHOLE_ROWS = {"columns", "describe", "information_schema", "natural", "pivot", "show", "summarize", "table", "unpivot"}
_NOT_JOINED = "To read whole rows of this relation, select * from it in a subquery."


class Views:
    """Defines relations on a connection, for the user's SQL `text` to read.

    When `selecting`, true labels are hidden on all but labelled and val images: they must not steer a selection.
    """

    def __init__(self, db: Connection, images: Images, text: str = "", *, selecting: bool = False) -> None:
        self.db, self.images, self.store = db, images, images.store
        self._metadata = [identifier(name) for name in images.schema.names[len(SCHEMA) :]]
        self._class_lists: dict[str, str] = {}
        self._scanned: set[int] = set()
        self.defined: set[str] = set()  # by `define_relations`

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
        self._details = {"path": "VARCHAR", "split": "VARCHAR", "true_label": "VARCHAR"}
        self._joined = _may_read(text, [*self._details, *images.schema.names[len(SCHEMA) :]])
        if self._metadata:
            kinds = db.sql(f"SELECT {', '.join(self._metadata)} FROM _images").types
            self._details |= dict(zip(self._metadata, map(str, kinds), strict=True))

    def with_details(self, rows: str, first: str, details: list[str] | None = None) -> str:
        """The query `rows`, with columns of `images` after its `first` ones: all, or those in `details`.

        Joining them costs far more than scanning labels, and DuckDB seldom drops an unused join. So where the user's
        SQL can't be reading them, they are stand-ins that raise an error if it does.
        """

        def column(name: str) -> str:
            return (
                f"i.{name}"
                if self._joined
                else f"CAST(error({literal(_NOT_JOINED)}) AS {self._details[name]}) AS {name}"
            )

        names = details or list(self._details)
        columns = [f"r.{name}" for name in first.split()] + [column(name) for name in names[:2]]
        columns += [f"r.* EXCLUDE ({', '.join(first.split())})", *map(column, names[2:])]
        return f"SELECT {', '.join(columns)} FROM ({rows}) r" + " LEFT JOIN _images i ON r.id = i.id" * self._joined

    def create(self, name: str, select: str) -> None:
        self.db.execute(f"CREATE VIEW {name} AS {select}")

    def class_list(self, key: str) -> str:
        """The SQL expression for a stored class list."""
        if key not in self._class_lists:
            self._class_lists[key] = define(self.db, f"classes_{key}", self.store.classes(key))
        return self._class_lists[key]

    def stored(self, iteration: Iteration) -> str:
        """The name of an iteration's table as it is stored."""
        self.scan(iteration)
        return f"_stored_labels_{iteration.number}"

    def scan(self, iteration: Iteration) -> str:
        """Define a view of an iteration's own columns, with class names, and return its name."""
        number = iteration.number
        if number not in self._scanned:
            self.db.register(f"_stored_labels_{number}", open_labels(self.store, iteration))
            self.create(f"_labels_{number}", _named(f"_stored_labels_{number}", number, *self._lists_of(iteration)))
            self._scanned.add(number)
        return f"_labels_{number}"

    def flipped(self, iteration: Iteration) -> str:
        """The condition, on its `stored` table, that a label is not the previous one."""
        now, before = self._lists_of(iteration)
        return "label_id <> prev_label_id" if now == before else f"{now}[label_id + 1] <> {before}[prev_label_id + 1]"

    def _lists_of(self, iteration: Iteration) -> tuple[str, str]:
        previous = self.store.catalog.get(Iteration, iteration.previous or iteration.number)
        return self.class_list(iteration.classes), self.class_list(previous.classes)

    def labels(self, iterations: list[Iteration]) -> str:
        """The query for the `labels` relation over these iterations."""
        if iterations:
            rows = " UNION ALL ".join(f"FROM {self.scan(iteration)}" for iteration in iterations)
        else:
            self.db.register("_no_labels", pa.Table.from_batches([], LABELS))
            rows = _named("_no_labels", 0, "['']", "['']")
        return self.with_details(rows, "iteration id")


def _may_read(text: str, columns: list[str]) -> bool:
    """Whether SQL names one of `columns`, or has a way of reading columns without naming them."""
    text = text.lower()
    words = re.findall(r"\w+", text)
    unnamed = "*" in re.sub(r"count\s*\(\s*\*\s*\)", "", text) or "#" in text or _WHOLE_ROWS & set(words)
    named = any(identifier(name.lower())[1:-1] in text for name in columns)
    return bool(unnamed or named or words.count("from") > words.count("select"))


def _named(table: str, number: int, classes: str, previous_classes: str) -> str:
    return f"""
        SELECT {number} AS iteration, id, {classes}[label_id + 1] AS label, label_id, conf, margin, entropy,
               top_ids, top_probs, {previous_classes}[prev_label_id + 1] AS prev_label, prev_conf, flips,
               distance
        FROM {table}"""
