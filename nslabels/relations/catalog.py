"""The catalogue's records as tables, for SQL and for `status`."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import pyarrow as pa

from nslabels.store import Store, lineage
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Manifest, Metrics, Model, Record, Robustness, Run

_INT = pa.int64()
_REAL = pa.float64()
_TEXT = pa.string()
_BOOL = pa.bool_()


def iterations(store: Store) -> pa.Table:
    columns = {"iteration": _INT, "complete": _BOOL, "teacher": _TEXT, "images": _INT, "num_classes": _INT}
    columns |= {"top_k": _INT, "precision": _TEXT, "runtime": _TEXT, "preprocessing": _TEXT, "teacher_digest": _TEXT}
    columns |= {"table_name": _TEXT, "images_version": _INT}
    records = [record for record in store.catalog.all(Iteration) if not record.removed]
    sizes = {key: len(store.classes(key)) for key in {record.classes for record in records}}
    return _table(
        columns,
        records,
        [{"iteration": r.number, "table_name": r.table, "num_classes": sizes[r.classes]} for r in records],
    )


def manifests(store: Store) -> pa.Table:
    columns = {"manifest": _INT, "iteration": _INT, "predicate": _TEXT, "balance": _TEXT, "max_repeat": _INT}
    columns |= {"images": _INT, "samples": _INT, "sql": _TEXT, "digest": _TEXT, "table_name": _TEXT}
    columns |= {"images_version": _INT, "labels_version": _INT}
    columns |= {"rules": _TEXT, "factors": pa.list_(_REAL), "removed": _BOOL}
    records = store.catalog.all(Manifest)
    return _table(columns, records, [{"manifest": r.number, "table_name": r.table} for r in records])


def models(store: Store) -> pa.Table:
    columns = {"name": _TEXT, "architecture": _TEXT, "init": _TEXT, "promoted": _BOOL, "val_accuracy": _REAL}
    columns |= {"manifest": _INT, "iteration": _INT, "teacher": _TEXT, "parameters": _INT, "seconds": _REAL}
    columns |= {"recipe": _TEXT, "digest": _TEXT, "path": _TEXT, "run": _INT, "manifests": pa.list_(_INT)}

    def derived(model: Model) -> dict[str, Any]:
        row: dict[str, Any] = {"init": model.origin if model.pretrained else "scratch"}
        if model.manifests:
            taught_by = lineage.iterations(store, model)
            row |= {"manifest": model.manifests[-1], "iteration": taught_by[-1].number, "teacher": taught_by[0].teacher}
        return row | {"path": store.model_folder(model.name)}

    records = store.catalog.all(Model)
    return _table(columns, records, map(derived, records))


def runs(store: Store) -> pa.Table:
    columns = {"run": _INT, "verdict": _TEXT, "best": _TEXT, "teacher": _TEXT, "student": _TEXT}
    columns |= {"control": _TEXT, "options": _TEXT, "stages": _TEXT}
    records = store.catalog.all(Run)
    return _table(columns, records, [{"run": record.number} for record in records])


def metrics(store: Store) -> pa.Table:
    """Return the training curves. A head that was fitted on frozen features has none."""
    rows = []
    for model in store.catalog.all(Model):
        if record := store.catalog.find(Metrics, model.job + model.digest):
            final = (model.recipe.get("steps"), "val_accuracy", model.val_accuracy)
            rows += [
                {"run": model.run, "model": model.name, "step": step, "metric": metric, "value": value}
                for step, metric, value in [*record.points, final]
                if value is not None
            ]
    schema = {"run": _INT, "model": _TEXT, "step": _INT, "metric": _TEXT, "value": _REAL}
    return pa.Table.from_pylist(rows, pa.schema(schema))


def robustness(store: Store) -> pa.Table:
    return robustness_rows(store.catalog.all(Robustness))


def robustness_rows(records: Iterable[Robustness]) -> pa.Table:
    columns = {"model": _TEXT, "data": _TEXT, "suite": _TEXT, "measure": _TEXT, "kind": _TEXT, "level": _REAL}
    columns |= {"value": _REAL, "in_training_noise": _BOOL, "images": _INT, "reference": _TEXT}
    return pa.Table.from_pylist([vars(record) | row for record in records for row in record.rows], pa.schema(columns))


def classes(store: Store) -> pa.Table:
    """Return the newest iteration's classes, then any that only the labelled images have or people have added."""
    labeled = Images(store).class_counts()
    complete = store.complete_iterations()
    names = store.classes(complete[-1].classes) if complete else []
    others = sorted({*labeled, *store.class_changes.added} - set(names))
    return pa.table(
        [[*range(len(names)), *[None] * len(others)], names + others, [labeled[name] for name in names + others]],
        schema=pa.schema({"label_id": pa.int32(), "label": _TEXT, "labeled": _INT}),
    )


def _table(columns: dict[str, pa.DataType], records: Iterable[Record], derived: Iterable[dict[str, Any]]) -> pa.Table:
    """Return one row for each record. A column comes from `derived`, or else from the record's field of that name."""
    rows = []
    for record, extra in zip(records, derived, strict=True):
        row = {name: getattr(record, name, None) for name in columns} | extra
        for name, value in row.items():
            if columns[name] == _TEXT and not isinstance(value, str | None):
                row[name] = json.dumps(value)
        rows.append(row | {"created": datetime.fromisoformat(record.created).replace(tzinfo=None)})
    return pa.Table.from_pylist(rows, pa.schema(columns | {"created": pa.timestamp("s")}))
