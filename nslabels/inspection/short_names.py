"""Class and model names, shortened for a chart or a table."""

import os
from collections import defaultdict


def short_names(names: list[str], most: int) -> list[str]:
    """Return names of at most `most` characters. Those that would look alike keep the part in which they differ."""
    texts = [" ".join(name.split()) for name in names]
    alike = defaultdict(set)
    for text in texts:
        alike[_cut_middle(text, most)].add(text)

    def shortened(text: str) -> str:
        others = alike[_cut_middle(text, most)]
        if len(others) == 1:
            return _cut_middle(text, most)
        shared = len(os.path.commonprefix(list(others)))  # noqa: RUF071 (they are not paths)
        return "…" + _cut_middle(text[max(0, shared - 2) :], most - 1)

    return list(map(shortened, texts))


def _cut_middle(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    tail = (most - 1) // 2
    return f"{text[: most - 1 - tail]}…{text[-tail:]}"
