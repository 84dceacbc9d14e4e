"""The features that `pick`, `audit` and the labelling page work on."""

import os
from typing import TYPE_CHECKING

import numpy as np

from nslabels.errors import NslabelsError, counted
from nslabels.maintenance.jobs import writing
from nslabels.progress import Reporter
from nslabels.sources.lazy import read_unread
from nslabels.store import Store, lineage, tables
from nslabels.store.features import FeatureTable, tables_of, well_filled
from nslabels.store.tables import Ids

if TYPE_CHECKING:
    from nslabels.vision.backbone import Backbone


def cached_features(store: Store, model: str | None = None) -> FeatureTable | None:
    """Return the newest features of `model`, or by default of any backbone that was not trained in this store.

    One that was has learnt the labels, the wrong ones too.
    """
    if model:
        found = [table for table in tables_of(store) if table.backbone in (model, os.path.abspath(model))]
    else:
        trained = lineage.trained_here(store)
        found = well_filled([table for table in tables_of(store) if table.backbone not in trained])
    return found[-1] if found else None


class Embedder:
    """This gives one backbone's features, and computes those that are asked for and missing."""

    def __init__(self, store: Store, reporter: Reporter, model: str | None, device: str | None) -> None:
        self._store = store
        self._reporter = reporter
        self._model = model
        self._device = device
        self._table = cached_features(store, model)
        self._backbone: Backbone | None = None
        self._unreadable = np.empty(0, np.int64)

    def features(self, ids: Ids) -> FeatureTable:
        """Return a table that has all of `ids`, but for those that can't be read."""
        missing = np.setdiff1d(ids if self._table is None else ids[~self._table.has(ids)], self._unreadable)
        if len(missing) or self._table is None:
            with writing(self._store.path):
                self._table = self._embed(missing)
            self._unreadable = tables.distinct(np.concatenate([self._unreadable, missing[~self._table.has(missing)]]))
        return self._table

    def _embed(self, ids: Ids) -> FeatureTable:
        from nslabels.vision.backbone import Backbone, BackboneUnavailable, load_backbone
        from nslabels.vision.device import pick_device, pick_precision
        from nslabels.vision.distributed import SINGLE_RANK
        from nslabels.vision.embed import ensure_features

        store = Store.open(self._store.path)  # a new handle, since a class may have been renamed meanwhile
        device = pick_device(self._device)
        read_unread(store, ids, self._reporter)
        if self._backbone is None:
            known = self._table
            self._backbone = Backbone(store, known.record) if known else load_backbone(store, self._model, device)
        precision = pick_precision("auto", device)
        try:
            return ensure_features(store, self._backbone, device, precision, SINGLE_RANK, self._reporter, ids)
        except BackboneUnavailable as error:
            raise NslabelsError(
                f"{counted(len(ids), 'image', 'have')} no features. {error} Or name another --model."
            ) from error
