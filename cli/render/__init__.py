"""Each command's result in words: what it wrote, and what to run next."""

from collections.abc import Callable
from typing import Any

from nslabels.cli.formats import print_json
from nslabels.cli.render import images, labels, learning, looking, upkeep
from nslabels.cli.render.words import Commands, typed

_RENDERERS: dict[str, Callable[[Any], Commands]] = {
    "add": images.add,
    "retire": images.retire,
    "demo": learning.demo,
    "run": learning.run,
    "train": learning.train,
    "eval": learning.evaluation,
    "infer": labels.infer,
    "query": labels.query,
    "import_": labels.imported,
    "correct": labels.correct,
    "export": labels.export,
    "drift": looking.drift,
    "show": looking.sheet,
    "similar": looking.similar,
    "report": looking.report,
    "status": upkeep.status,
    "verify": upkeep.verify,
    "gc": upkeep.gc,
}


def show(command: str, result: Any, *, as_json: bool, store: str | None) -> None:
    if as_json:
        print_json({name: value for name, value in vars(result).items() if name != "html"})
        return
    following = _RENDERERS[command](result)
    lines = [typed(["nslabels", *words, *(["--store", store] if store else [])]) for words in following]
    if lines:
        print(f"Next: {lines[0]}" if len(lines) == 1 else "\n  ".join(["Next:", *lines]))
