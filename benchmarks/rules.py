"""Selection rules against each other, on the demo's digits with an even pool and a 20:1 one. Scored on val."""

import shutil
from functools import partial
from itertools import product
from statistics import mean
from typing import Any

import typer

import nslabels
from benchmarks.common import add_digits, empty_folder, in_processes, print_table

_BARE = {"align": "none", "balance": "none"}
_PRECISE = """conf >= (
    SELECT min(conf) FROM (
        SELECT conf, count(*) OVER above AS n, count_if(label = true_label) OVER above AS hits
        FROM latest WHERE split = 'val' WINDOW above AS (ORDER BY conf DESC)
    ) WHERE n >= 20 AND hits / (n + 1) >= 0.9
)"""
RULES: dict[str, dict[str, Any]] = {
    "`conf > 0.3` alone": _BARE | {"where": "conf > 0.3"},
    "`conf > 0.3`, equal classes (the paper's)": _BARE | {"where": "conf > 0.3", "balance": 130_000},
    "adaptive thresholds alone": _BARE | {"adaptive": True},
    "a precision of 0.9 alone": _BARE | {"where": _PRECISE},
    "confidence weights alone": _BARE | {"weight": "conf"},
    "agreement alone": _BARE | {"where": "label = prev_label"},
    "a growing top share of each class's estimated share": {"align": "none"},
    "the same, aligned to those shares (the default)": {},
    "the same, aligned to equal shares": {"align": "equal"},
}


def one_pool(steps: int, seed: int, tail: float) -> list[float]:
    found = []
    with empty_folder():
        add_digits(seed, tail)
        teacher = nslabels.train(model="nsnet16", steps=200, batch_size=32, hflip=0, color=False, seed=seed)
        for number, options in enumerate(RULES.values()):
            store = shutil.copytree("nslabels.db", f"{number}.db")  # so that none sees another's labels
            outcome: Any = nslabels.run(steps=steps, relabels=4, control=False, seed=seed, store=store, **options)
            found.append(nslabels.eval(outcome.student, split="val", store=store).models[0].accuracy)
    return [teacher.val_accuracy or 0, *found]


def main(seeds: int = 2, steps: int = 200) -> None:
    cases = list(product((1, 20), range(seeds)))
    results = in_processes(partial(one_pool, steps), [seed for _, seed in cases], [tail for tail, _ in cases])
    rows = []
    for place, name in enumerate(["(the teacher)", *RULES]):
        pools = [[100 * result[place] for result in some] for some in (results[:seeds], results[seeds:])]
        rows.append([name, *(f"{mean(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in pools)])
    print_table(["TargetRule", "Even pool", "20:1 pool"], rows)


if __name__ == "__main__":
    typer.run(main)
