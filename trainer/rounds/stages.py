"""A run's progress. Each stage ends in a stored model, and a resumed run skips those that have ended."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nslabels.store import model_files
from nslabels.store.records import Manifest, Model, Run
from nslabels.trainer import promotion, remarks
from nslabels.trainer.learner import Learner, Workshop

Prepared = tuple[Learner, Callable[[], None]]  # a learner, and what trains it


class Stages:
    """Every rank goes through them. `seconds` is the time that training has taken, by role."""

    def __init__(self, shop: Workshop, record: Run, board: str | None) -> None:
        self.shop, self.record, self._board = shop, record, board
        self.seconds: dict[str, float] = defaultdict(float)

    def learner(self, stage: str, manifest: Manifest | None, asked: dict[str, Any], pool: int | None = None) -> Learner:
        number = self.record.number
        board = self._board and os.path.join(self._board, f"run {number} {stage}".replace(" ", "-"))
        return Learner(self.shop, manifest, asked, ["run", number, stage], pool=pool, board=board)

    def on_labels(self, stage: str, role: str, asked: dict[str, Any], rival: str | None = None) -> Model:
        """A stage with no pseudo-labels."""

        def prepare() -> Prepared:
            learner = self.learner(stage, None, asked)
            return learner, lambda: learner.learn(None, learner.recipe.steps)

        return self.take(stage, role, prepare, rival)

    def take(self, stage: str, role: str, prepare: Callable[[], Prepared], rival: str | None = None) -> Model:
        """A teacher is promoted, and so is a student that is no worse than its `rival` on val."""
        shop, store, kind = self.shop, self.shop.store, "student" if role == "pretrained" else role
        if stage not in self.record.stages:
            learner, learn = prepare()
            saved = shop.lead(lambda: model_files.unreported(store, learner.job))
            if saved is None:
                remarks.announce(learner, shop, kind)
                learn()
            self.seconds[kind] += learner.meter.seconds
            ended = shop.lead(lambda: self._conclude(learner, saved, role, rival))
            self.update(stages=self.record.stages | {stage: ended})
        name = self.record.stages[stage]["model"]
        shop.lead(lambda: model_files.release(store, name))
        return store.catalog.get(Model, name)

    def gain(self, model: Model) -> float | None:
        """Over its rival, on val."""
        gains: dict[str, float | None] = {ended["model"]: ended["gain"] for ended in self.record.stages.values()}
        return gains[model.name]

    def settle(self, stage: str, plan: dict[str, int]) -> None:
        """What depends on the clock is settled once, by the lead, and recorded."""
        self.update(plan=self.record.plan | {stage: plan})

    def update(self, **changes: Any) -> None:
        self.record = self.shop.lead(lambda: self.shop.store.catalog.put(lambda: replace(self.record, **changes)))

    def _conclude(self, learner: Learner, saved: Model | None, role: str, rival: str | None) -> dict[str, Any]:
        store, reporter = self.shop.store, self.shop.reporter
        model = saved or learner.save(None, role, self.record.number)
        learner.close()
        accuracy, pair = promotion.score(store, model, rival, self.shop.device, reporter)
        worse = pair is not None and pair.difference < 0
        promotion.record(store, model, accuracy, promoted=role in ("teacher", "student") and not worse)
        if accuracy is not None:
            reporter.note(f"{model.name} has {accuracy:.1%} on val.")
        if pair and worse:
            reporter.note(promotion.rejection(pair))
        return {"model": model.name, "gain": pair and pair.difference}
