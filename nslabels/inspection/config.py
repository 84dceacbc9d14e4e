"""`config`: the options that repeat a stored model or a run, as a TOML file."""

from dataclasses import dataclass

from nslabels.errors import NslabelsError
from nslabels.options.base import declarations
from nslabels.options.training import ConfigOptions, RunOptions, TrainOptions, to_toml
from nslabels.store import Store
from nslabels.store.records import Manifest, Model, Run


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options that repeat a model or a run."""

    command: str  # `train` or `run`
    options: dict[str, object]
    toml: str


def config(options: ConfigOptions) -> Config:
    """Return the config of a run or a model. A run's student or head is repeated by that run."""
    store = Store.open(options.store)
    if options.run is not None:
        return _of_run(store, store.catalog.get(Run, options.run))
    model = store.catalog.get(Model, options.model) if options.model else store.promoted_model()
    if model is None:
        raise NslabelsError("The store has no model yet. Train one with `nslabels run` or `nslabels train`.")
    if model.run and (model.manifests or model.features):
        return _of_run(store, store.catalog.get(Run, model.run))
    return _of_model(store, model)


def _of_model(store: Store, model: Model) -> Config:
    values: dict[str, object] = {"model": model.origin}
    if len(model.recipe.get("backbones", ())) > 1:  # which is what `train --frozen` does by default
        return _config("train", f"model {model.name}", {"frozen": True})
    if not model.pretrained:
        values["init"] = "scratch"
    if model.manifests:
        values["manifest"] = store.uri(store.catalog.get(Manifest, model.manifests[0]).table)
    names = {each.name for each in declarations(TrainOptions) if not each.option.incidental}
    values |= {name: value for name, value in model.recipe.items() if name in names and value is not None}
    return _config("train", f"model {model.name}", values)


def _of_run(store: Store, run: Run) -> Config:
    """Name the first teacher outright, since by default a second run would continue from the first one's student."""
    defaults = {each.name: each.default for each in declarations(RunOptions)}
    values = {name: value for name, value in run.options.items() if value != defaults[name] and name != "name"}
    if "teacher" not in run.stages:
        values["teacher"] = run.teacher or str(run.plan["first teacher"]["imported"])
    elif (made := store.catalog.get(Model, run.stages["teacher"]["model"])).features:
        values["frozen"] = True
    else:
        values = run.plan.get("first teacher", {}).get("fine_tune", {}) | {"model": made.origin} | values
    return _config("run", f"run {run.number}", values)


def _config(command: str, subject: str, values: dict[str, object]) -> Config:
    heading = f"# Repeats {subject}: nslabels {command} --config FILE\n"
    return Config(command=command, options=values, toml=heading + to_toml(values))
