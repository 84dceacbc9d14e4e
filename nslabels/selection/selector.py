"""One selection, step by step: the rules and the predicate, and then the balancing."""

from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from nslabels.errors import require
from nslabels.options.selection import Prior
from nslabels.progress import Reporter
from nslabels.relations.predicates import check_number, check_predicate
from nslabels.relations.sql import explained
from nslabels.relations.views import Views
from nslabels.selection import balance as script
from nslabels.selection import filters, priors, summary
from nslabels.selection.balance import Candidates
from nslabels.selection.out_of_distribution import find_foreign
from nslabels.selection.pool import define_pool
from nslabels.store.connection import Connection
from nslabels.store.records import Iteration

_QUANTILES = {"min": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "90%": 0.9, "max": 1}


class Selector:
    """`sql` is what it has run. The predicate reads `relation`, which is `unfiltered` less what the rules remove."""

    def __init__(self, views: Views, iteration: Iteration, reporter: Reporter, *, in_domain: bool) -> None:
        self._views, self._iteration, self._reporter = views, iteration, reporter
        self._db, self._images, self._classes = views.db, views.images, views.store.classes(iteration.classes)
        self.sql, foreign = find_foreign(views, iteration, reporter) if in_domain else ("", None)
        self.pool = define_pool(views, iteration, foreign, reporter)
        self.relation = self.unfiltered = "pool"
        self.factors: list[float] | None = None
        self._align: Prior | None = None

    def filter(self, predicate: str | None, weight: str | None, align: Prior | None, *, adaptive: bool) -> Candidates:
        views, iteration, pool, self._align = self._views, self._iteration, self.pool, align
        if align:
            require(iteration.top_k > 1, f"Iteration {iteration.number} has only top classes, so it can't be aligned.")
            self.factors = priors.Sample(pool.labels.table, pool.unselectable, len(self._classes)).factors(self._wanted)
            self._execute(filters.aligned(self.factors, views.class_list(iteration.classes)))
            self.relation = self.unfiltered = "aligned"
        if adaptive:
            self._execute(filters.adaptive(self.relation))
            self.relation = "adapted"
        with explained("The predicate" if weight is None else "The predicate or the weight"):
            if predicate is not None:
                check_predicate(views, predicate, "pool", iteration)
            if weight is not None:
                check_number(views, weight, "pool", iteration)
            self._execute(script.candidates(self.relation, predicate, weight))
            if weight is not None:
                _check_weights(self._db)
            candidates = Candidates(
                self._db, pool.unselectable, len(self._classes), iteration.images, self._images.count
            )
        if not candidates.count:
            raise filters.NothingSelected(_nothing_passed(self._db, self.unfiltered, predicate, iteration.number))
        if predicate is not None and candidates.count == pool.size:
            self._reporter.note(f"The predicate removed nothing: all {pool.size:,} pool images pass it.")
        return candidates

    def balance(
        self, candidates: Candidates, size: int | Literal["auto"] | None, share: float | None, max_repeat: int | None
    ) -> pa.Table:
        """Returns the summary by class."""
        quota = np.rint(self._wanted * candidates.count).clip(1).astype(int).tolist() if size == "auto" else size
        self._execute(script.quotas(quota, share, max_repeat))
        candidates.define_borderline()
        self._execute(script.CUTS)
        table = summary.by_class(self._classes, self._db.table("quotas").to_arrow_table())
        # Alignment would hide a collapse.
        remarks = list(summary.remarks(table, self._predicted if self._align else None, self._images.class_counts()))
        if isinstance(size, int) and self._align in (None, "auto"):
            remarks += summary.forced_balance(self._wanted[table["candidates"].to_numpy() > 0])
        for text in remarks:
            self._reporter.note(text)
        return table

    @cached_property
    def _predicted(self) -> priors.Shares:
        """The shares that the teacher gives the classes."""
        return self.pool.shares(len(self._classes))

    @cached_property
    def _wanted(self) -> priors.Shares:
        """The shares that they should have."""
        if self._align == "equal":
            return np.full(len(self._classes), 1 / len(self._classes))
        if self._align == "labeled":
            require(self._images.class_counts(), "--align labeled needs labelled images. Use --align equal or auto.")
            return priors.labeled_shares(self._images, self._classes)
        return priors.estimate(self._images, self._iteration, self.pool.labels, self._predicted, self.pool.unselectable)

    def _execute(self, statements: str) -> None:
        self._db.execute(statements)
        self.sql += statements


def _check_weights(db: Connection) -> None:
    bad, most = db.execute("""
        SELECT count_if((weight >= 0 AND isfinite(weight)) IS NOT TRUE), max(weight)
        FROM candidates ANTI JOIN unselectable USING (id)""").fetchall()[0]
    require(not bad, f"--weight is negative, null or not finite for {bad or 0:,} images. Mend the expression.")
    require(most != 0, "--weight is 0 for every image, so a student would learn nothing from them.")


def _nothing_passed(db: Connection, relation: str, predicate: str | None, iteration: int) -> str:
    query = f"SELECT quantile_cont(conf, ?) FROM {relation} ANTI JOIN unselectable USING (id)"
    found = db.execute(query, [list(_QUANTILES.values())]).fetchall()[0][0]
    quantiles = ", ".join(f"{name} {value:.3f}" for name, value in zip(_QUANTILES, found, strict=True))
    return (
        f"No pool image of iteration {iteration} satisfies `{predicate or 'the rules'}`, so no manifest was written. "
        f"Loosen the predicate. The pool's confidence quantiles: {quantiles}."
    )
