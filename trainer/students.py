"""A run's students: how many there are, where each one starts, and which of them is judged."""

from contextlib import suppress
from dataclasses import dataclass, replace

from nslabels.errors import NslabelsError
from nslabels.options.base import as_tuple
from nslabels.options.training import PSEUDO_LABELS, SCHEDULE, TrainOptions
from nslabels.store import lineage
from nslabels.store.records import Model
from nslabels.trainer.budget import FINE_TUNE_SHARE
from nslabels.trainer.config import with_defaults
from nslabels.trainer.control import same_start_as
from nslabels.trainer.plan import count_rounds, default_students, measure_data, small_network_may_win
from nslabels.trainer.state import RunState
from nslabels.vision import models


@dataclass(frozen=True, kw_only=True)
class Rounds:
    """The students of a run."""

    run: RunState
    count: int
    # Where a student starts is settled by the first of these three that applies.
    networks: tuple[str, ...]  # one for each round: those that were named, or the defaults for a head
    warm: bool  # whether each student continues from its teacher's weights
    fresh: TrainOptions  # the first teacher's own starting weights
    distils: bool  # whether the student is expected to stay below its teacher, so that it should not relabel the pool

    def options(self, number: int, teacher: str | None) -> TrainOptions:
        """Return the options of round `number`'s student."""
        given = self.run.options
        options = self.run.options_for(SCHEDULE, PSEUDO_LABELS)
        options = replace(
            options,
            seed=options.seed + number,
            temperature=options.temperature or 0.5,
            pseudo_only=options.pseudo_only or given.two_stage,
            ratio=_of_round(as_tuple(given.ratio), number),
        )
        if self.networks:
            return replace(options, model=_of_round(self.networks, number))
        return replace(options, init=teacher) if self.warm and teacher else with_defaults(options, self.fresh)

    def may_stop_after(self, number: int) -> bool:
        """Return whether the run may end early. It may not while another kind of network is still to come."""
        return number >= len(self.networks)

    def best(self, trained: list[Model]) -> Model:
        """Return the student to judge: the last one that was named, or else the most accurate on val."""
        if self.run.options.student:
            trained = trained[len(self.networks) - 1 :] or trained[-1:]
        # With no val, the later student wins, except that fine-tuning a head seldom beats training another network.
        return max(reversed(trained), key=lambda each: (each.val_accuracy or 0, not starts_from_head(self.run, each)))


def plan_rounds(run: RunState, teacher: str | None) -> Rounds:
    """Decide on the students of a run whose first teacher is `teacher`."""
    options = run.options
    store = run.ctx.store
    line = lineage.parents(store, store.catalog.find(Model, teacher or ""))
    networks = as_tuple(options.student)
    head = line[0] if line and line[0].is_head else None
    if not networks and head and options.warm is None:
        if "students" not in run.record.plan:  # recorded, since a download may work one time and not the next
            defaults = default_students(store, head, measure_data(run.ctx))
            loadable = run.ctx.on_rank0(lambda: [each for each in defaults if _loads(run, each)])
            run.update(plan=run.record.plan | {"students": loadable[: options.rounds]})
        networks = tuple(run.record.plan["students"])
    warm = options.warm if options.warm is not None else not networks and bool(line) and _should_continue(run, line[-1])

    return Rounds(
        run=run,
        count=count_rounds(options, len(networks), run.ctx.device, fresh=not warm and not head),
        networks=networks,
        warm=warm,
        distils=bool(options.student and head and not small_network_may_win(store, head, measure_data(run.ctx))),
        fresh=same_start_as(line[-1]) if line else TrainOptions(model=teacher),
    )


def starts_from_head(run: RunState, student: Model) -> bool:
    """Return whether a student's weights go back to a head on frozen features."""
    return any(each.is_head for each in lineage.parents(run.ctx.store, student))


def fine_tune_options(run: RunState, model: Model, size: int | None = None) -> TrainOptions:
    """Return the options of a short fine-tune on the labelled images. At a new size, early layers stay fixed."""
    steps = max(1, int(FINE_TUNE_SHARE * model.recipe["steps"]))
    options = replace(run.options_for(), init=model.name, steps=steps, lr=model.recipe["lr"] / 10, compile=False)
    return replace(options, img_size=size, freeze=0.3, ops=0, cutout=0, min_crop=1) if size else options


def _loads(run: RunState, name: str) -> bool:
    """Return whether a default student's weights can be had. If not, the run goes on without it."""
    try:
        models.create(models.resolve(run.ctx.store, name))
    except NslabelsError as error:
        run.ctx.reporter.note(f"Going on without {name}. {error}")
        return False
    return True


def _should_continue(run: RunState, root: Model) -> bool:
    """Return whether to continue the teacher. Pretrained weights are a better start, but random ones are not."""
    with suppress(NslabelsError):  # the weights that it started from may be gone
        return root.is_head or not (root.pretrained and models.resolve(run.ctx.store, root.origin))
    return True


def _of_round[Value](values: tuple[Value, ...], number: int) -> Value | None:
    """Return a round's value of an option that has one for each round. The last serves the rounds after it."""
    return values[min(number, len(values)) - 1] if values else None
