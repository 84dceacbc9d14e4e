"""A run's `infer` and `query`: labelling the pool and selecting from it, before a student starts and as it trains."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nslabels.options.selection import QueryOptions
from nslabels.progress import Notice, Progress, Reporter
from nslabels.selection.filters import NothingSelected
from nslabels.selection.query import current_manifest, query
from nslabels.store import tables
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.labels import on_val, open_labels
from nslabels.store.records import Iteration, Manifest, Model
from nslabels.trainer.state import RunState
from nslabels.trainer.train import Fit
from nslabels.vision import models
from nslabels.vision.backend import count_flops, worth_compiling
from nslabels.vision.labelling import Labeller
from nslabels.vision.models import Classifier

# The share of each class that is trusted grows over a run, as in curriculum pseudo-labelling.
_FIRST_SHARE = 0.5
_LAST_SHARE = 0.95


class Relabeller:
    """Labels and selects for one run. What an earlier attempt at the same run has stored is used again."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self.rounds = 1  # of the whole run, once that is known
        self.distilling = False  # whether the student will stay below its teacher, whose labels are then trusted
        self._compile = run.options.compile
        self._reporter = Reporter(self._report_once)
        self._reported: set[str] = set()

    @property
    def relabels(self) -> int | None:
        """How many times the pool is labelled for each student, unless that is left to the budget."""
        return self._run.options.relabels or (1 if self.distilling else None)

    def label(self, teacher: str, *, distances: bool = False, newest: bool = False) -> Iteration:
        """Return an iteration of a model's labels. With `newest`, a stored one serves only if it is the last."""
        store = self._run.ctx.store
        model = store.catalog.find(Model, teacher)
        features = distances or self._mentions("distance")
        # It is built differently from a student in training, so it shares no compiled code, and has just one pass.
        labeller = self._labeller(compile=False if self._run.options.compile is False else None)
        with self._timed():
            if model and model.is_head:
                return labeller.with_stored_head(model, own_features=True, newest=newest).iteration
            return labeller.with_model(models.load(store, teacher), own_features=features, newest=newest).iteration

    def select(self, iteration: Iteration, number: int, progress: float) -> Manifest:
        """Return a manifest for round `number`, when it is `progress` of the way through, from 0 to 1."""
        store = self._run.ctx.store
        wanted = self._query_options(iteration, 1 if self.distilling else (number - 1 + progress) / self.rounds)

        def find_or_make() -> int | None:
            found = current_manifest(store, wanted)
            return found.number if found else query(wanted).manifest

        with self._timed():
            return store.catalog.get(Manifest, self._run.ctx.on_rank0(find_or_make) or 0)

    def relabel(self, number: int, segment_ends: list[int], state: Fit, segment: int) -> Manifest:
        """Return the manifest for a segment of round `number`. The student's own moving average labels the pool."""
        ctx = self._run.ctx
        history = state.logger.history
        last = ctx.store.catalog.get(Manifest, history.manifests[-1])
        iteration = ctx.store.catalog.get(Iteration, last.iteration)
        if history.segment_end != segment_ends[segment] or iteration.removed:  # else it was stopped in this segment
            teacher = state.classifier(f"run {ctx.run}, round {number}, step {state.trainer.step}")
            if not ctx.ranks.alone:  # each rank has batch-norm statistics of its own
                buffers = ctx.ranks.run_on_rank0(lambda: dict(teacher.network.named_buffers()))
                teacher.network.load_state_dict(buffers, strict=False)
            self._decide_on_compiling(teacher, len(segment_ends) * self.rounds)
            with self._timed():
                iteration = (
                    self._labeller(compile=self._compile)
                    .with_model(teacher, own_features=self._mentions("distance"), snapshot=history.manifests[0])
                    .iteration
                )
            labels = tables.ById(open_labels(ctx.store, iteration))
            truth, predicted = on_val(Images(ctx.store), labels, teacher.classes)
            if len(truth):
                state.logger.log(state.trainer.step, "val_accuracy", float((truth == predicted).mean()))
        try:
            return self.select(iteration, number, segment / (len(segment_ends) - 1))
        except NothingSelected:
            ctx.reporter.note(f"Nothing in iteration {iteration.number} passes, so the last manifest serves again.")
            return last

    def _labeller(self, *, compile: bool | None) -> Labeller:
        run = self._run
        return replace(
            run.ctx.labeller(),
            reporter=self._reporter,
            reuse_after=run.record.after_iteration,
            compile=compile,
            keep_crops=run.options.keep_crops,
        )

    def _query_options(self, iteration: Iteration, progress: float) -> QueryOptions:
        """Return the options of `query`, when the whole run is `progress` of the way through."""
        options = self._run.options
        store = self._run.ctx.store
        predicate = options.where
        if predicate and iteration.previous is None and self._mentions("prev_label|prev_conf|flips"):
            predicate = f"(\n{predicate}\n) IS NOT FALSE"  # there is nothing to agree with yet
        balance = options.balance or "auto"
        align = options.align or ("auto" if iteration.top_k > 1 else "none")
        has_distances = any(each.distances for each in store.complete_iterations() if each.number <= iteration.number)
        growing_share = round(_FIRST_SHARE + (_LAST_SHARE - _FIRST_SHARE) * progress, 3)
        return QueryOptions(
            predicate,
            balance=None if balance == "none" else balance,
            align=None if align == "none" else align,
            top_share=options.top_share or (growing_share if balance == "auto" else None),
            adaptive=options.adaptive,
            weight=options.weight,
            in_domain=options.in_domain is not False and has_distances,
            iteration=iteration.number,
            out=None,
            store=store.path,
            progress=self._reporter,
        )

    def _mentions(self, columns: str) -> bool:
        options = self._run.options
        return bool(re.search(rf"\b({columns})\b", f"{options.where} {options.weight}", re.IGNORECASE))

    def _decide_on_compiling(self, teacher: Classifier, passes: int) -> None:
        ctx = self._run.ctx
        # A GPU's compiled code serves every pass. A CPU's runtime converts each set of weights, and decides for itself.
        if self._compile is None and ctx.device.type != "cpu":
            flops = count_flops(teacher.network, teacher.preprocessing.input_size)
            flops *= passes * Images(ctx.store).table.count_rows(TO_LABEL)
            self._compile = worth_compiling(ctx.device, ctx.precision, flops, training=False)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._run.seconds["relabelling"] += time.perf_counter() - started

    def _report_once(self, event: Progress | Notice) -> None:
        """Pass an event on, unless it is a notice that an earlier relabelling gave with other figures."""
        if isinstance(event, Notice):
            gist = re.sub(r"[\d,.%]+|\(.*?\)", "", event.text.partition(":")[0])
            if gist in self._reported or event.text in self._run.ctx.reporter.notes:
                return
            self._reported.add(gist)
        self._run.ctx.reporter(event)
